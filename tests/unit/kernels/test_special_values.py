"""NaN, Inf, zero, subnormals and the largest values, on every backend."""

import math

import pytest
import torch

from fp8comm.formats import DTYPES, get_format
from tests.unit.kernels.backends import assert_same_bits, round_trip
from tests.unit.kernels.cases import ALL_FORMATS
from tests.unit.kernels.messages import normal

QUANTIZED = [fmt for fmt in ALL_FORMATS if not fmt.is_exact]
PROPAGATING = [fmt for fmt in QUANTIZED if fmt.nonfinite == "propagate"]
NONFINITE = (math.nan, math.inf, -math.inf)


def spoiled_blocks(fmt):
    """A mask that has each position of a block once, with a clean block beside each."""
    height, width = fmt.block_rows or 1, fmt.block_cols or 130
    if height * width > 256:
        # A large tile gets each row and each column of it here, and each position further down.
        return torch.cat((torch.eye(height, dtype=torch.bool), torch.zeros(height, width) > 0), 1)
    each = torch.eye(height * width, dtype=torch.bool).view(-1, width)
    return torch.cat((each, torch.zeros_like(each)), dim=1)


def whole_blocks(mask, fmt):
    height, width = fmt.block_rows, fmt.block_cols
    blocks = mask.view(-1, height, mask.shape[1] // width, width)
    return blocks.any(3, keepdim=True).any(1, keepdim=True).expand_as(blocks).reshape(mask.shape)


def check_both_policies(clean, mask, fmt, device):
    expected = round_trip(clean.masked_fill(mask, 0), fmt, device)
    assert expected.values.isfinite().all() and expected.scales.isfinite().all()
    has_nan_code = fmt.element in ("e4m3", "e5m2")
    lost = mask if has_nan_code else whole_blocks(mask, fmt)
    for value in NONFINITE:
        x = clean.masked_fill(mask, value)
        zeroed = round_trip(x, get_format(fmt, nonfinite="zero"), device)
        for actual, wanted in zip(zeroed, expected, strict=True):
            assert_same_bits(actual, wanted)

        kept = round_trip(x, fmt, device)
        assert_same_bits(kept.values, expected.values.masked_fill(lost, math.nan))
        if has_nan_code:
            assert_same_bits(kept.data, expected.data.masked_fill(mask, 0x7F))
            assert_same_bits(kept.scales, expected.scales)
        else:
            assert_same_bits(kept.data, expected.data)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("fmt", PROPAGATING, ids=str)
def test_nan_and_inf_at_each_position_of_a_block(fmt, dtype, device):
    mask = spoiled_blocks(fmt)
    check_both_policies(normal(*mask.shape, dtype=dtype), mask, fmt, device)


@pytest.mark.parametrize("name", ["fp8", "fp8_tile"])
def test_nan_and_inf_at_each_position_under_one_large_scale(name, device):
    clean = normal(128, 128, dtype=torch.bfloat16)
    for phase in range(3):
        mask = torch.arange(128 * 128).view(128, 128) % 3 == phase
        check_both_policies(clean, mask, get_format(name), device)


@pytest.mark.parametrize("fmt", PROPAGATING, ids=str)
def test_a_tensor_with_no_finite_value(fmt, device):
    shape = max(fmt.block_rows, 2), 128
    check_both_policies(normal(*shape), torch.ones(shape, dtype=torch.bool), fmt, device)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_exact_keeps_or_zeroes_each_nonfinite_value(dtype, device):
    clean, mask = normal(70, 70, dtype=dtype), torch.eye(70, dtype=torch.bool)
    for value in NONFINITE:
        x = clean.masked_fill(mask, value)
        assert_same_bits(round_trip(x, "exact", device).values, x)
        zeroed = round_trip(x, get_format("exact", nonfinite="zero"), device)
        assert_same_bits(zeroed.values, clean.masked_fill(mask, 0))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("fmt", PROPAGATING, ids=str)
def test_zeros_come_back_with_their_sign_unless_codes_are_integers(fmt, dtype, device):
    zeros = normal(3, 200, dtype=dtype) * 0
    expected = zeros.abs() if fmt.name.startswith("int") else zeros
    assert_same_bits(round_trip(zeros, fmt, device).values, expected)
    beside_others = torch.cat((normal(3, 128, dtype=dtype), zeros), dim=1)
    assert_same_bits(round_trip(beside_others, fmt, device).values[:, 128:], expected)


# A rotated format's error belongs to the block, not to an element: see test_rotated.py.
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("fmt", [fmt for fmt in PROPAGATING if not fmt.is_rotated], ids=str)
class TestFiniteExtremes:
    def test_subnormals_come_back_no_further_off_than_their_size(self, fmt, dtype, device):
        info = torch.finfo(dtype)
        for size in (info.tiny * info.eps, info.tiny / 2):
            x = (normal(3, 200).double().mul(2).round().clamp(-1, 1) * size).to(dtype)
            assert x.any()
            values = round_trip(x, fmt, device).values
            assert ((values.double() - x.double()).abs() <= x.double().abs()).all()
            if size == info.tiny / 2 and (not fmt.stores_amax or dtype == torch.float16):
                torch.testing.assert_close(values.double(), x.double(), rtol=0.07, atol=0)

    def test_the_largest_values_come_back_finite_and_close(self, fmt, dtype, device):
        x = normal(3, 200, dtype=dtype).sign() * torch.finfo(dtype).max
        values = round_trip(x, fmt, device).values
        # With its scale rounded down, MX clips up to a quarter.
        clipped = 0.25 if fmt.scale_rounding == "floor" else 0.001
        if fmt.rule == "bf16" and dtype == torch.float32:
            clipped = 1.001 * 2**-8  # The largest scale is bfloat16's largest value.
        assert values.isfinite().all()
        torch.testing.assert_close(values.double(), x.double(), rtol=clipped, atol=0)
