import pytest
import torch
import torch.distributed as dist

import fp8comm
from tests.distributed import oracle
from tests.distributed.oracle import assert_same


def test_a_handle_gives_a_work_whose_future_holds_what_was_written(rank, size, device, group):
    inputs = oracle.everyone(size, (6, 64))
    x = inputs[rank].to(device, copy=True)
    work = fp8comm.all_reduce(x, "mxfp8", group=group, async_op=True).work()
    assert isinstance(work, dist.Work)
    doubled = work.get_future().then(lambda future: future.value()[0] * 2)
    assert_same(doubled.wait(), oracle.reduced(inputs, "mxfp8") * 2)
    assert work.wait() is True
    assert_same(x, oracle.reduced(inputs, "mxfp8"))


@pytest.mark.ranks(2)
@pytest.mark.unchecked
def test_a_work_is_not_complete_before_the_peer_has_come(rank):
    plan = fp8comm.AllGatherPlan(x := torch.ones(64), "mxfp8", group=dist.new_group(backend="gloo"))
    if rank == 0:
        work = plan(x, async_op=True).work()
        assert not work.is_completed()
    dist.barrier()
    if rank == 1:
        work = plan(x, async_op=True).work()
    work.wait()
    assert work.is_completed()


@pytest.mark.ranks(2)
@pytest.mark.unchecked  # Its ranks order the barrier and the plan differently, as only gloo allows.
def test_a_futures_callback_may_make_a_blocking_call(rank):
    plan = fp8comm.AllReducePlan(x := torch.ones(64), "mxfp8", group=dist.new_group(backend="gloo"))
    if rank == 1:
        dist.barrier()  # So that rank 0's callback is in place before its job ends.
    done = plan(x, async_op=True).work().get_future().then(lambda future: plan(future.value()[0]))
    if rank == 0:
        dist.barrier()
    assert_same(done.wait(), torch.full((64,), 4.0))
