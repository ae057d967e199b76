"""An all-reduce: a reduce-scatter, then an all-gather of the quantized sums."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from fp8comm.exchange.exchange import Exchange
from fp8comm.exchange.gather import all_gather
from fp8comm.exchange.message import Message, Piece, by_peer, shard_lengths, slices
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


def all_reduce(
    network: Network,
    stretches: Sequence[Stretch],
    dtypes: Sequence[torch.dtype],
    sums: Sums,
    local_dtype: torch.dtype,
) -> Exchange:
    """`dtypes` are those of this rank's inputs and outputs, which may be the same tensors."""
    pieces = []
    for fmt, tensor, start, length, row in stretches:
        lengths = shard_lengths(length, network.size)
        shards = [Descriptor(fmt, (rows, *row), sums.dtypes[tensor]) for rows in lengths]
        pieces.append(slices(shards, 0, tensor, dtypes[tensor], start * dtypes[tensor].itemsize))
    messages, count = by_peer(pieces), len(dtypes)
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
    if window_spec:  # Rank 0 has the longest sums.
        longest = messages[0].message.plain_bytes + ALIGNMENT * count
        shared = max(window_spec.nbytes, gather.window_spec.nbytes if gather.window_spec else 0)
        window_spec = window_spec._replace(nbytes=shared + longest)
    return Exchange(nbytes, steps, traffic, stages, views, window_spec=window_spec)
