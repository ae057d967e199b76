"""StreamGuard messages at known places in a buffer into kernel launches, and runs them."""

import collections
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import torch

from fp8comm import kernels
from fp8comm.collectives import counting
from fp8comm.collectives.message import Cut, Message, Placed
from fp8comm.formats import Format
from fp8comm.kernels import OWN, Packed, PackOptions, Peer, Segment, Table
from fp8comm.storage import QuantizedTensorStorage

Source = torch.Tensor | Sequence[QuantizedTensorStorage]
"""A contiguous tensor to quantize, or its pieces already quantized, one for each slot."""


class Slot(NamedTuple):
    """A message, its shift in the plain tensors, and its offset in the buffer."""

    message: Message
    shift: int
    offset: int


class Launch(NamedTuple):
    tensor: int
    table: Table


class _Kind(NamedTuple):
    """What all segments of one launch have in common."""

    tensor: int
    format: Format
    dtype: torch.dtype
    wire_dtype: torch.dtype


def lay_out(messages: Iterable[Placed], start: int) -> tuple[list[Slot], int]:
    """Place messages back to back from `start`. Returns their slots and where they end."""
    slots = []
    for message, shift in messages:
        slots.append(Slot(message, shift, start))
        start += message.nbytes
    return slots, start


class Packer:
    """Fills slots from plain tensors; with `addends`, from sums of shifted copies of them."""

    def __init__(
        self, slots: Sequence[Slot], pipelined: bool, addends: tuple[int, ...] = (0,)
    ) -> None:
        self.slots = slots
        self.chunks = _launches(slots, pipelined, addends)
        is_cut = any(slot.message.is_cut(pipelined) for slot in slots)
        whole = _launches(slots, False, addends) if is_cut else self.chunks
        self._amax = [each for chunk in whole for each in chunk if each.table.format.needs_amax]

    @property
    def tables(self) -> list[Table]:
        return [launch.table for chunk in (self._amax, *self.chunks) for launch in chunk]

    def begin(
        self, sources: Sequence[Source], buffer: torch.Tensor, options: Sequence[PackOptions]
    ) -> None:
        """The work that is not done by chunk: find each amax, and copy what is already packed."""
        for tensor, table in self._amax:
            source = sources[tensor]
            if isinstance(source, torch.Tensor) and options[tensor].scale is None:
                kernels.amax(table, source, Packed(buffer, buffer, buffer), options[tensor])
        for tensor, source in enumerate(sources):
            if not isinstance(source, torch.Tensor):
                for (message, _, offset), storage in zip(self.slots, source, strict=True):
                    descriptor = message.pieces[tensor].descriptor
                    descriptor.write(storage, buffer, offset + message.offsets[tensor])

    def pack(
        self,
        chunk: int,
        sources: Sequence[Source],
        buffer: torch.Tensor,
        options: Sequence[PackOptions],
    ) -> None:
        packed = Packed(buffer, buffer, buffer)
        for tensor, table in self.chunks[chunk] if chunk < len(self.chunks) else ():
            source = sources[tensor]
            if isinstance(source, torch.Tensor):
                kernels.pack(table, source, packed, options[tensor])
                counting.record_error(table, source, packed)


class Unpacker:
    """Decodes slots straight into plain tensors."""

    def __init__(self, slots: Sequence[Slot], pipelined: bool) -> None:
        self.chunks = _launches(slots, pipelined, (0,))

    @property
    def tables(self) -> list[Table]:
        return [launch.table for chunk in self.chunks for launch in chunk]

    def unpack(self, chunk: int, buffer: torch.Tensor, outputs: Mapping[int, torch.Tensor]) -> None:
        packed = Packed(buffer, buffer, buffer)
        for tensor, table in self.chunks[chunk] if chunk < len(self.chunks) else ():
            if tensor in outputs:
                kernels.unpack(table, packed, outputs[tensor])

    def unpack_all(self, buffer: torch.Tensor, outputs: Mapping[int, torch.Tensor]) -> None:
        for chunk in range(len(self.chunks)):
            self.unpack(chunk, buffer, outputs)


