"""Reading a storage's values as the tensor subclass needs them: in part, or while being traced."""

from collections.abc import Sequence
from typing import Any

import torch

from fp8comm.formats import as_matrix, ceil_div, get_format
from fp8comm.storage.classes import QuantizedTensorStorage, build_storage
from fp8comm.storage.seams import narrow


def read_strided(
    storage: QuantizedTensorStorage,
    dtype: torch.dtype,
    size: Sequence[int],
    stride: Sequence[int],
    offset: int,
) -> torch.Tensor:
    """`storage.dequantize(dtype).as_strided(...)`, decoding only the rows that this reaches."""
    if type(storage.data) is not torch.Tensor:
        # torch.compile's stand-ins for tensors have no pointers, so it gets one opaque operation.
        fmt, parts = storage.format, (storage.data, storage.scale_inv, storage.amax)
        values = _dequantize(*parts, fmt.name, fmt.element, storage.shape, storage._dtype, dtype)
        return values.as_strided(size, stride, offset)
    if 0 in size:
        return torch.empty(size, dtype=dtype, device=storage.device)
    rows, cols = as_matrix(storage.shape)
    height = storage.format.block_rows or 1
    last = offset + sum((length - 1) * step for length, step in zip(size, stride, strict=True))
    if last >= rows * cols:
        raise ValueError(f"this view reaches element {last} of a tensor of {rows * cols}")
    start = offset // cols // height * height
    stop = min(ceil_div(last // cols + 1, height) * height, rows)
    if stop - start < rows:
        storage = narrow(storage.view(rows, cols), 0, start, stop - start)
    return storage.dequantize(dtype).as_strided(size, stride, offset - start * cols)


@torch.library.custom_op("fp8comm::dequantize_storage", mutates_args=())
def _dequantize(
    data: torch.Tensor,
    scale_inv: torch.Tensor,
    amax: torch.Tensor | None,
    name: str,
    element: str,
    shape: Sequence[int],
    fake_dtype: torch.dtype,
    dtype: torch.dtype,
) -> torch.Tensor:
    # No other option bears on decoding.
    fmt = get_format(name)
    if fmt.element != element:
        fmt = get_format(fmt, element=element)
    return build_storage(fmt, shape, fake_dtype, data, scale_inv, amax).dequantize(dtype)


@_dequantize.register_fake
def _(data: torch.Tensor, *arguments: Any) -> torch.Tensor:
    shape, _, dtype = arguments[-3:]
    return data.new_empty(shape, dtype=dtype)
