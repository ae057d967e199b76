"""Turns messages at known places in the buffer into kernel steps, chunk by chunk."""

import math
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

import torch

from fp8comm.exchange.exchange import Stage
from fp8comm.exchange.message import Slot
from fp8comm.exchange.steps import (
    BUFFER,
    Amax,
    Copy,
    Pack,
    PackColumns,
    Reduce,
    Scaling,
    Step,
    Unpack,
)
from fp8comm.formats import Format
from fp8comm.kernels import OWN, Peer, Segment, Table

Chunks = Sequence[Sequence[Step]]
"""The steps of each chunk."""


class Sums(NamedTuple):
    """How a reduction's float32 sums are scaled, and where they are written."""

    dtypes: tuple[torch.dtype, ...]
    scaling: Scaling = Scaling()
    first_view: int | None = None
    """None writes the sums to the outputs. Otherwise, the index of the first view they go to."""


class _Kind(NamedTuple):
    """What all segments of one launch have in common."""

    tensor: int
    format: Format
    dtype: torch.dtype
    wire_dtype: torch.dtype

    def table(self, segments: list[Segment], peers: tuple[Peer, ...]) -> Table:
        return Table(self.format, self.dtype, self.wire_dtype, tuple(segments), peers)


def packing(
    slots: Sequence[Slot],
    chunk_bytes: int,
    stored: Collection[int] = (),
    stage_shift: int = 0,
) -> tuple[list[Step], Chunks]:
    """Fill `slots`: the steps that come before all chunks, and those of each chunk.

    The tensors in `stored` come quantized.
    """

    def steps(kind: type[Pack], launches: list[tuple[int, Table]]) -> list[Step]:
        return [
            kind(table, tensor, tensor + stage_shift)
            for tensor, table in launches
            if tensor not in stored and (kind is Pack or table.format.needs_amax)
        ]

    chunks = launches(slots, chunk_bytes)
    whole = launches(slots, 0) if len(chunks) > 1 else chunks
    copies = [
        Copy(piece.tensor, index, piece.descriptor, slot.offset + offset, piece.is_columns)
        for index, slot in enumerate(slots if stored else ())
        for piece, offset in zip(slot.message.pieces, slot.message.offsets, strict=True)
        if piece.tensor in stored and piece.descriptor.plain_bytes
    ]
    first = [step for chunk in whole for step in steps(Amax, chunk)]
    packs = [steps(Pack, chunk) for chunk in chunks]
    for chunk, step in _column_packs(slots[:1], chunk_bytes, stored):
        packs[chunk].append(step)
    return [*first, *copies], packs


def _column_packs(
    slots: Sequence[Slot], chunk_bytes: int, stored: Collection[int]
) -> Iterator[tuple[int, Step]]:
    """Each column-wise copy is packed whole, in the first chunk that sends a part of it."""
    for message, _, start in slots:
        places = [
            (p.descriptor, start + at)
            for p, at in zip(message.pieces, message.offsets, strict=True)
        ]
        left = {p: at for p, at in zip(message.pieces, places, strict=True) if p.is_columns}
        for index, chunk in enumerate(message.chunks(chunk_bytes) if left else ()):
            for piece, _ in chunk.cuts:
                if (place := left.pop(piece, None)) and piece.tensor not in stored:
                    yield index, PackColumns(piece.tensor, places[piece.tensor], place)


def unpacking(slots: Sequence[Slot], chunk_bytes: int) -> Chunks:
    """Decode `slots` straight into the outputs."""
    chunks = launches(slots, chunk_bytes)
    return [[Unpack(table, tensor) for tensor, table in chunk] for chunk in chunks]


def reducing(
    own: Slot,
    offsets: Sequence[int],
    sums: Sums,
    chunk_bytes: int,
    stored: Collection[int] = (),
    step_type: type[Reduce] = Reduce,
) -> Chunks:
    """Add the copies of one message that lie at `offsets`, in that order.

    At `OWN` in that list the inputs are read; for a tensor in `stored`, the copy at `own.offset`.
    """
    plain = tuple(Peer(own.shift, offset) for offset in offsets)
    packed = tuple(Peer(0, own.offset if offset == OWN else offset) for offset in offsets)

    def step(kind: _Kind, segments: list[Segment]) -> Step:
        is_stored, itemsize = kind.tensor in stored, sums.dtypes[kind.tensor].itemsize
        segments = [
            segment._replace(sum_offset=segment.sum_offset * itemsize) for segment in segments
        ]
        table = kind.table(segments, packed if is_stored else plain)
        source = BUFFER if is_stored else kind.tensor
        target = kind.tensor + (sums.first_view or 0)
        return step_type(table, source, target, itemsize, sums.scaling, sums.first_view is None)

    chunks = _segments([Slot(own.message)], chunk_bytes)
    return [[step(*launch) for launch in chunk.items()] for chunk in chunks]


def stages(slots: Sequence[Slot]) -> list[Stage]:
    """One stage for each tensor that has pieces in `slots`."""
    formats: dict[int, Format] = {}
    elements: dict[int, int] = {}
    for slot in slots:
        for (fmt, shape, _), tensor, *_ in slot.message.pieces:
            if formats.setdefault(tensor, fmt).is_exact:
                formats[tensor] = fmt
            elements[tensor] = elements.get(tensor, 0) + math.prod(shape)
    return [Stage(fmt, elements[tensor], slots) for tensor, fmt in formats.items()]


def launches(slots: Sequence[Slot], chunk_bytes: int) -> list[list[tuple[int, Table]]]:
    """For each chunk, one table for each kind of segment, however many slots there are."""
    peers: tuple[Peer, ...] = (Peer(),)
    if slots and all(slot.message is slots[0].message for slot in slots):
        peers = tuple(Peer(slot.shift, slot.offset) for slot in slots)
        slots = [Slot(slots[0].message)]
    return [
        [(kind.tensor, kind.table(segments, peers)) for kind, segments in chunk.items()]
        for chunk in _segments(slots, chunk_bytes)
    ]


def _segments(slots: Sequence[Slot], chunk_bytes: int) -> list[dict[_Kind, list[Segment]]]:
    chunks: dict[int, dict[_Kind, list[Segment]]] = {}
    for slot in slots:
        for index, chunk in enumerate(slot.message.chunks(chunk_bytes)):
            kinds = chunks.setdefault(index, {})
            for piece, segment in chunk.cuts:
                if not piece.is_columns:
                    fmt, _, dtype = piece.descriptor
                    wire_dtype = dtype if fmt.is_exact else piece.dtype
                    kind = _Kind(piece.tensor, fmt, piece.dtype, wire_dtype)
                    kinds.setdefault(kind, []).append(shifted(segment, slot.shift, slot.offset))
    return list(chunks.values())


def shifted(segment: Segment, shift: int, offset: int) -> Segment:
    """Moved by `shift` in the plain tensor, and by `offset` in the buffer."""
    *shape, tensor, data, scales, amax, sum_offset = segment
    packed = (data + offset, scales + offset, amax + offset)
    return Segment._make((*shape, tensor + shift, *packed, sum_offset))
