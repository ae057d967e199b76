"""Several of torch.distributed's operations as one `Work`."""

import datetime
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist

from fp8comm._torch_private import group as torch_group

_SHORTEST_TIMEOUT = datetime.timedelta(milliseconds=1)  # To torch, zero means no timeout.


class Works(dist.Work):
    """Waits for all of `works`. Its result is `tensors`, or else that of the last work."""

    def __init__(
        self, works: Sequence[dist.Work | None], tensors: list[torch.Tensor] | None = None
    ) -> None:
        super().__init__()
        self._works = [work for work in works if work is not None]
        self._tensors = [] if tensors is None and not self._works else tensors

    def wait(self, timeout: datetime.timedelta | None = None) -> bool:
        """The timeout is for all of them together."""
        start, succeeded = time.monotonic(), True
        for work in self._works:
            if timeout:
                left = timeout - datetime.timedelta(seconds=time.monotonic() - start)
                succeeded &= work.wait(max(left, _SHORTEST_TIMEOUT))
            else:
                succeeded &= work.wait()
        return succeeded

    def synchronize(self) -> None:
        for work in self._works:
            work.synchronize()

    def is_completed(self) -> bool:
        return all(work.is_completed() for work in self._works)

    def is_success(self) -> bool:
        return all(work.is_success() for work in self._works)

    def result(self) -> list[torch.Tensor]:
        return self._works[-1].result() if self._tensors is None else self._tensors

    def get_future(self) -> torch.futures.Future[Any]:
        # `collect_all` would forget the streams, but a callback's future records what it waits for.
        def then(later: torch.futures.Future[Any]) -> Callable[[Any], Any]:
            return lambda earlier: (earlier.wait(), later.wait())[1]

        futures = [work.get_future() for work in self._works]
        if self._tensors is not None:
            futures.append(torch.futures.Future())
            futures[-1].set_result(self._tensors)
        joined = futures[0]
        for future in futures[1:]:
            joined = joined.then(then(future))
        return joined


class RegisteredWork(Works):
    """A work that `wait_tensor` on any of its outputs waits for too."""

    def __init__(self, work: dist.Work, outs: Sequence[torch.Tensor]) -> None:
        super().__init__([work])
        self._outs = outs
        for out in outs:
            torch_group.register_work(out, work)

    def wait(self, timeout: datetime.timedelta | None = None) -> bool:
        succeeded = super().wait(timeout)
        for out in self._outs:
            torch_group.wait_tensor(out)
        return succeeded
