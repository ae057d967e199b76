"""The same model, data and settings with and without the hooks."""

import contextlib
import dataclasses
from collections.abc import Callable
from functools import partial

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.fsdp import CPUOffloadPolicy, FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Shard, distribute_tensor

import fp8comm
from tests.distributed import oracle
from tests.distributed.parallel.fsdp import models
from tests.distributed.parallel.fsdp.models import Language, Stack

# e4m3 is off by 2.7% in the mean; an all-reduce quantizes twice.
FSDP_ERROR = 0.04
DDP_ERROR = 0.055
BY_COLUMNS = {"shard_placement_fn": lambda parameter: Shard(parameter.dim() - 1)}


def convolutions():
    first, second = nn.Conv2d(8, 22, 3), nn.Conv2d(22, 10, 5, groups=2)
    return Stack((2, 8, 12, 12), first, nn.GroupNorm(2, 22), nn.GELU(), second)


def uneven():
    return Stack((8, 1024), nn.Linear(1024, 4096), nn.Linear(4096, 2), nn.Linear(2, 1))


def two_layers():
    return Stack((8, 128), nn.Linear(128, 256), nn.GELU(), nn.Linear(256, 30))


def checkpointed():
    return Language(lambda: checkpoint_wrapper(models.Block()))


def compiled(backend):
    model = Language()
    for block in model.blocks:
        block.compile(backend=backend)
    return model


def policy(param_dtype, reduce_dtype=None):
    return {"mp_policy": MixedPrecisionPolicy(param_dtype, reduce_dtype)}


def units(model):
    return [module for module in model.modules() if isinstance(module, FSDPModule)]


def divide_by_five(model, hooked, force_sum=False):
    for unit in units(model):
        unit.set_gradient_divide_factor(5.0)
        # gloo has no PREMUL_SUM, so stock FSDP must sum and then divide.
        unit.set_force_sum_reduction_for_comms(force_sum or not hooked)


def prefetch(model, hooked):
    model.set_modules_to_forward_prefetch(list(model.blocks))
    model.blocks[1].set_modules_to_backward_prefetch([model.blocks[0]])


def fsdp_no_sync(model, last):
    model.set_requires_gradient_sync(last)
    return contextlib.nullcontext()


def hsdp_no_all_reduce(model, last):
    model.set_requires_all_reduce(last)
    return contextlib.nullcontext()


def ddp_no_sync(model, last):
    return contextlib.nullcontext() if last else model.no_sync()


@dataclasses.dataclass
class Case:
    build: Callable = Language
    options: dict = dataclasses.field(default_factory=dict)
    dtype: torch.dtype = torch.float32
    """The coarsest that the gradients pass through."""
    ranks: tuple = (3,)
    steps: int = 2
    microbatches: int = 1
    around_microbatch: Callable = lambda model, last: contextlib.nullcontext()
    configure: Callable = lambda model, hooked: None
    wrap: Callable = models.shard
    on_meta: bool = False
    slow: bool = False


def shard_blocks_together(model, device):
    fully_shard(list(model.blocks), mesh=models.mesh_of(device))
    return fully_shard(model, mesh=models.mesh_of(device))


BOTH = {
    "convolutions": Case(convolutions),
    "tied weights": Case(partial(Language, tied=True)),
    "uneven and empty shards": Case(uneven, steps=1),
    "accumulation with sync": Case(microbatches=3, steps=1),
    "activation checkpointing": Case(checkpointed),
    "compiled blocks": Case(partial(compiled, "aot_eager"), ranks=(2,)),
    "blocks compiled by inductor": Case(partial(compiled, "inductor"), ranks=(2,), slow=True),
}
FSDP = BOTH | {
    "mixed dtypes": Case(partial(Language, models.Mixture)),
    "meta-device init": Case(on_meta=True),
    "float32": Case(options=policy(torch.float32), ranks=(2, 3, 4)),
    "bfloat16": Case(options=policy(torch.bfloat16), dtype=torch.bfloat16),
    "float16": Case(options=policy(torch.float16), dtype=torch.float16),
    "bfloat16 summed in float32": Case(options=policy(torch.bfloat16, torch.float32)),
    "frozen and sometimes unused": Case(partial(Language, models.Sometimes), steps=3),
    "accumulation without sync": Case(microbatches=3, around_microbatch=fsdp_no_sync),
    "resharded": Case(options={"reshard_after_forward": True}),
    "not resharded": Case(options={"reshard_after_forward": False}),
    "resharded to 2": Case(options={"reshard_after_forward": 2}, ranks=(4,)),
    "Shard(1)": Case(two_layers, BY_COLUMNS, ranks=(2, 4)),
    "divide factor": Case(configure=divide_by_five),
    "divide factor after a sum": Case(configure=partial(divide_by_five, force_sum=True)),
    "HSDP": Case(options={"replicas": 2}, ranks=(4,)),
    "HSDP accumulation": Case(
        options={"replicas": 2}, ranks=(4,), microbatches=2, around_microbatch=hsdp_no_all_reduce
    ),
    "explicit prefetch": Case(configure=prefetch),
    "several modules in a unit": Case(wrap=shard_blocks_together),
    "CPU offload": Case(options={"offload_policy": CPUOffloadPolicy(pin_memory=False)}),
}
if models.MIXES_MESHES:
    FSDP["two meshes"] = Case(wrap=models.shard_on_two_meshes, ranks=(4,), microbatches=2, steps=1)
