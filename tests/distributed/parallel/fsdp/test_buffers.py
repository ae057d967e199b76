"""FSDP's flat buffers are never made, and the values are those that they would give."""

import gc
import time
import warnings
import weakref
from functools import partial

import pytest
import torch
from torch import nn
from torch.distributed.fsdp._fully_shard import _fsdp_collectives
from torch.utils.flop_counter import FlopCounterMode

import fp8comm
from fp8comm._torch_private.fsdp import FSDPUnit, shares_memory
from fp8comm.exchange import columns
from fp8comm.parallel.fsdp import buffers
from fp8comm.parallel.fsdp.background import SumBuffer
from fp8comm.parallel.fsdp.collective import UnitCollective
from fp8comm.parallel.fsdp.gather import AllGather
from fp8comm.parallel.fsdp.reduce import ReduceScatter
from fp8comm.runtime import communicator
from fp8comm.transport import GlooTransport
from tests.distributed.parallel.fsdp import models
from tests.distributed.parallel.fsdp import test_against_stock as stock
from tests.distributed.parallel.fsdp.models import Language
from tests.distributed.parallel.fsdp.test_against_stock import FSDP, Case, policy

pytestmark = pytest.mark.ranks(3)
COPIES = {"aten::_chunk_cat", "aten::split_with_sizes_copy"}
NAMES = (
    "convolutions",
    "uneven and empty shards",
    "compiled blocks",
    "mixed dtypes",
    "float16",
    "bfloat16 summed in float32",
    "frozen and sometimes unused",
    "resharded to 2",
    "Shard(1)",
    "CPU offload",
)
WIDENED = policy(torch.bfloat16, torch.float32)


class Oddities(models.Block):
    """Has a parameter without elements, and a gradient that is not contiguous."""

    def __init__(self):
        super().__init__()
        self.nothing = nn.Parameter(torch.empty(4, 0), requires_grad=False)
        self.turned = nn.Parameter(torch.randn(models.WIDTH, models.WIDTH) / 16)

    def forward(self, x):
        self.turned.register_post_accumulate_grad_hook(turn)
        return super().forward(x @ self.turned + self.nothing.sum())


def turn(parameter):
    parameter.grad = parameter.grad.t().contiguous().t()


CASES = {name: FSDP[name] for name in NAMES} | {
    "float32 summed in bfloat16": Case(options=policy(torch.float32, torch.bfloat16)),
    "widened and accumulated": Case(
        options=WIDENED, microbatches=2, around_microbatch=stock.fsdp_no_sync
    ),
    "empty and strided": Case(partial(Language, Oddities)),
    "float16 divided first": Case(options=policy(torch.float16), ranks=(4,)),
}


def register(model, fmt="nvfp4"):
    rounding = fp8comm.StochasticRounding(7)
    options = {
        "error_feedback": True,
        "ranks_per_node": 2 if torch.distributed.get_world_size() == 4 else None,
    }
    return fp8comm.register_fsdp(model, grads=fmt, rounding=rounding, **options)


def outcome(case, device, fmt="nvfp4"):
    steps, hooks = stock.run(case, device, partial(register, fmt=fmt))
    (state,) = hooks.state_dict().values()
    return steps, state["residuals"], hooks.counters.bytes_sent


def through_flat_buffers(case, device, monkeypatch, fmt="nvfp4"):
    with monkeypatch.context() as patch:
        for kind in (AllGather, ReduceScatter):
            patch.setattr(kind, "allocate", UnitCollective.allocate)
        return outcome(case, device, fmt)


def forbid_flat_buffers(monkeypatch):
    for kind in (buffers.GatherBuffer, buffers.ScatterBuffer):
        monkeypatch.setattr(kind, "real", None)


@stock.cases(CASES)
def test_values_and_residuals_are_those_of_flat_buffers(case, device, monkeypatch):
    expected = through_flat_buffers(case, device, monkeypatch)
    forbid_flat_buffers(monkeypatch)
    models.assert_same(outcome(case, device), expected)


