"""A message: the pieces of plain tensors that one rank packs for another, and where they lie."""

import bisect
import functools
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import torch

from fp8comm.formats import as_matrix, ceil_div
from fp8comm.kernels import Segment
from fp8comm.transport import stamp_of
from fp8comm.wire import Descriptor

MAX_CHUNKS = 6
# The first chunk's packing and the last one's decoding overlap nothing, so those two are small.
_CHUNK_SHARES = (1, 4, 11)
COLUMN_STEP = 128  # A multiple of every fixed block width.


class Piece(NamedTuple):
    """Part of a plain tensor that is quantized by itself: no block spans two pieces."""

    descriptor: Descriptor
    tensor: int
    """Which of the exchange's plain tensors holds it."""
    dtype: torch.dtype
    """How that tensor's bytes are read or written."""
    offset: int = 0
    runs: int = 1
    """The piece lies in this many equal runs of bytes, whose starts are `run_stride` apart."""
    run_stride: int = 0
    is_columns: bool = False
    """Whether this is the tensor's column-wise copy, which no table packs or decodes."""


class Cut(NamedTuple):
    """A piece, or a part of it that ends on block boundaries, as the kernels see it."""

    piece: Piece
    segment: Segment
    """Its `sum_offset` counts elements, among this message's pieces of the same tensor."""


class Chunk(NamedTuple):
    cuts: list[Cut]
    spans: list[tuple[int, int]]
    """Offsets and sizes of the bytes that the cuts need, ascending."""


class Message:
    """Pieces in one buffer. Sizes and chunks follow from the descriptors, so both ends agree."""

    def __init__(self, pieces: Iterable[Piece], sum_starts: Sequence[int] = ()) -> None:
        """`sum_starts` is the element at which each piece's sum begins; by default, no gaps."""
        self.pieces, self._given_starts = tuple(pieces), sum_starts
        sizes = (piece.descriptor.sections.nbytes for piece in self.pieces)
        *self.offsets, self.nbytes = itertools.accumulate(sizes, initial=0)
        self.plain_bytes = sum(
            piece.descriptor.plain_bytes for piece in self.pieces if not piece.is_columns
        )
        self._cut: dict[int, list[Chunk]] = {}

    @functools.cached_property
    def stamp(self) -> int:
        """A hash of all that its sender and its receiver must see alike."""
        return stamp_of([wire_stamp(piece.descriptor) for piece in self.pieces])

    @functools.cached_property
    def elements(self) -> int:
        return sum(math.prod(piece.descriptor.shape) for piece in self.pieces)

    @functools.cached_property
    def sum_starts(self) -> Sequence[int]:
        if self._given_starts:
            return self._given_starts
        starts, filled = [], dict[int, int]()
        for piece in self.pieces:
            starts.append(filled.get(piece.tensor, 0))
            filled[piece.tensor] = starts[-1] + math.prod(piece.descriptor.shape)
        return starts

    def chunks(self, chunk_bytes: int) -> list[Chunk]:
        """One chunk, unless the message is larger than a `chunk_bytes` that is not 0."""
        if not 0 < chunk_bytes < self.nbytes:
            return self._whole
        if chunk_bytes not in self._cut:
            self._cut[chunk_bytes] = self._cut_at(_seams(self.nbytes, chunk_bytes))
        return self._cut[chunk_bytes]

    @functools.cached_property
    def _whole(self) -> list[Chunk]:
        cuts = []
        for piece, offset, start in zip(self.pieces, self.offsets, self.sum_starts, strict=True):
            rows, cols = as_matrix(piece.descriptor.shape)
            if rows * cols == 0:
                continue
            sections = piece.descriptor.sections
            segment = Segment(
                rows,
                cols,
                rows // piece.runs,
                piece.run_stride,
                tensor_offset=piece.offset,
                data_offset=offset,
                scale_offset=offset + sections.scale_offset,
                amax_offset=offset + sections.amax_offset,
                sum_offset=start,
            )
            cuts.append(Cut(piece, segment))
        return [Chunk(cuts, [(0, self.nbytes)])] if cuts else []

    def _cut_at(self, seams: Sequence[int]) -> list[Chunk]:
        chunks = [Chunk([], []) for _ in range(len(seams) + 1)]
        for whole in self._whole[0].cuts:
            for index, cut, spans in _split(whole, seams):
                chunks[index].cuts.append(cut)
                chunks[index].spans.extend(span for span in spans if span[1])
        return [Chunk(cuts, sorted(spans)) for cuts, spans in chunks if cuts]


class Slot(NamedTuple):
    """A message, its shift in the plain tensors, and its offset in the buffer, both in bytes.

    Slots that share one `Message` object share one set of segments in the kernels' tables.
    """

    message: Message
    shift: int = 0
    offset: int = 0


@functools.lru_cache(maxsize=4096)
def wire_stamp(descriptor: Descriptor) -> int:
    """Senders may differ in their dtype, unless it decides the bytes, as under `exact`."""
    fmt, shape, dtype = descriptor
    return stamp_of(str(fmt), [*map(int, shape)], fmt.is_exact and dtype)


