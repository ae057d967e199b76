"""The kernels that lay a matrix out for a matmul, against the usual ones on its transpose."""

import pytest
import torch

import fp8comm
from fp8comm import kernels
from fp8comm.formats import DTYPES, FORMAT_NAMES, get_format
from tests.unit.kernels.backends import assert_same_bits, on_every_backend

SHAPES = [(1, 1), (3, 5), (64, 32), (131, 37), (33, 130)]
LARGE = [(517, 300), (2100, 3), (2, 1100)]  # More than one tile, or one round of a thread block.
VARIANTS = [
    get_format("mxfp8", element="e5m2", scale_rounding="floor"),
    get_format("fp8_row", element="e5m2", pow2=True, nonfinite="zero"),
    get_format("mxfp4", scale_rounding="floor", nonfinite="zero"),
    get_format("int6_hadamard", nonfinite="zero"),
]


def values(shape, dtype, seed=0):
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(shape, generator=generator) * torch.randn(shape, generator=generator).exp()
    if x.numel() > 100:
        x.view(-1)[[5, 50, 70, 90]] = torch.tensor([torch.nan, -torch.inf, -0.0, 1e-39])
        x[:, 1] = 0
    return x.to(dtype)


def check(x, fmt, device, seed=None):
    def parts(x, columnwise):
        rounding = None if seed is None else fp8comm.StochasticRounding(seed)
        q = fp8comm.quantize(x, fmt, columnwise=columnwise, rounding=rounding)
        return (q.columnwise or q)._parts()

    found = on_every_backend(device, lambda: parts(x.to(device), True))
    with fp8comm.use_backend("reference"):
        for actual, expected in zip(found, parts(x.t(), False), strict=True):
            assert_same_bits(actual, expected)


@pytest.mark.parametrize("fmt", [*FORMAT_NAMES, *VARIANTS], ids=str)
def test_the_columnwise_copy_is_that_of_the_transpose(fmt, device):
    for index, shape in enumerate(SHAPES):
        check(values(shape, DTYPES[index % 3]), fmt, device)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    "fmt",
    ["fp8_row", "fp8_block", "int8_block", "int8_cubic", "mxfp8", "mxfp4", "nvfp4", *VARIANTS[:3]],
    ids=str,
)
def test_wide_finite_matrices(fmt, dtype, device):
    """On the CPU these take other loops, which leave a tile with a NaN to the first."""
    x = values((147, 133), dtype).nan_to_num(1, 2, 3)
    check(x, fmt, device)
    x[140, 7] = torch.nan
    check(x, fmt, device)


@pytest.mark.parametrize("shape", LARGE, ids=str)
@pytest.mark.parametrize("fmt", ["fp8", "fp8_row", "nvfp4", "nvfp4_tile", "int4_hadamard", "exact"])
def test_large_matrices(fmt, shape, device):
    check(values(shape, torch.bfloat16).nan_to_num(1, 2, 3), fmt, device)


@pytest.mark.parametrize("fmt", ["fp8_row", "int8_block", "int8_cubic", "mxfp8", "mxfp4", "nvfp4"])
def test_stochastic_rounding_takes_the_transposes_random_bits(fmt, device):
    check(values((301, 35), torch.float16), fmt, device, seed=3)


@pytest.mark.parametrize("fmt", ["fp8", "mxfp8"])
def test_threads_change_no_byte(fmt):
    x, threads = values((700, 600), torch.bfloat16), torch.get_num_threads()
    try:
        found = []
        for count in (1, 3):
            torch.set_num_threads(count)
            found.append(fp8comm.quantize(x, fmt, columnwise=True).columnwise.data)
    finally:
        torch.set_num_threads(threads)
    assert_same_bits(*found)


@pytest.mark.parametrize("fmt", ["mxfp8", "nvfp4", "nvfp4_tile"])
@pytest.mark.parametrize("shape", [(1, 16), (128, 128), (130, 70), (2, 129, 290)], ids=str)
def test_each_scale_lies_where_a_matmul_looks_for_it(fmt, shape, device):
    q = fp8comm.quantize(values(shape, torch.bfloat16).to(device), fmt)
    (flat,) = on_every_backend(device, lambda: [q.swizzled_scales()])
    rows, cols = q.data.numel() // q.data.shape[-1], q.scale_inv.shape[1]
    i, j = torch.meshgrid(torch.arange(rows), torch.arange(cols), indexing="ij")
    tile = i // 128 * -(-cols // 4) + j // 4
    expected = torch.zeros(-(-rows // 128) * -(-cols // 4) * 512, dtype=torch.uint8)
    at = tile * 512 + i % 32 * 16 + i % 128 // 32 * 4 + j % 4
    expected[at] = q.scale_inv.cpu()[i // q.format.block_rows, j]
    assert_same_bits(flat, expected)


def test_short_buffers_are_refused(device):
    x, short = torch.ones(64, 64, device=device), torch.ones(9, dtype=torch.uint8, device=device)
    with pytest.raises(ValueError, match="data buffer needs 4096 bytes"):
        kernels.pack_columns(get_format("mxfp8"), x, kernels.Packed(short, short, None))
    with pytest.raises(ValueError, match="output buffer needs 16384 bytes"):
        kernels.transpose(x, short, 64, 64, 32)