@pytest.mark.ranks(4)
def test_so_they_are_on_two_nodes_though_gradients_travel_unwidened_there(device, monkeypatch):
    case = Case(options=WIDENED)
    *values, widened_bytes = expected = through_flat_buffers(case, device, monkeypatch)
    forbid_flat_buffers(monkeypatch)
    *found, nbytes = outcome(case, device)
    models.assert_same(found, values)
    assert nbytes < widened_bytes
    # After accumulation they travel widened, as they do from a flat buffer.
    always = property(lambda unit: True, lambda unit, value: None)
    monkeypatch.setattr(FSDPUnit, "has_accumulated", always, raising=False)
    models.assert_same(outcome(case, device), expected)


def test_so_they_are_where_a_large_group_pads_whole_gradients(device, monkeypatch):
    case = CASES["uneven and empty shards"]
    expected = through_flat_buffers(case, device, monkeypatch)
    monkeypatch.setattr(columns, "_MAX_ROWS_WITH_TAILS", 2)
    monkeypatch.setattr(communicator(None), "cache", type(communicator(None).cache)())
    models.assert_same(outcome(case, device), expected)


@pytest.mark.parametrize("fmt", ["mxfp8", "fp8", "fp8_tile"])
def test_so_they_are_in_chunks(fmt, device, monkeypatch):
    monkeypatch.setattr(GlooTransport, "chunk_bytes", 2048)
    case = Case(partial(Language, depth=1), WIDENED)
    expected = through_flat_buffers(case, device, monkeypatch, fmt)
    models.assert_same(outcome(case, device, fmt), expected)


@pytest.mark.ranks(2)
def test_the_profiler_shows_neither_copy(device):
    model, hooks = models.hooked("fsdp", Language(), device, WIDENED)

    def operators():
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            models.loss_of(model, device).backward()
        return {event.name for event in profile.events()}

    assert not COPIES & operators()
    with hooks.suspended():
        assert "aten::split_with_sizes_copy" in (seen := operators())
    assert any("chunk_cat" in name for name in seen)


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    "watcher",
    [
        partial(FlopCounterMode, display=False),
        partial(torch.profiler.profile, record_shapes=True, profile_memory=True),
        partial(torch.autograd.set_detect_anomaly, True),
        partial(torch.device, "cpu"),
    ],
    ids=["dispatch mode", "profiler", "anomalies", "function mode"],
)
def test_tools_that_watch_operators_change_nothing(watcher, device, monkeypatch):
    case = Case(partial(Language, depth=1), WIDENED, steps=1)
    expected = outcome(case, device)
    forbid_flat_buffers(monkeypatch)
    with watcher():
        models.assert_same(outcome(case, device), expected)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_an_evaluation_after_an_early_unshard_needs_no_buffer(mode, device, monkeypatch):
    forbid_flat_buffers(monkeypatch)
    model, _ = models.hooked("fsdp", Language(), device, {"reshard_after_forward": True})
    expected = models.loss_of(model, device).item()
    model.unshard(async_op=True)
    with mode():
        assert models.loss_of(model, device).item() == expected


@pytest.mark.ranks(2)
def test_dividing_leaves_the_gradients_alone(device):
    """They may share memory with each other, as here."""

    class Twins(models.Probe):
        def forward(self, factor):
            return ((self.a.view(-1) + self.b.view(-1)) * factor).sum()

    model = Twins(a=(8, 64), b=(8, 64))
    model, _ = models.hooked("fsdp", model, device, policy(torch.float16), grads="exact")
    model.set_gradient_divide_factor(16.0)
    model(torch.full((512,), 8.0, device=device)).backward()
    models.assert_same(models.take_gradients(model), dict.fromkeys("ab", torch.ones(8, 64)))


class DoublesItsGradientInPlace(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, gradient):
        return gradient.mul_(2)


