"""What the adapters of Megatron and DeepSpeed ask of `QuantizedGroup`, without those packages."""

import itertools
import warnings

import pytest
import torch
import torch.distributed as dist

import fp8comm
from fp8comm.exchange import consecutive
from fp8comm.parallel import Channel, GroupHooks
from tests.distributed import oracle, races
from tests.distributed.oracle import assert_same

pytestmark = [
    pytest.mark.ranks(2),
    pytest.mark.filterwarnings("ignore:.*is deprecated:FutureWarning"),
]
FORMAT, ELEMENTS = "int8_cubic", 1200
# Where each gradient begins in a bucket, and whether it is exact.
STARTS = {0: False, 250: True, 260: False, 1000: True, 1010: False}


def bucket(rank, device, group=None):
    """A bucket that lies 100 elements into its buffer. `group` is told of its gradients."""
    buffer = oracle.values(rank, (100 + ELEMENTS,)).to(device)
    if group:
        views = [(buffer[100 + at : 110 + at], is_exact) for at, is_exact in STARTS.items()]
        group._cut_at([(buffer[:100], True), *views])
    return buffer[100:]


def parts(start, end):
    """Each gradient's slice of the bucket between these two, and its format."""
    for first, last in itertools.pairwise([*STARTS, ELEMENTS]):
        if max(first, start) < min(last, end):
            yield slice(max(first, start), min(last, end)), "exact" if STARTS[first] else FORMAT


@pytest.mark.parametrize("operation", ["all_reduce", "reduce_scatter", "all_to_all"])
def test_no_block_spans_two_gradients(operation, rank, size, device):
    group = fp8comm.QuantizedGroup(**{operation: FORMAT}, min_bytes=0)
    x, inputs = bucket(rank, device, group), [bucket(peer, "cpu") for peer in range(size)]
    mine = list(parts(rank * ELEMENTS // size, (rank + 1) * ELEMENTS // size))
    if operation == "all_reduce":
        dist.all_reduce(out := x, group=group)
        expected = [oracle.reduced([y[at] for y in inputs], f) for at, f in parts(0, ELEMENTS)]
    elif operation == "reduce_scatter":
        dist.reduce_scatter_tensor(out := x.chunk(size)[rank], x, group=group)
        own, other = inputs[rank], inputs[1 - rank]
        expected = [(own[at].float() + oracle.decoded(other[at], f)).bfloat16() for at, f in mine]
    else:
        dist.all_to_all_single(out := torch.empty_like(x), x, group=group)
        expected = [oracle.decoded(y[at], f, y.dtype) for y in inputs for at, f in mine]
    assert_same(out, torch.cat(expected))


@pytest.mark.ranks(4)
def test_gradients_are_cut_across_nodes_too(rank, size, device):
    group = fp8comm.QuantizedGroup(reduce_scatter=FORMAT, min_bytes=0)
    group._nodes = consecutive(size, 2)
    x, inputs = bucket(rank, device, group), [bucket(peer, "cpu").float() for peer in range(size)]
    dist.reduce_scatter_tensor(out := x.chunk(size)[rank], x, group=group)
    near, far = (inputs[0] + inputs[1], inputs[2] + inputs[3])[:: 1 if rank < 2 else -1]
    mine = parts(rank * ELEMENTS // size, (rank + 1) * ELEMENTS // size)
    expected = [near[at] + oracle.decoded(far[at], fmt) for at, fmt in mine]
    assert_same(out, torch.cat(expected).bfloat16())


def warnings_of(step, steps):
    optimizer = torch.optim.SGD([torch.zeros(1)])
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(steps):
            step()
            optimizer.step()
    return [str(warning.message) for warning in caught if "fp8comm" in str(warning.message)]


def test_a_group_that_quantizes_nothing_warns_once(device):
    group, x = fp8comm.QuantizedGroup(all_reduce=FORMAT), torch.ones(1 << 15, device=device)

    def step():
        dist.all_to_all_single(torch.empty_like(x), x, group=group)
        dist.all_reduce(x[:1].clone(), group=group)

    assert warnings_of(step, 9) == []
    (warning,) = warnings_of(step, 12)
    assert "QuantizedGroup(all_reduce=int8_cubic, min_bytes=65536) has quantized nothing" in warning
    assert (
        "of torch.float32, up to 128.00 KiB; 10 × allreduce of torch.float32, up to 4 B" in warning
    )


@pytest.mark.unchecked
def test_without_an_optimizer_it_warns_after_many_calls(device):
    group, x = fp8comm.QuantizedGroup(all_reduce=FORMAT), torch.zeros(1, device=device)
    with pytest.warns(UserWarning, match="nothing in 1000 calls") as caught:
        for _ in range(1001):
            dist.all_reduce(x, group=group)
    assert len(caught) == 1


def test_a_group_that_works_or_has_no_format_is_silent(device):
    groups = fp8comm.QuantizedGroup(all_reduce=FORMAT), fp8comm.QuantizedGroup()
    for group in groups:
        dist.all_reduce(torch.ones(1 << 14, device=device), group=group)
    assert warnings_of(lambda: None, 12) == []


@pytest.mark.parametrize("operation", ["all_reduce", "reduce_scatter", "all_to_all", "all_gather"])
def test_auto_rehearses_each_operation_and_wraps_only_the_winner(operation, monkeypatch, device):
    races.script(monkeypatch, really_runs=True, replicas=races.LOSES)
    world, hooks = dist.group.WORLD, GroupHooks({"grads": "auto", "replicas": "auto"}, "call({})")
    fast = Channel("fast", "replicas", world, ("all_reduce",), [1 << 14], torch.float32)
    slow = fast._replace(name="slow", side="grads", operations=(operation, "all_reduce"))
    ours, stock = hooks._groups_for([slow, fast], [world], device, [])
    assert stock is world and 'call(grads="int8_cubic", replicas=None)' in str(hooks)
    assert hooks.choices() == {"grads": fp8comm.get_format(FORMAT), "replicas": None}

    x = oracle.values(0, (1 << 14,), torch.float32).to(device)
    with hooks.suspended():
        dist.all_reduce(exact := x.clone(), group=ours)
    with hooks.measuring():
        dist.all_reduce(lossy := x.clone(), group=ours)
    assert exact.equal(2 * x) and not lossy.equal(exact) and hooks.counters.calls == 1
    assert 0.005 < hooks.errors()["slow", "grads"] < 0.02
