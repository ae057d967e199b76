"""`QuantizedGroup(during=module)`: which gathers are quantized."""

import copy
import dataclasses
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict
from torch.distributed.fsdp import FullyShardedDataParallel, ShardingStrategy
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.utils.checkpoint import checkpoint

import fp8comm
from tests.distributed import oracle
from tests.distributed.oracle import assert_same
from tests.distributed.parallel.fsdp import models

pytestmark = [
    pytest.mark.ranks(2),
    pytest.mark.filterwarnings("ignore:.*is deprecated:FutureWarning"),
]
SHAPE = (8, 64)


def quantizing(module):
    return fp8comm.QuantizedGroup(all_gather="mxfp4", during=module, min_bytes=0)


def gathered_format(group, device):
    """Makes a gather of each kind, and tells from the values what they travelled in."""
    inputs = oracle.everyone(group.size(), SHAPE)
    x, outs = inputs[group.rank()].to(device), [torch.cat(inputs).to(device) * 0 for _ in range(3)]
    dist.all_gather_into_tensor(outs[0], x, group)
    dist.all_gather([*outs[1].chunk(group.size())], x, group)
    with dist._coalescing_manager(group):
        dist.all_gather_into_tensor(outs[2], x, group)
    fmt = "exact" if torch.equal(outs[0].cpu(), torch.cat(inputs)) else "mxfp4"
    for out in outs:
        assert_same(out, oracle.gathered(inputs, fmt))
    return fmt


@dataclasses.dataclass
class Result:
    y: torch.Tensor


class Gathers(nn.Module):
    """Calls `gather` once in its forward pass, and once in its backward pass."""

    def __init__(self, gather, is_checkpointed=False):
        super().__init__()
        self.gather, self.is_checkpointed = gather, is_checkpointed

    def body(self, x):
        self.gather()
        if (y := x.sin()).requires_grad:
            y.register_hook(lambda _: self.gather())
        return y.cos()

    def forward(self, x):
        y = checkpoint(self.body, x, use_reentrant=True) if self.is_checkpointed else self.body(x)
        return {"result": Result(y.exp())}


@pytest.fixture
def setting(device):
    """A watched module, a function that runs both passes of any, and the formats seen so far."""
    seen = []
    module = Gathers(lambda: seen.append(gathered_format(group, device)))
    group = quantizing(nn.ModuleList([module]))

    def step(module):
        seen.clear()
        module(torch.ones(1, device=device, requires_grad=True))["result"].y.backward()
        return seen

    return module, step, seen


@pytest.mark.parametrize("is_checkpointed", [False, True])
def test_only_the_modules_own_passes_are_quantized(is_checkpointed, setting):
    module, step, seen = setting
    module.is_checkpointed = is_checkpointed
    assert step(module) == ["mxfp4"] * (2 + is_checkpointed)
    module.gather()
    assert seen[-1] == "exact"
    for other in (Gathers(module.gather), copy.deepcopy(module)):
        assert set(step(other)) == {"exact"}


def test_the_backward_pass_includes_hooks_on_the_output_itself(setting):
    """FSDP gathers in one, if a unit's output is the model's."""
    module, step, _ = setting

    def forward(x):
        (y := x.sin()).register_hook(lambda _: module.gather())
        return {"result": Result(y)}

    module.forward = forward
    assert step(module) == ["mxfp4"]


def test_a_gather_between_the_passes_is_exact(setting, device):
    module, _, seen = setting
    y = module(torch.ones(1, device=device, requires_grad=True))["result"].y
    module.gather()
    y.backward()
    assert seen == ["mxfp4", "exact", "mxfp4"]


@pytest.mark.parametrize("failing_call", [0, 1], ids=["forward", "backward"])
def test_a_pass_that_fails_has_ended(failing_call, setting):
    module, step, _ = setting
    gather, calls = module.gather, iter(range(2))

    def fail():
        if next(calls) == failing_call:
            raise MemoryError

    module.gather = fail
    with pytest.raises(MemoryError):
        step(module)
    assert step(Gathers(gather)) == ["exact"] * 2


