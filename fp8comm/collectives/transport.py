"""Moves bytes of one uint8 buffer between ranks, by one of two schedules.

gloo is fastest point to point; NCCL wants its own collectives, one call for a whole message.
"""

import collections
import enum
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, Protocol

import torch
import torch.distributed as dist

from fp8comm.collectives.codec import Slot


class Tag(enum.IntEnum):
    """Reserved gloo tags, so that our messages never meet the user's own receives."""

    EXCHANGE = 0x7F8C0000
    RELAY = 0x7F8C0001
    SEND = 0x7F8C0002
    RING = 0x7F8C0003


class Span(NamedTuple):
    peer: int
    offset: int
    nbytes: int


class Hop(NamedTuple):
    """One exchange: the spans that this rank sends and receives, chunk by chunk."""

    sends: Sequence[Sequence[Span]] = ()
    receives: Sequence[Sequence[Span]] = ()
    tag: Tag = Tag.EXCHANGE
    collective: Callable[[dist.ProcessGroup, torch.Tensor], None] | None = None
    """The same exchange as one torch.distributed call."""

    @property
    def num_chunks(self) -> int:
        return max(len(self.sends), len(self.receives))


class Transfer(Protocol):
    """A hop under way. Call `send` for each chunk in order, likewise `wait`, then `finish`."""

    def send(self, chunk: int) -> None: ...
    def wait(self, chunk: int) -> None: ...
    def finish(self) -> None: ...


class Transport(NamedTuple):
    group: dist.ProcessGroup
    rank: int
    size: int
    direct: bool
    """Point to point and in chunks, as opposed to one collective."""

    def begin(self, buffer: torch.Tensor, hop: Hop) -> Transfer:
        return (_Direct if self.direct else _Collective)(self.group, buffer, hop)

    def run(self, buffer: torch.Tensor, hop: Hop) -> None:
        """A whole hop of one chunk."""
        transfer = self.begin(buffer, hop)
        transfer.send(0)
        transfer.wait(0)
        transfer.finish()

    def share(self, mine: torch.Tensor) -> torch.Tensor:
        """Gather a small uint8 vector of equal length from every rank, one to a row."""
        nbytes = len(mine)
        buffer = mine.repeat(self.size)
        peers = [peer for peer in range(self.size) if peer != self.rank]
        sends = [Span(peer, self.rank * nbytes, nbytes) for peer in peers]
        receives = [Span(peer, peer * nbytes, nbytes) for peer in peers]
        collective = all_gather_in_place(self.rank, self.size, nbytes)
        self.run(buffer, Hop([sends], [receives], collective=collective))
        return buffer.view(self.size, nbytes)


def spans(slots: Iterable[tuple[int, Slot]], pipelined: bool) -> list[list[Span]]:
    """Each chunk's spans, for pairs of a peer and a slot. Adjacent spans of one peer are joined."""
    chunks = collections.defaultdict[int, list[Span]](list)
    for peer, slot in slots:
        for index, chunk in enumerate(slot.message.chunks(pipelined)):
            joined = chunks[index]
            for offset, nbytes in chunk.spans:
                offset += slot.offset
                last = joined[-1] if joined else None
                if last and last.peer == peer and last.offset + last.nbytes == offset:
                    joined[-1] = Span(peer, last.offset, last.nbytes + nbytes)
                else:
                    joined.append(Span(peer, offset, nbytes))
    return [chunks[index] for index in range(len(chunks))]


def all_to_all_hop(
    sends: Sequence[tuple[int, Slot]],
    receives: Sequence[tuple[int, Slot]],
    size: int,
    pipelined: bool,
) -> Hop:
    """Both lists must be in rank order, with their slots back to back."""

    def region(slots: Sequence[tuple[int, Slot]]) -> tuple[slice, list[int]]:
        splits = [0] * size
        for peer, slot in slots:
            splits[peer] += slot.message.nbytes
        start = slots[0][1].offset if slots else 0
        return slice(start, start + sum(splits)), splits

    (outgoing, send_splits), (incoming, receive_splits) = region(sends), region(receives)

    def all_to_all(group: dist.ProcessGroup, buffer: torch.Tensor) -> None:
        dist.all_to_all_single(
            buffer[incoming], buffer[outgoing], receive_splits, send_splits, group=group
        )

    return Hop(spans(sends, pipelined), spans(receives, pipelined), collective=all_to_all)


