"""`weight_differences=True`: which weights the model computes with, and what that sends."""

import contextlib
import copy
import dataclasses
from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.fsdp._fully_shard import _fsdp_collectives
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import fp8comm
from fp8comm.parallel.fsdp.collective import UnitCollective
from fp8comm.parallel.fsdp.differences import DifferenceGather
from fp8comm.parallel.fsdp.gather import AllGather
from tests.distributed import oracle
from tests.distributed.parallel.fsdp import models
from tests.distributed.parallel.fsdp import test_against_stock as stock
from tests.distributed.parallel.fsdp.models import Language, assert_same
from tests.distributed.parallel.fsdp.test_against_stock import FSDP, policy

pytestmark = pytest.mark.ranks(2)
FOUR_BITS = "int4_hadamard"
RESHARDED = {"reshard_after_forward": True}


def register(model, weights=FOUR_BITS, grads=FOUR_BITS, **options):
    return fp8comm.register_fsdp(
        model, weights=weights, grads=grads, weight_differences=True, **options
    )


class Show(torch.autograd.Function):
    @staticmethod
    def forward(ctx, weight, seen):
        ctx.save_for_backward(weight)
        ctx.seen = seen
        seen["forward"].append(weight.detach().cpu().clone())
        return weight.sum()

    @staticmethod
    def backward(ctx, gradient):
        (weight,) = ctx.saved_tensors
        ctx.seen["backward"].append(weight.detach().cpu().clone())
        return gradient.expand_as(weight), None


class Witness(nn.Module):
    """Keeps the weight that each forward and each backward pass was given."""

    def __init__(self):
        super().__init__()
        self.weight, self.bias = nn.Parameter(torch.randn(23, 200)), nn.Parameter(torch.randn(5))
        self.seen = {"forward": [], "backward": []}

    def forward(self):
        self.seen_bias = self.bias.detach().cpu().clone()
        return Show.apply(self.weight, self.seen) + self.bias.sum()

    def look(self):
        self().backward()
        return self.seen["forward"][-1]

    def nudge(self, size=0.01):
        """Changes the weights as a fused optimizer does, which moves no version counter."""
        for each in self.parameters():
            local = each.data.to_local()
            local.data.add_(size * (local.data * 1000).sin())


def witness(device, fmt=FOUR_BITS, **wrapping):
    model = models.shard(models.seeded(Witness), device, **RESHARDED | wrapping)
    return model, register(model, fmt)


def advanced(kept, true, fmt):
    """The copy after one gather, worked out from whole tensors."""
    shards = (true - kept).chunk(dist.get_world_size())
    padded = (nn.functional.pad(each, (0, 0, 0, len(shards[0]) - len(each))) for each in shards)
    return kept + torch.cat([oracle.decoded(each, fmt, each.dtype) for each in padded])[: len(kept)]


@pytest.mark.ranks(2, 3)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("fmt", fp8comm.formats.FORMAT_NAMES)
def test_the_first_gather_is_exact_and_each_later_one_adds_a_quantized_difference(
    fmt, dtype, device
):
    model, _ = witness(device, fmt, **policy(dtype))
    kept = models.whole(model.weight).to(dtype)
    for _ in range(3):
        assert_same(model.look(), kept)
        assert_same(model.seen_bias, models.whole(model.bias).to(dtype))
        model.nudge()
        true = models.whole(model.weight).to(dtype)
        kept = true if fmt == "exact" else advanced(kept, true, fmt)
    assert_same(model.seen["backward"], model.seen["forward"])


def test_the_error_does_not_build_up(device):
    model, _ = witness(device)
    for _ in range(30):
        model.nudge()
        error = model.look() - models.whole(model.weight)
    assert 1e-4 < error.square().mean().sqrt() < 0.12 * 0.01


