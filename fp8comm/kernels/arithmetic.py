"""The formats' arithmetic on one matrix: the definition that every backend matches.

Everything is float32, with one rounding per written operation.
"""

import math

import torch
import torch.nn.functional as F

from fp8comm.formats import ELEMENT_MAX, Format
from fp8comm.kernels import cubic, rotated, stochastic

FLT_MAX = torch.finfo(torch.float32).max
NV_RANGE = ELEMENT_MAX["e4m3"] * ELEMENT_MAX["e2m1"]  # The amax at which NVFP4's tensor scale is 1.

_FP8_DTYPES = {"e4m3": torch.float8_e4m3fn, "e5m2": torch.float8_e5m2}
_FP8_NAN = 0x7F
_SCALE_NAN = {"float": math.nan, "bf16": math.nan, "mx": 0xFF, "nv": _FP8_NAN, "hadamard": math.nan}
_MANTISSA = 0x007FFFFF
_BF16_SCALES = 2.0**-120, torch.finfo(torch.bfloat16).max  # Between them, both factors are normal.


def encode(
    fmt: Format,
    values: torch.Tensor,
    tensor_amax: torch.Tensor | None,
    static_scale: torch.Tensor | None = None,
    uniform: torch.Tensor | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the payload and scales of a float32 matrix; with `uniform`, rounded stochastically."""
    nonfinite = ~values.isfinite()
    values = zero_nonfinite(values)
    if fmt.is_rotated:
        data, scales = rotated.encode(fmt.code_bits, values)
        return data, _mark_blocks(fmt, scales, nonfinite)
    if static_scale is not None:
        scales = static_scale.view(1, 1)
        enc = divide(1.0, scales)
    elif fmt.rule == "mx":
        scales, enc = _mx_scales(fmt, _block_max(fmt, values.abs()))
    elif fmt.rule == "bf16":
        scales, enc = _bf16_scales(fmt, _block_max(fmt, values.abs()))
    elif fmt.rule == "nv":
        assert tensor_amax is not None
        scales, enc = _nv_scales(_block_max(fmt, values.abs()), tensor_amax, uniform is not None)
    else:
        amax = _block_max(fmt, values.abs()) if tensor_amax is None else tensor_amax
        scales, enc = float_scales(fmt, amax)

    # Clamp first: what the cast does on overflow differs between torch versions.
    limit = ELEMENT_MAX[fmt.element]
    scaled = (values * _spread(fmt, enc, values.shape)).clamp(-limit, limit)
    if uniform is not None:
        scaled = stochastic.snap(fmt.element, scaled, uniform)
    codes = _encode_elements(fmt.element, scaled)

    if not fmt.is_fp8:
        scales = _mark_blocks(fmt, scales, nonfinite)
    elif fmt.nonfinite == "propagate":
        codes = codes.masked_fill(nonfinite, _FP8_NAN)
    return (pack_nibbles(codes) if fmt.element == "e2m1" else codes), scales


def decode(
    fmt: Format,
    data: torch.Tensor,
    scales: torch.Tensor,
    tensor_amax: torch.Tensor | None,
    cols: int,
    dtype: torch.dtype,
) -> torch.Tensor:
    limit = torch.finfo(dtype).max
    if fmt.is_rotated:
        return rotated.decode(fmt.code_bits, data, scales, cols).clamp(-limit, limit).to(dtype)
    if fmt.rule == "mx":
        dec = _power_of_two(scales.int() - 127).masked_fill(scales == _SCALE_NAN["mx"], math.nan)
    elif fmt.rule == "nv":
        assert tensor_amax is not None
        dec = _decode_elements("e4m3", scales) * nv_decode_factor(tensor_amax)
    elif fmt.rule == "bf16":
        dec = _bf16_dec(fmt, scales)
    else:
        dec = scales
    codes = unpack_nibbles(data, cols) if fmt.element == "e2m1" else data
    values = _decode_elements(fmt.element, codes) * _spread(fmt, dec, codes.shape)
    return values.clamp(-limit, limit).to(dtype)


def convert(values: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Decode `exact` values: as in every format, what was finite stays finite."""
    if values.dtype == dtype:
        return values
    values, limit = values.float(), torch.finfo(dtype).max
    return torch.where(values.isfinite(), values.clamp(-limit, limit), values).to(dtype)


def zero_nonfinite(values: torch.Tensor) -> torch.Tensor:
    return values.masked_fill(~values.isfinite(), 0)


def constant(value: float, like: torch.Tensor) -> torch.Tensor:
    return torch.full((), value, dtype=torch.float32, device=like.device)


def divide(numerator: torch.Tensor | float, denominator: torch.Tensor | float) -> torch.Tensor:
    """A true division. Given a Python number, torch multiplies by a reciprocal instead."""
    if not isinstance(numerator, torch.Tensor):
        assert isinstance(denominator, torch.Tensor)
        numerator = constant(numerator, denominator)
    if not isinstance(denominator, torch.Tensor):
        denominator = constant(denominator, numerator)
    return numerator / denominator


# Scale rules. Each returns what is stored and the factor that encodes.


def float_scales(fmt: Format, amax: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    enc = _fill_range(ELEMENT_MAX[fmt.element], amax)
    if fmt.pow2:
        enc = (enc.view(torch.int32) & ~_MANTISSA).view(torch.float32)
    return divide(1.0, enc), enc


def _bf16_scales(fmt: Format, amax: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    rounded_up = (amax.clamp(*_BF16_SCALES).view(torch.int32) + 0xFFFF) & ~0xFFFF
    scales = rounded_up.view(torch.float32).bfloat16()
    return scales.masked_fill(amax == 0, 0), divide(1.0, _bf16_dec(fmt, scales))


def _bf16_dec(fmt: Format, scales: torch.Tensor) -> torch.Tensor:
    # 1 / MAX happens to round down. So the top code never decodes to more than the scale, and
    # decoded values get the same scale again.
    return scales.float() * constant(1 / ELEMENT_MAX[fmt.element], scales)


def _mx_scales(fmt: Format, amax: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    limit = ELEMENT_MAX[fmt.element]
    if fmt.scale_rounding == "floor":
        biased = (amax.view(torch.int32) >> 23) - math.floor(math.log2(limit))
    else:
        bits = (amax * constant(1 / limit, amax)).view(torch.int32)
        # Any mantissa bit carries into the exponent; 2^-127 itself is the subnormal 0x400000.
        biased = ((bits + _MANTISSA) >> 23).masked_fill(bits <= 0x400000, 0)
    biased = biased.clamp(0, 254)
    return biased.to(torch.uint8), _power_of_two(127 - biased)


def _nv_scales(
    amax: torch.Tensor, tensor_amax: torch.Tensor, round_up: bool
) -> tuple[torch.Tensor, torch.Tensor]:
    tensor_scale = _fill_range(NV_RANGE, tensor_amax)
    wanted = (amax * (tensor_scale * constant(1 / 6, amax))).clamp(max=ELEMENT_MAX["e4m3"])
    scales = _encode_elements("e4m3", wanted)
    if round_up:
        # A scale that rounded down clips its block's largest value, and biases random rounding.
        scales = scales + (_decode_elements("e4m3", scales) < wanted)
    dec = _decode_elements("e4m3", scales) * divide(1.0, tensor_scale)
    return scales, divide(1.0, dec).clamp(max=FLT_MAX)


def nv_decode_factor(tensor_amax: torch.Tensor) -> torch.Tensor:
    return divide(1.0, _fill_range(NV_RANGE, tensor_amax))


def _fill_range(limit: float, amax: torch.Tensor) -> torch.Tensor:
    return divide(limit, amax).clamp(max=FLT_MAX).masked_fill(amax == 0, 1)


def _power_of_two(exponent: torch.Tensor) -> torch.Tensor:
    bits = ((exponent + 127) << 23).masked_fill(exponent == -127, 0x400000)
    return bits.view(torch.float32)


# Elements.


def _encode_elements(element: str, scaled: torch.Tensor) -> torch.Tensor:
    """Round values within ±MAX to the nearest code; ties go to even, unless it is cubic."""
    if element == "cubic":
        return cubic.encode(scaled)
    if element == "int8":
        return scaled.round().to(torch.int8).view(torch.uint8)
    if element in _FP8_DTYPES:
        return scaled.to(_FP8_DTYPES[element]).view(torch.uint8)
    size = scaled.abs()
    # e2m1 has steps of 0.5 up to 2, of 1 up to 4, and of 2 up to 6.
    codes = torch.where(size < 4, size.round() + 2, (size * 0.5).round() + 4)
    codes = torch.where(size < 2, (size * 2).round(), codes)
    return (codes + 8 * scaled.signbit()).to(torch.uint8)


def _decode_elements(element: str, codes: torch.Tensor) -> torch.Tensor:
    if element == "cubic":
        return cubic.decode(codes)
    if element == "int8":
        return codes.view(torch.int8).float()
    if element in _FP8_DTYPES:
        return codes.view(_FP8_DTYPES[element]).float()
    step = (codes & 7).float()
    size = torch.where(step < 4, step * 0.5, torch.where(step < 6, step - 2, (step - 4) * 2))
    return torch.where(codes >= 8, -size, size)


def pack_nibbles(codes: torch.Tensor) -> torch.Tensor:
    codes = F.pad(codes, (0, codes.shape[1] % 2))
    return codes[:, 0::2] | (codes[:, 1::2] << 4)


def unpack_nibbles(data: torch.Tensor, cols: int) -> torch.Tensor:
    return torch.stack((data & 0xF, data >> 4), dim=-1).flatten(1)[:, :cols]


# Blocks.


def _mark_blocks(fmt: Format, scales: torch.Tensor, nonfinite: torch.Tensor) -> torch.Tensor:
    """Give each block that holds NaN or Inf a NaN scale, for element types that have no NaN."""
    if fmt.nonfinite == "zero":
        return scales
    return scales.masked_fill(_block_max(fmt, nonfinite.float()) > 0, _SCALE_NAN[fmt.rule])


def _block_max(fmt: Format, magnitudes: torch.Tensor) -> torch.Tensor:
    rows, cols = magnitudes.shape
    height, width = _block_shape(fmt, rows, cols)
    padded = F.pad(magnitudes, (0, -cols % width, 0, -rows % height))
    return padded.reshape(-1, height, padded.shape[1] // width, width).amax(dim=(1, 3))


def _spread(fmt: Format, per_block: torch.Tensor, shape: torch.Size) -> torch.Tensor:
    """Repeat each block's value for each of its elements."""
    rows, cols = shape
    height, width = _block_shape(fmt, rows, cols)
    down, across = per_block.shape
    spread = per_block[:, None, :, None].expand(down, height, across, width)
    return spread.reshape(down * height, across * width)[:rows, :cols]


def _block_shape(fmt: Format, rows: int, cols: int) -> tuple[int, int]:
    return min(fmt.block_rows or rows, rows), min(fmt.block_cols or cols, cols)
