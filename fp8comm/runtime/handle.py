"""The result of an operation that is still running."""

import concurrent.futures
import contextlib
import datetime
import time
from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar

import torch
import torch.distributed as dist

from fp8comm import _streams

T = TypeVar("T")
_POLL_SECONDS = 0.001


class Handle(Generic[T]):
    """An operation in flight. Leave its inputs and outputs alone until `wait()` returns.

    Waiting starts nothing, so handles may be waited on in any order, and more than once.
    """

    __module__ = "fp8comm"

    def __init__(
        self,
        future: "concurrent.futures.Future[T]",
        pending: _streams.Mark | None = None,
        patience: "Callable[[concurrent.futures.Future[T]], None] | None" = None,
    ) -> None:
        self._future, self._pending, self._patience = future, pending, patience
        self._written: Sequence[torch.Tensor] = ()
        self._results: Sequence[torch.Tensor] = ()
        """What the waiting stream may read: the outputs, and any buffer that the result views."""
        self._waited = False

    def wait(self) -> T:
        """Return the result. On CUDA the current stream waits, and the host does not.

        Raises:
            RuntimeError: If the operation failed, or a peer did not take part in time.
        """
        self._waited = True
        if self._pending is not None:
            self._pending.join(self._results)
        if self._patience is not None:
            self._patience(self._future)
        return self._future.result()

    def is_completed(self) -> bool:
        """Whether the operation has finished, on the GPU too. It never blocks."""
        return self._future.done() and (self._pending is None or self._pending.is_reached())

    def work(self) -> dist.Work:
        """The same operation as a `torch.distributed.Work`.

        Its future and `result()` give the list of tensors that the operation writes, as torch's do.
        """
        return _Work(self)


class _Work(dist.Work):
    def __init__(self, handle: Handle[Any]) -> None:
        super().__init__()
        self._handle = handle

    def wait(self, timeout: datetime.timedelta | None = None) -> bool:
        """With a timeout the host waits, on CUDA too. The operation goes on after it expires."""
        if timeout and not self._completes_within(seconds := timeout.total_seconds()):
            raise RuntimeError(f"Operation timed out after {seconds:g} s; it is still running")
        self._handle.wait()
        return True

    def synchronize(self) -> None:
        if self._handle._pending is not None:
            self._handle.wait()

    def is_completed(self) -> bool:
        return self._handle.is_completed()

    def is_success(self) -> bool:
        return not (self._handle._future.done() and self._handle._future.exception())

    def result(self) -> list[torch.Tensor]:
        if not self._handle._future.done():
            raise RuntimeError("the operation is still running; call wait() before result()")
        self._handle._future.result()
        return list(self._handle._written)

    def _completes_within(self, seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        concurrent.futures.wait([self._handle._future], seconds)
        while not self.is_completed():  # A CUDA event has no wait with a timeout.
            if time.monotonic() >= deadline:
                return False
            time.sleep(_POLL_SECONDS)
        return True

    def get_future(self) -> torch.futures.Future[list[torch.Tensor]]:
        written, pending = list(self._handle._written), self._handle._pending
        done = _streams.future(written[0].device if written else torch.device("cpu"))

        def complete(finished: "concurrent.futures.Future[Any]") -> None:
            if error := finished.exception():
                done.set_exception(error)  # type: ignore[arg-type]
            else:
                done.set_result(written)

        # On CUDA, completing it records an event on the current stream for its readers.
        with pending.entered() if pending else contextlib.nullcontext():
            self._handle._future.add_done_callback(complete)
        return done


def resolved(result: T) -> "concurrent.futures.Future[T]":
    future: concurrent.futures.Future[T] = concurrent.futures.Future()
    future.set_result(result)
    return future