if torch.__version__ >= "2.16":
    FSDP["uneven Shard(1)"] = Case(two_layers, BY_COLUMNS | policy(torch.bfloat16), torch.bfloat16)
DDP = {
    name: dataclasses.replace(case, wrap=models.replicate)
    for name, case in {
        **BOTH,
        "float32": Case(options={"bucket_cap_mb": 0.06}, ranks=(2, 3, 4), steps=3),
        "mixed dtypes": Case(partial(Language, models.HalfAndHalf), dtype=torch.bfloat16),
        "bfloat16": Case(lambda: Language().bfloat16(), dtype=torch.bfloat16),
        "float16": Case(lambda: Language().half(), dtype=torch.float16),
        "channels last": Case(lambda: convolutions().to(memory_format=torch.channels_last)),
        "frozen and sometimes unused": Case(
            partial(Language, models.Sometimes), {"find_unused_parameters": True}, steps=3
        ),
        "accumulation without sync": Case(microbatches=3, around_microbatch=ddp_no_sync),
        "gradients as bucket views": Case(options={"gradient_as_bucket_view": True}, steps=3),
        "static graph": Case(options={"static_graph": True}, steps=3),
    }.items()
}


def cases(table):
    return pytest.mark.parametrize(
        "case",
        [
            pytest.param(
                case,
                id=name,
                marks=[pytest.mark.ranks(*case.ranks), *[pytest.mark.slow] * case.slow],
            )
            for name, case in table.items()
        ],
    )


def run(case, device, register=None, before_wrapping=lambda model: None):
    """Each step's loss and gradients, and the hooks."""
    source = models.seeded(case.build)
    before_wrapping(source)
    with torch.device("meta") if case.on_meta else contextlib.nullcontext():
        model = case.wrap(case.build() if case.on_meta else source, device, **case.options)
    hooks = register(model) if register else None
    case.configure(model, hooks is not None)
    if case.on_meta:
        model.to_empty(device=device)
        for parameter, value in zip(model.parameters(), source.parameters(), strict=True):
            spread = distribute_tensor(value.detach(), parameter.device_mesh, parameter.placements)
            parameter.detach().copy_(spread)
    steps = []
    for step in range(case.steps):
        for microbatch in range(case.microbatches):
            with case.around_microbatch(model, microbatch == case.microbatches - 1):
                loss = models.loss_of(model, device, 10 * step + microbatch)
                loss.backward()
        steps.append((loss.item(), models.take_gradients(model)))
    return steps, hooks


def assert_close(case, actual, expected, quantized=(), error=0):
    rounding = 2 * torch.finfo(case.dtype).eps
    for (loss, gradients), (stock_loss, stock_gradients) in zip(actual, expected, strict=True):
        assert loss == stock_loss
        assert gradients.keys() == stock_gradients.keys()
        for name, stock in stock_gradients.items():
            assert gradients[name].dtype == stock.dtype
            found = oracle.relative_error(gradients[name], stock)
            assert 1e-3 < found < error if name in quantized else found < rounding, (name, found)


def lossy(hooks, side):
    names = {name for name, fmt in models.formats(hooks, side).items() if fmt == "mxfp8"}
    assert names
    return names


@cases(FSDP)
@pytest.mark.unchecked
def test_fsdp_with_exact_equals_stock(case, device):
    register = partial(fp8comm.register_fsdp, weights="exact", grads="exact")
    actual, hooks = run(case, device, register)
    assert hooks.counters.calls >= 2 * case.steps
    assert_close(case, actual, run(case, device)[0])


@cases(FSDP)
def test_fsdp_quantized_equals_stock_on_rounded_weights_within_the_error(case, device):
    actual, hooks = run(case, device, fp8comm.register_fsdp)
    quantized_weights = lossy(hooks, "weights")
    dtype = case.options.get("mp_policy", MixedPrecisionPolicy()).param_dtype

    def round_weights(model):
        for name, parameter in model.named_parameters():
            if name.replace("_checkpoint_wrapped_module.", "") in quantized_weights:
                matrix = parameter.detach().to(dtype).flatten(1)
                parameter.detach().copy_(oracle.decoded(matrix, "mxfp8").view_as(parameter))

    expected, _ = run(case, device, before_wrapping=round_weights)
    assert_close(case, actual, expected, lossy(hooks, "grads"), FSDP_ERROR)


@cases(DDP)
@pytest.mark.unchecked
def test_ddp_with_exact_equals_stock(case, device):
    actual, hooks = run(case, device, partial(fp8comm.register_ddp, grads="exact"))
    assert hooks.counters.calls >= case.steps
    assert_close(case, actual, run(case, device)[0])


@cases(DDP)
def test_ddp_quantized_equals_stock_within_the_error(case, device):
    actual, hooks = run(case, device, fp8comm.register_ddp)
    assert_close(case, actual, run(case, device)[0], lossy(hooks, "grads"), DDP_ERROR)
