"""Every rank gets the error, the group stays usable, and the model stays as it was."""

import pytest
import torch
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecisionPolicy, fully_shard
from torch.distributed.fsdp._fully_shard import _fsdp_collectives, _fsdp_param_group

import fp8comm
from fp8comm import MismatchError, register_ddp, register_fsdp
from tests.distributed.parallel.fsdp import models
from tests.distributed.parallel.fsdp.models import Language

pytestmark = pytest.mark.ranks(2)
WRAPS = pytest.mark.parametrize(
    ("wrap", "register"), [(models.shard, register_fsdp), (models.replicate, register_ddp)]
)


def test_the_wrong_kind_of_model_is_pointed_the_right_way(device):
    with pytest.raises(ValueError, match=r"Language has no sharded parameters; call .*fully_shard"):
        register_fsdp(Language())
    with pytest.raises(ValueError, match="for DistributedDataParallel, call register_ddp"):
        register_fsdp(models.replicate(Language(), device))
    with pytest.raises(ValueError, match="call register_fsdp on a model under fully_shard"):
        register_ddp(models.shard(Language(), device))
    with pytest.raises(TypeError, match="takes a module, but got list"):
        register_fsdp([Language()])
    for register in (register_fsdp, register_ddp):
        with pytest.raises(TypeError, match=r"FSDP1.*fully_shard"):
            register(FullyShardedDataParallel(Language(), device_id=device))


@WRAPS
def test_a_second_registration_is_refused(wrap, register, device):
    model = wrap(Language(), device)
    hooks = register(model)
    with pytest.raises(ValueError, match=r"already registered; call remove\(\)"):
        register(model, grads="nvfp4")
    models.backward(model, device)
    assert hooks.counters.calls


@WRAPS
@pytest.mark.parametrize(
    "options", [{"grads": "int4_hadamard"}, {"grad_overrides": lambda *_: "int4_hadamard"}]
)
def test_stochastic_rounding_of_a_rotated_format_is_refused(wrap, register, options, device):
    model = wrap(Language(), device)
    with pytest.raises(MismatchError, match="int4_hadamard cannot round stochastically"):
        register(model, rounding=fp8comm.StochasticRounding(), **options)
    register(model, **options)


def test_registering_around_a_registered_block_is_refused(device):
    model = models.shard(Language(), device)
    register_fsdp(model.blocks[1])
    with pytest.raises(ValueError, match=r"the unit 'blocks\.1' is already registered"):
        register_fsdp(model)


@WRAPS
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"grads": "nvfp4"}, "same grads on all ranks, but rank 0 has mxfp8 and rank 1 has nvfp4"),
        ({"grads": None}, "same grads on all ranks"),
        ({"error_feedback": True}, "same error_feedback"),
        ({"ranks_per_node": 1}, "same ranks_per_node"),
        ({"grad_overrides": {"head.*": "fp8"}}, "same grads of head.weight .* rank 1 has fp8 from"),
        ({"grads": "mxfp9"}, "on rank 1: .*unknown format 'mxfp9'"),
        ({"grads": {"*": "fp8"}}, "choose formats by parameter with grad_overrides="),
        ({"grad_overrides": {"haed.weight": "fp8"}}, "no parameter; the nearest name is 'head.we"),
        ({"grad_overrides": {"head": "fp8"}}, r"whole name, so try '\*head\*'"),
        ({"grad_overrides": {"*": "fp8", "head.*": "exact"}}, "first match wins; move it up"),
        ({"grad_overrides": ["head.*"]}, "a dict from name patterns to formats"),
        ({"grad_overrides": lambda name, parameter: True}, "a name or a Format, but got bool"),
        ({"grads": None, "grad_overrides": {"*": "fp8"}}, "pass grads='exact'"),
        ({"grads": None, "error_feedback": True}, "apply to gradients, but grads is None"),
        ({"error_feedback": "yes"}, "True, False or an ErrorFeedback"),
        ({"rounding": "stochastic"}, r"StochasticRounding\(seed\)"),
    ],
)
def test_one_rank_with_other_or_bad_settings(wrap, register, options, message, rank, device):
    model = wrap(Language(depth=0), device)
    with pytest.raises(MismatchError, match=message):
        register(model, **options if rank == 1 else {})
    register(model)


def test_one_rank_with_another_policy(rank, device):
    policy = MixedPrecisionPolicy(torch.bfloat16 if rank else torch.float16)
    with pytest.raises(MismatchError, match=r"weights of embedding\.weight .*torch\.bfloat16"):
        register_fsdp(models.shard(Language(), device, mp_policy=policy))


@pytest.mark.ranks(4)
@pytest.mark.parametrize("odd_ones", [(3,), (2, 3)])
@pytest.mark.parametrize("weights", ["fp8", "unknown"])
def test_in_hsdp_the_other_shard_group_hears_of_it_too(odd_ones, weights, rank, device):
    model = models.shard(Language(), device, replicas=2)
    with pytest.raises(MismatchError, match=weights):
        register_fsdp(model, weights=weights if rank in odd_ones else "mxfp8")
    register_fsdp(model)


