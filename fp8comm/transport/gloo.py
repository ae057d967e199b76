"""gloo's sends and receives, which are several times as fast as its collectives."""

import contextlib
import datetime

import torch
import torch.distributed as dist

from fp8comm.transport.base import Posted, Tag, Transfer, Transport

_GROUP_TIMEOUT = datetime.timedelta(0)
_NO_TIMEOUT = datetime.timedelta(days=3650)


class GlooTransport(Transport):
    chunk_bytes = 1 << 20

    def __init__(self, group: dist.ProcessGroup, device: torch.device, times_out: bool) -> None:
        super().__init__(group, device)
        self.timeout = _GROUP_TIMEOUT if times_out else _NO_TIMEOUT
        # An abandoned transfer stays here for good: a peer may still write to its buffer.
        self.in_flight: set[_Posted] = set()
        self._scratch: torch.Tensor | None = None

    def scratch(self, nbytes: int) -> torch.Tensor:
        # Fresh pages cost several copies' time.
        if self._scratch is None or self._scratch.numel() < nbytes:
            self._scratch = None
            with torch.inference_mode(False):
                self._scratch = self.allocate(nbytes)
        return self._scratch

    def post(self, transfer: Transfer, buffer: torch.Tensor) -> Posted:
        return _Posted(self, transfer, buffer)

    def disconnect(self) -> None:
        # gloo cannot cancel a wait, but it closes all of a group's connections when one times out.
        group = self._group()
        for peer in range(group.size()) if group else ():
            if group and peer != group.rank():
                with contextlib.suppress(RuntimeError):
                    never = group.recv([torch.empty(1, device="cpu")], peer, Tag.NEVER_SENT)
                    never.wait(datetime.timedelta(milliseconds=1))


class _Posted:
    def __init__(self, transport: GlooTransport, transfer: Transfer, buffer: torch.Tensor) -> None:
        self._transport, self._transfer, self._buffer = transport, transfer, buffer
        self._group = group = transport.group
        self._sending: list[dist.Work] = []
        self._receiving: list[list[dist.Work]] = []
        transport.in_flight.add(self)
        # Receives go first: otherwise gloo often runs half duplex.
        for spans in transfer.receives:
            self._receiving.append(works := [])
            for peer, offset, nbytes in spans:
                works.append(group.recv([buffer.narrow(0, offset, nbytes)], peer, transfer.tag))

    def send(self, chunk: int) -> None:
        for peer, offset, nbytes in self._transfer.sends[chunk]:
            part = self._buffer.narrow(0, offset, nbytes)
            self._sending.append(self._group.send([part], peer, self._transfer.tag))

    def wait(self, chunk: int) -> None:
        is_last = chunk == len(self._receiving) - 1
        for work in self._receiving[chunk] + self._sending if is_last else self._receiving[chunk]:
            work.wait(self._transport.timeout)
        if is_last:
            self._transport.in_flight.remove(self)
