import gc
import weakref

import pytest
import torch
import torch.distributed as dist

import fp8comm
from fp8comm.runtime import communicator
from tests.distributed import groups, oracle
from tests.distributed.oracle import assert_same


@pytest.mark.ranks(4)
def test_ranks_1_and_3_while_the_others_do_something_else(rank, device):
    even, odd = dist.new_group([0, 2]), dist.new_group([1, 3])
    if rank % 2 == 0:
        x = torch.tensor([rank + 1.0], device=device)
        dist.all_reduce(x, group=even)
        assert x == 4
        with pytest.raises(ValueError, match=f"rank {rank} is not a member"):
            fp8comm.all_gather(x, "fp8", group=odd)
        return
    inputs, seat = [oracle.values(r, (5, 64)) for r in (1, 3)], rank // 2
    x = inputs[seat].to(device)
    shared = fp8comm.all_gather(x, "nvfp4", shared_scale=True, group=odd)
    oracle.assert_same_storage(shared.merge(), oracle.quantized(torch.cat(inputs), "nvfp4"))
    assert_same(fp8comm.reduce_scatter(x, "fp8", group=odd), oracle.scattered(inputs, "fp8", seat))
    assert_same(fp8comm.all_reduce(x.clone(), "fp8", group=odd), oracle.reduced(inputs, "fp8"))
    from_three = oracle.decoded(inputs[1], "fp8", torch.bfloat16)
    assert_same(fp8comm.broadcast(x.clone(), 3, "fp8", group=odd).dequantize(), from_three)
    if rank == 3:
        fp8comm.send(x, 1, "fp8", group=odd)
    else:
        assert_same(fp8comm.recv(3, group=odd).dequantize(), from_three)
    with pytest.raises(fp8comm.MismatchError, match="rank 1 has 0 and rank 3 has 1"):
        fp8comm.all_gather(x, "fp8", dim=seat, group=odd)


@pytest.mark.ranks(2)
def test_a_destroyed_group_is_not_kept_alive():
    group = dist.new_group(backend="gloo")
    plan = fp8comm.AllReducePlan(torch.ones(512), "mxfp8", group=group)
    fp8comm.all_reduce(torch.ones(512), "mxfp8", group=group, async_op=True).wait()
    state = weakref.ref(communicator(group))
    dist.destroy_process_group(group)
    del group
    with pytest.raises(RuntimeError, match="has been destroyed"):
        plan(torch.ones(512))
    del plan
    gc.collect()
    assert state() is None


@pytest.mark.ranks(1)
def test_a_group_must_be_a_group():
    with pytest.raises(TypeError, match="group must be a ProcessGroup or None, but is list"):
        fp8comm.all_gather(torch.ones(4), "fp8", group=[0])


@pytest.mark.ranks(2, 3)
def test_a_group_built_by_hand_outside_the_world(rank, size):
    seat = size - 1 - rank
    group, inputs = groups.by_hand(seat, size), oracle.everyone(size, (6, 64))
    x, options = inputs[seat], {"fmt": "mxfp8", "group": group}
    gathered = oracle.gathered(inputs, "mxfp8")
    assert_same(fp8comm.all_gather(x, **options).dequantize(), gathered)
    assert_same(fp8comm.functional.all_gather(x, **options), gathered)
    assert_same(fp8comm.all_reduce(x.clone(), **options), oracle.reduced(inputs, "mxfp8"))
    assert_same(fp8comm.broadcast(x.clone(), 0, **options).dequantize(), gathered[:6])
    groups.set_up(group, torch.device("cpu"), "0", prefers_collectives=True)
    eye = torch.eye(64, dtype=x.dtype)
    assert_same(fp8comm.all_gather_matmul(x, eye, **options), gathered)
    before = (seat - 1) % size
    received = fp8comm.send_recv(x, (seat + 1) % size, before, **options)
    assert_same(received.dequantize(), gathered.chunk(size)[before])
