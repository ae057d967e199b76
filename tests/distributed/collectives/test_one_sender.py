import pytest
import torch
import torch.distributed as dist

import fp8comm
from tests.distributed import oracle
from tests.distributed.oracle import DTYPES, FORMATS, assert_same, assert_same_storage

every_format = pytest.mark.parametrize("fmt", FORMATS)
several_ranks = pytest.mark.ranks(2, 3, 4)


@every_format
@pytest.mark.parametrize("shape", [(5, 77), (), (0, 2)], ids=str)
def test_broadcast_receivers_need_to_know_nothing(fmt, shape, rank, size, device, group):
    src, x = size - 1, oracle.values(0, shape, torch.float16)
    if rank == src:
        received = fp8comm.broadcast(x.to(device, copy=True), src, fmt, group=group)
    else:
        received = fp8comm.broadcast(None, src, group=group)
    assert_same_storage(received, oracle.quantized(x, fmt))
    assert received.device == device


def test_broadcast_makes_all_copies_equal(rank, size, device, group, small_chunks):
    x = oracle.values(rank, (51, 260)).to(device)
    fp8comm.broadcast(x[:, ::2], 0, "nvfp4", group=group, async_op=True).wait()
    sent = oracle.values(0, (51, 260))[:, ::2]
    assert_same(x[:, ::2], oracle.decoded(sent, "nvfp4", torch.bfloat16))


def test_broadcast_of_a_storage(rank, device, group):
    sent, target = oracle.quantized(oracle.values(0, (4, 70)), "mxfp4"), torch.empty(4, 70)
    target = target.to(device)
    received = fp8comm.broadcast(sent.to(device) if rank == 0 else target, 0, group=group)
    assert_same_storage(received, sent)
    if rank:
        assert_same(target, sent.dequantize(torch.float32))


@several_ranks
@every_format
@pytest.mark.parametrize("shape", [(53, 130), (), (0, 2), (1,) * 50], ids=len)
def test_recv_rebuilds_shape_format_and_dtype(fmt, shape, rank, size, device, group, small_chunks):
    if rank:
        received = fp8comm.recv(rank - 1, group=group)
        sent = oracle.values(rank - 1, shape, DTYPES[(rank - 1) % 3])
        assert_same_storage(received, oracle.quantized(sent, fmt))
        assert received.device == device
    if rank < size - 1:
        x = oracle.values(rank, shape, DTYPES[rank % 3])
        fp8comm.send(x.to(device), rank + 1, fmt, group=group)


@several_ranks
@pytest.mark.unchecked
def test_a_ring_of_asynchronous_sends_arrives_in_order(rank, size):
    before, after = (rank - 1) % size, (rank + 1) % size
    options = {"group": dist.new_group(backend="gloo"), "async_op": True}
    receives = [fp8comm.recv(before, **options) for _ in range(3)]
    sends = [
        fp8comm.send(oracle.values(rank, (i + 1, 64), seed=i), after, "mxfp8", **options)
        for i in range(3)
    ]
    for i in (2, 0, 1):
        sent = oracle.values(before, (i + 1, 64), seed=i)
        assert_same_storage(receives[i].wait(), oracle.quantized(sent, "mxfp8"))
        assert sends[i].wait() is None


@pytest.mark.ranks(2)
def test_a_bad_send_raises_on_both_ends_and_the_next_one_works(rank, device, group):
    def transfer(x):
        return fp8comm.recv(0, group=group) if rank else fp8comm.send(x, 1, "fp8", group=group)

    with pytest.raises(fp8comm.MismatchError, match=r"send got a bad argument on rank 0.*int64"):
        transfer(torch.ones(4, dtype=torch.int64, device=device))
    received = transfer(torch.ones(64, device=device))
    if rank:
        assert_same(received.dequantize(), torch.ones(64))


@pytest.mark.ranks(2)
def test_a_peer_must_be_another_member(rank):
    with pytest.raises(ValueError, match="this rank itself"):
        fp8comm.send(torch.ones(4), rank, "fp8")
    with pytest.raises(ValueError, match="src must be the global rank of a member, but is 2"):
        fp8comm.recv(2)


@pytest.mark.ranks(2)
@pytest.mark.unchecked
def test_our_messages_do_not_meet_the_users_pending_receive(rank):
    theirs = torch.zeros(512, dtype=torch.uint8)
    if rank:
        pending = dist.irecv(theirs, 0)
        assert_same(fp8comm.recv(0).dequantize(), torch.ones(64))
        pending.wait()
        assert (theirs == 9).all()
    else:
        fp8comm.send(torch.ones(64), 1, "mxfp8")
        dist.send(theirs + 9, 1)