@pytest.mark.parametrize(
    "reshard", [True, pytest.param(2, marks=pytest.mark.ranks(4))], ids=["fully", "to 2"]
)
def test_the_backward_pass_gathers_nothing_and_has_its_forward_weights(reshard, device):
    model = models.shard(models.seeded(Witness), device, reshard_after_forward=reshard)
    hooks = register(model, grads=None)
    model.look()
    model.nudge()
    with fp8comm.count() as forward:
        loss = model()
    with fp8comm.count() as backward:
        loss.backward()
    rows = [row for row in hooks.rows() if row.side == "weights"]
    assert forward.bytes_sent == sum(row.bytes_sent for row in rows)
    assert backward.bytes_sent == 0 < backward.plain_bytes
    assert_same(model.seen["backward"], model.seen["forward"])


def test_two_forward_passes_before_a_backward_pass_have_the_same_weights(device):
    model, _ = witness(device)
    model.look()
    model.nudge()
    (model() + model()).backward()
    _, first, second = model.seen["forward"]
    assert not first.equal(models.whole(model.weight))
    assert_same([second, *model.seen["backward"][1:]], [first] * 3)


def load_own_weights(model, hooks):
    model.load_state_dict(model.state_dict())


@pytest.mark.parametrize("reshard", [True, False])
@pytest.mark.parametrize("action", [load_own_weights, lambda _, hooks: hooks.refresh()])
def test_the_next_gather_is_exact_after(action, reshard, device):
    model, hooks = witness(device, reshard_after_forward=reshard)
    model.look()
    model.nudge()
    true = models.whole(model.weight)
    model()
    assert not model.seen["forward"][-1].equal(true)
    action(model, hooks)
    assert_same(model.look(), true)


def test_one_rank_may_refresh_or_load_alone(device):
    model, hooks = witness(device)
    kept = model.look()
    if dist.get_rank() == 1:
        hooks.load_state_dict(hooks.state_dict())
    model.nudge()
    assert_same(model.look(), advanced(kept, models.whole(model.weight), FOUR_BITS))
    if dist.get_rank() == 1:
        hooks.refresh()
    assert_same(model.look(), models.whole(model.weight))


def on_rank_1(change):
    """Alters one rank's shard through `.data`, which calls no hook and moves no version counter."""
    return lambda weight: dist.get_rank() == 1 and change(weight.data.to_local())


JUMPS = {
    "new values": lambda weight: weight.data.to_local().normal_(),
    "one row": on_rank_1(lambda shard: shard[2].neg_()),
    "zeros": on_rank_1(torch.Tensor.zero_),
    "a spike": on_rank_1(lambda shard: shard[0, 0].fill_(1e30)),
    "inf": on_rank_1(lambda shard: shard[0, 0].fill_(torch.inf)),
    "nan": on_rank_1(lambda shard: shard[0, 0].fill_(torch.nan)),
}


@pytest.mark.ranks(2, 3)
@pytest.mark.parametrize("jump", JUMPS.values(), ids=JUMPS)
def test_weights_that_are_set_in_place_and_rolled_back_arrive_exactly(jump, device):
    model, _ = witness(device)
    model.look()
    model.nudge()
    model.look()
    good = model.weight.detach().clone()
    jump(model.weight)
    true = models.whole(model.weight)
    torch.testing.assert_close(model.look(), true, rtol=0, atol=0, equal_nan=True)
    model.weight.data.copy_(good)
    assert_same(kept := model.look(), models.whole(good))
    model.nudge()
    assert_same(model.look(), advanced(kept, models.whole(model.weight), FOUR_BITS))


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList([Witness(), Witness()])

    def forward(self, *indices):
        return sum(self.blocks[index]() for index in indices)


def test_only_the_weight_that_jumped_is_exact_in_whichever_pass_next_uses_it(device):
    model = models.shard(models.seeded(Branches), device)
    register(model)
    first, second = model.blocks
    model(0, 1).backward()
    model(0).backward()
    kept = models.whole(first.weight)
    first.nudge()
    second.nudge(1.0)
    model(1, 0).backward()
    assert_same(second.seen["forward"][-1], models.whole(second.weight))
    assert_same(first.seen["forward"][-1], advanced(kept, models.whole(first.weight), FOUR_BITS))


