"""NCCL finishes a group's calls in order, so a `QuantizedGroup` must too."""

import pytest
import torch
import torch.distributed as dist

import fp8comm
from tests.cuda import checker
from tests.distributed.checked.helpers import values

pytestmark = pytest.mark.ranks(2)


@pytest.mark.parametrize("async_op", [False, True])
@pytest.mark.parametrize("last", ["a loss", "barrier"])
def test_waiting_for_a_later_call_that_passes_through_is_enough(last, async_op):
    with checker.checking():
        group, x = fp8comm.QuantizedGroup(all_reduce="mxfp8", min_bytes=64), values()
        dist.all_reduce(x, group=group, async_op=True)
        if last == "barrier":
            work = dist.barrier(group, async_op)
        else:
            work = dist.all_reduce(torch.ones(()), group=group, async_op=async_op)
        if async_op:
            # DDP's `join` hands it to C++, which would not keep a `Work` of ours alive.
            assert not type(work).__module__.startswith("fp8comm")
            work.wait()
        x.sum()


@pytest.mark.parametrize("async_op", [False, True])
def test_a_quantized_call_may_read_what_an_earlier_one_that_passed_through_writes(async_op):
    with checker.checking():
        group, x = fp8comm.QuantizedGroup(all_reduce="mxfp8", min_bytes=64), values()
        first = dist.all_reduce(x, dist.ReduceOp.MAX, group, async_op=True)
        second = dist.all_reduce(x, group=group, async_op=async_op)
        if async_op:
            second.wait()
        x.sum()
        first.wait()
    assert group.counters.calls == 1


def test_a_call_that_torch_refuses_leaves_the_group_usable():
    group = fp8comm.QuantizedGroup(all_reduce="mxfp8", min_bytes=64)
    work = dist.all_reduce(values(), group=group, async_op=True)
    with pytest.raises(TypeError):
        group.allreduce([torch.ones(())], "no options")
    work.wait()
    dist.all_reduce(values(), group=group)
    assert group.counters.calls == 2