def all_gather_in_place(
    rank: int, size: int, nbytes: int
) -> Callable[[dist.ProcessGroup, torch.Tensor], None]:
    def all_gather(group: dist.ProcessGroup, buffer: torch.Tensor) -> None:
        # torch 2.13 renamed it, and warns about the old name.
        gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
        if nbytes:
            gather(buffer[: size * nbytes], buffer.narrow(0, rank * nbytes, nbytes), group=group)

    return all_gather


def point_hop(sends: list[list[Span]], receives: list[list[Span]]) -> Hop:
    """A hop that involves one peer and no other rank."""

    def send_or_receive(group: dist.ProcessGroup, buffer: torch.Tensor) -> None:
        for peer, offset, nbytes in sends[0] if sends else ():
            dist.send(buffer.narrow(0, offset, nbytes), group=group, group_dst=peer)
        for peer, offset, nbytes in receives[0] if receives else ():
            dist.recv(buffer.narrow(0, offset, nbytes), group=group, group_src=peer)

    return Hop(sends, receives, Tag.SEND, send_or_receive)


def ring_hop(sends: list[list[Span]], receives: list[list[Span]]) -> Hop:
    """A step in which every rank sends to one peer and receives from another.

    On NCCL the group must have run a collective on this device before.
    """

    def send_and_receive(group: dist.ProcessGroup, buffer: torch.Tensor) -> None:
        # One batch: apart, every rank's receive would wait for a send that is queued behind it.
        batch = [
            dist.P2POp(op, buffer.narrow(0, offset, nbytes), None, group, Tag.RING, peer)
            for op, chunks in ((dist.irecv, receives), (dist.isend, sends))
            for peer, offset, nbytes in (chunks[0] if chunks else ())
        ]
        for work in dist.batch_isend_irecv(batch) if batch else ():
            work.wait()

    return Hop(sends, receives, Tag.RING, send_and_receive)


class _Direct:
    def __init__(self, group: dist.ProcessGroup, buffer: torch.Tensor, hop: Hop) -> None:
        self._group, self._buffer, self._hop = group, buffer, hop
        self._sent: list[dist.Work] = []
        # Receives go first: otherwise gloo often runs half duplex.
        self._receiving = [
            [
                group.recv([buffer.narrow(0, offset, nbytes)], peer, hop.tag)
                for peer, offset, nbytes in chunk
            ]
            for chunk in hop.receives
        ]

    def send(self, chunk: int) -> None:
        hop = self._hop
        for peer, offset, nbytes in hop.sends[chunk] if chunk < len(hop.sends) else ():
            part = self._buffer.narrow(0, offset, nbytes)
            self._sent.append(self._group.send([part], peer, hop.tag))

    def wait(self, chunk: int) -> None:
        # gloo hangs on a second wait, so each work is dropped as it is waited on.
        while chunk < len(self._receiving) and self._receiving[chunk]:
            self._receiving[chunk].pop().wait()

    def finish(self) -> None:
        while self._sent:
            self._sent.pop().wait()


class _Collective:
    """On CUDA the call only enqueues, and the current stream orders what follows behind it."""

    def __init__(self, group: dist.ProcessGroup, buffer: torch.Tensor, hop: Hop) -> None:
        self._group, self._buffer, self._hop = group, buffer, hop

    def send(self, chunk: int) -> None:
        if self._hop.collective is not None and self._group.size() > 1:
            self._hop.collective(self._group, self._buffer)

    def wait(self, chunk: int) -> None:
        pass

    def finish(self) -> None:
        pass
