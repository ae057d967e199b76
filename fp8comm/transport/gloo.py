"""gloo's sends and receives, which are several times as fast as its collectives.

A transfer's first message to each peer is an envelope: the stamp, followed by the payload if that
is small. So a small transfer still takes one message. gloo ends the process if a message is longer
than its receive, so every envelope is received at full size, and larger payloads travel under a
tag that depends on the stamp.
"""

import collections
import contextlib
import ctypes
import datetime
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from fp8comm.transport.base import Span, Tag, Transfer, Transport
from fp8comm.transport.stamps import MARK, STAMP_BYTES, UNNAMED, Purpose, diverged

_GROUP_TIMEOUT = datetime.timedelta(0)
_NO_TIMEOUT = datetime.timedelta(days=3650)
_MAX_ENCLOSED_BYTES = 1 << 14
_PAYLOAD_TAGS = range(0x100, 0x10000, 0x10)  # Added to a `Tag`.
_Stamp = ctypes.c_int64.__ctype_le__


class _Envelope(NamedTuple):
    """The first message to or from a peer: the layout's stamp, and any span that it encloses."""

    peer: int
    stamp: int
    offset: int
    nbytes: int


class _Messages(NamedTuple):
    """What a rank sends, or what it receives."""

    envelopes: list[_Envelope]
    payloads: list[list[tuple[Span, int]]]
    """By chunk, the spans that no envelope encloses, each with the layout's stamp."""


class GlooTransport(Transport):
    chunk_bytes = 1 << 20

    def __init__(self, group: dist.ProcessGroup, device: torch.device, times_out: bool) -> None:
        super().__init__(group, device)
        self._timeout = _GROUP_TIMEOUT if times_out else _NO_TIMEOUT
        # An abandoned transfer stays here for good: a peer may still write to its buffer.
        self._in_flight: dict[int, object] = {}
        self._scratch: torch.Tensor | None = None
        self._spare_envelopes: list[torch.Tensor] = []

    def scratch(self, nbytes: int) -> torch.Tensor:
        # Fresh pages cost several copies' time.
        if self._scratch is None or self._scratch.numel() < nbytes:
            self._scratch = None
            with torch.inference_mode(False):
                self._scratch = self.allocate(nbytes)
        return self._scratch

    def free_scratch(self) -> None:
        self._scratch = None

    def post(self, transfer: Transfer, buffer: torch.Tensor, purpose: Purpose = UNNAMED) -> Any:
        if "gloo" not in transfer.prepared:
            transfer.prepared["gloo"] = (
                _messages(transfer, transfer.sends, transfer.sent_stamps),
                _messages(transfer, transfer.receives, transfer.received_stamps),
            )
        if self.journal and transfer.tag is not Tag.RELAY:  # Not every rank has a relay.
            self.journal.ring.note((transfer.stamp or 0) ^ purpose.stamp)
        group, incoming = self._group() or self.group, transfer.prepared["gloo"][1]
        envelopes, works = list[torch.Tensor](), [list[dist.Work]() for _ in incoming.payloads]
        opening = list[dist.Work]()
        posted = group, transfer, buffer, purpose, envelopes, opening, works
        self._in_flight[id(works)] = posted
        # Receives go first: otherwise gloo often runs half duplex.
        for peer, *_ in incoming.envelopes:
            envelopes.append(self._envelope())
            opening.append(group.recv(envelopes[-1:], peer, transfer.tag))
        for spans, receiving in zip(incoming.payloads, works, strict=True):
            for (peer, offset, nbytes), stamp in spans:
                tag = _payload_tag(transfer, stamp ^ purpose.stamp)
                receiving.append(group.recv([buffer.narrow(0, offset, nbytes)], peer, tag))
        return posted

    def send(self, posted: Any, chunk: int) -> None:
        group, transfer, buffer, purpose, envelopes, _, (*_, last_works) = posted
        outgoing, header = transfer.prepared["gloo"][0], STAMP_BYTES * (transfer.stamp is not None)
        for peer, stamp, offset, nbytes in () if chunk else outgoing.envelopes:
            envelopes.append(self._envelope())  # After those that arrive.
            envelope = envelopes[-1].narrow(0, 0, header + nbytes)
            if header:
                _Stamp.from_address(envelope.data_ptr()).value = stamp ^ purpose.stamp | MARK
            ctypes.memmove(envelope.data_ptr() + header, buffer.data_ptr() + offset, nbytes)
            last_works.append(group.send([envelope], peer, transfer.tag))
        for (peer, offset, nbytes), stamp in outgoing.payloads[chunk]:
            tag = _payload_tag(transfer, stamp ^ purpose.stamp)
            last_works.append(group.send([buffer.narrow(0, offset, nbytes)], peer, tag))

    def wait(self, posted: Any, chunk: int) -> None:
        _, transfer, buffer, purpose, envelopes, opening, works = posted
        incoming, header = transfer.prepared["gloo"][1], STAMP_BYTES * (transfer.stamp is not None)
        for index, (peer, stamp, offset, nbytes) in enumerate(() if chunk else incoming.envelopes):
            opening[index].wait(self._timeout)
            start = envelopes[index].data_ptr()
            if header and _Stamp.from_address(start).value != stamp ^ purpose.stamp | MARK:
                raise RuntimeError(diverged(purpose, peer))
            ctypes.memmove(buffer.data_ptr() + offset, start + header, nbytes)
        for work in works[chunk]:
            work.wait(self._timeout)
        if chunk == len(works) - 1:
            del self._in_flight[id(works)]
            self._spare_envelopes += envelopes

    def _envelope(self) -> torch.Tensor:
        """Memory for one envelope. A plan's calls reuse it, and so allocate nothing."""
        try:
            return self._spare_envelopes.pop()
        except IndexError:
            nbytes = STAMP_BYTES + _MAX_ENCLOSED_BYTES
            with torch.inference_mode(False):
                return torch.empty(nbytes, dtype=torch.uint8, device=self.device)

    def disconnect(self) -> None:
        # gloo cannot cancel a wait, but it closes all of a group's connections when one times out.
        if group := self._group():
            for peer in set(range(group.size())) - {group.rank()}:
                with contextlib.suppress(RuntimeError):
                    never = group.recv([torch.empty(1, device="cpu")], peer, Tag.NEVER_SENT)
                    never.wait(datetime.timedelta(milliseconds=1))


def _messages(
    transfer: Transfer, chunks: Sequence[Sequence[Span]], pairs: Mapping[int, int]
) -> _Messages:
    counts = collections.Counter(span.peer for spans in chunks for span in spans)
    enclosed = {
        span.peer: span
        for span in chunks[0]
        if counts[span.peer] == 1 and span.nbytes <= _MAX_ENCLOSED_BYTES
    }
    peers = enclosed if transfer.stamp is None else {**counts, **pairs}
    stamps = {peer: (transfer.stamp or 0) ^ pairs.get(peer, 0) for peer in {**counts, **pairs}}
    return _Messages(
        [_Envelope(peer, stamps[peer], *enclosed.get(peer, (peer, 0, 0))[1:]) for peer in peers],
        [[(s, stamps[s.peer]) for s in spans if s.peer not in enclosed] for spans in chunks],
    )


def _payload_tag(transfer: Transfer, stamp: int) -> int:
    if transfer.stamp is None:
        return transfer.tag
    return transfer.tag + _PAYLOAD_TAGS[stamp % len(_PAYLOAD_TAGS)]
