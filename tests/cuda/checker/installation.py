"""Puts the stand-ins in the place of torch's and fp8comm's own, for the rest of the process."""

import contextlib
import functools
import itertools
import types

import torch
import torch._dynamo  # It inspects torch.cuda's classes as it is imported, so it goes first.
import torch.distributed as dist
import torch.utils._device
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

from fp8comm import _streams, _torch_private, kernels
from fp8comm._torch_private import subgroups
from fp8comm.kernels import changes, cuda, native
from fp8comm.parallel import gradients
from fp8comm.transport import GlooTransport
from tests.cuda.checker import (
    faults,
    futures,
    graphs,
    host,
    launches,
    memory,
    nccl,
    streams,
    symmetric,
)
from tests.cuda.checker.operators import Operators

_session_numbers = itertools.count()
_H100 = types.SimpleNamespace(multi_processor_count=132)


@functools.cache
def install():
    if torch.cuda.is_available():
        raise RuntimeError("the stream checker replaces torch.cuda: set CUDA_VISIBLE_DEVICES=''")
    # Replacing its code reaches the modules that have imported it by name too.
    _streams.has_streams.__code__ = (lambda device: device.type in ("cpu", "cuda")).__code__
    _streams.future = lambda device: futures.Future()
    GlooTransport.disconnect = lambda self: None  # Every group stands for one of NCCL's.

    for module in (torch.cuda, torch.cpu):  # FSDP takes its own streams from torch.cpu.
        module.Stream, module.Event = streams.Stream, streams.Event
        module.stream, module.current_stream = streams.use, streams.current
        module.synchronize = functools.partial(streams.synchronize)  # Dynamo wants two objects.
    torch.accelerator.current_stream = functools.partial(streams.current)
    torch.cuda.device = type("device", (contextlib.nullcontext,), {})
    torch.cuda.get_device_properties = lambda device: _H100
    _torch_private.symmetric_memory = lambda: symmetric.SymmetricMemory
    torch.cuda.is_current_stream_capturing = streams.is_capturing

    torch.Tensor.record_stream = memory.record_stream
    torch.Tensor.pin_memory = host.pin_memory
    _wrap(torch.Tensor, "pin_memory", launches.remember_upload)
    _wrap(torch.Tensor, "cpu", host.cpu)
    _wrap(torch.Tensor, "to", host.to)
    _wrap(torch.Tensor, "tolist", host.tolist)
    _wrap(torch.Tensor, "numpy", host.numpy)
    _wrap(torch.Tensor, "new_tensor", host.new_tensor)
    torch.Tensor.device, gradients._CPU = property(host.device_of), host.DEVICE
    torch.utils._device._device_constructors()  # `with torch.device(...)` must know the originals.
    _wrap(torch, "tensor", host.from_values)
    for name in host.FACTORIES:
        _wrap(torch, name, host.factory)
    _wrap(torch.UntypedStorage, "resize_", memory.resize)
    _wrap(dist, "batch_isend_irecv", nccl.batch_isend_irecv)
    _wrap(subgroups, "create", nccl.create_subgroup)

    jobs = ("pack_columns", "transpose", "swizzle", "compare_rows", "update_snapshot")
    for name in ("amax", "pack", "unpack", "reduce", *jobs):
        _wrap(native, name, graphs.replayed(getattr(launches, name)))
    for name in ("find", "join", "apply"):
        _wrap(changes.native, name, getattr(launches, name))
    kernels.prepare = launches.prepare
    cuda._C = launches.EXTENSION


@contextlib.contextmanager
def checking():
    """Raises a `CheckerError` at the end if the body has a fault. All ranks enter it; it nests."""
    install()
    streams.finish_all()
    outer, faults.found = faults.found, []
    is_nested = any(isinstance(mode, Operators) for mode in _get_current_dispatch_mode_stack())
    try:
        with (
            nccl.session(str(next(_session_numbers))),
            contextlib.nullcontext() if is_nested else Operators(),
        ):
            yield
    except Exception as error:
        if faults.found:
            raise faults.CheckerError(faults.found) from error
        raise
    else:
        if faults.found:
            raise faults.CheckerError(faults.found)
    finally:
        faults.found = outer
        streams.finish_all()


def _wrap(owner, name, wrapper):
    original = getattr(owner, name)

    @functools.wraps(original)
    def wrapped(*args, **kwargs):
        return wrapper(original, *args, **kwargs)

    setattr(owner, name, wrapped)
