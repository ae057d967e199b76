import pytest
import torch

import fp8comm
from tests.distributed import oracle
from tests.distributed.oracle import DTYPES, FORMATS, assert_same, assert_same_storage


def splits_of(rank, size):
    return [(3 * rank + 5 * peer) % 7 for peer in range(size)]


@pytest.mark.parametrize("fmt", FORMATS)
@pytest.mark.parametrize("dim", [0, -1])
def test_uneven_splits_need_no_receive_sizes(fmt, dim, rank, size, device, group):
    inputs = [oracle.values(r, (sum(splits_of(r, size)), 45), DTYPES[r % 3]) for r in range(size)]
    inputs = [x.movedim(0, dim) for x in inputs]
    incoming = [x.split(splits_of(r, size), dim)[rank] for r, x in enumerate(inputs)]
    expected = oracle.gathered(incoming, fmt, dim)
    out, x = torch.empty_like(expected, device=device), inputs[rank].to(device)
    g = fp8comm.all_to_all(x, fmt, splits=splits_of(rank, size), dim=dim, out=out, group=group)
    assert_same(out, expected)
    for shard, piece in zip(g.shards, incoming, strict=True):
        assert_same_storage(shard, oracle.quantized(piece, fmt))


@pytest.mark.parametrize("agree", [True, False])
def test_default_splits_in_place(agree, rank, size, device, group, small_chunks):
    inputs = oracle.everyone(size, (47 * size, 200))
    x = inputs[rank].to(device, copy=True)
    fp8comm.all_to_all(x, "nvfp4", out=x, group=group, agree=agree, async_op=True).wait()
    assert_same(x, oracle.gathered([each.chunk(size)[rank] for each in inputs], "nvfp4"))


@pytest.mark.parametrize("fmt", ["mxfp8", "fp8", "nvfp4", "exact"])
def test_a_storage_is_cut_without_requantizing(fmt, rank, size, device, group):
    sent = [oracle.quantized(x, fmt) for x in oracle.everyone(size, (2 * size + 1, 40))]
    g = fp8comm.all_to_all(sent[rank].to(device), group=group)
    expected = [oracle.pieces(each.dequantize(), size)[rank] for each in sent]
    assert_same(g.dequantize(), torch.cat(expected))
