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
from fp8comm.transport.subgroups import Subgroups

# On a GPU each strided place takes its own launch, while single words share one.
_MAX_STRIDED_PLACES = 4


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


class _Started(NamedTuple):
    """A call that has been enqueued, and the stamps that must have arrived when it ends."""

    works: Sequence[dist.Work]
    places: Sequence[torch.Tensor]
    stamps: Sequence[int]
    held: torch.Tensor | None = None
    """Memory that the call uses, and that nothing else keeps alive."""


class CollectiveTransport(Transport):
    has_collectives = True

    def __init__(
        self,
        group: dist.ProcessGroup,
        device: torch.device,
        subgroups: Subgroups,
        has_pairs: bool,
        delivers: bool,
    ) -> None:
        """`has_pairs` is whether the backend can send this device's tensors point to point.

        torch's `fake` backend `delivers` nothing, so no stamp arrives either.
        """
        super().__init__(group, device)
        self._rank, self._size, self._has_pairs = group.rank(), group.size(), has_pairs
        self._subgroups, self._delivers, self._is_connected = subgroups, delivers, False
        self._under_way: dict[Transfer, _Started] = {}

    def send(self, posted: tuple[Transfer, torch.Tensor, Purpose], chunk: int) -> None:
        transfer, buffer, purpose = posted
        group, pattern = self.group, transfer.pattern
        (sends,), (receives,) = transfer.sends, transfer.receives
        if self._size == 1 or (transfer.members and len(transfer.members.ranks) == 1):
            return
        if pattern is Pattern.ALL_GATHER and sends:
            self._gather_slots(transfer, buffer, purpose)
        elif pattern is Pattern.BROADCAST and (sends or receives):
            root = self._rank if sends else receives[0].peer
            dist.broadcast(_bytes(buffer, (sends or receives)[0]), group=group, group_src=root)
        elif pattern is Pattern.ALL_TO_ALL or pattern is Pattern.SPARSE:
            started = self._start(transfer, buffer, _stamp(transfer, purpose))
            if transfer.round is None:
                self._finish(started, purpose)
            else:
                self._under_way[transfer] = started
        elif pattern is Pattern.PAIRS:
            self._finish(_Started(_batch(group, [(transfer, buffer)]), [], []), purpose)
        elif pattern is Pattern.ONE_WAY:
            for span in sends:
                dist.send(_bytes(buffer, span), group=group, tag=transfer.tag, group_dst=span.peer)
            for span in receives:
                dist.recv(_bytes(buffer, span), group=group, tag=transfer.tag, group_src=span.peer)

    def wait(self, posted: tuple[Transfer, torch.Tensor, Purpose], chunk: int) -> None:
        if started := self._under_way.pop(posted[0], None):
            self._finish(started, posted[2])

    def _start(self, transfer: Transfer, buffer: torch.Tensor, stamp: int) -> _Started:
        """Enqueue an all-to-all or a sparse transfer, on its members' subgroup if they have one."""
        members, everyone = transfer.members, range(self._size)
        subgroup = members and self._subgroups.get(members, self.device)
        group, ranks = (subgroup, members.ranks) if members and subgroup else (self.group, everyone)
        is_dense = not members or len(members.ranks) == len(ranks)
        if transfer.pattern is Pattern.ALL_TO_ALL and is_dense:
            return self._all_to_all(group, ranks, transfer, buffer, stamp)

        if "stamps" not in transfer.prepared:
            transfer.prepared["stamps"] = _transfer_of_stamps(transfer)
        of_stamps = transfer.prepared["stamps"]
        sent, received = len(of_stamps.sends[0]), len(of_stamps.receives[0])
        words = buffer.new_full([sent + received], stamp, dtype=torch.int64)
        both = [(of_stamps, words.view(torch.uint8)), (transfer, buffer)]
        if self._has_pairs:
            if not (subgroup or self._is_connected):
                # NCCL connects a group in its first call, which every rank must then take part in.
                self._all_gather(buffer.new_zeros(16 * self._size))
            works = _batch(group, both)
        else:
            parts = (self._all_to_all(group, ranks, *part, stamp) for part in both)
            works = [work for part in parts for work in part.works]
        return _Started(works, [words[sent:]] * bool(received), [stamp], words)

    def _finish(self, started: _Started, purpose: Purpose) -> None:
        for work in started.works:
            work.wait()
        if self._delivers:
            stamps.require(started.places, started.stamps, purpose)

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

    def _all_to_all(
        self,
        group: dist.ProcessGroup,
        ranks: Sequence[int],
        transfer: Transfer,
        buffer: torch.Tensor,
        stamp: int,
    ) -> _Started:
        """`ranks` are those of `group`, as the transfer's spans number them."""
        if "directions" not in transfer.prepared:
            sent_room, received_room = transfer.rooms or (None, None)
            transfer.prepared["directions"] = (
                self._direction(ranks, transfer.sends[0], sent_room, transfer.sent_stamps),
                self._direction(
                    ranks, transfer.receives[0], received_room, transfer.received_stamps
                ),
            )
        sent, received = transfer.prepared["directions"]
        outgoing, incoming = buffer[sent.part], buffer[received.part]
        stamps.write(*_stamps_in(outgoing, sent, stamp))
        # In the background, NCCL runs it on the communicator's own stream.
        work = dist.all_to_all_single(
            incoming,
            outgoing,
            received.splits,
            sent.splits,
            group=group,
            async_op=transfer.round is not None,
        )
        return _Started([work] if work else [], *_stamps_in(incoming, received, stamp))

    def _direction(
        self,
        ranks: Sequence[int],
        spans: Sequence[Span],
        room: int | None,
        pairs: Mapping[int, int],
    ) -> _Direction:
        """`room` is the offset of the first room, if there are any."""
        peers = [peer for peer in ranks if peer != self._rank and room is not None]
        splits = {rank: ROOM_BYTES * (bool(peers) and rank != self._rank) for rank in ranks}
        for span in spans:
            splits[span.peer] += span.nbytes
        start = room if room is not None else spans[0].offset if spans else 0
        offsets = itertools.accumulate(splits.values(), initial=0)
        words = {rank: offset // STAMP_BYTES for rank, offset in zip(ranks, offsets, strict=False)}
        alike = itertools.groupby(peers, lambda peer: (splits[peer], pairs.get(peer)))
        runs = [[*run] for _, run in alike]
        if len(runs) > _MAX_STRIDED_PLACES:
            runs = [[peer] for peer in peers]
        peers = [run[0] for run in runs]
        places = [
            slice(words[run[0]], words[run[-1]] + 1, splits[run[0]] // STAMP_BYTES) for run in runs
        ]
        part = slice(start, start + sum(splits.values()))
        return _Direction(part, [*splits.values()], places, [pairs.get(peer, 0) for peer in peers])


def _batch(
    group: dist.ProcessGroup, transfers: Sequence[tuple[Transfer, torch.Tensor]]
) -> list[dist.Work]:
    # Unbatched, every rank's receive would wait for a send that is queued behind it.
    batch = [
        _torch_private.p2p_op(op, _bytes(buffer, span), group, span.peer, transfer.tag)
        for transfer, buffer in transfers
        for op, chunks in ((dist.irecv, transfer.receives), (dist.isend, transfer.sends))
        for span in chunks[0]
    ]
    return dist.batch_isend_irecv(batch) if batch else []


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
