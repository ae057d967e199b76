"""Ranks that disagree all raise the same error, lose nothing, and can go on."""

import re
from inspect import isfunction

import pytest
import torch
import torch.distributed as dist

import fp8comm
from fp8comm import _version, all_gather, all_reduce, all_to_all, broadcast, reduce_scatter
from tests.distributed import oracle
from tests.distributed.oracle import assert_same

E5M2 = fp8comm.get_format("mxfp8", element="e5m2")

# The others' call, the last rank's changes to it, and what the message must say.
DIFFERENCES = {
    "operation": (all_gather, {"call": reduce_scatter}, "operation.*all_gather.*reduce_scatter"),
    "plan": (all_reduce, {"call": fp8comm.AllGatherPlan}, "operation.*all_reduce.*all_gather"),
    "format": (all_gather, {"fmt": "nvfp4"}, "same format.*mxfp8.*nvfp4"),
    "format option": (reduce_scatter, {"fmt": E5M2}, "same format.*e5m2"),
    "dim": (all_gather, {"dim": -1}, "same dim.* 0 and .* 1"),
    "other dimension": (all_gather, {"x": lambda x: x[:, :48]}, r"shape.*\(8, 64\).*\(8, 48\)"),
    "dimensions": (all_gather, {"x": lambda x: x[None]}, r"shape.*\(8, 64\).*\(1, 8, 64\)"),
    "length": (reduce_scatter, {"x": lambda x: x[:7]}, r"shape.*\(8, 64\).*\(7, 64\)"),
    "flat shape": (all_reduce, {"x": lambda x: x.view(64, 8)}, r"shape.*\(64, 8\)"),
    "op": (reduce_scatter, {"op": "avg"}, "same op.*sum.*avg"),
    "shared scale": (all_gather, {"shared_scale": True}, "shared_scale.*False.*True"),
    "nodes": (all_reduce, {"ranks_per_node": 2}, "ranks_per_node.*None.*2"),
    "count": (all_gather, {"x": lambda x: [x] * 40}, "number of tensors.* 1 and .* 40"),
}
BAD_ARGUMENTS = {
    "integers": (all_gather, {"x": lambda x: x.int()}, "int32"),
    "float64": (reduce_scatter, {"x": lambda x: x.double()}, "float64"),
    "no tensor": (all_reduce, {"x": lambda x: "weights"}, "str"),
    "meta": (all_gather, {"x": lambda x: x.to("meta")}, "meta"),
    "sparse": (all_gather, {"x": lambda x: x.to_sparse()}, "sparse"),
    "empty list": (all_gather, {"x": lambda x: []}, "1 to 16384 tensors, but has 0"),
    "long list": (all_gather, {"x": lambda x: [x] * 16385}, "1 to 16384 tensors"),
    "unknown format": (all_gather, {"fmt": "mxfp6"}, "mxfp6"),
    "no format": (all_gather, {"fmt": None}, "needs a format"),
    "formats": (all_gather, {"fmt": ["fp8", "fp8"]}, "fmt has 2 entries for 1"),
    "other format": (all_gather, {"x": lambda x: fp8comm.quantize(x, "fp8")}, "already quantized"),
    "dim": (reduce_scatter, {"dim": 2}, r"dim 2 is out of range for shape \(8, 64\)"),
    "op": (reduce_scatter, {"op": dist.ReduceOp.MAX}, "op must be 'sum' or 'avg'.*max"),
    "op name": (all_reduce, {"op": "product"}, "product"),
    "out shape": (all_gather, {"out": lambda x: x[:3].clone()}, r"out must have shape.*\(3, 64\)"),
    "piece shape": (reduce_scatter, {"out": lambda x: x.clone()}, "out must have shape"),
    "out dtype": (reduce_scatter, {"out": lambda x: x.long()}, "out.*int64"),
    "out type": (all_gather, {"out": lambda x: "here"}, "out.*str"),
    "expanded": (all_reduce, {"x": lambda x: x[:1].expand(8, 64)}, "overlap|share"),
    "scale": (all_gather, {"scale": 0.5}, "only fp8 takes a scale"),
    "rounding": (all_reduce, {"rounding": "stochastic"}, "StochasticRounding"),
    "feedback": (reduce_scatter, {"error_feedback": True}, "must be an ErrorFeedback"),
    "nodes": (reduce_scatter, {"ranks_per_node": 0}, "positive integer"),
    "splits": (all_to_all, {"splits": [9]}, "add up to 8"),
}


