"""Tells the host's tensors from the GPU's, although both lie in the CPU's memory here.

A tensor counts as the GPU's unless it came from `.cpu()` or `.to("cpu")`, the library made it with
`device="cpu"` or with no device, or it was computed from such tensors alone. The library sees those
on `DEVICE`, which is not equal to the GPU's, so it moves and checks them as it would on a GPU.
"""

import sys

import torch
from torch.utils._python_dispatch import _disable_current_modes

from tests.cuda.checker import faults, memory, streams

DEVICE = torch.device("cpu", 0)
FACTORIES = (
    "empty",
    "zeros",
    "ones",
    "full",
    "arange",
    "rand",
    "randn",
    "frombuffer",
    "from_numpy",
)

_aten = torch.ops.aten
SYNCING_OPERATORS = {
    _aten._local_scalar_dense.default,
    _aten.equal.default,
    _aten.masked_select.default,
    _aten.nonzero.default,
}
_GO_BETWEENS = (f"{__package__}.", "torch._compile", "torch._dynamo.eval_frame", "torch._ops")
_GO_BETWEENS += ("torch._tensor",)
_C10D = ("torch.distributed.distributed_c10d", "torch.distributed.c10d_logger")
_real_device = torch._C.TensorBase.device.__get__


def read(tensor, cause, blocks=True):
    """The host needs the values of `tensor`. Returns whether it has to wait for them."""
    waits = memory.is_tracked(tensor) and _is_called_for_the_gpu() and not holds(tensor)
    if waits:
        memory.touch(tensor, "read", faults.place())
        streams.host_waits(streams.current(), cause, blocks)
    return waits


def holds(tensor):
    return memory.is_tracked(tensor) and memory.is_on_host(tensor.untyped_storage())


def take(tensor):
    """From now on `tensor` is the host's."""
    if memory.is_tracked(tensor):
        block = memory.block_of(tensor.untyped_storage())
        block.is_on_host, block.owner = True, None
    return tensor


def check_one_device(subject, tensors, takes_scalars=False):
    """Refuse a call of the library's that mixes the host's tensors with the GPU's."""
    kinds = {
        holds(tensor)
        for tensor in tensors
        if memory.is_tracked(tensor) and not (takes_scalars and not tensor.dim() and holds(tensor))
    }
    if len(kinds) > 1:
        refuse_from_library(f"{subject} gets tensors of both the host and the GPU")


def refuse_from_library(text):
    # A test's own tensors are the GPU's only by default, so it may mix them as it likes.
    if _is_library(_caller(through=_C10D)):
        faults.refuse("wrong device", f"{text}, at {faults.show(faults.place())}")


def device_of(tensor):
    if _is_library(sys._getframe(1)) and holds(tensor):
        return DEVICE
    return _real_device(tensor)


def cpu(original, tensor, *args, **kwargs):
    result = original(tensor, *args, **kwargs)
    return _copied(result, to_host=True) if read(tensor, "cpu") else result


def to(original, tensor, *args, **kwargs):
    result, target = original(tensor, *args, **kwargs), kwargs.get("device", args and args[0])
    is_tensor = isinstance(target, torch.Tensor)
    if not ((is_tensor or isinstance(target, str | torch.device)) and memory.is_tracked(result)):
        return result
    blocks = not kwargs.get("non_blocking")
    if not is_tensor and target == "cpu" and _knows_one_device(_caller().f_code.co_filename):
        return result
    if holds(target) if is_tensor else target in ("cpu", DEVICE):
        return _copied(result, to_host=True) if read(tensor, "to the host", blocks) else result
    if holds(tensor):
        result = _copied(result, to_host=False)
        read(result, "upload from pageable memory", blocks)
    return result


def copy(target, source, non_blocking=False):
    """`copy_` is the one operator that crosses over. Unless told otherwise, the host waits."""
    if holds(target) != holds(source) and not non_blocking and _is_library(_caller()):
        read(source if holds(target) else target, "copy_")


def tolist(original, tensor):
    read(tensor, "tolist")
    return original(tensor)


def numpy(original, tensor, *, force=False):
    if force:
        read(tensor, "numpy")
    elif _is_library(sys._getframe(2)) and memory.is_tracked(tensor) and not holds(tensor):
        refuse_from_library("numpy() gets a tensor of the GPU")
    return original(tensor, force=force)


def factory(original, *args, **kwargs):
    result = original(*args, **kwargs)
    if torch.compiler.is_compiling() or not _is_made_for_the_host(kwargs):
        return result
    return take(result)


def from_values(original, *args, **kwargs):
    """`torch.tensor(values, device=gpu)` copies from pageable memory, so the host waits."""
    result = original(*args, **kwargs)
    if torch.compiler.is_compiling():
        return result
    if _is_made_for_the_host(kwargs):
        return take(result)
    if isinstance(kwargs.get("device"), torch.device) and memory.is_tracked(result):
        memory.block_of(result.untyped_storage()).allocate(result.nbytes, faults.place())
        read(result, "torch.tensor")
    return result


def new_tensor(original, tensor, *args, **kwargs):
    result = original(tensor, *args, **kwargs)
    return take(result) if holds(tensor) and "device" not in kwargs else result


def pin_memory(tensor):
    """Stands for the upload that follows too, since `.to(device)` does nothing here."""
    if streams.is_capturing():
        where = faults.show(faults.place())
        faults.refuse("capture", f"a replay would upload from freed host memory, at {where}")
    return _copied(tensor, to_host=False)


def _copied(tensor, to_host):
    with _disable_current_modes():  # The library may upload on a thread that no mode sees.
        result = tensor.clone()
    if to_host:
        return take(result)
    here = faults.place()
    memory.block_of(result.untyped_storage()).allocate(result.nbytes, here)
    memory.touch(result, "write", here)
    return result


def _is_made_for_the_host(kwargs):
    return kwargs.get("device") in (None, "cpu", DEVICE) and _is_library(sys._getframe(3))


def _caller(through=()):
    frame = sys._getframe(1)
    while frame.f_back and frame.f_globals.get("__name__", "").startswith(_GO_BETWEENS + through):
        frame = frame.f_back
    return frame


def _knows_one_device(file):
    """To other packages, and to the helpers of one-process tests, "cpu" is the job's device."""
    return not faults.is_project_file(file) or "/tests/unit/" in file


def _is_library(frame):
    return frame.f_globals.get("__name__", "").startswith("fp8comm.")


def _is_called_for_the_gpu():
    """Other packages keep tensors on the host on purpose: a mesh's ranks, an optimizer's steps."""
    file = _caller().f_code.co_filename
    return faults.is_project_file(file) or file.endswith("/distributed_c10d.py")
