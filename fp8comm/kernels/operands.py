"""Kernels that lay one dense matrix out as a low-precision matmul wants it. None takes a table."""

import math

import torch

from fp8comm._torch_private import is_shape_only
from fp8comm.formats import Format, as_matrix, ceil_div
from fp8comm.kernels.backends import backend
from fp8comm.kernels.checks import check_buffer
from fp8comm.kernels.table import Packed

_TILE_ROWS, _TILE_COLS = 128, 4


def pack_columns(
    fmt: Format, x: torch.Tensor, packed: Packed, key: torch.Tensor | None = None
) -> None:
    """What `pack` gives for the transpose of `x` as a matrix, which is never written out.

    The format's blocks lie in one row. If it needs an amax, `packed` holds that already.
    """
    if fmt.transposes_codes:
        raise ValueError(f"{fmt} has the same codes by column; transpose those")
    rows, cols = as_matrix(x.shape)
    scales = math.prod(fmt.scale_shape((cols, rows))) * fmt.scale_dtype.itemsize
    check_buffer("tensor", x, x.nbytes, x.device)
    check_buffer("data", packed.data, cols * fmt.row_bytes(rows, x.dtype), x.device)
    check_buffer("scale", packed.scales, scales, x.device)
    check_buffer("amax", packed.amax, 4 * fmt.stores_amax, x.device)
    check_buffer("key", key, 0 if key is None else 8, x.device)
    if x.numel():
        backend(x).pack_columns(fmt, x, packed, key)


def transpose(source: torch.Tensor, out: torch.Tensor, rows: int, cols: int, bits: int) -> None:
    """Transpose elements of 4, 8, 16 or 32 bits. Each row starts a new byte."""
    if bits not in (4, 8, 16, 32):
        raise ValueError(f"elements have 4, 8, 16 or 32 bits, not {bits}")
    check_buffer("source", source, rows * ceil_div(cols * bits, 8), out.device)
    check_buffer("output", out, cols * ceil_div(rows * bits, 8), out.device)
    if rows * cols:
        is_aligned = source.data_ptr() % ceil_div(bits, 8) == 0  # As a GPU's loads must be.
        backend(out).transpose(source if is_aligned else source.clone(), out, rows, cols, bits)


def swizzled(scales: torch.Tensor, rows: int, repeat: int = 1) -> torch.Tensor:
    """One-byte scales in zero-padded tiles of 128×4, with each row repeated `repeat` times."""
    out = scales.new_empty(math.prod(_padded(rows, scales.shape[1])))
    if out.numel() and not is_shape_only(out):
        check_buffer("scale", scales, ceil_div(rows, repeat) * scales.shape[1], out.device)
        backend(out).swizzle(scales, out, rows, repeat)
    return out


def unswizzled(scales: torch.Tensor, rows: int, cols: int) -> torch.Tensor:
    """Undo `swizzled`, for another library's scales. The result keeps the padding."""
    rows, cols = _padded(rows, cols)
    tiles = scales.reshape(rows // _TILE_ROWS, cols // _TILE_COLS, 32, 4, _TILE_COLS)
    return tiles.transpose(1, 3).reshape(rows, cols)


def _padded(rows: int, cols: int) -> tuple[int, int]:
    return ceil_div(rows, _TILE_ROWS) * _TILE_ROWS, ceil_div(cols, _TILE_COLS) * _TILE_COLS