def all_raise_the_same(attempt, pattern, device, group):
    rank, size = dist.get_rank(), dist.get_world_size()
    inputs = oracle.everyone(size, (8, 64))
    x = inputs[rank].to(device, copy=True)
    with pytest.raises(fp8comm.MismatchError, match=pattern) as raised:
        attempt(x)
    messages = [None] * size
    dist.all_gather_object(messages, str(raised.value))
    assert set(messages) == {str(raised.value)}
    assert re.search(rf"rank {size - 1}\b", str(raised.value))
    assert_same(x, inputs[rank])
    assert_same(all_gather(x, "fp8", group=group).dequantize(), oracle.gathered(inputs, "fp8"))


def run_case(case, device, group):
    usual, changes, pattern = case
    changes = dict(changes) if dist.get_rank() == dist.get_world_size() - 1 else {}
    call, fmt = changes.pop("call", usual), changes.pop("fmt", "mxfp8")

    def attempt(x):
        options = {name: each(x) if isfunction(each) else each for name, each in changes.items()}
        call(options.pop("x", x), fmt, group=group, **options)

    all_raise_the_same(attempt, pattern, device, group)


@pytest.mark.ranks(2, 3)
@pytest.mark.parametrize("name", DIFFERENCES)
def test_ranks_that_differ(name, device, group):
    run_case(DIFFERENCES[name], device, group)


@pytest.mark.ranks(2, 3)
@pytest.mark.parametrize("name", BAD_ARGUMENTS)
def test_one_rank_with_a_bad_argument(name, device, group):
    run_case(BAD_ARGUMENTS[name], device, group)


@pytest.mark.ranks(2, 3)
def test_ranks_with_different_versions(rank, size, device, group):
    def attempt(x):
        with pytest.MonkeyPatch.context() as patch:
            if rank == size - 1:
                patch.setattr(_version, "__version__", "99.0")
            all_gather(x, "mxfp8", group=group)

    all_raise_the_same(attempt, r"same version.*99\.0", device, group)


@pytest.mark.ranks(2, 3)
def test_a_bad_environment_variable_on_one_rank(rank, size, device, group):
    def attempt(x):
        with pytest.MonkeyPatch.context() as patch:
            if rank == size - 1:
                patch.setenv("FP8COMM_RANKS_PER_NODE", "eight")
            all_gather(x, "mxfp8", group=group)

    all_raise_the_same(attempt, "FP8COMM_RANKS_PER_NODE.*'eight'", device, group)


@pytest.mark.ranks(2, 3)
@pytest.mark.parametrize(
    ("last", "pattern"),
    [
        (lambda x: (x, 1, "fp8"), "same src"),
        (lambda x: (x, 9, "fp8"), "src must be the global rank"),
        (lambda x: (x, 0, "mxfp4"), "same format"),
        (lambda x: (x[:2], 0, "fp8"), "must have shape"),
    ],
    ids=["src", "no such src", "format", "shape"],
)
def test_broadcasts_that_differ(last, pattern, rank, size, device, group):
    def attempt(x):
        broadcast(*(last(x) if rank == size - 1 else (x, 0, "fp8")), group=group)

    all_raise_the_same(attempt, pattern, device, group)


@pytest.mark.ranks(2, 3)
def test_a_mismatch_leaves_calls_in_flight_whole(rank, size, device):
    inputs = oracle.everyone(size, (64, 64))
    handle = reduce_scatter(inputs[rank].to(device), "mxfp8", async_op=True)
    with pytest.raises(fp8comm.MismatchError):
        reduce_scatter(inputs[rank][rank:].to(device), "mxfp8", async_op=True)
    assert_same(handle.wait(), oracle.scattered(inputs, "mxfp8", rank))


@pytest.mark.ranks(1)
def test_a_lone_rank_gets_the_cause_too(device):
    with pytest.raises(ValueError, match="float64") as raised:
        all_gather(torch.ones(4, dtype=torch.float64, device=device), "fp8")
    assert "float64" in str(raised.value.__cause__)


def test_without_agreement_a_bad_argument_raises_at_once(rank, device):
    if rank == 0:
        with pytest.raises(ValueError, match="unknown format"):
            all_gather(torch.ones(4, device=device), "fp7", agree=False)