def test_a_checkpoint_that_is_loaded_in_place_arrives_exactly(device, shared_path):
    model, _ = witness(device)
    model.weight.requires_grad_(False)
    model.look()
    dcp.save({"weight": model.weight.detach().cos()}, checkpoint_id=shared_path)
    dcp.load({"weight": model.state_dict()["weight"]}, checkpoint_id=shared_path)
    assert_same(model.look(), models.whole(model.weight))


def test_a_state_of_other_weights_does_not_reach_the_forward_pass(device):
    model, hooks = witness(device)
    model.look()
    state = hooks.state_dict()
    model.nudge(1.0)
    hooks.load_state_dict(state)
    assert_same(model.look(), models.whole(model.weight))


def test_the_backward_pass_of_a_suspended_forward_pass_does_not_use_the_copy(device):
    model, hooks = witness(device)
    model.look()
    model.nudge(1.0)
    with hooks.suspended():
        loss = model()
    loss.backward()
    assert_same(model.seen["backward"], model.seen["forward"])


def test_capturing_a_cuda_graph_is_refused(device, monkeypatch):
    model, _ = witness(device)
    model.look()
    monkeypatch.setattr(fp8comm._streams, "is_capturing", lambda device: True)
    with pytest.raises(RuntimeError, match="a CUDA graph cannot"):
        model()


def test_a_refresh_leaves_a_pending_backward_pass_its_weights(device):
    model, hooks = witness(device)
    model.look()
    model.nudge()
    loss = model()
    hooks.refresh()
    loss.backward()
    assert_same(model.seen["backward"], model.seen["forward"])


def test_weights_are_true_while_suspended_and_catch_up_afterwards(device):
    model, hooks = witness(device)
    kept = model.look()
    with hooks.suspended():
        model.nudge()
        assert_same(model.look(), models.whole(model.weight))
    assert_same(model.look(), advanced(kept, models.whole(model.weight), FOUR_BITS))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_fsdp_casts_no_shard_and_the_weights_are_as_if_it_did(dtype, device, monkeypatch):
    def run():
        model, hooks = witness(device, **policy(dtype))
        for step in range(4):
            if step == 2:
                hooks.load_state_dict(hooks.state_dict())
            model.look()
            model.nudge()
        return model.seen, model.seen_bias

    given, stock_inputs = [], _fsdp_collectives._get_param_all_gather_inputs

    def inputs(parameters):
        given.extend(parameters)
        return stock_inputs(parameters)

    monkeypatch.setattr(_fsdp_collectives, "_get_param_all_gather_inputs", inputs)
    found = run()
    assert not given
    monkeypatch.setattr(DifferenceGather, "before_unshard", AllGather.before_unshard)
    assert_same(found, run())
    assert given


def test_a_frozen_weight_stays_exact(device):
    model = models.shard(models.seeded(Witness), device, **RESHARDED)
    model.weight.requires_grad_(False)
    register(model)
    for _ in range(3):
        assert_same(model.look(), models.whole(model.weight))


class Training:
    def __init__(self, device, wrapping=RESHARDED, fused=False, **options):
        self.device, self.model = device, models.shard(models.seeded(Language), device, **wrapping)
        self.hooks = register(self.model, **options)
        kind = partial(torch.optim.AdamW, fused=True) if fused else partial(torch.optim.SGD, lr=0.1)
        self.optimizer = kind(self.model.parameters())

    def run(self, steps, between=lambda self: None):
        losses = []
        for step in steps:
            loss = models.loss_of(self.model, self.device, step)
            loss.backward()
            self.optimizer.step()
            self.optimizer.zero_grad()
            losses.append(loss.item())
            between(self)
        return losses, {name: models.whole(it) for name, it in self.model.state_dict().items()}

    def evaluate(self, suspended=False):
        with torch.no_grad(), self.hooks.suspended() if suspended else contextlib.nullcontext():
            models.loss_of(self.model, self.device, 99)

    def skip_a_step(self):
        models.loss_of(self.model, self.device, 99).backward()
        self.optimizer.zero_grad()

    def reload_the_hooks(self):
        self.hooks.load_state_dict(self.hooks.state_dict())