@pytest.mark.ranks(2)
def test_a_gradient_that_views_an_activations_is_summed_before_that_changes(rank, device):
    class Positions(models.Probe):
        def forward(self, x):
            return x + self.table[None]

    model, _ = models.hooked("fsdp", Positions(table=(8, 64)), device, grads="exact")
    x = DoublesItsGradientInPlace.apply(torch.ones(1, 8, 64, device=device, requires_grad=True))
    loss = (model(x) * 3).sum()
    time.sleep(0.1 * rank)  # So that rank 0 goes on before it has read its own part.
    loss.backward()
    models.assert_same(models.take_gradients(model), {"table": torch.full((8, 64), 3.0)})


@pytest.mark.ranks(2)
@pytest.mark.unchecked
@pytest.mark.parametrize("name", ["convolutions", "compiled blocks", "bfloat16 summed in float32"])
def test_usual_gradients_are_not_copied(name, device, monkeypatch):
    found = []
    monkeypatch.setattr(buffers, "shares_memory", lambda x: found.append(shares_memory(x)) or False)
    outcome(CASES[name], device)
    assert set(found) == {False}


def read(buffer):
    buffer.sum()


def intrude(monkeypatch, owner, name, argument, is_before):
    original = getattr(owner, name)

    def call(*args, **kwargs):
        if is_before:
            read(argument(*args, **kwargs))
        result = original(*args, **kwargs)
        if not is_before:
            read(result if argument is None else argument(*args, **kwargs))
        return result

    monkeypatch.setattr(owner, name, call)


@pytest.mark.parametrize(
    "use",
    [
        (AllGather, "allocate", None, False),
        (AllGather, "__call__", lambda self, input_tensor, **_: input_tensor, True),
        (AllGather, "__call__", lambda self, output_tensor, **_: output_tensor, False),
        (ReduceScatter, "allocate", None, False),
        (_fsdp_collectives, "foreach_reduce_scatter_copy_in", lambda _, flat, size: flat, False),
        (ReduceScatter, "__call__", lambda self, input_tensor, **_: input_tensor, True),
    ],
    ids=["empty", "shards", "gathered", "no gradients", "gradients", "divided gradients"],
)
def test_an_unknown_use_gets_the_right_values_and_one_warning(use, device, monkeypatch):
    options = {"group": torch.distributed.new_group(), **policy(torch.float16)}
    case = Case(
        partial(Language, depth=1),
        options,
        configure=lambda model, _: model.set_gradient_divide_factor(12.0),
    )
    expected = outcome(case, device)
    intrude(monkeypatch, *use)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        found = outcome(case, device)
    models.assert_same(found, expected)
    assert sum("does not know (aten::sum)" in str(each.message) for each in caught) == 1


@pytest.mark.ranks(2)
def test_a_prefetch_that_is_never_used_is_dropped(device):
    results = []
    for prefetches in (False, True):
        model = models.seeded(Language)
        model, _ = models.hooked("fsdp", model, device, {"reshard_after_forward": True})
        if prefetches:  # By then, the last block's backward pass is over.
            model.blocks[0].set_modules_to_backward_prefetch([model.blocks[1]])
        results.append([models.backward(model, device, step) for step in range(2)])
    models.assert_same(*results)


@pytest.mark.ranks(2)
def test_no_buffer_outlives_a_step_or_waits_for_the_collector(device, monkeypatch):
    made, stock_init = [], buffers.Buffer.__init__

    def init(self, *args):
        stock_init(self, *args)
        made.append((type(self), weakref.ref(self)))

    monkeypatch.setattr(buffers.Buffer, "__init__", init)
    model, hooks = models.hooked("fsdp", Language(), device)
    gc.disable()
    try:
        models.loss_of(model, device).backward()
        assert [buffer() for _, buffer in made] == [None] * len(made)
        assert sum(kind is not SumBuffer for kind, _ in made) == hooks.counters.calls
    finally:
        gc.enable()
