"""Four kernels over plain tensors: `amax`, `pack`, `unpack` and `reduce`.

`reference` defines what they compute, and `native` computes the same bytes fast. Native code sees
only pointers, so every buffer is checked here against what the table will touch.
"""

import contextlib
from collections.abc import Iterator
from types import ModuleType

import torch

from fp8comm.kernels import native, reference
from fp8comm.kernels.reference import squared_error
from fp8comm.kernels.table import OWN, Packed, PackOptions, Peer, Segment, Table

__all__ = [
    "OWN",
    "PackOptions",
    "Packed",
    "Peer",
    "Segment",
    "Table",
    "amax",
    "pack",
    "prepare",
    "reduce",
    "squared_error",
    "unpack",
    "use_backend",
]

NO_OPTIONS = PackOptions()

# Not thread-local: autograd and the collectives' workers run on other threads.
_selected = "native"


@contextlib.contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Run kernels on "reference" (plain PyTorch) or "native" (the default), in every thread."""
    global _selected
    if name not in ("reference", "native"):
        raise ValueError(f"the backend is 'reference' or 'native', but got {name!r}")
    previous, _selected = _selected, name
    try:
        yield
    finally:
        _selected = previous


def amax(table: Table, x: torch.Tensor, packed: Packed, options: PackOptions = NO_OPTIONS) -> None:
    """Write each segment's largest finite magnitude, as `pack` would see it, to its amax slot."""
    _check_source(table, x, options)
    _check("amax", packed.amax, table.extents.amax, x.device)
    _backend(x).amax(table, x, packed, options)


def pack(table: Table, x: torch.Tensor, packed: Packed, options: PackOptions = NO_OPTIONS) -> None:
    """Quantize. A format that needs an amax finds it in its slot, unless given a scale."""
    _check_source(table, x, options)
    _check_packed(table, packed, x.device, table.format.needs_amax and options.scale is None)
    _backend(x).pack(table, x, packed, options)


def unpack(table: Table, packed: Packed, out: torch.Tensor) -> None:
    """Decode into `out`, as the table's dtype."""
    _check("output", out, table.extents.tensor, out.device)
    _check_packed(table, packed, out.device, table.format.rule == "nv")
    _backend(out).unpack(table, packed, out)


def reduce(
    table: Table,
    packed: Packed,
    own: torch.Tensor,
    out: torch.Tensor,
    factor: float = 1.0,
    divisor: float = 1.0,
) -> None:
    """Write `sum over peers * factor / divisor`, in float32, to each segment's `sum_offset`."""
    _check("input", own, table.extents.own, out.device)
    _check("output", out, table.sum_extent(out.itemsize), out.device)
    _check_packed(table, packed, out.device, table.format.rule == "nv")
    _backend(out).reduce(table, packed, own, out, factor, divisor)


def prepare(table: Table, device: torch.device) -> None:
    """Do now what the table's first launch would, so that a CUDA graph can capture that launch."""
    native.prepare(table, device)


def _backend(tensor: torch.Tensor) -> ModuleType:
    return native if _selected == "native" and native.runs_on(tensor.device) else reference


def _check_source(table: Table, x: torch.Tensor, options: PackOptions) -> None:
    _check("input", x, table.extents.tensor, x.device)
    if options is NO_OPTIONS:
        return
    for name, value in options._asdict().items():
        if value is not None:
            _check(name, value, value.itemsize, x.device)
    if options.residual is not None:
        elements = (table.extents.tensor - max(table.addends)) // table.dtype.itemsize
        _check("residual", options.residual, elements * options.residual.itemsize, x.device)
        _check("gain", options.gain, 4, x.device)
        _check("overflowed", options.overflowed, 4, x.device)


def _check_packed(table: Table, packed: Packed, device: torch.device, reads_amax: bool) -> None:
    extents = table.extents
    _check("data", packed.data, extents.data, device)
    _check("scale", packed.scales, extents.scales, device)
    if reads_amax:
        _check("amax", packed.amax, extents.amax, device)


def _check(name: str, buffer: torch.Tensor | None, nbytes: int, device: torch.device) -> None:
    if nbytes == 0:
        return
    if buffer is None or buffer.device != device or not buffer.is_contiguous():
        raise ValueError(f"the {name} buffer must be a contiguous tensor on {device}")
    # FSDP frees a tensor's memory and leaves its shape, so the shape alone proves nothing.
    allocated = buffer.untyped_storage().nbytes() - int(buffer.storage_offset()) * buffer.itemsize
    if min(buffer.nbytes, allocated) < nbytes:
        raise ValueError(
            f"the {name} buffer needs {nbytes} bytes, but has {min(buffer.nbytes, allocated)}"
        )
