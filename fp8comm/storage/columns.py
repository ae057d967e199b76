"""Makes the column-wise copy of a matrix: the storage of its transpose."""

import torch

from fp8comm import kernels
from fp8comm._torch_private import is_shape_only
from fp8comm.formats import as_matrix
from fp8comm.storage.classes import QuantizedTensorStorage, allocate, joined


def fill_columns(
    out: QuantizedTensorStorage,
    x: torch.Tensor,
    rows: QuantizedTensorStorage,
    key: torch.Tensor | None = None,
) -> None:
    """Write the column-wise copy of the contiguous `x`, whose row-wise copy is `rows`."""
    if out.format.transposes_codes:
        _transpose(rows, out)
        return
    if out.amax is not None and rows.amax is not None:
        out.amax.copy_(rows.amax)
    kernels.pack_columns(out.format, x, kernels.Packed(out.data, out.scale_inv, out.amax), key)


def with_transposed_codes(rows: QuantizedTensorStorage) -> QuantizedTensorStorage:
    """Add a column-wise copy, for a format that `transposes_codes`."""
    shape = torch.Size(as_matrix(rows.shape)[::-1])
    columns = allocate(rows.format, shape, rows._dtype, rows.device)
    if not is_shape_only(columns.data):
        _transpose(rows, columns)
    return joined(rows, columns, rows.shape)


def _transpose(source: QuantizedTensorStorage, out: QuantizedTensorStorage) -> None:
    fmt, (down, across) = source.format, source.scale_inv.shape
    bits = 8 * source._dtype.itemsize if fmt.is_exact else fmt.code_bits
    kernels.transpose(source.data, out.data, *as_matrix(source.shape), bits)
    kernels.transpose(source.scale_inv, out.scale_inv, down, across, 8 * fmt.scale_dtype.itemsize)
    if out.amax is not None and source.amax is not None:
        out.amax.copy_(source.amax)