INTERLUDES = {
    "evaluation": Training.evaluate,
    "suspended evaluation": partial(Training.evaluate, suspended=True),
    "a skipped step": Training.skip_a_step,
    "reloading the hooks": Training.reload_the_hooks,
    "evaluation, then reloading": lambda it: (it.evaluate(), it.reload_the_hooks()),
}


@pytest.mark.parametrize("between", INTERLUDES.values(), ids=INTERLUDES)
@pytest.mark.parametrize("wrapping", [{}, policy(torch.bfloat16)], ids=["float32", "bfloat16"])
def test_training_is_not_altered_by(between, wrapping, device):
    expected = Training(device, wrapping).run(range(3))
    assert_same(Training(device, wrapping).run(range(3), between), expected)


def test_a_fused_optimizer_trains_as_stock_does_within_the_error(device):
    training, reference = Training(device, fused=True, grads="exact"), Training(device, fused=True)
    reference.hooks.remove()
    (losses, _), (expected, _) = training.run([0] * 4), reference.run([0] * 4)
    assert losses[0] == expected[0] and losses != expected
    assert abs(losses[-1] - expected[-1]) < 0.02 * (expected[0] - expected[-1])


def test_a_prefetch_that_is_dropped_still_counts(device):
    model = models.shard(models.seeded(Branches), device)
    register(model)
    first, second = model.blocks
    first.set_modules_to_forward_prefetch([second])
    kept = models.whole(second.weight)
    for index in (0, 0, 0, 1):
        model(index).backward()
        second.nudge()
        expected, kept = kept, advanced(kept, models.whole(second.weight), FOUR_BITS)
    assert_same(second.seen["forward"], [expected])


@pytest.mark.parametrize("saved_after", [0, 2])
@pytest.mark.parametrize("hooks_key", ["hooks", "states"], ids=["hooks first", "model first"])
def test_a_resumed_run_continues_bit_for_bit(saved_after, hooks_key, device, shared_path):
    def states(training):
        return dict(sorted({"model": training.model, hooks_key: training.hooks}.items()))

    saving, resumed = (Training(device, error_feedback=True) for _ in range(2))
    saving.run(range(saved_after))
    dcp.save(states(saving), checkpoint_id=shared_path)
    dcp.load(states(resumed), checkpoint_id=shared_path)
    dcp.save(states(resumed), checkpoint_id=shared_path / "again")
    resumed.run([7])
    dcp.load(states(resumed), checkpoint_id=shared_path / "again")
    assert_same(resumed.run(range(2, 4)), saving.run(range(2, 4)))


