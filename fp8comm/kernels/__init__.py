"""Four kernels over plain tensors: `amax`, `pack`, `unpack` and `reduce`.

`reference` defines what they compute, and `native` computes the same bytes fast.
"""

import contextlib
from collections.abc import Iterator
from types import ModuleType

import torch

from fp8comm.kernels import arithmetic, checks, native, reference
from fp8comm.kernels.checks import check_buffer
from fp8comm.kernels.memory import empty
from fp8comm.kernels.reference import measure, squares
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

# Not thread-local: autograd and the collectives' workers run on other threads.
_selected = "native"


@contextlib.contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Choose the kernels inside a `with` block, for every thread. Both give the same bytes.

    Args:
        name: "native", the default, or "reference", which is plain PyTorch and slow.
    """
    global _selected
    if name not in ("reference", "native"):
        raise ValueError(f"the backend is 'reference' or 'native', but got {name!r}")
    previous, _selected = _selected, name
    try:
        yield
    finally:
        _selected = previous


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


def prepare(table: Table, device: torch.device) -> None:
    """Do now what the table's first launch would, so that a CUDA graph can capture that launch."""
    native.prepare(table, device)


def backend(tensor: torch.Tensor) -> ModuleType:
    """The four kernels without their checks, for a caller that has made those itself."""
    if _selected == "native" and (tensor.is_cpu or native.runs_on(tensor.device)):
        return native
    return reference


def _first(x: Plain) -> torch.Tensor:
    if isinstance(x, list) and not x:
        raise ValueError("the list of plain tensors is empty")
    return x[0] if isinstance(x, list) else x
