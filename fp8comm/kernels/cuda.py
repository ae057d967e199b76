"""Launches the CUDA kernels on torch's streams, and keeps each table's copy on the device."""

import functools
import warnings
from concurrent.futures import ThreadPoolExecutor

import torch

from fp8comm import _C
from fp8comm.kernels.table import Table


@functools.cache
def is_built() -> bool:
    if _C.cuda is None:
        warnings.warn(
            "fp8comm was built without CUDA, so CUDA tensors take the slow PyTorch reference. "
            "Put nvcc on PATH or set CUDA_HOME, then reinstall with FP8COMM_CUDA=1 and pip's "
            "--force-reinstall --no-deps --no-cache-dir.",
            RuntimeWarning,
            stacklevel=2,
        )
    return _C.cuda is not None


def run(
    kernel: _C.Kernel, table: Table, compiled: _C.Table, operands: _C.Operands, device: torch.device
) -> None:
    """Enqueue the kernel on the device's current stream."""
    layout = _layout(table, compiled)
    with torch.cuda.device(device):
        stream = torch.cuda.current_stream()
        address = 0 if layout.is_inline else _image(table, layout, stream).address_on(stream)
        where = stream.device.index, stream.cuda_stream
        if nbytes := _C.cuda.scratch_bytes(operands):
            # For more addresses than a kernel's arguments hold. Only this stream can reuse it.
            scratch = torch.empty(nbytes, dtype=torch.uint8, device=device)
            _C.cuda.run(kernel, layout, address, operands, *where, scratch.data_ptr())
        else:
            _C.cuda.run(kernel, layout, address, operands, *where)


def run_job(job: object, device: torch.device) -> None:
    with torch.cuda.device(device):
        stream = torch.cuda.current_stream()
        _C.cuda.run_job(job, stream.device.index, stream.cuda_stream)


def prepare(table: Table, compiled: _C.Table, device: torch.device) -> None:
    layout = _layout(table, compiled)
    with torch.cuda.device(device):
        stream = torch.cuda.current_stream()
        _C.cuda.load(layout, stream.device.index)
        if not layout.is_inline:
            _image(table, layout, stream)


class _Image:
    """A table's lists in device memory, uploaded without blocking the host."""

    def __init__(self, lists: bytearray, stream: torch.cuda.Stream) -> None:
        with torch.cuda.device(stream.device), torch.cuda.stream(stream):
            # torch keeps pinned memory from reuse until the copies that read it are done.
            pinned = torch.frombuffer(lists, dtype=torch.uint8).pin_memory()
            self._memory = pinned.to(stream.device, non_blocking=True)
        self._uploaded = stream.record_event()
        self._ready_streams = {stream.cuda_stream}

    def address_on(self, stream: torch.cuda.Stream) -> int:
        """The address for kernels on the current `stream`; valid even if the table is freed."""
        if torch.cuda.is_current_stream_capturing():
            # A capture cannot wait for an earlier event; torch.cuda.graph synchronizes on entry.
            _captured.add(self)
        elif stream.cuda_stream not in self._ready_streams:
            stream.wait_event(self._uploaded)
            self._memory.record_stream(stream)
            self._ready_streams.add(stream.cuda_stream)
        return self._memory.data_ptr()


# A graph holds bare addresses and does not say when it dies, so what it has seen stays for good.
_captured: set[_Image] = set()


def _layout(table: Table, compiled: _C.Table) -> "_C.cuda.Layout":
    if "cuda" not in table.prepared:
        table.prepared["cuda"] = _C.cuda.Layout(compiled)
    return table.prepared["cuda"]


def _image(table: Table, layout: "_C.cuda.Layout", stream: torch.cuda.Stream) -> _Image:
    key = ("cuda", stream.device.index)
    if key not in table.prepared:
        if torch.cuda.is_current_stream_capturing():
            raise RuntimeError(
                f"a {table.format} layout of {len(table.segments)} segments and "
                f"{len(table.peers)} peers is first used during CUDA graph capture, which cannot "
                "upload it; make the same call once before capturing"
            )
        # torch.compile's "reduce-overhead" warms up with all that this thread allocates going to
        # the graph's pool, and refuses what stays there.
        with ThreadPoolExecutor(1) as other_thread:
            image = other_thread.submit(_Image, layout.image(), stream).result()
        # If two threads get here, both must use the copy that is kept.
        table.prepared.setdefault(key, image)
    return table.prepared[key]
