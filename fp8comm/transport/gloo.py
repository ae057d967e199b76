"""gloo's sends and receives, which are several times as fast as its collectives."""

import contextlib
import datetime
from typing import Any

import torch
import torch.distributed as dist

from fp8comm.transport.base import Tag, Transfer, Transport

_GROUP_TIMEOUT = datetime.timedelta(0)
_NO_TIMEOUT = datetime.timedelta(days=3650)


class GlooTransport(Transport):
    chunk_bytes = 1 << 20

    def __init__(self, group: dist.ProcessGroup, device: torch.device, times_out: bool) -> None:
        super().__init__(group, device)
        self._timeout = _GROUP_TIMEOUT if times_out else _NO_TIMEOUT
        # An abandoned transfer stays here for good: a peer may still write to its buffer.
        self._in_flight: dict[int, object] = {}
        self._scratch: torch.Tensor | None = None

    def scratch(self, nbytes: int) -> torch.Tensor:
        # Fresh pages cost several copies' time.
        if self._scratch is None or self._scratch.numel() < nbytes:
            self._scratch = None
            with torch.inference_mode(False):
                self._scratch = self.allocate(nbytes)
        return self._scratch

    def post(self, transfer: Transfer, buffer: torch.Tensor) -> Any:
        group, receiving = self._group() or self.group, list[list[dist.Work]]()
        posted = self._in_flight[id(receiving)] = group, transfer, buffer, receiving
        # Receives go first: otherwise gloo often runs half duplex.
        for spans in transfer.receives:
            receiving.append(works := [])
            for peer, offset, nbytes in spans:
                works.append(group.recv([buffer.narrow(0, offset, nbytes)], peer, transfer.tag))
        return posted

    def send(self, posted: Any, chunk: int) -> None:
        group, transfer, buffer, (*_, last_works) = posted
        for peer, offset, nbytes in transfer.sends[chunk]:
            last_works.append(group.send([buffer.narrow(0, offset, nbytes)], peer, transfer.tag))

    def wait(self, posted: Any, chunk: int) -> None:
        for work in (works := posted[-1])[chunk]:
            work.wait(self._timeout)
        if chunk == len(works) - 1:
            del self._in_flight[id(works)]

    def disconnect(self) -> None:
        # gloo cannot cancel a wait, but it closes all of a group's connections when one times out.
        if group := self._group():
            for peer in set(range(group.size())) - {group.rank()}:
                with contextlib.suppress(RuntimeError):
                    never = group.recv([torch.empty(1, device="cpu")], peer, Tag.NEVER_SENT)
                    never.wait(datetime.timedelta(milliseconds=1))
