"""Elements and scales against ml_dtypes and NumPy, which share no code with any backend."""

import ml_dtypes
import numpy as np
import pytest
import torch

from fp8comm.formats import get_format
from tests.unit.kernels.backends import assert_same_bits, round_trip
from tests.unit.kernels.cases import every_value
from tests.unit.kernels.messages import normal

ELEMENTS = {
    "e4m3": ml_dtypes.float8_e4m3fn,
    "e5m2": ml_dtypes.float8_e5m2,
    "e2m1": ml_dtypes.float4_e2m1fn,
    "int8": np.int8,
}
FORMATS = ["mxfp8", get_format("mxfp8", element="e5m2"), "mxfp4", "int8_block"]


def largest(element):
    return np.float32(127 if element == "int8" else ml_dtypes.finfo(ELEMENTS[element]).max)


def to_element(scaled, element):
    clamped = np.clip(scaled, -largest(element), largest(element))
    return (np.rint(clamped) if element == "int8" else clamped).astype(ELEMENTS[element])


def assert_matches(result, elements, decoded):
    codes = elements.view(np.uint8).reshape(len(result.data), -1)
    if elements.dtype == ELEMENTS["e2m1"]:
        codes = codes[:, 0::2] | codes[:, 1::2] << 4
    assert_same_bits(result.data, torch.from_numpy(codes))
    values = torch.from_numpy(decoded).view(result.values.shape)
    assert_same_bits(result.values, values.to(result.values.dtype))


def around_every_tie(element):
    """Each value and midpoint of the element type, with the float32 on either side of it."""
    codes = np.arange(16 if element == "e2m1" else 256, dtype=np.uint8)
    grid = np.unique(codes.view(ELEMENTS[element]).astype(np.float32))
    grid = grid[np.isfinite(grid)]
    points = np.concatenate((grid, (grid[1:] + grid[:-1]) / 2))
    sides = [np.nextafter(points, np.float32(side)) for side in (-np.inf, np.inf)]
    return torch.from_numpy(np.concatenate((points, *sides)))


@pytest.mark.parametrize("source", ["bfloat16", "float16", "ties"])
@pytest.mark.parametrize("fmt", FORMATS, ids=str)
def test_every_value_rounds_to_the_nearest_even_element(fmt, source, device):
    element, width = get_format(fmt).element, get_format(fmt).block_cols
    values = around_every_tie(element) if source == "ties" else every_value(getattr(torch, source))
    values = values[values.abs() <= largest(element)]
    # The element's largest value in each block makes its scale 1.
    others = torch.nn.functional.pad(values, (0, -len(values) % (width - 1))).view(-1, width - 1)
    x = torch.nn.functional.pad(others, (0, 1), value=float(largest(element)))
    elements = to_element(x.float().numpy(), element)
    assert_matches(round_trip(x, fmt, device), elements, elements.astype(np.float32))


@pytest.mark.parametrize("scale", [1.0, 0.37, 2.0**-100])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("element", ["e4m3", "e5m2"])
def test_every_value_under_a_static_scale_rounds_or_saturates(element, dtype, scale, device):
    x = every_value(dtype)
    x = x[x.isfinite()][None]
    result = round_trip(x, get_format("fp8", element=element), device, torch.float32, scale=scale)
    with np.errstate(over="ignore"):
        elements = to_element(x.float().numpy() * (1 / np.float32(scale)), element)
    assert_matches(result, elements, elements.astype(np.float32) * np.float32(scale))


@pytest.mark.parametrize("pow2", [False, True])
@pytest.mark.parametrize("name", ["fp8", "fp8_row", "fp8_block", "fp8_tile", "int8_block"])
def test_float_scales_fill_the_range_of_the_element(name, pow2, device):
    fmt, x = get_format(name, pow2=pow2), normal(256, 384) * normal(256, 1, seed=1).exp()
    height, width = fmt.block_rows or 256, fmt.block_cols or 384
    blocks = x.numpy().reshape(-1, height, 384 // width, width)
    enc = largest(fmt.element) / np.abs(blocks).max(axis=(1, 3), keepdims=True)
    if pow2:
        enc = np.ldexp(np.float32(0.5), np.frexp(enc)[1])
    elements, result = to_element(blocks * enc, fmt.element), round_trip(x, fmt, device)
    assert_same_bits(result.scales, torch.from_numpy(1 / enc[:, 0, :, 0]))
    assert_matches(result, elements, elements.astype(np.float32) * (1 / enc))


@pytest.mark.parametrize("name", ["nvfp4", "nvfp4_tile"])
def test_nvfp4_scales_blocks_by_an_e4m3_of_the_tensors_scale(name, device):
    # Wide enough that some block scales are subnormal.
    x = normal(256, 64) * 2.0 ** -(torch.arange(256)[:, None] // 16)
    blocks = x.numpy().reshape(-1, get_format(name).block_rows, 4, 16)
    amax = np.abs(blocks).max(axis=(1, 3), keepdims=True)
    tensor_scale = np.float32(2688) / amax.max()
    scales = to_element(amax * (tensor_scale * np.float32(1 / 6)), "e4m3")
    dec = scales.astype(np.float32) * (1 / tensor_scale)
    elements, result = to_element(blocks * (1 / dec), "e2m1"), round_trip(x, name, device)
    assert 0 < result.scales.min() < 8
    assert_same_bits(result.scales, torch.from_numpy(scales.view(np.uint8)[:, 0, :, 0]))
    assert_matches(result, elements, elements.astype(np.float32) * dec)
