"""The checker itself, on programs of a few lines: what hangs NCCL, and what it connects."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed import _functional_collectives as functional

from tests.cuda import checker
from tests.distributed.checked.helpers import finds, forked

pytestmark = pytest.mark.ranks(2, 3)


def batch(group, *messages):
    for work in dist.batch_isend_irecv([dist.P2POp(*each, group) for each in messages]):
        work.wait()


def test_a_ring_of_unbatched_sends_hangs(rank, size):
    with finds("hang"):
        dist.isend(torch.ones(2), (rank + 1) % size)
        dist.recv(torch.empty(2), (rank - 1) % size)


def test_a_ring_in_one_batch_arrives_and_connects_only_neighbours(rank, size, fresh_group):
    after, before, received = (rank + 1) % size, (rank - 1) % size, torch.empty(2)
    with checker.operations() as seen:
        mine = torch.full([2], float(rank))
        batch(fresh_group, (dist.isend, mine, after), (dist.irecv, received, before))
    assert received.tolist() == [before] * 2
    assert seen == [("batch", {after, before})]


def test_messages_pair_by_order_and_not_by_tag(rank):
    received = [torch.tensor([10]), torch.tensor([20])]
    for tag in range(2):
        if rank == 0:
            dist.send(received[tag], 1, tag=tag)
        elif rank == 1:
            dist.recv(received[1 - tag], 0, tag=1 - tag)
    assert [each.item() for each in received] == ([20, 10] if rank == 1 else [10, 20])


def test_collectives_in_different_orders_hang(rank):
    calls = [lambda x: dist.all_reduce(x, async_op=True), lambda x: dist.broadcast(x, 0)]
    with finds("hang"):
        for call in calls if rank else reversed(calls):
            call(torch.ones(2))


def test_groups_in_different_orders_hang(rank, fresh_group):
    with finds("hang"):
        for group in (None, fresh_group) if rank else (fresh_group, None):
            dist.all_reduce(torch.ones(2), group=group, async_op=True)


def test_a_collective_that_one_rank_leaves_out_hangs(rank):
    with finds("hang"):
        if rank:
            dist.all_reduce(torch.ones(2), async_op=True)


def test_unequal_sizes_hang(rank, size):
    with finds("hang"):
        dist.all_reduce(torch.ones(2 + rank))
    with finds("hang"):
        dist.all_to_all_single(torch.empty(size * (rank + 1)), torch.ones(size * (rank + 1)))


@pytest.mark.ranks(3)
@pytest.mark.parametrize("is_first", [False, True])
def test_a_groups_first_batch_needs_all_ranks(rank, fresh_group, is_first):
    with finds("hang", unless=not is_first):
        if not is_first:
            dist.barrier(fresh_group)
        if rank < 2:
            batch(fresh_group, (dist.irecv if rank else dist.isend, torch.ones(2), 1 - rank))


def test_a_batch_never_meets_an_unbatched_message(rank, fresh_group):
    dist.barrier(fresh_group)
    with finds("hang"):
        if rank == 0:
            batch(fresh_group, (dist.isend, torch.ones(2), 1))
        elif rank == 1:
            dist.recv(torch.ones(2), 0, fresh_group)
        # Only the pair sees the mismatch itself.
        dist.barrier(fresh_group)


def test_an_all_to_all_connects_the_peers_of_empty_splits_too(rank, size):
    splits = [int(peer == rank) for peer in range(size)]
    with checker.operations() as seen:
        dist.all_to_all_single(torch.empty(1), torch.ones(1), splits, splits)
    assert [each.peers for each in seen] == [set(range(size)) - {rank}]


@pytest.mark.parametrize("waits", [False, True])
def test_an_asynchronous_result_must_be_waited_for(size, waits):
    with finds("race", unless=waits):
        x = torch.ones(2)
        work = dist.all_reduce(x, async_op=True)
        if waits:
            work.wait()
        assert x.sum() == 2 * size


@pytest.mark.parametrize("waits", [False, True])
def test_a_functional_result_must_be_waited_for(size, waits):
    with finds("race", unless=waits):
        x = torch.ops._c10d_functional.all_reduce(torch.ones(2), "sum", dist.group.WORLD.group_name)
        assert (functional.wait_tensor(x) if waits else x).sum() == 2 * size
    functional.wait_tensor(x)


def test_a_collective_on_a_side_stream_queues_behind_the_callers():
    def read_on_a_side_stream():
        with torch.cuda.stream(torch.cuda.Stream()):
            dist.all_reduce(x := torch.ones(1))
            x.item()

    with checker.host_syncs() as syncs:
        read_on_a_side_stream()
        with torch.cuda.stream(forked()):
            dist.all_reduce(torch.ones(1))
        read_on_a_side_stream()
    assert [each.drains_caller for each in syncs] == [False, True]


def test_a_strided_tensor_is_refused():
    with finds("unsupported"):
        dist.all_reduce(torch.ones(4, 4)[:, 0])