@pytest.mark.unchecked  # The checker follows one thread.
def test_a_thread_that_saves_during_the_passes_is_exact(setting):
    module, step, _ = setting
    with ThreadPoolExecutor(1) as saver:
        module.gather = lambda gather=module.gather: saver.submit(gather).result()
        assert step(module) == ["exact"] * 2


def test_a_watched_module_can_be_pickled():
    quantizing(module := nn.Linear(2, 2))
    assert_same(pickle.loads(pickle.dumps(module))(torch.ones(2)), module(torch.ones(2)))


def sharded(device, **options):
    model = models.seeded(models.Language)
    group = quantizing(model)
    return models.shard(model, device, group, **options), group


def test_a_full_checkpoint_is_exact(device):
    model, _ = sharded(device)
    optimizer = torch.optim.AdamW(model.parameters())
    models.loss_of(model, device).backward()
    optimizer.step()
    options = StateDictOptions(full_state_dict=True)
    weights, state = get_state_dict(model, optimizer, options=options)
    for name, held in model.named_parameters():
        variance = optimizer.state[held]["exp_avg_sq"]
        for whole, shard in ((weights[name], held), (state["state"][name]["exp_avg_sq"], variance)):
            assert_same(whole.chunk(2)[dist.get_rank()], shard.to_local().detach())


@pytest.mark.parametrize("is_compiled", [False, pytest.param(True, marks=pytest.mark.unchecked)])
def test_all_of_fsdps_gathers_are_quantized(is_compiled, device):
    model, group = sharded(device, reshard_after_forward=True)
    if is_compiled:
        model.compile(backend="eager")
    for _ in range(2):
        models.loss_of(model, device).backward()
    assert group.counters.calls == 2 * 2 * (1 + len(model.blocks))


@pytest.mark.parametrize("reshard_after_forward", [None, False])
@pytest.mark.parametrize("has_grad", [False, True], ids=["no_grad", "eval mode"])
def test_after_an_evaluation_the_parameters_are_exact(has_grad, reshard_after_forward, device):
    model, group = sharded(device, reshard_after_forward=reshard_after_forward)
    with torch.set_grad_enabled(has_grad):
        models.loss_of(model.train(not has_grad), device)
    assert group.counters.calls == 1 + len(model.blocks)
    found = [models.whole(parameter) for parameter in model.parameters()]
    models.assert_same(found, [*models.seeded(models.Language).parameters()])


def test_training_in_eval_mode_gives_the_same_gradients(device):
    found = [models.backward(sharded(device)[0].train(mode), device) for mode in (False, True)]
    models.assert_same(*found)


def under_fsdp1(device, use_orig_params):
    """With a strategy that keeps the gathered weights after a forward pass."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 64)).to(device)
    weights = copy.deepcopy(model.state_dict())
    group = quantizing(model)
    model = FullyShardedDataParallel(
        model,
        group,
        ShardingStrategy.SHARD_GRAD_OP,
        auto_wrap_policy=ModuleWrapPolicy([nn.Linear]),
        device_id=device,
        use_orig_params=use_orig_params,
    )
    return model, group, weights


@pytest.mark.unchecked
@pytest.mark.parametrize("use_orig_params", [False, True])
def test_fsdp1_saves_exact_weights_after_an_evaluation(use_orig_params, device):
    model, group, weights = under_fsdp1(device, use_orig_params)
    with torch.no_grad():
        model(torch.ones(SHAPE, device=device))
    assert group.counters.calls == 2
    torch.testing.assert_close(model.state_dict(), weights, rtol=0, atol=0)


@pytest.mark.unchecked
@pytest.mark.parametrize("use_orig_params", [False, True])
def test_fsdp1_gives_the_same_gradients_in_eval_mode(use_orig_params, device):
    found = []
    for is_training in (False, True):
        model, *_ = under_fsdp1(device, use_orig_params)
        model.train(is_training)(torch.ones(SHAPE, device=device)).sum().backward()
        found.append([each.grad for each in model.parameters() if each.grad is not None])
    assert found[0]
    torch.testing.assert_close(*found, rtol=0, atol=0)
