"""Cuts a large sum into rounds, which take turns with one bounded buffer.

While one round's bytes are on a link, the kernels and the other link work on the rounds beside it.
Cuts fall on block boundaries, so no value depends on the number of rounds.
"""

import bisect
import collections
import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import torch

from fp8comm.exchange.message import COLUMN_STEP, Message, Piece, Slot
from fp8comm.exchange.topology import Network
from fp8comm.formats import Format, as_matrix, ceil_div, get_format
from fp8comm.wire import Descriptor, align

MAX_SCRATCH_BYTES = 224 << 20
"""The aim for a sum's buffer. It is below 256 MiB, since cuts cannot be exact."""
IN_FLIGHT = 2
"""How many rounds have their bytes in the buffer at once."""
ROUND_BYTES = {False: 1 << 20, True: 32 << 20}
"""By `Network.has_collectives`, the least input for which a round is worth its launches."""
_OVERLAPPING_ROUNDS = {False: 16, True: 8}
_LONG_ROW = 1 << 14
"""Rows with more elements than this may be cut."""


class Part(NamedTuple):
    """What one round takes of a piece."""

    piece: Piece
    position: int
    """The index, in its message, of the piece that it is cut from."""
    skipped: int
    """How many of that piece's elements come before it."""


def round_count(network: Network, messages: Sequence[Slot], dtype: torch.dtype) -> int:
    """How many rounds a reduce-scatter takes, if its values fit `dtype`. Equal on all ranks."""
    whole, two_hops = [slot.message for slot in messages], network.topology.has_two_levels
    scratch = two_hop_bytes(network, whole, dtype) if two_hops else one_hop_bytes(network, messages)
    most = _OVERLAPPING_ROUNDS[network.has_collectives]
    if scratch > MAX_SCRATCH_BYTES:
        return max(ceil_div(IN_FLIGHT * scratch, MAX_SCRATCH_BYTES), most)
    if not two_hops:
        return 1
    nbytes = sum(message.elements for message in whole) * dtype.itemsize
    return max(1, min(nbytes // ROUND_BYTES[network.has_collectives], most))


def one_hop_bytes(network: Network, *by_round: Sequence[Slot]) -> int:
    """Upper bound on any rank's buffer for a sum in one hop, given each round's messages."""
    sizes = [[network.room + slot.message.nbytes for slot in slots] for slots in by_round]
    sent = max(sum(of_round) - min(of_round) for of_round in sizes)
    received = (network.size - 1) * max(map(max, sizes))
    return min(len(sizes), IN_FLIGHT) * (sent + received)


def two_hop_bytes(network: Network, messages: Sequence[Message], dtype: torch.dtype) -> int:
    """Upper bound on any rank's buffer for one round in two hops, which has these messages."""
    counts, nodes = collections.Counter(messages), network.topology.nodes

    def total_and_largest(size_of: Callable[[Piece], int]) -> tuple[int, int]:
        sizes = {message: sum(map(size_of, message.pieces)) for message in counts}
        return sum(sizes[message] * n for message, n in counts.items()), max(sizes.values())

    near, largest_near = total_and_largest(lambda p: Message(for_node(network, [p], dtype)).nbytes)
    summed, largest_sum = total_and_largest(sum_bytes)
    far, largest_far = total_and_largest(lambda p: as_sum(p).sections.nbytes)
    bounds = []
    for ranks in set(map(len, nodes)):
        served = sum(ceil_div(len(node), ranks) for node in nodes)
        first_hop = near + (ranks - 1) * min(near, served * largest_near)
        second_hop = min(far, served * largest_far) + len(nodes) * largest_far
        rooms = network.room * 2 * (ranks + len(nodes))
        bounds.append(first_hop + min(summed, served * largest_sum) + second_hop + rooms)
    return max(bounds)


def for_node(network: Network, pieces: Iterable[Piece], dtype: torch.dtype) -> Iterator[Piece]:
    """The pieces as they travel within a node: in `within_nodes`, or exactly, as `dtype`."""
    for piece in pieces:
        fmt, shape, _ = piece.descriptor
        yield Piece(Descriptor(_near_format(fmt, network.within_nodes), shape, dtype), *piece[1:])


@functools.cache
def _near_format(far: Format, within_nodes: Format | None) -> Format:
    chosen = within_nodes if within_nodes and not far.is_exact else "exact"
    return get_format(chosen, nonfinite=far.nonfinite)


def as_sum(piece: Piece) -> Descriptor:
    """The piece as it travels between nodes, where it holds a node's float32 sums."""
    return piece.descriptor._replace(dtype=torch.float32)


def sum_bytes(piece: Piece) -> int:
    """The room that a piece's float32 sums take in the buffer."""
    return align(4 * math.prod(piece.descriptor.shape))


def cut(message: Message, count: int, other: Format | None = None) -> list[list[Part]]:
    """The parts of each of `count` rounds. They split no block, nor one of the `other` format."""
    seams = [message.elements * index // count for index in range(1, count)]
    rounds, before = [list[Part]() for _ in range(count)], 0
    for position, piece in enumerate(message.pieces):
        elements = math.prod(piece.descriptor.shape)
        first = bisect.bisect(seams, before)
        inside = seams[first : bisect.bisect_left(seams, before + elements)]
        ends = [_nearest_boundary(piece, seam - before, other) for seam in inside]
        for index, (start, stop) in enumerate(itertools.pairwise([0, *ends, elements]), first):
            rounds[index] += (Part(part, position, at) for part, at in _parts(piece, start, stop))
        before += elements
    return rounds


def sum_starts(message: Message, parts: Sequence[Part]) -> list[int]:
    """Where the sums of some of a message's parts begin in the outputs, in elements."""
    return [message.sum_starts[position] + skipped for _, position, skipped in parts]


def _nearest_boundary(piece: Piece, element: int, other: Format | None) -> int:
    """The place nearest to `element` where the piece can be cut."""
    fmt, shape, _ = piece.descriptor
    formats, (rows, cols) = [fmt] if fmt.is_exact else [fmt, other or fmt], as_matrix(shape)
    if any(fmt.needs_amax for fmt in formats):  # Its scale depends on all of the piece.
        return rows * cols * (2 * element > rows * cols)
    height = math.lcm(*(fmt.block_rows for fmt in formats))
    if cols > _LONG_ROW and 1 in (height, rows) and all(fmt.block_cols for fmt in formats):
        return element - element % cols % COLUMN_STEP
    if piece.runs > 1 and rows // piece.runs % height:  # Blocks span runs.
        height = math.lcm(height, rows // piece.runs)
    return min(round(element / (height * cols)) * height, rows) * cols


def _parts(piece: Piece, start: int, stop: int) -> Iterator[tuple[Piece, int]]:
    """Matrices that hold a piece's elements from `start` to `stop`, each with its first element."""
    rows, cols = as_matrix(piece.descriptor.shape)
    while start < stop:
        run_length, left = rows // piece.runs * cols, stop - start
        run, within = divmod(start, run_length)
        runs = 1
        if not within and left >= run_length:
            runs = left // run_length
            shape = runs * run_length // cols, cols
        elif start % cols == 0 and left >= cols:
            shape = min(left, run_length - within) // cols, cols
        else:
            shape = 1, min(left, cols - start % cols)
        offset = piece.offset + run * piece.run_stride + within * piece.dtype.itemsize
        descriptor = piece.descriptor._replace(shape=shape)
        yield piece._replace(descriptor=descriptor, offset=offset, runs=runs), start
        start += math.prod(shape)
