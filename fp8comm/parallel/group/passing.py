"""A Python process group that hands every call to another group, and counts its bytes."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist

from fp8comm import _streams, _torch_private
from fp8comm.runtime import Counters, Handle, record_stock


class PassingGroup(dist.ProcessGroup):
    def __init__(self, inner: dist.ProcessGroup) -> None:
        super().__init__(inner.rank(), inner.size())  # type: ignore[call-arg, arg-type]
        self.inner = self._fp8comm_inner = inner
        self.counters, self._ranks, self._name = Counters(), inner.size(), ""
        self._coalesced: list[dist.Work] | None = None
        self._on_side_stream: Handle[Any] | None = None
        _torch_private.register_wrapper(self, inner)

    def _pass(self, method: str, nbytes: float, *args: Any, **kwargs: Any) -> dist.Work:
        work = getattr(self.inner, method)(*args, **kwargs)
        record_stock(int(nbytes), (self.counters,))
        # NCCL finishes a group's calls in order, so some callers wait only for their last.
        if (earlier := self._on_side_stream) is not None:
            if earlier._waited:
                self._on_side_stream = None
            else:
                work = Works([earlier.work(), work])
        return self._started(work)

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
        return self._pass("barrier", 0, *args, **kwargs)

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


class Works(dist.Work):
    """Several operations as one. Its future holds `tensors`, or else the last one's result."""

    def __init__(self, works: Sequence[dist.Work | None], tensors: Any = None) -> None:
        super().__init__()
        self._works, self._tensors = [each for each in works if each is not None], tensors

    def wait(self, *args: Any, **kwargs: Any) -> bool:
        return all([each.wait(*args, **kwargs) for each in self._works])  # noqa: C419

    def is_completed(self) -> bool:
        return all(each.is_completed() for each in self._works)

    def get_future(self) -> torch.futures.Future[Any]:
        # `collect_all` would forget the streams, but a callback's future records what it waits for.
        def then(later: torch.futures.Future[Any]) -> Callable[[Any], Any]:
            return lambda earlier: (earlier.wait(), later.wait())[1]

        futures = [each.get_future() for each in self._works]
        if self._tensors is not None or not futures:
            futures.append(torch.futures.Future())
            futures[-1].set_result(self._tensors or [])
        joined = futures[0]
        for each in futures[1:]:
            joined = joined.then(then(each))
        return joined


def nbytes(tensors: Any) -> int:
    """Of a tensor, or of nested lists of them. A sparse one counts as if it were dense."""
    if isinstance(tensors, torch.Tensor):
        return tensors.numel() * tensors.itemsize
    return sum(map(nbytes, tensors))


def _unbatched(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    if _streams.has_streams(tensors[0].device):
        raise RuntimeError(
            "torch does not batch the sends and receives of a QuantizedGroup, so on NCCL they "
            "could hang; pass its .inner group to them, or use fp8comm.PipelineStage"
        )
    return tensors
