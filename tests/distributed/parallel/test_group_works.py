"""A `QuantizedGroup`'s `Work` objects, its barrier and its end, beside those of a stock group."""

import datetime
import gc
import time
import weakref

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as funcol

import fp8comm
from fp8comm.runtime import communicator
from tests.distributed import oracle
from tests.distributed.oracle import assert_same

pytestmark = [
    pytest.mark.ranks(2, 3),
    pytest.mark.unchecked,
    pytest.mark.filterwarnings("ignore:.*is deprecated:FutureWarning"),
]
MOMENT = datetime.timedelta(milliseconds=50)


def exact(inner=None):
    operations = ("all_reduce", "reduce_scatter", "all_gather", "all_to_all")
    return fp8comm.QuantizedGroup(inner, **dict.fromkeys(operations, "exact"), min_bytes=16)


def coalesced(x, group, async_op):
    return group.allreduce_coalesced([x, x[0, :2].clone()], dist.AllreduceCoalescedOptions())


def like(x, count):
    return x.new_empty((count * len(x), *x.shape[1:]))


CALLS = {
    "all_reduce": dist.all_reduce,
    "coalesced": coalesced,
    "all_gather": lambda x, group, **options: dist.all_gather(
        [*like(x, group.size()).chunk(group.size())], x, group, **options
    ),
    "all_gather_into_tensor": lambda x, group, **options: dist.all_gather_into_tensor(
        like(x, group.size()), x, group, **options
    ),
    "all_to_all_single": lambda x, **options: dist.all_to_all_single(like(x, 1), x, **options),
    "barrier": lambda x, **options: dist.barrier(**options),
}


@pytest.mark.parametrize("call", CALLS)
def test_a_works_result_is_stocks(call, rank, device):
    results = []
    for group in (ours := exact(), dist.group.WORLD):
        x = oracle.values(rank, (6, 8), torch.float32).round().to(device)
        work = CALLS[call](x, group=group, async_op=True)
        assert work.wait() and work.is_success()
        results.append((work.result(), work.get_future().wait()))
    torch.testing.assert_close(*results, rtol=0, atol=0)
    assert ours.counters.calls == (call != "barrier")


@pytest.mark.parametrize("call", ["all_reduce", "coalesced"])
def test_a_wait_times_out_and_can_be_repeated(call, rank, size):
    ours, aside, x = exact(), dist.new_group(backend="gloo"), torch.ones(6, 8)
    if rank == 0:
        work = CALLS[call](x, group=ours, async_op=True)
        with pytest.raises(RuntimeError, match="timed out"):
            work.wait(MOMENT)
    dist.barrier(aside)
    if rank:
        work = CALLS[call](x, group=ours, async_op=True)
    assert work.wait(datetime.timedelta(minutes=1))
    assert_same(x, torch.full((6, 8), float(size)))


def late_sum(x, group):
    communicator(group).queue(x.device).start(lambda: time.sleep(0.2))
    return dist.all_reduce(x, group=group, async_op=True)


@pytest.mark.parametrize("waiter", ["graph", "caller"])
def test_a_graph_may_wait_for_an_eager_call(waiter, size):
    ours, x = exact(), torch.ones(64)
    registered = torch._C._distributed_c10d._get_work_registry_size
    before = registered()
    with funcol.allow_inflight_collective_as_graph_input_ctx():
        work = late_sum(x, ours)
        funcol.wait_tensor(x) if waiter == "graph" else work.wait()
    assert_same(x.clone(), torch.full((64,), float(size)))
    assert registered() == before


@pytest.mark.parametrize("async_op", [False, True], ids=["blocking", "async"])
def test_a_barrier_ends_after_the_earlier_calls(async_op, size):
    late_sum(x := torch.ones(64), ours := exact())
    work = dist.barrier(ours, async_op)
    if async_op:
        work.wait()
    assert_same(x.clone(), torch.full((64,), float(size)))


@pytest.mark.parametrize("order", [["inner"], ["ours", "inner"]], ids="-".join)
def test_destroying_the_inner_group_frees_both(order):
    groups = {"inner": dist.new_group()}
    groups["ours"] = exact(groups["inner"])
    dist.all_reduce(torch.ones(64), group=groups["ours"], async_op=True).wait()
    alive = weakref.WeakSet([*groups.values(), communicator(groups["inner"])])
    for name in order:
        dist.destroy_process_group(groups[name])
    groups.clear()
    gc.collect()
    assert not alive