def test_a_rank_saves_only_its_share_and_the_table_shows_what_it_keeps(device):
    model, hooks = witness(device)
    model.look()
    ranks = dist.get_world_size()
    rows = -(-23 // ranks)
    (state,) = hooks.state_dict().values()
    assert list(state["weights"]) == ["weight"]
    own = models.whole(model.weight)[rows * dist.get_rank() :][:rows]
    for key in ("copy", "sent"):
        assert state["weights"]["weight"][key].untyped_storage().nbytes() == rows * 200 * 4
        assert_same(state["weights"]["weight"][key][: len(own)], own)
    kept = {row.name: row.residual_bytes for row in hooks.rows() if row.side == "weights"}
    assert kept == {"weight": (ranks + 1) * rows * 200 * 4, "bias": ranks * -(-5 // ranks) * 4}
    assert str(hooks).splitlines()[0].endswith("memory")


def test_a_state_that_does_not_fit_is_refused_and_changes_nothing(device):
    model, hooks = witness(device)
    kept = model.look()
    state = hooks.state_dict()
    damaged = copy.deepcopy(state)
    next(iter(damaged.values()))["weights"]["weight"]["sent"] = torch.zeros(3)
    with pytest.raises(ValueError, match=r"the kept weight 'weight' needs sent of shape"):
        hooks.load_state_dict(damaged)
    plain = fp8comm.register_fsdp(models.shard(Witness(), device))
    with pytest.raises(ValueError, match="saved with weight differences"):
        plain.load_state_dict(state)
    with pytest.raises(ValueError, match="saved without weight differences"):
        hooks.load_state_dict(plain.state_dict())
    model.nudge()
    assert_same(model.look(), advanced(kept, models.whole(model.weight), FOUR_BITS))


def test_bad_options_are_refused_on_all_ranks(device):
    model = models.shard(Witness(), device)
    for options, message in (
        ({"weights": None, "weight_differences": True}, "needs a format for weights"),
        ({"weight_differences": FOUR_BITS}, "is True or False"),
        ({"weight_differences": dist.get_rank() == 0}, "differences in mxfp8"),
    ):
        with pytest.raises(fp8comm.MismatchError, match=message):
            fp8comm.register_fsdp(model, **options)


def test_after_removal_nothing_watches_the_model(device):
    model = models.shard(Witness(), device)
    before = dict(model._load_state_dict_post_hooks)
    register(model).remove()
    assert model._load_state_dict_post_hooks == before


def trained(case, device, register):
    """`stock.run`, with the weights moved after each step's last backward pass."""

    def around(model, is_last):
        if around.ended_a_step:
            for each in model.parameters():
                if each.requires_grad:
                    each.data.to_local().mul_(1.02)
        around.ended_a_step = is_last
        return case.around_microbatch(model, is_last)

    around.ended_a_step = False
    moving = dataclasses.replace(case, steps=2, around_microbatch=around)
    return stock.run(moving, device, register)[0]


QUICK = {"uneven and empty shards", "activation checkpointing", "mixed dtypes", "Shard(1)"}
QUICK |= {"accumulation without sync", "resharded to 2", "HSDP", "two meshes", "CPU offload"}
QUICK |= {"uneven Shard(1)"}


@stock.cases({name: dataclasses.replace(it, slow=name not in QUICK) for name, it in FSDP.items()})
def test_every_kind_of_unit_follows_its_weights(case, device, monkeypatch):
    differences = partial(register, grads="exact")
    actual = trained(case, device, differences)
    expected = trained(case, device, partial(fp8comm.register_fsdp, weights="exact", grads="exact"))
    assert_same(actual[0], expected[0])
    for name, gradient in expected[1][1].items():
        # The weights are off by a tenth of 2%. Stale ones would be off by all of it.
        assert oracle.relative_error(actual[1][1][name], gradient) < 0.012, name
    monkeypatch.setattr(AllGather, "allocate", UnitCollective.allocate)
    assert_same(trained(case, device, differences), actual)


class Scaled(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(128, 128))

    def forward(self, x):
        y = super().forward(x)
        return (y / y.detach().abs().amax()).tanh()


def sharded_layer(device):
    mesh = dist.init_device_mesh(device.type, (2,))
    layer = fully_shard(models.seeded(Scaled).to(device), mesh=mesh, **RESHARDED)
    return layer, register(layer, grads="exact")


def test_selective_checkpointing_does_not_replay_the_search_for_jumps(device):
    saving = partial(create_selective_checkpoint_contexts, [torch.ops.aten.amax.default])
    x, gradients = oracle.values(0, (8, 128), torch.float32).to(device), []
    for call in nn.Module.__call__, partial(checkpoint, use_reentrant=False, context_fn=saving):
        layer, _ = sharded_layer(device)
        for _ in range(2):
            call(layer, x).square().sum().backward()
        gradients.append(layer[0].weight.grad.to_local())
    assert_same(*gradients)


def test_a_module_within_a_unit_can_be_copied(device):
    layer, _ = sharded_layer(device)
    twin = copy.deepcopy(layer[0])
    twin.load_state_dict(layer[0].state_dict())
    assert twin.weight.to_local().equal(layer[0].weight.to_local())
