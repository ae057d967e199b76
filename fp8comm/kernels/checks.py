"""Native code sees only pointers, so every buffer is checked against what a table will touch.

This runs on every launch, and is much of a small one's time.
"""

import torch

from fp8comm._torch_private import is_real
from fp8comm.formats import check_takes_rounding
from fp8comm.kernels.table import NO_OPTIONS, OWN, Messages, PackOptions, Plain, Table

_OPTION_DTYPES = {
    "scale": (torch.float32,),
    "seen_amax": (torch.float32,),
    "key": (torch.int64,),
    "residual": (torch.float32, torch.bfloat16),
    "gain": (torch.float32,),
    "overflowed": (torch.int32,),
}


def check_buffer(name: str, buffer: torch.Tensor | None, nbytes: int, device: torch.device) -> None:
    if not nbytes:
        return
    if buffer is None or buffer.device != device or not buffer.is_contiguous():
        raise ValueError(f"the {name} buffer must be a contiguous tensor on {device}")
    try:  # `is_real`, without a call for the usual tensor.
        is_usable = type(buffer) is torch.Tensor or is_real(buffer) or buffer.is_meta
        is_usable = is_usable and buffer.untyped_storage().data_ptr() >= 0
    except RuntimeError:
        is_usable = buffer.is_meta
    if not is_usable:
        raise TypeError(f"the {name} buffer only stands in for a tensor, and has no memory")
    # FSDP frees a tensor's memory and leaves its shape, so the shape alone proves nothing.
    allocated = buffer.untyped_storage().nbytes() - buffer.storage_offset() * buffer.itemsize
    if allocated < nbytes or buffer.nbytes < nbytes:
        size = max(min(buffer.nbytes, int(allocated)), 0)
        raise ValueError(f"the {name} buffer needs {nbytes} bytes, but has {size}")


def check_plain(table: Table, x: Plain, device: torch.device, options: PackOptions) -> None:
    if table.extents.own:
        raise ValueError("only reduce takes a table with an OWN peer")
    check_tensors("tensor", table, x, table.extents.tensor, device)
    if options is not NO_OPTIONS:
        _check_options(table, device, options)


def check_tensors(name: str, table: Table, x: Plain, nbytes: int, device: torch.device) -> None:
    if isinstance(x, list) != bool(table.homes):
        raise ValueError("a table takes a list of plain tensors if and only if it has homes")
    if not isinstance(x, list):
        check_buffer(name, x, nbytes, device)
    elif nbytes:
        for index, reached in table.home_extents.items():
            check_buffer(f"{name} {index}", x[index] if index < len(x) else None, reached, device)


def check_packed(table: Table, packed: Messages, device: torch.device, reads_amax: bool) -> None:
    if isinstance(packed, list):
        if len(packed) != len(table.peers):
            raise ValueError(f"{len(table.peers)} peers need as many messages, not {len(packed)}")
        nbytes = table.extents.message - max(peer.packed_offset for peer in table.peers)
        for message, (_, offset) in zip(packed, table.peers, strict=True):
            check_buffer("message", message, 0 if offset == OWN else offset + nbytes, device)
        return
    data, scales, amax = packed
    _, _, data_bytes, scale_bytes, amax_bytes = table.extents
    if not reads_amax:
        amax_bytes = 0
    if data is scales is amax:
        check_buffer("message", data, max(data_bytes, scale_bytes, amax_bytes), device)
    else:
        check_buffer("data", data, data_bytes, device)
        check_buffer("scale", scales, scale_bytes, device)
        check_buffer("amax", amax, amax_bytes, device)


def _check_options(table: Table, device: torch.device, options: PackOptions) -> None:
    for name, value in zip(PackOptions._fields, options, strict=True):
        if value is None:
            continue
        if value.dtype not in _OPTION_DTYPES[name]:
            wanted = " or ".join(map(str, _OPTION_DTYPES[name]))
            raise ValueError(f"the {name} buffer must be {wanted}, but is {value.dtype}")
        check_buffer(name, value, value.itemsize, device)
    if options.scale is not None and table.format.block_rows and not table.format.is_exact:
        raise ValueError(f"{table.format} has no single scale to replace")
    if options.key is not None:
        check_takes_rounding(table.format)
    if options.residual is not None:
        if table.base_shift:
            raise ValueError("a table with bases takes no residual")
        elements = table.extents.tensor // table.dtype.itemsize
        check_buffer("residual", options.residual, elements * options.residual.itemsize, device)
        check_buffer("gain", options.gain, 4, device)
        check_buffer("overflowed", options.overflowed, 4, device)