def test_an_attribute_that_torch_has_dropped(rank, device):
    model = models.shard(Language(), device)
    if rank == 1:
        del model._get_fsdp_state()._fsdp_param_group.fsdp_params[0].padded_sharded_param_size
    with pytest.raises(MismatchError, match=r"not work as fp8comm expects: .*padded_sharded_param"):
        register_fsdp(model)


def test_a_function_that_torch_has_changed(device, monkeypatch):
    model = models.shard(Language(), device)
    monkeypatch.setattr(_fsdp_param_group, "foreach_reduce", lambda grads, fsdp_params: None)
    with pytest.raises(MismatchError, match="foreach_reduce does not take fsdp_params first"):
        register_fsdp(model)


def test_a_reduction_that_bypasses_the_wrapper(device, monkeypatch):
    model, _ = models.hooked("fsdp", Language(), device)
    monkeypatch.setattr(_fsdp_param_group, "foreach_reduce", _fsdp_collectives.foreach_reduce)
    with pytest.raises(RuntimeError, match="without calling foreach_reduce"):
        models.backward(model, device)


def test_a_buffer_that_does_not_add_up(device):
    model = models.shard(models.Probe(a=(8, 64)), device)
    (raw,) = model._get_fsdp_state()._fsdp_param_group.fsdp_params
    true_size, raw.padded_sharded_param_size = raw.padded_sharded_param_size, torch.Size((5, 64))
    register_fsdp(model)
    raw.padded_sharded_param_size = true_size
    with pytest.raises(RuntimeError, match="add up to 1280 bytes, but its all-gather has 1024"):
        model({})


def test_someone_elses_hook_is_not_replaced(device):
    class Theirs(_fsdp_collectives.DefaultAllGather):
        pass

    model = models.shard(Language(), device)
    model.set_custom_all_gather(Theirs())
    with pytest.raises(ValueError, match="custom Theirs; pass weights=None"):
        register_fsdp(model)
    register_fsdp(model, weights=None)

    model = models.replicate(Language(), device)
    model.register_comm_hook(None, fp16_compress_hook)
    with pytest.raises(ValueError, match="another communication hook"):
        register_ddp(model)


def test_a_failure_in_the_background_surfaces_in_ddps_backward(device, monkeypatch):
    def fail(*args):
        raise OSError("the link is down")

    model, _ = models.hooked("ddp", Language(), device, {"group": torch.distributed.new_group()})
    monkeypatch.setattr(fp8comm.runtime.job, "_run_steps", fail)
    # On CUDA the hook itself raises.
    with pytest.raises((RuntimeError, OSError), match="the link is down"):
        models.backward(model, device)


@WRAPS
@pytest.mark.ranks(1)
def test_a_group_of_one_rank_warns_that_nothing_is_sent(wrap, register, device):
    model = wrap(models.seeded(Language), device)
    with pytest.warns(UserWarning, match="one rank, so nothing is sent") as caught:
        hooks = register(model, error_feedback=True)
    assert [warning.filename for warning in caught] == [__file__]
    expected = models.backward(models.seeded(Language).to(device), device)
    models.assert_same(models.backward(model, device), expected)
    assert hooks.counters.calls == 0
    hooks.load_state_dict(hooks.state_dict())


@WRAPS
def test_float64_gradients_stay_stock_with_a_warning(wrap, register, device):
    model, stock = (wrap(models.seeded(Language).double(), device) for _ in range(2))
    with pytest.warns(UserWarning, match="stay stock, since .* not float32"):
        hooks = register(model)
    models.assert_same(models.backward(model, device), models.backward(stock, device))
    assert set(models.formats(hooks, "grads").values()) == {"stock"}


def test_sparse_gradients_stay_stock_with_a_warning():
    device, (model, stock) = torch.device("cpu"), (models.seeded(Language) for _ in range(2))
    model.embedding.sparse = stock.embedding.sparse = True
    with pytest.warns(UserWarning, match=r"embedding\.weight stay stock, since they are sparse"):
        model, hooks = models.hooked("ddp", model, device)
    found, expected = (models.backward(m, device) for m in (model, models.replicate(stock, device)))
    models.assert_same(*(each["embedding.weight"].to_dense() for each in (found, expected)))
    assert hooks.counters.calls


def test_a_subclass_that_gathers_itself_keeps_doing_so(device):
    model = models.shard(Language(), device)
    model.blocks[0].fc1.weight._local_tensor.fsdp_pre_all_gather = None
    with pytest.warns(UserWarning, match=r"in the unit 'blocks\.0', weights stay stock"):
        hooks = register_fsdp(model)
    found = models.formats(hooks, "weights")
    assert (found["blocks.0.fc2.weight"], found["blocks.1.fc2.weight"]) == ("stock", "mxfp8")


def test_part_of_a_unit_cannot_be_registered(device):
    first, second = nn.Linear(64, 64), nn.Linear(64, 64)
    fully_shard([first, second], mesh=models.mesh_of(device))
    with pytest.raises(ValueError, match="register a module that holds the whole unit"):
        register_fsdp(first)
