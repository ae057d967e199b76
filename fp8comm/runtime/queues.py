"""Runs a group's jobs in call order: on a worker thread for gloo, on streams for CUDA."""

import atexit
import concurrent.futures
import contextlib
import functools
import queue
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from typing import Any, TypeVar

import torch

from fp8comm import _streams
from fp8comm.runtime.handle import Handle, resolved
from fp8comm.runtime.health import Health
from fp8comm.runtime.peer_memory import PeerMemory
from fp8comm.transport import Transport

T = TypeVar("T")
_GRACE_SECONDS = 2


class Queue:
    """Runs each job at once, on the calling thread. A job that fails breaks the group."""

    def __init__(self, transport: Transport, health: Health) -> None:
        self.transport, self.health = transport, health
        self.peer_memory: PeerMemory | None = None

    def run(self, job: Callable[[], T]) -> T:
        with self.health:
            return job()

    def start(self, job: Callable[[], T], tensors: Iterable[torch.Tensor] = ()) -> Handle[T]:
        """Run `job` in the background. It touches only `tensors` and what it allocates."""
        return Handle(resolved(self.run(job)))

    def run_for_host(self, job: Callable[[], T]) -> T:
        """Run a job that reads no caller's tensor, and whose result the host waits for."""
        return self.run(job)

    @contextlib.contextmanager
    def prioritized(self, priority: int | None) -> Iterator[None]:
        """Jobs that are started in the block get this CUDA stream priority; None is high."""
        yield


class StreamQueue(Queue):
    """Enqueues every phase at the call. Blocking jobs use the current stream, others its own."""

    def __init__(self, transport: Transport, health: Health) -> None:
        super().__init__(transport, health)
        self._stream = _streams.SideStream(transport.device)
        self._by_priority: dict[int | None, _streams.SideStream] = {None: self._stream}
        self._chosen = self._last_used = self._stream
        self._last: _streams.Mark | None = None

    def run(self, job: Callable[[], T]) -> T:
        with self.health:
            # Within a capture, only this orders two jobs that share a plan's buffer or a residual.
            if self._last is not None and not self._last.joined:
                self._last.join()
            return job()

    def start(self, job: Callable[[], T], tensors: Iterable[torch.Tensor] = ()) -> Handle[T]:
        with self.health, self._chosen.forked(tensors):
            if self._last is not None and self._last_used is not self._chosen:
                self._last.join()
            result = job()
        self._last, self._last_used = self._chosen.mark(), self._chosen
        return Handle(resolved(result), self._last)

    def run_for_host(self, job: Callable[[], T]) -> T:
        # Not the current stream, or the host would wait for all the compute queued there.
        with self.health, self._stream.entered():
            return job()

    @contextlib.contextmanager
    def prioritized(self, priority: int | None) -> Iterator[None]:
        if priority is not None and priority not in self._by_priority:
            self._by_priority[priority] = _streams.SideStream(self.transport.device, priority)
        self._chosen = self._by_priority[priority]
        try:
            yield
        finally:
            self._chosen = self._stream


class WorkerQueue(Queue):
    """Background jobs get a thread. Blocking ones run on the caller's, which saves two switches."""

    def __init__(self, transport: Transport, health: Health) -> None:
        super().__init__(transport, health)
        self._jobs = queue.SimpleQueue[Any]()
        self._running = threading.Lock()
        self._worker: threading.Thread | None = None
        self._idle = threading.Condition()
        self._queued = 0

    def run(self, job: Callable[[], T]) -> T:
        with self.health:
            if self._queued:
                self._drain()
                self.health.check()
            with self._running:
                return job()

    def start(self, job: Callable[[], T], tensors: Iterable[torch.Tensor] = ()) -> Handle[T]:
        future = Future[T]()
        with self.health, self._idle:
            if self._worker is None:
                self._worker = threading.Thread(
                    target=_work, args=[self._jobs], name="fp8comm", daemon=True
                )
                self._worker.start()
                weakref.finalize(self, self._jobs.put, None).atexit = False
                _working.add(self)
            self._queued += 1
            mode = torch.is_inference_mode_enabled()
            self._jobs.put(functools.partial(self._run_queued, [job], future, mode))
        return Handle(future)

    def _drain(self, timeout: float | None = None) -> bool:
        with self._idle:
            return self._idle.wait_for(lambda: not self._queued, timeout)

    def close(self) -> None:
        """Finish the queued jobs at exit, since peers are waiting for them."""
        if self._worker is not None and self._worker.is_alive():
            self._jobs.put(None)
            self._worker.join()
            self._worker = None

    def _run_queued(self, box: list[Callable[[], T]], future: Future[T], inference: bool) -> None:
        try:
            with self.health, self._running, torch.inference_mode(inference), torch.no_grad():
                # Taken out of its box, so that its tensors are freed before its caller goes on.
                complete = functools.partial(future.set_result, box.pop()())
        except BaseException as error:
            complete = functools.partial(future.set_exception, error)
        with self._idle:
            self._queued -= 1
            self._idle.notify_all()
        complete()  # Last, since a future's callback may make a blocking call.


class PeerQueue(WorkerQueue):
    """The queue of sends and receives. A peer may come late, so `timeout` starts at `wait()`."""

    def __init__(self, transport: Transport, health: Health, timeout: float) -> None:
        super().__init__(transport, health)
        self._timeout = timeout

    def run(self, job: Callable[[], T]) -> T:
        # If this is interrupted, the job stays behind, and would take a later call's message.
        with self.health:
            return self.start(job).wait()

    def start(self, job: Callable[[], T], tensors: Iterable[torch.Tensor] = ()) -> Handle[T]:
        return Handle(super().start(job)._future, patience=self._wait_for)

    def close(self) -> None:
        if self._worker is not None and self._worker.is_alive() and not self._drain(_GRACE_SECONDS):
            self.transport.disconnect()
        super().close()

    def _wait_for(self, future: Future[Any]) -> None:
        if concurrent.futures.wait([future], self._timeout).not_done:
            error = RuntimeError(f"Timed out after waiting {self._timeout:g} s for the peer")
            self.health.abandon(error)
            raise error


def _work(jobs: "queue.SimpleQueue[Any]") -> None:
    while job := jobs.get():
        job()
        del job  # An idle worker must not keep its queue alive.


_working = weakref.WeakSet[WorkerQueue]()


@atexit.register
def _close_all() -> None:
    # Disconnecting ends all of a group's transfers, so its collectives go first.
    for worker in sorted(_working, key=lambda worker: isinstance(worker, PeerQueue)):
        worker.close()
