"""Makes CPU tensors take the CUDA backend, built on the shim. build.py gives it to pytest."""

import contextlib
import ctypes
import functools
import importlib.util
import os
import sys
import threading
import types

import pytest
import torch

_PATH = os.environ["FP8COMM_SHIM"]
_REDZONE = 4096
_asan = ctypes.CDLL(None)


class State(ctypes.Structure):
    """`ShimState` of shim.h."""

    _fields_ = tuple(
        (name, ctypes.c_int64)
        for name in (
            *("capability", "backwards", "last_blocks", "failing_call", "planted_bug"),
            *("log2_error", "exp2_error"),
            *("watched", "watched_size", "reads", "runner", "calls", "launches", "copies"),
            *("most_blocks", "device", "green_context", "stream"),
        )
    )


class Stream:
    def __init__(self, handle, index=0):
        self.cuda_stream, self.device = handle, torch.device("cpu", index)
        self.awaited, self.kept = [], []

    def record_event(self):
        return self

    def wait_event(self, event):
        self.awaited.append(event)


class FakeCuda:
    """What fp8comm/kernels/cuda.py uses of `torch.cuda`."""

    def __init__(self):
        self.current, self.capturing = Stream(0), False
        self.allocating_threads = []

    def device(self, device):
        return contextlib.nullcontext()

    stream = device

    def current_stream(self):
        return self.current

    def is_current_stream_capturing(self):
        return self.capturing


def _mark(function, start, end):
    function(ctypes.c_void_p(start), ctypes.c_size_t(end - start))


def _with_tight_bounds(kernel):
    """ASan knows only allocations, but a kernel must stay inside views of them too."""

    def run(*arguments):
        flat = [x for one in arguments for x in (one if isinstance(one, tuple | list) else (one,))]
        tensors = [x for x in flat if isinstance(x, torch.Tensor)]
        zones = []
        for x in tensors:
            storage, start, end = x.untyped_storage(), x.data_ptr(), x.data_ptr() + x.nbytes
            if x.nbytes:
                zones.append((max(start - _REDZONE, storage.data_ptr()), start))
                zones.append((end, min(end + _REDZONE, storage.data_ptr() + storage.nbytes())))
        for zone in zones:
            _mark(_asan["__asan_poison_memory_region"], *zone)
        for start, end in zones:
            for x in tensors:
                shared = max(start, x.data_ptr()), min(end, x.data_ptr() + x.nbytes)
                if shared[0] < shared[1]:
                    _mark(_asan["__asan_unpoison_memory_region"], *shared)
        try:
            kernel(*arguments)
        finally:
            for zone in zones:
                _mark(_asan["__asan_unpoison_memory_region"], *zone)

    return run


def _install():
    spec = importlib.util.spec_from_file_location("fp8comm._C", _PATH)
    sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    module.cpu.instruction_sets = lambda: ["shim"]
    module.cpu.instruction_set = lambda: "shim"
    module.cpu.set_instruction_set = lambda name: None

    from fp8comm import kernels
    from fp8comm.kernels import cuda, native

    launching, original_run = threading.local(), native._run

    def remember_table(kernel, table, *arguments):
        launching.table = table
        original_run(kernel, table, *arguments)
        del launching.table

    def run_on_the_shim(kernel, compiled, operands, threads):
        cuda.run(kernel, launching.table, compiled, operands, torch.device("cpu"))

    native._run, module.cpu.run = remember_table, run_on_the_shim
    for name in ("amax", "pack"):
        setattr(native, name, functools.partial(remember_table, getattr(module.Kernel, name)))
    module.cpu.run_job = lambda job, threads: cuda.run_job(job, torch.device("cpu"))
    kernels.prepare = lambda table, device: cuda.prepare(table, native._compiled(table), device)
    jobs = ("pack_columns", "transpose", "swizzle", "compare_rows", "update_snapshot")
    for name in ("amax", "pack", "unpack", "reduce", *jobs):
        setattr(native, name, _with_tight_bounds(getattr(native, name)))
    cuda.torch = types.SimpleNamespace(**vars(torch))

    def pin_memory(tensor):
        cuda.torch.cuda.allocating_threads.append(threading.current_thread())
        return tensor.clone()

    torch.Tensor.pin_memory = pin_memory
    torch.Tensor.record_stream = lambda tensor, stream: stream.kept.append(tensor.data_ptr())
    return cuda.torch


_torch_of_the_backend = _install()
_torch_of_the_backend.cuda = FakeCuda()


@pytest.fixture
def fake_cuda(monkeypatch):
    monkeypatch.setattr(_torch_of_the_backend, "cuda", FakeCuda())
    return _torch_of_the_backend.cuda


@pytest.fixture
def gpu():
    """The shim's `State`, which is put back afterwards."""
    state = State.in_dll(ctypes.CDLL(_PATH), "shim_state")
    before = bytes(state)
    state.calls = state.launches = state.copies = state.most_blocks = 0
    yield state
    ctypes.memmove(ctypes.addressof(state), before, len(before))
