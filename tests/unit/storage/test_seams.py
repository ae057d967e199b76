import pytest
import torch

from fp8comm import SeamError, quantize
from fp8comm.storage import merge, narrow
from tests.unit.storage.helpers import assert_equal, assert_same_storage, every_format, values


def with_one_amax(*shards):
    """What `shared_scale=True` arranges: every shard has the same largest magnitude."""
    for shard in shards:
        shard.view(-1)[:1] = 100
    return shards


@every_format
@pytest.mark.parametrize("lengths", [(128, 256, 5), (0, 128, 0, 3), (7, 0), (0, 0)], ids=str)
def test_merging_rows_equals_quantizing_the_concatenation(fmt, lengths, device):
    shards = with_one_amax(*(values(n, 133, device=device, seed=n) for n in lengths))
    merged = merge([quantize(shard, fmt) for shard in shards], 0)
    assert_same_storage(merged, quantize(torch.cat(shards), fmt))


@pytest.mark.parametrize("fmt", ["exact", "fp8", "fp8_tile", "int8_block", "mxfp4", "nvfp4_tile"])
def test_merging_columns_equals_quantizing_the_concatenation(fmt, device):
    shards = with_one_amax(*(values(3, 7, n, device=device, seed=n) for n in (128, 256, 5)))
    merged = merge([quantize(shard, fmt) for shard in shards], shards[0].dim() - 1)
    assert_same_storage(merged, quantize(torch.cat(shards, -1), fmt))


@pytest.mark.parametrize("fmt", ["exact", "mxfp8"])
def test_dtypes_promote_as_in_cat(fmt, device):
    dtypes = torch.float16, torch.bfloat16
    shards = [quantize(values(2, 32, dtype=dtype, device=device), fmt) for dtype in dtypes]
    expected = torch.cat([shard.dequantize(torch.float32) for shard in shards])
    assert_equal(merge(shards, 0).dequantize(), expected)


@pytest.mark.parametrize("count", [1, 2])
def test_the_result_does_not_view_a_receive_buffer(count):
    shard = quantize(values(2, 32), "nvfp4")
    merged, expected = merge([shard] * count, 0), shard.dequantize().repeat(count, 1)
    quantize(values(2, 32, seed=1), "nvfp4", out=shard)
    assert_equal(merged.dequantize(), expected)


@pytest.mark.parametrize(
    ("fmt", "shape", "dim", "message"),
    [
        ("fp8", (4, 32), 0, "tensor scales differ.*shared_scale=True"),
        ("nvfp4", (4, 32), 0, "shard 0 has amax .* and shard 1 has"),
        ("mxfp8", (4, 48), 1, "seam at 48 falls inside a block.*multiples of 32"),
        ("fp8_tile", (100, 32), 0, "seam at 100 .*multiples of 128"),
        ("fp8_row", (4, 32), 1, "inside a block .row.; use another dimension"),
    ],
)
def test_an_inexact_merge_says_why(fmt, shape, dim, message):
    shards = [quantize(values(*shape, seed=seed), fmt) for seed in range(2)]
    with pytest.raises(SeamError, match=message):
        merge(shards, dim)


def test_cutting_rows_copies_nothing(device):
    q = quantize(values(8, 64, device=device), "mxfp4")
    piece = narrow(q, 0, 3, 2)
    assert piece.data.data_ptr() == q.data[3].data_ptr()
    assert piece.scale_inv.data_ptr() == q.scale_inv[3].data_ptr()


@pytest.mark.parametrize("fmt", ["fp8", "fp8_row"])
def test_a_merged_storage_feeds_scaled_mm(fmt, device):
    shards = with_one_amax(*(values(n, 64, device=device, seed=n) for n in (16, 48)))
    a = merge([quantize(shard, fmt) for shard in shards], 0)
    b = quantize(values(32, 64, device=device), fmt)
    operands = a.data.view(torch.float8_e4m3fn), b.data.view(torch.float8_e4m3fn).t()
    scales, rest = (a.scale_inv, b.scale_inv.t()), 1
    if fmt == "fp8_row" and device.type == "cpu" and torch.__version__ < "2.13":
        # There the matmul takes only a scale for the whole tensor.
        scales, rest = (torch.ones(()), torch.ones(())), a.scale_inv * b.scale_inv.t()
    product = torch._scaled_mm(*operands, *scales, out_dtype=torch.bfloat16) * rest
    expected = a.dequantize(torch.float32) @ b.dequantize(torch.float32).t()
    assert (product - expected).norm() < 2**-8 * expected.norm()
