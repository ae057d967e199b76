"""Where one tensor's blocks lie, and the kernel table that covers it."""

import functools
import math

import torch

from fp8comm import kernels
from fp8comm.formats import Format, as_matrix, get_format
from fp8comm.storage.checks import dense

Shape = tuple[int, ...]

MAX_DIMS = 64
_MAX_ELEMENTS = 2**60


class SeamError(ValueError):
    """Quantized data cannot be cut, joined or reshaped that way without requantizing."""


@functools.lru_cache(maxsize=4096)
def part_shapes(fmt: Format, shape: Shape, dtype: torch.dtype) -> tuple[Shape, Shape]:
    """The shapes of `data` and `scale_inv`."""
    if len(shape) > MAX_DIMS:
        raise ValueError(f"a tensor may have {MAX_DIMS} dimensions, but this has {len(shape)}")
    if any(size < 0 for size in shape):
        raise ValueError(f"shape {tuple(shape)} has a negative size")
    # An empty tensor takes no memory whatever its other sizes are, but its strides can overflow.
    if math.prod(size or 1 for size in shape) > _MAX_ELEMENTS:
        raise ValueError(f"shape {tuple(shape)} is past the limit of 2^60 elements")
    return fmt.data_shape(shape, dtype), fmt.scale_shape(shape)


@functools.lru_cache(maxsize=4096)
def whole_tensor(
    fmt: Format, shape: Shape, dtype: torch.dtype, wire_dtype: torch.dtype
) -> kernels.Table:
    rows, cols = as_matrix(shape)
    return kernels.Table(fmt, dtype, wire_dtype, (kernels.Segment(rows, cols, rows),))


def tensor_amax(x: torch.Tensor) -> torch.Tensor:
    """The largest finite magnitude in `x`, as float32[1] on its device."""
    amax = torch.zeros(1, dtype=torch.float32, device=x.device)
    if x.numel():
        table = whole_tensor(get_format("fp8"), (x.numel(),), x.dtype, x.dtype)
        kernels.amax(table, dense(x), kernels.Packed(amax, None, amax))
    return amax


def view_obstacle(fmt: Format, old: Shape, new: Shape, columnwise: bool = False) -> str | None:
    """Why one shape cannot be viewed as the other; None if no block or byte would move."""
    old_cols, new_cols = as_matrix(old)[1], as_matrix(new)[1]
    if columnwise and as_matrix(old) != as_matrix(new):
        return "the rows of its column-wise copy"
    if fmt.is_exact or old_cols == new_cols or math.prod(old) == 0:
        return None
    run = _block_run(fmt, old)
    if run is None or run != _block_run(fmt, new):
        return f"the boundaries of its blocks ({describe_block(fmt)})"
    if old_cols % fmt.row_padding or new_cols % fmt.row_padding:
        return "values between bytes, since each row starts a new byte"
    return None


def check_view(fmt: Format, old: Shape, new: Shape, columnwise: bool = False) -> None:
    if moved := view_obstacle(fmt, old, new, columnwise):
        raise SeamError(
            f"viewing {fmt} of shape {tuple(old)} as {tuple(new)} would move {moved}; "
            "keep the last dimension, or dequantize first"
        )


def describe_block(fmt: Format) -> str:
    if fmt.block_cols == 0:
        return "row" if fmt.block_rows else "tensor"
    return str(fmt.block_cols) if fmt.block_rows == 1 else f"{fmt.block_rows}x{fmt.block_cols}"


def _block_run(fmt: Format, shape: Shape) -> int | None:
    """Elements per block, if all blocks are equal, contiguous stretches of memory; else None."""
    rows, cols = as_matrix(shape)
    height = min(fmt.block_rows or rows, rows)
    width = min(fmt.block_cols or cols, cols)
    if width == cols or (height == 1 and (rows == 1 or cols % width == 0)):
        return height * width
    return None
