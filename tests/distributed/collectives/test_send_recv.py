import pytest
import torch

import fp8comm
from tests.distributed import oracle
from tests.distributed.oracle import DTYPES, FORMATS, assert_same_storage


@pytest.mark.parametrize("async_op", [False, True])
def test_a_ring_whose_ranks_differ_in_shape_format_and_dtype(async_op, rank, size, device, group):
    def of(peer, step):
        shape = [(3 + peer, 70), (), (0, 2), (1,) * 50][(peer + step) % 4]
        return oracle.values(peer, shape, DTYPES[peer % 3]), FORMATS[(peer + step) % len(FORMATS)]

    before, after = (rank - 1) % size, (rank + 1) % size
    for step, _ in enumerate(FORMATS):
        x, fmt = of(rank, step)
        found = fp8comm.send_recv(x.to(device), after, before, fmt, group=group, async_op=async_op)
        assert_same_storage(
            found.wait() if async_op else found, oracle.quantized(*of(before, step))
        )


def test_a_storage_goes_round_the_ring_unchanged(rank, size, device, group, small_chunks):
    held = original = oracle.quantized(oracle.values(rank, (130, 130)), "nvfp4").to(device)
    for _ in range(size):
        held = fp8comm.send_recv(held, (rank + 1) % size, (rank - 1) % size, group=group)
    assert_same_storage(held, original)


@pytest.mark.ranks(2, 3, 4)
def test_the_ends_of_a_chain_only_send_or_only_receive(rank, size, device, group):
    dst, src = rank + 1 if rank + 1 < size else None, rank - 1 if rank else None
    x = None if dst is None else oracle.values(rank, (4, 64)).to(device)
    found = fp8comm.send_recv(x, dst, src, "mxfp8", group=group)
    if src is None:
        assert found is None
    else:
        assert_same_storage(found, oracle.quantized(oracle.values(src, (4, 64)), "mxfp8"))


@pytest.mark.ranks(3)
def test_a_bad_tensor_raises_on_its_two_ends_and_the_ring_goes_on(rank, device, group):
    def step(x):
        return fp8comm.send_recv(x.to(device), (rank + 1) % 3, (rank - 1) % 3, "fp8", group=group)

    x = torch.full((64,), rank + 1)
    if rank == 2:
        oracle.assert_same(step(x.float()).dequantize(), torch.full((64,), 2.0))
    else:
        with pytest.raises(fp8comm.MismatchError, match=r"bad argument on rank 0.*int64"):
            step(x.float() if rank else x)
    oracle.assert_same(step(x * 2.0).dequantize(), torch.full((64,), 2.0 * ((rank - 1) % 3 + 1)))


@pytest.mark.ranks(2)
def test_its_peers_must_make_sense(rank):
    with pytest.raises(ValueError, match=f"dst is {rank}, this rank itself"):
        fp8comm.send_recv(torch.ones(4), rank, 1 - rank, "fp8")
    with pytest.raises(ValueError, match="both None"):
        fp8comm.send_recv(torch.ones(4), None, None, "fp8")
