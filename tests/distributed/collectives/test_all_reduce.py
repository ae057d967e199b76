import pytest
import torch

import fp8comm
from tests.distributed import oracle
from tests.distributed.oracle import DTYPES, FORMATS, assert_same


@pytest.mark.parametrize("fmt", FORMATS)
@pytest.mark.parametrize("shape", [(7, 201), (35,), (2,), (), (0, 3)], ids=str)
def test_every_rank_gets_the_same_bits_in_place(fmt, shape, rank, size, device, group):
    inputs = oracle.everyone(size, shape)
    x = inputs[rank].to(device, copy=True)
    assert fp8comm.all_reduce(x, fmt, op="avg", group=group) is x
    assert_same(x, oracle.reduced(inputs, fmt, "avg"))


@pytest.mark.parametrize("fmt", FORMATS)
def test_pipelining_changes_no_bit(fmt, rank, size, device, small_chunks):
    inputs = oracle.everyone(size, (50003,))
    x = fp8comm.all_reduce(inputs[rank].to(device, copy=True), fmt, async_op=True).wait()
    assert_same(x, oracle.reduced(inputs, fmt))
    if fmt != "fp8_row":  # Each flat piece is one block, which cannot be cut.
        small_chunks()


def test_each_rank_keeps_its_dtype(rank, size, device, group):
    inputs = [oracle.values(r, (300,), DTYPES[r % 3]) for r in range(size)]
    x = fp8comm.all_reduce(inputs[rank].to(device, copy=True), "mxfp8", group=group)
    assert_same(x, oracle.reduced(inputs, "mxfp8", dtype=inputs[rank].dtype))


def test_a_strided_view_is_reduced_and_its_gaps_are_kept(rank, size, device, group):
    inputs = oracle.everyone(size, (6, 100))
    x = inputs[rank].to(device, copy=True)
    fp8comm.all_reduce(x[:, ::2], "fp8_block", group=group)
    assert_same(x[:, ::2], oracle.reduced([each[:, ::2] for each in inputs], "fp8_block"))
    assert_same(x[:, 1::2], inputs[rank][:, 1::2])


def test_a_list(rank, size, device, group):
    formats, shapes = ["mxfp8", "exact", "nvfp4", "mxfp8"], [(3, 33), (5,), (100,), (1,)]
    inputs = [oracle.everyone(size, shape, DTYPES[i % 3], i) for i, shape in enumerate(shapes)]
    mine = [each[rank].to(device, copy=True) for each in inputs]
    fp8comm.all_reduce(mine, formats, group=group)
    for x, each, fmt in zip(mine, inputs, formats, strict=True):
        assert_same(x, oracle.reduced(each, fmt))


@pytest.mark.parametrize("fmt", FORMATS)
def test_inf_on_one_rank_reaches_all(fmt, rank, size, device):
    x = oracle.values(rank, (500,)).to(device)
    if rank == size - 1:
        x[3] = float("inf")
    assert not fp8comm.all_reduce(x, fmt)[3].isfinite()


def test_autograd_notices_that_a_saved_tensor_was_overwritten(device):
    weight, x = torch.ones(64, device=device, requires_grad=True), torch.ones(64, device=device)
    loss = (weight * x).sum()
    fp8comm.all_reduce(x, "mxfp8")
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
