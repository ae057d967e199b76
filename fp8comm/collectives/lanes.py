"""Runs operations in call order: on a worker thread for gloo, on streams for CUDA.

`Handle.wait()` never starts communication, so handles may be waited on in any order.
"""

import concurrent.futures
import threading
from collections.abc import Callable, Iterable
from typing import Generic, TypeVar

import torch

from fp8comm import _streams, kernels

T = TypeVar("T")


class Handle(Generic[T]):
    """An operation in flight. Leave its inputs and outputs alone until `wait()` returns."""

    def __init__(
        self, future: "concurrent.futures.Future[T]", pending: _streams.Mark | None = None
    ) -> None:
        self._future = future
        self._pending = pending
        self._waited = False

    def wait(self) -> T:
        """Return the result. On CUDA the current stream waits, and the host does not."""
        self._waited = True
        if self._pending is not None:
            self._pending.join()
        return self._future.result()

    def is_completed(self) -> bool:
        return self._future.done() and (self._pending is None or self._pending.is_reached())


class Lane:
    """Runs each job at once, on the calling thread: for CPU backends other than gloo."""

    def run(self, job: Callable[[], T]) -> T:
        return job()

    def start(self, job: Callable[[], T], tensors: Iterable[torch.Tensor] = ()) -> Handle[T]:
        """Run `job` in the background. It touches only `tensors` and what it allocates."""
        return Handle(_resolved(job()))

    def run_for_host(self, job: Callable[[], T]) -> T:
        """Run a job that reads no caller's tensor, and whose result the host waits for."""
        return self.run(job)

    def scratch(self, nbytes: int, device: torch.device) -> torch.Tensor:
        """A buffer for the running job alone."""
        return kernels.empty([nbytes], torch.uint8, device)


class ThreadLane(Lane):
    def __init__(self) -> None:
        self._worker = concurrent.futures.ThreadPoolExecutor(1, thread_name_prefix="fp8comm")
        self._running = threading.Lock()
        self._idle = threading.Condition()
        self._queued = 0
        self._scratch: torch.Tensor | None = None

    def run(self, job: Callable[[], T]) -> T:
        # The calling thread does the work, which saves two thread switches.
        with self._idle:
            while self._queued:
                self._idle.wait()
        with self._running:
            return job()

    def start(self, job: Callable[[], T], tensors: Iterable[torch.Tensor] = ()) -> Handle[T]:
        inference = torch.is_inference_mode_enabled()

        def work() -> T:
            try:
                with self._running, torch.inference_mode(inference), torch.no_grad():
                    return job()
            finally:
                with self._idle:
                    self._queued -= 1
                    self._idle.notify_all()

        with self._idle:
            future = self._worker.submit(work)
            self._queued += 1
        return Handle(future)

    def scratch(self, nbytes: int, device: torch.device) -> torch.Tensor:
        # Fresh pages cost several copies' time, and jobs run one at a time, so one buffer serves.
        if self._scratch is None or len(self._scratch) < nbytes:
            self._scratch = None
            with torch.inference_mode(False):
                self._scratch = super().scratch(nbytes, device)
        return self._scratch


class StreamLane(Lane):
    """Enqueues every phase at the call. Blocking jobs use the current stream, others its own."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = _streams.SideStream(device)
        self._last: _streams.Mark | None = None

    def run(self, job: Callable[[], T]) -> T:
        # Within a capture, only this orders two jobs that share a plan's buffer or a residual.
        if self._last is not None and not self._last.joined:
            self._last.join()
        return job()

    def run_for_host(self, job: Callable[[], T]) -> T:
        if _streams.is_capturing(self._device):
            raise RuntimeError(
                "ranks cannot agree while a CUDA graph is captured; use a plan or agree=False"
            )
        # Not the current stream, or the host would wait for all the compute queued there.
        with self._stream.entered():
            return job()

    def start(self, job: Callable[[], T], tensors: Iterable[torch.Tensor] = ()) -> Handle[T]:
        with self._stream.forked(tensors):
            result = job()
        self._last = self._stream.mark()
        return Handle(_resolved(result), self._last)


def _resolved(result: T) -> "concurrent.futures.Future[T]":
    future: concurrent.futures.Future[T] = concurrent.futures.Future()
    future.set_result(result)
    return future
