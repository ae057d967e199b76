"""A Python process group that hands every call to another group, and counts its bytes."""

import concurrent.futures
import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from fp8comm import _streams
from fp8comm._torch_private import group as torch_group
from fp8comm.parallel.group.works import Works
from fp8comm.runtime import Counters, Handle, Queue, communicator, record_stock


@torch_group.never_compiled
class PassingGroup(dist.ProcessGroup):
    def __init__(self, inner: dist.ProcessGroup) -> None:
        super().__init__(inner.rank(), inner.size())  # type: ignore[call-arg, arg-type]
        self.inner = self._fp8comm_inner = inner
        self.counters, self._ranks, self._name = Counters(), inner.size(), ""
        self._totals: list[Counters] = []
        """Counters that it shares with other groups."""
        self._callers_wait = False
        """Whether its callers wait for each call before another one reads its result."""
        self._coalesced: list[dist.Work] | None = None
        self._background: dict[Queue, Handle[None]] = {}
        """For each queue, the end of the last job that this group started on it."""
        torch_group.register_wrapper(self, inner)

    def _pass(self, method: str, nbytes: float, *args: Any, **kwargs: Any) -> dist.Work:
        call = functools.partial(getattr(self.inner, method), *args, **kwargs)
        is_async = all(getattr(given, "asyncOp", True) for given in (*args, *kwargs.values()))
        # NCCL finishes a group's calls in order, so some callers wait only for their last.
        for queue, last in self._background.items():
            if last._pending is None or last._pending.joined:
                continue
            if is_async:
                call = functools.partial(_call_on_side_stream, queue, call)
            else:
                last.wait()
        work = call()
        if is_async and method != "barrier" and not self._callers_wait:
            self._order_later_jobs_behind(work, args)
        record_stock(int(nbytes), (self.counters, *self._totals))
        return self._started(work)

    def _order_later_jobs_behind(self, work: dist.Work, tensors: Any) -> None:
        """On NCCL, a later call may read this one's result before anyone has waited for it."""
        if (tensor := first_tensor(tensors)) is None or not _streams.has_streams(tensor.device):
            return
        comm, device = communicator(self.inner), tensor.device
        if comm.has_pairs(device):  # gloo keeps no order, and its future would block the host.
            # Unlike the work's own wait, the future's leaves the caller's tensors held.
            wait = work.get_future().wait
            if _streams.is_capturing(device):  # A capture must not end with a stream left out.
                wait()
            else:
                comm.queue(device).start(wait)

    def _note_background_job(self, queue: Queue, handle: Handle[None]) -> None:
        # A handle of its own, which keeps none of the job's tensors alive.
        self._background[queue] = Handle(handle._future, handle._pending)

    def _started(self, work: dist.Work) -> dist.Work:
        if self._coalesced is not None:
            self._coalesced.append(work)
        return work

    # The inner group must not defer its calls: a decode would then run before its bytes arrive.
    def _start_coalescing(self, device: torch.device) -> None:
        self._coalesced = []

    def _end_coalescing(self, device: torch.device) -> dist.Work:
        works, self._coalesced = self._coalesced or [], None
        return Works(works)

    def barrier(self, *args: Any, **kwargs: Any) -> dist.Work:
        """As gloo's, it ends only after the group's earlier calls."""
        work = self._pass("barrier", 0, *args, **kwargs)
        running = [last.work() for last in self._background.values() if not last._future.done()]
        return Works([work, *running], []) if running else work

    def broadcast(self, tensors: Any, *args: Any, **kwargs: Any) -> dist.Work:
        sent = nbytes(tensors) * (self._ranks - 1) * self._is_root(*args, **kwargs)
        return self._pass("broadcast", sent, tensors, *args, **kwargs)

    def reduce(self, tensors: Any, *args: Any, **kwargs: Any) -> dist.Work:
        sent = nbytes(tensors) * (not self._is_root(*args, **kwargs))
        return self._pass("reduce", sent, tensors, *args, **kwargs)

    def gather(self, outs: Any, tensors: Any, *args: Any, **kwargs: Any) -> dist.Work:
        sent = nbytes(tensors) * (not self._is_root(*args, **kwargs))
        return self._pass("gather", sent, outs, tensors, *args, **kwargs)

    def scatter(self, outs: Any, tensors: Any, *args: Any, **kwargs: Any) -> dist.Work:
        sent = nbytes(outs) * (self._ranks - 1) * self._is_root(*args, **kwargs)
        return self._pass("scatter", sent, outs, tensors, *args, **kwargs)

    def allgather_coalesced(self, outs: Any, tensors: Any, *args: Any, **kwargs: Any) -> dist.Work:
        sent = nbytes(tensors) * (self._ranks - 1)
        return self._pass("allgather_coalesced", sent, outs, tensors, *args, **kwargs)

    def send(self, tensors: list[torch.Tensor], *args: Any, **kwargs: Any) -> dist.Work:
        return self._pass("send", nbytes(_unbatched(tensors)), tensors, *args, **kwargs)

    def recv(self, tensors: list[torch.Tensor], *args: Any, **kwargs: Any) -> dist.Work:
        return self._pass("recv", 0, _unbatched(tensors), *args, **kwargs)

    def recv_anysource(self, tensors: list[torch.Tensor], *args: Any, **kwargs: Any) -> dist.Work:
        return self._pass("recv_anysource", 0, _unbatched(tensors), *args, **kwargs)

    def monitored_barrier(self, *args: Any, **kwargs: Any) -> None:
        self.inner.monitored_barrier(*args, **kwargs)  # type: ignore[attr-defined]

    def get_group_store(self) -> dist.Store:
        return self.inner.get_group_store()

    def abort(self) -> None:
        self.inner.abort()

    def shutdown(self) -> None:
        """The backends belong to the inner group."""

    def getBackendName(self) -> str:
        return self.inner.name()

    def getGroupName(self) -> str:
        return self._name

    def getGroupDesc(self) -> str:
        return self.inner.group_desc

    def _is_root(self, opts: Any = 0, *args: Any, root: int | None = None, **kwargs: Any) -> bool:
        return self.inner.rank() == (getattr(opts, "rootRank", opts) if root is None else root)


def first_tensor(tensors: Any) -> torch.Tensor | None:
    """The tensor with which nested lists begin, if they begin with one."""
    while isinstance(tensors, list | tuple):
        tensors = next((item for item in tensors if not isinstance(item, list) or item), None)
    return tensors if isinstance(tensors, torch.Tensor) else None


def nbytes(tensors: Any) -> int:
    """The size of a tensor, or of nested lists of them. A sparse one counts as dense."""
    if isinstance(tensors, torch.Tensor):
        return tensors.numel() * tensors.itemsize
    return sum(map(nbytes, tensors))


def _call_on_side_stream(queue: Queue, call: Callable[[], dist.Work]) -> dist.Work:
    """Make torch's call behind the queue's jobs. If torch refuses it, the group stays usable."""
    outcome = concurrent.futures.Future[dist.Work]()

    def job() -> None:
        try:
            outcome.set_result(call())
        except Exception as error:
            outcome.set_exception(error)

    queue.start(job)
    return outcome.result()


def _unbatched(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    if _streams.has_streams(tensors[0].device):
        raise RuntimeError(
            "torch does not batch the sends and receives of a QuantizedGroup, so on NCCL they "
            "could hang; pass its .inner group to them, or use fp8comm.PipelineStage"
        )
    return tensors