def lay_out(slots: Iterable[Slot], start: int, room: int = 0) -> tuple[list[Slot], int]:
    """Place messages from `start`, each after `room` bytes. Returns their slots and their end."""
    placed = []
    for message, shift, _ in slots:
        placed.append(Slot(message, shift, start + room))
        start += room + message.nbytes
    return placed, start


def whole_tensors(descriptors: Iterable[Descriptor], first: int = 0) -> Message:
    """The message in which each piece is a contiguous tensor of its own."""
    return Message([Piece(whole, i, whole.dtype) for i, whole in enumerate(descriptors, first)])


def back_to_back(descriptors: Iterable[Descriptor], dtype: torch.dtype | None = None) -> Message:
    """The message whose pieces follow one another in one tensor, as `dtype` or as their own."""
    pieces, offset = [], 0
    for descriptor in descriptors:
        pieces.append(Piece(descriptor, 0, dtype or descriptor.dtype, offset))
        offset += math.prod(descriptor.shape) * pieces[-1].dtype.itemsize
    return Message(pieces)


def slices(
    descriptors: Sequence[Descriptor], dim: int, tensor: int, dtype: torch.dtype, offset: int = 0
) -> list[Piece]:
    """Pieces that, joined along `dim`, make up a contiguous tensor starting at `offset`."""
    shape = descriptors[0].shape
    runs = math.prod(shape[:dim])
    index_bytes = math.prod(shape[dim + 1 :]) * dtype.itemsize
    *starts, length = itertools.accumulate((part.shape[dim] for part in descriptors), initial=0)
    return [
        Piece(descriptor, tensor, dtype, offset + start * index_bytes, runs, length * index_bytes)
        for descriptor, start in zip(descriptors, starts, strict=True)
    ]


def shard_lengths(length: int, count: int) -> list[int]:
    """As DTensor's `Shard` splits: ceil-sized pieces, the last ones short or empty."""
    full = ceil_div(length, count)
    return [max(0, min(full, length - index * full)) for index in range(count)]


def by_peer(pieces_by_tensor: Iterable[Sequence[Piece]]) -> list[Slot]:
    """One message for each peer, holding that peer's piece of every tensor."""
    return [Slot(Message(pieces)) for pieces in zip(*pieces_by_tensor, strict=True)]


def _seams(nbytes: int, chunk_bytes: int) -> list[int]:
    """After how many of a message's bytes each chunk but the last should end."""
    count = min(ceil_div(nbytes, chunk_bytes), MAX_CHUNKS)
    depths = (min(index, count - 1 - index, len(_CHUNK_SHARES) - 1) for index in range(count))
    *ends, total = itertools.accumulate(_CHUNK_SHARES[depth] for depth in depths)
    return [nbytes * end // total for end in ends]


def _split(whole: Cut, seams: Sequence[int]) -> Iterator[tuple[int, Cut, list[tuple[int, int]]]]:
    """Cut a piece near the seams that fall in it. Yields each part's chunk, and its byte spans."""
    piece, segment = whole
    fmt, shape, wire_dtype = piece.descriptor
    sections = piece.descriptor.sections
    rows, cols = segment.rows, segment.cols
    if rows > 1:
        # Only whole indices of the leading dimension: those are whole runs on every rank.
        leading = next(size for size in shape if size > 1)
        length, unit = rows, math.lcm(rows // leading, fmt.block_rows or 1)
    else:
        length, unit = cols, COLUMN_STEP if fmt.block_cols or fmt.needs_amax else cols

    def nearest_index(seam: int) -> int:
        share = (seam - segment.data_offset) / sections.nbytes
        return length if share >= 1 else min(max(round(share * length / unit), 0) * unit, length)

    indices = list(map(nearest_index, seams))
    bounds = sorted({0, *indices, length})
    if len(bounds) == 2:
        yield bisect.bisect(indices, 0), whole, [(segment.data_offset, sections.nbytes)]
        return

    def packed_before(index: int) -> tuple[int, int]:
        part = (index, cols) if rows > 1 else (1, index)
        scales = math.prod(fmt.scale_shape(part)) if fmt.block_rows else 0
        return part[0] * fmt.row_bytes(part[1], wire_dtype), scales * fmt.scale_dtype.itemsize

    for start, stop in itertools.pairwise(bounds):
        (data, scales), (data_end, scales_end) = packed_before(start), packed_before(stop)
        elements = start * cols if rows > 1 else start
        height, width = (stop - start, cols) if rows > 1 else (1, stop - start)
        if piece.runs == 1:
            rows_per_run, skipped = height, elements * piece.dtype.itemsize
        else:
            rows_per_run = segment.rows_per_run
            skipped = start // rows_per_run * segment.run_stride
        part = segment._replace(
            rows=height,
            cols=width,
            rows_per_run=rows_per_run,
            tensor_offset=segment.tensor_offset + skipped,
            data_offset=segment.data_offset + data,
            scale_offset=segment.scale_offset + scales,
            sum_offset=segment.sum_offset + elements,
        )
        spans = [(part.data_offset, data_end - data), (part.scale_offset, scales_end - scales)]
        if start == 0 and fmt.needs_amax:
            # What belongs to the whole piece travels first: the amax, or the one scale.
            spans.append((segment.amax_offset if fmt.block_rows else segment.scale_offset, 4))
        yield bisect.bisect(indices, start), Cut(piece, part), spans
