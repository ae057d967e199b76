"""An all-reduce: a reduce-scatter, then an all-gather of the quantized sums."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from fp8comm.exchange.exchange import Exchange
from fp8comm.exchange.gather import all_gather
from fp8comm.exchange.message import Message, Piece, Slot, shard_lengths
from fp8comm.exchange.reduce import reduce_scatter
from fp8comm.exchange.steps import View
from fp8comm.exchange.tables import Sums
from fp8comm.exchange.topology import Network
from fp8comm.formats import Format
from fp8comm.wire import ALIGNMENT, Descriptor, align


class Stretch(NamedTuple):
    """Adjacent elements of one tensor, to be split over the ranks. No block spans two stretches."""

    format: Format
    tensor: int
    start: int
    length: int
    row: tuple[int, ...] = ()
    """With a shape, `length` counts rows of that shape, and each stays whole."""
    first_longer: int | None = None
    """None splits as DTensor does. Otherwise shares differ by at most one, and the longer ones go
    to this rank and those after it, wrapping around."""

    @property
    def elements(self) -> int:
        return self.length * math.prod(self.row)

    def shares(self, ranks: int) -> list[int]:
        """Each rank's part of `length`. The parts lie in the order of the ranks."""
        if self.first_longer is None:
            return shard_lengths(self.length, ranks)
        short, longer = divmod(self.length, ranks)
        return [short + ((rank - self.first_longer) % ranks < longer) for rank in range(ranks)]


def all_reduce(
    network: Network,
    stretches: Sequence[Stretch],
    dtypes: Sequence[torch.dtype],
    sums: Sums,
    local_dtype: torch.dtype,
) -> Exchange:
    """`dtypes` are those of this rank's inputs and outputs, which may be the same tensors."""
    messages, count = _messages(stretches, network.size, dtypes, sums.dtypes), len(dtypes)
    scatter = reduce_scatter(network, messages, sums._replace(first_view=count), local_dtype)

    own, sizes = [], [0] * count
    for descriptor, tensor, *_ in messages[network.rank].message.pieces:
        own.append(Piece(descriptor, count + tensor, descriptor.dtype, sizes[tensor]))
        sizes[tensor] += math.prod(descriptor.shape) * descriptor.dtype.itemsize
    gather = all_gather(network, Message(own), messages, stage_shift=len(scatter.stages) - count)

    # The two exchanges use the same bytes, one after the other; the sums lie behind those.
    views, nbytes = [], max(scatter.nbytes, gather.nbytes)
    for size, dtype in zip(sizes, sums.dtypes, strict=True):
        views.append(View(nbytes, size, dtype))
        nbytes += align(size)
    traffic = scatter.traffic.plus(gather.traffic)
    stages = [*scatter.stages, *gather.stages]
    steps, window_spec = [*scatter.steps, *gather.steps], scatter.window_spec
    if window_spec:
        longest = max(slot.message.plain_bytes for slot in messages) + ALIGNMENT * count
        shared = max(window_spec.nbytes, gather.window_spec.nbytes if gather.window_spec else 0)
        window_spec = window_spec._replace(nbytes=shared + longest)
    return Exchange(nbytes, steps, traffic, stages, views, window_spec=window_spec)


def _messages(
    stretches: Sequence[Stretch],
    ranks: int,
    dtypes: Sequence[torch.dtype],
    sum_dtypes: Sequence[torch.dtype],
) -> list[Slot]:
    """Each rank's shares. Ranks whose shares differ only by a shift get the same `Message`."""
    shares = [stretch.shares(ranks) for stretch in stretches]
    descriptors, skipped = [], []
    for (fmt, tensor, _, _, row, _), counts in zip(stretches, shares, strict=True):
        descriptors.append({n: Descriptor(fmt, (n, *row), sum_dtypes[tensor]) for n in {*counts}})
        row_bytes = math.prod(row) * dtypes[tensor].itemsize
        skipped.append([rows * row_bytes for rows in itertools.accumulate(counts[:-1], initial=0)])
    homes = [(s.tensor, dtypes[s.tensor], s.start * dtypes[s.tensor].itemsize) for s in stretches]

    def message(lengths: Sequence[int], offsets: Sequence[int]) -> Message:
        parts = zip(descriptors, lengths, homes, offsets, strict=True)
        return Message(
            [
                Piece(by_length[length], tensor, dtype, start + offset)
                for by_length, length, (tensor, dtype, start), offset in parts
            ]
        )

    slots, unshifted = [], functools.cache(lambda lengths: message(lengths, [0] * len(lengths)))
    for lengths, offsets in zip(zip(*shares, strict=True), zip(*skipped, strict=True), strict=True):
        shifts = {*itertools.compress(offsets, lengths)}  # An empty piece may lie anywhere.
        if len(shifts) <= 1:
            slots.append(Slot(unshifted(lengths), max(shifts, default=0)))
        else:
            slots.append(Slot(message(lengths, offsets)))
    return slots
