"""The peak memory of one step. The process's own peak statistics stay as they are."""

import contextlib
import mmap
import threading
from collections.abc import Callable, Iterator
from pathlib import Path

import torch

from fp8comm._torch_private.observing import tracing_cuda_peak

_STATM = Path("/proc/self/statm")
_POLL_SECONDS = 0.001


def measuring_peak(
    device: torch.device, report: Callable[[int], None]
) -> contextlib.AbstractContextManager[None]:
    """Report the block's peak at its end: tensors' bytes on a GPU, and else the resident set."""
    if device.type == "cuda":
        return tracing_cuda_peak(device, report)
    return _polling(report) if _STATM.exists() else contextlib.nullcontext()


@contextlib.contextmanager
def _polling(report: Callable[[int], None]) -> Iterator[None]:
    has_ended = threading.Event()

    def poll() -> None:
        peak = _resident_bytes()
        while not has_ended.wait(_POLL_SECONDS):
            peak = max(peak, _resident_bytes())
        report(peak)

    thread = threading.Thread(target=poll, name="fp8comm-trial", daemon=True)
    thread.start()
    try:
        yield
    finally:
        has_ended.set()
        thread.join()


def _resident_bytes() -> int:
    return int(_STATM.read_text().split()[1]) * mmap.PAGESIZE
