"""Copies between the host and the GPU. Here both are the CPU, so the call must tell which is meant.

A tensor counts as the GPU's unless it came from `.cpu()` or `.to(device, copy=True)`.
"""

import sys

import torch
from torch.utils._python_dispatch import _disable_current_modes

from tests.cuda.checker import faults, memory, streams

_aten = torch.ops.aten
SYNCING_OPERATORS = {
    _aten._local_scalar_dense.default,
    _aten.equal.default,
    _aten.masked_select.default,
    _aten.nonzero.default,
}


def read(tensor, cause):
    """The host needs the values of `tensor`. Returns whether it has to wait for them."""
    waits = memory.is_tracked(tensor) and _is_called_for_the_gpu() and not _block(tensor).is_on_host
    if waits:
        memory.touch(tensor, "read", faults.place())
        streams.host_waits(streams.current(), cause)
    return waits


def cpu(original, tensor, *args, **kwargs):
    result = original(tensor, *args, **kwargs)
    if read(tensor, "cpu"):
        return _on_host(result.clone())
    return result


def to(original, tensor, *args, **kwargs):
    result = original(tensor, *args, **kwargs)
    if not (args and isinstance(args[0], str | torch.device) and memory.is_tracked(result)):
        return result
    if kwargs.get("copy"):
        read(tensor, "to the host")
        return _on_host(result)
    if memory.is_tracked(tensor) and _block(tensor).is_on_host and args[0] != "cpu":
        result = result.clone()
        read(result, "upload from pageable memory")
    return result


def tolist(original, tensor):
    read(tensor, "tolist")
    return original(tensor)


def from_values(original, *args, **kwargs):
    """`torch.tensor(values, device=gpu)` copies from pageable memory, so the host waits."""
    result = original(*args, **kwargs)
    if isinstance(kwargs.get("device"), torch.device) and memory.is_tracked(result):
        _block(result).allocate(result.nbytes)
        read(result, "torch.tensor")
    return result


def pin_memory(tensor):
    """Stands for the upload that follows too, since `.to(device)` does nothing here."""
    if streams.is_capturing():
        where = faults.show(faults.place())
        faults.refuse("capture", f"a replay would upload from freed host memory, at {where}")
    with _disable_current_modes():  # The library may upload on a thread that no mode sees.
        uploaded = tensor.clone()
    _block(uploaded).allocate(uploaded.nbytes)
    memory.touch(uploaded, "write", faults.place())
    return uploaded


def _on_host(tensor):
    block = _block(tensor)
    block.is_on_host, block.owner = True, None
    return tensor


def _block(tensor):
    return memory.block_of(tensor.untyped_storage())


def _is_called_for_the_gpu():
    """Other packages keep tensors on the host on purpose: a mesh's ranks, an optimizer's steps."""
    frame = sys._getframe(1)
    while frame.f_globals.get("__name__", "").startswith(_GO_BETWEENS):
        frame = frame.f_back
    file = frame.f_code.co_filename
    return faults.is_project_file(file) or file.endswith("/distributed_c10d.py")


_GO_BETWEENS = (f"{__package__}.", "torch._compile", "torch._dynamo.eval_frame", "torch._ops")