class Reducer:
    """Adds the copies of one message that lie at `offsets`, in that order.

    At `OWN` in that list the plain tensors are read; or, for the tensors in `stored`, the copy
    at `own.offset`.
    """

    def __init__(
        self,
        own: Slot,
        offsets: Sequence[int],
        out_dtypes: Sequence[torch.dtype],
        pipelined: bool,
        addends: tuple[int, ...] = (0,),
        stored: frozenset[int] = frozenset(),
    ) -> None:
        plain = tuple(Peer(own.shift, offset) for offset in offsets)
        packed = tuple(Peer(0, own.offset if offset == OWN else offset) for offset in offsets)
        self.chunks: list[list[Launch]] = []
        for chunk in own.message.chunks(pipelined):
            kinds = collections.defaultdict[_Kind, list[Segment]](list)
            for cut in chunk.cuts:
                sum_offset = cut.segment.sum_offset * out_dtypes[cut.piece.tensor].itemsize
                kinds[_kind(cut)].append(cut.segment._replace(sum_offset=sum_offset))
            self.chunks.append(
                [
                    _launch(kind, segments, packed if kind.tensor in stored else plain, addends)
                    for kind, segments in kinds.items()
                ]
            )

    @property
    def tables(self) -> list[Table]:
        return [launch.table for chunk in self.chunks for launch in chunk]

    def reduce(
        self,
        chunk: int,
        buffer: torch.Tensor,
        sources: Sequence[Source],
        outputs: Sequence[torch.Tensor],
        factor: float,
        divisor: float,
    ) -> None:
        packed = Packed(buffer, buffer, buffer)
        for tensor, table in self.chunks[chunk] if chunk < len(self.chunks) else ():
            source = sources[tensor]
            own = source if isinstance(source, torch.Tensor) else buffer
            kernels.reduce(table, packed, own, outputs[tensor], factor, divisor)


def _launches(
    slots: Sequence[Slot], pipelined: bool, addends: tuple[int, ...]
) -> list[list[Launch]]:
    """For each chunk, one launch for each kind of segment, however many slots there are."""
    peers: tuple[Peer, ...] = (Peer(),)
    if slots and all(slot.message is slots[0].message for slot in slots):
        peers = tuple(Peer(slot.shift, slot.offset) for slot in slots)
        slots = [Slot(slots[0].message, 0, 0)]
    chunks = collections.defaultdict[int, dict[_Kind, list[Segment]]](dict)
    for slot in slots:
        for index, chunk in enumerate(slot.message.chunks(pipelined)):
            for cut in chunk.cuts:
                chunks[index].setdefault(_kind(cut), []).append(_shifted(cut.segment, slot))
    return [
        [_launch(kind, segments, peers, addends) for kind, segments in chunks[index].items()]
        for index in range(len(chunks))
    ]


def _launch(
    kind: _Kind, segments: list[Segment], peers: tuple[Peer, ...], addends: tuple[int, ...]
) -> Launch:
    table = Table(kind.format, kind.dtype, kind.wire_dtype, tuple(segments), peers, addends)
    return Launch(kind.tensor, table)


def _kind(cut: Cut) -> _Kind:
    piece = cut.piece
    fmt, _, wire_dtype = piece.descriptor
    return _Kind(piece.tensor, fmt, piece.dtype, wire_dtype if fmt.is_exact else piece.dtype)


def _shifted(segment: Segment, slot: Slot) -> Segment:
    rows, cols, rows_per_run, run_stride, tensor, data, scales, amax, _ = segment
    return Segment(
        rows,
        cols,
        rows_per_run,
        run_stride,
        tensor + slot.shift,
        data + slot.offset,
        scales + slot.offset,
        amax + slot.offset,
    )
