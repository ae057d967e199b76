"""Four kernels over plain tensors: `amax`, `pack`, `unpack` and `reduce`.

`reference` defines what they compute, and `native` computes the same bytes fast. `operands`
has the kernels that lay a matrix out for a matmul, `snapshots` those that compare a tensor with
its earlier values, and `changes` those of weight sync.
"""

import torch

from fp8comm.kernels import arithmetic, changes, checks, native, reference
from fp8comm.kernels.backends import backend, use_backend
from fp8comm.kernels.checks import check_buffer
from fp8comm.kernels.native import empty, prepare
from fp8comm.kernels.operands import pack_columns, swizzled, transpose, unswizzled
from fp8comm.kernels.reference import measure, squares
from fp8comm.kernels.snapshots import compare_rows, update_snapshot
from fp8comm.kernels.table import (
    NO_OPTIONS,
    OWN,
    Home,
    Messages,
    Packed,
    PackOptions,
    Peer,
    Plain,
    Segment,
    Table,
)


def amax(table: Table, x: Plain, packed: Messages, options: PackOptions = NO_OPTIONS) -> None:
    """Write each segment's largest finite magnitude, as `pack` would see it, to its amax slot."""
    if not table.format.needs_amax:
        raise ValueError(f"{table.format} has no amax slot")
    first = _first(x)
    checks.check_plain(table, x, first.device, options)
    if isinstance(packed, list):
        checks.check_packed(table, packed, first.device, reads_amax=True)
    else:
        checks.check_buffer("amax", packed.amax, table.extents.amax, first.device)
    backend(first).amax(table, x, packed, options)


def pack(table: Table, x: Plain, packed: Messages, options: PackOptions = NO_OPTIONS) -> None:
    """Quantize. A format that needs an amax finds it in its slot, unless given a scale."""
    first = _first(x)
    checks.check_plain(table, x, first.device, options)
    checks.check_packed(table, packed, first.device, reads_amax=options.scale is None)
    backend(first).pack(table, x, packed, options)


def unpack(table: Table, packed: Messages, out: Plain) -> None:
    """Decode into `out`, as the table's dtype."""
    first = _first(out)
    checks.check_plain(table, out, first.device, NO_OPTIONS)
    checks.check_packed(table, packed, first.device, reads_amax=table.format.stores_amax)
    backend(first).unpack(table, packed, out)


def reduce(
    table: Table,
    packed: Messages,
    own: Plain,
    out: torch.Tensor,
    factor: float = 1.0,
    divisor: float = 1.0,
) -> None:
    """Write `sum over peers * factor / divisor`, in float32, to each segment's `sum_offset`."""
    device = out.device
    checks.check_tensors("input", table, own, table.extents.own, device)
    checks.check_buffer("output", out, table.sum_extent(out.itemsize), device)
    checks.check_packed(table, packed, device, reads_amax=table.format.stores_amax)
    backend(out).reduce(table, packed, own, out, factor, divisor)


def _first(x: Plain) -> torch.Tensor:
    if isinstance(x, list) and not x:
        raise ValueError("the list of plain tensors is empty")
    return x[0] if isinstance(x, list) else x
