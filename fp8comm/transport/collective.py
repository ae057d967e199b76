"""One torch.distributed call for each transfer, which is what NCCL wants.

On CUDA the call only enqueues, and the current stream orders what follows behind it. Stamps travel
in that same call: in the rooms of an all-gather or an all-to-all, or as more messages of a batch.
A broadcast has none, since the ranks have always just agreed on it.
"""

import itertools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist

from fp8comm import _torch_private
from fp8comm.transport import stamps
from fp8comm.transport.base import Pattern, Span, Transfer, Transport
from fp8comm.transport.stamps import MARK, ROOM_BYTES, STAMP_BYTES, Purpose


class _Direction(NamedTuple):
    """What a rank sends in an all-to-all, or what it receives."""

    part: slice
    """The bytes of the buffer that go in this direction."""
    splits: list[int]
    """Each rank's share of that part, in bytes."""
    places: list[slice]
    """Where the stamps lie in that part, in int64 words. One slice has them all if it can."""
    pair_stamps: list[int]
    """For each of `places`, the hash of what only this rank and that peer know."""


class CollectiveTransport(Transport):
    has_collectives = True

    def __init__(
        self, group: dist.ProcessGroup, device: torch.device, has_pairs: bool, delivers: bool
    ) -> None:
        """`has_pairs` is whether the backend can send this device's tensors point to point.

        torch's `fake` backend `delivers` nothing, so no stamp arrives either.
        """
        super().__init__(group, device)
        self._rank, self._size, self._has_pairs = group.rank(), group.size(), has_pairs
        self._delivers, self._is_connected = delivers, False

    def send(self, posted: tuple[Transfer, torch.Tensor, Purpose], chunk: int) -> None:
        transfer, buffer, purpose = posted
        group, pattern = self.group, transfer.pattern
        (sends,), (receives,) = transfer.sends, transfer.receives
        if self._size == 1:
            return
        if pattern is Pattern.ALL_GATHER and sends:
            self._gather_slots(transfer, buffer, purpose)
        elif pattern is Pattern.BROADCAST and (sends or receives):
            root = self._rank if sends else receives[0].peer
            dist.broadcast(_bytes(buffer, (sends or receives)[0]), group=group, group_src=root)
        elif pattern is Pattern.ALL_TO_ALL:
            self._all_to_all(transfer, buffer, purpose)
        elif pattern is Pattern.SPARSE:
            self._sparse(transfer, buffer, purpose)
        elif pattern is Pattern.PAIRS:
            self._batch([(transfer, buffer)])
        elif pattern is Pattern.ONE_WAY:
            for span in sends:
                dist.send(_bytes(buffer, span), group=group, tag=transfer.tag, group_dst=span.peer)
            for span in receives:
                dist.recv(_bytes(buffer, span), group=group, tag=transfer.tag, group_src=span.peer)

    def _gather_slots(self, transfer: Transfer, buffer: torch.Tensor, purpose: Purpose) -> None:
        room, (_, offset, nbytes) = ROOM_BYTES if transfer.rooms else 0, transfer.sends[0][0]
        stride = room + nbytes
        slots = buffer.narrow(0, offset - room - self._rank * stride, self._size * stride)
        if not room:
            self._all_gather(slots)
            return
        places, stamp = slots.view(torch.int64)[:: stride // STAMP_BYTES], _stamp(transfer, purpose)
        stamps.write([places.narrow(0, self._rank, 1)], [stamp])
        self._all_gather(slots)
        if self._delivers:
            stamps.require([places], [stamp], purpose)

    def _all_gather(self, slots: torch.Tensor) -> None:
        # torch 2.13 renamed it, and warns about the old name.
        gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
        nbytes = slots.numel() // self._size
        gather(slots, slots.narrow(0, self._rank * nbytes, nbytes), group=self.group)
        self._is_connected = True

    def _all_to_all(self, transfer: Transfer, buffer: torch.Tensor, purpose: Purpose) -> None:
        if "directions" not in transfer.prepared:
            sent_room, received_room = transfer.rooms or (None, None)
            transfer.prepared["directions"] = (
                self._direction(transfer.sends[0], sent_room, transfer.sent_stamps),
                self._direction(transfer.receives[0], received_room, transfer.received_stamps),
            )
        (sent, received), stamp = transfer.prepared["directions"], _stamp(transfer, purpose)
        outgoing, incoming = buffer[sent.part], buffer[received.part]
        stamps.write(*_stamps_in(outgoing, sent, stamp))
        dist.all_to_all_single(incoming, outgoing, received.splits, sent.splits, group=self.group)
        if self._delivers:
            stamps.require(*_stamps_in(incoming, received, stamp), purpose)

    def _direction(
        self, spans: Sequence[Span], room: int | None, pairs: Mapping[int, int]
    ) -> _Direction:
        """`room` is the offset of the first room, if there are any."""
        peers = [peer for peer in range(self._size) if peer != self._rank and room is not None]
        splits = [ROOM_BYTES * (bool(peers) and rank != self._rank) for rank in range(self._size)]
        for span in spans:
            splits[span.peer] += span.nbytes
        start = room if room is not None else spans[0].offset if spans else 0
        words = [offset // STAMP_BYTES for offset in itertools.accumulate(splits, initial=0)]
        places = [slice(words[peer], words[peer] + 1) for peer in peers]
        if len({(splits[peer], pairs.get(peer)) for peer in peers}) == 1:
            places, peers = [slice(None, None, splits[peers[0]] // STAMP_BYTES)], peers[:1]
        part = slice(start, start + sum(splits))
        return _Direction(part, splits, places, [pairs.get(peer, 0) for peer in peers])

    def _sparse(self, transfer: Transfer, buffer: torch.Tensor, purpose: Purpose) -> None:
        if "stamps" not in transfer.prepared:
            transfer.prepared["stamps"] = _transfer_of_stamps(transfer)
        of_stamps, stamp = transfer.prepared["stamps"], _stamp(transfer, purpose)
        sent, received = len(of_stamps.sends[0]), len(of_stamps.receives[0])
        words = buffer.new_full([sent + received], stamp, dtype=torch.int64)
        both = [(of_stamps, words.view(torch.uint8)), (transfer, buffer)]
        if self._has_pairs:
            if not self._is_connected:
                # NCCL connects a group in its first call, which every rank must then take part in.
                self._all_gather(buffer.new_zeros(16 * self._size))
            self._batch(both)
        else:
            for moved, memory in both:
                self._all_to_all(moved, memory, purpose)
        if received:
            stamps.require([words[sent:]], [stamp], purpose)

    def _batch(self, transfers: Sequence[tuple[Transfer, torch.Tensor]]) -> None:
        # Unbatched, every rank's receive would wait for a send that is queued behind it.
        batch = [
            _torch_private.p2p_op(op, _bytes(buffer, span), self.group, span.peer, transfer.tag)
            for transfer, buffer in transfers
            for op, chunks in ((dist.irecv, transfer.receives), (dist.isend, transfer.sends))
            for span in chunks[0]
        ]
        for work in dist.batch_isend_irecv(batch) if batch else ():
            work.wait()


def _bytes(buffer: torch.Tensor, span: Span) -> torch.Tensor:
    return buffer.narrow(0, span.offset, span.nbytes)


def _stamp(transfer: Transfer, purpose: Purpose) -> int:
    return (transfer.stamp or 0) ^ purpose.stamp | MARK


def _stamps_in(
    part: torch.Tensor, direction: _Direction, stamp: int
) -> tuple[list[torch.Tensor], list[int]]:
    """The places of a direction's stamps, and the value for each."""
    words = part.view(torch.int64) if direction.places else part
    values = [stamp ^ pair_stamp | MARK for pair_stamp in direction.pair_stamps]
    return [words[place] for place in direction.places], values


def _transfer_of_stamps(transfer: Transfer) -> Transfer:
    """One stamp for each peer of `transfer`, in a buffer of their own: the sent ones first."""
    offsets = itertools.count(0, STAMP_BYTES)
    sends, receives = (
        [Span(peer, next(offsets), STAMP_BYTES) for peer in sorted({span.peer for span in spans})]
        for (spans,) in (transfer.sends, transfer.receives)
    )
    return Transfer(transfer.pattern, [sends], [receives], transfer.tag)
