"""Sums of a matmul over the ranks, sent while the rest of it is still being computed.

Both functions return with the matmul enqueued. Their result is ready when the flight ends.
"""

import functools
import itertools
from collections.abc import Sequence

import torch

from fp8comm.collectives import counting, deliver, transport
from fp8comm.collectives.arguments import Destinations
from fp8comm.collectives.codec import Packer, Reducer, Slot, lay_out
from fp8comm.collectives.communicator import Seat
from fp8comm.collectives.counting import Traffic
from fp8comm.collectives.message import Placed, by_peer, shard_lengths, slices
from fp8comm.collectives.reduction import Reduction, Scaling
from fp8comm.kernels import NO_OPTIONS, OWN
from fp8comm.overlap import stock
from fp8comm.overlap.config import Route
from fp8comm.overlap.entries import BULK, RING
from fp8comm.overlap.flight import Flight, Steps
from fp8comm.overlap.gather import Gathering
from fp8comm.overlap.pieces import Product, Region, Shards, Split, alone, chunk_regions, matrix


def reduce_scatter(flight: Flight, product: Product, split: Split, route: Route) -> torch.Tensor:
    out = product.new_empty(split.shard_shape(product.shape, flight.comm.rank))
    if route.format is None:
        stock.reduce_scatter(flight, product.compute(), split, out)
        return out
    if route.method == RING:
        shards = split.shards(route.format, product.shape, product.dtype)
        ring = flight.lay_out(_Ring, shards, split.dim)
        ring.start(flight, flight.buffer(_Ring, shards[0], ring.nbytes), product, out)
        traffic = ring.traffic
    else:
        traffic = _pipeline(flight, product, split, route, out)
    counting.record(traffic, *route.counters)
    return out


def all_reduce(flight: Flight, product: Product, route: Route) -> torch.Tensor:
    """Reduce-scatter whole tokens, so that no block spans two, and gather the quantized sums."""
    if route.format is None:
        return stock.all_reduce(flight, product.compute())
    out, flat = product.new_empty(product.shape), product.select(matrix)
    split = Split.like_shard(flat.shape, 0, flight.comm.size)
    sums = reduce_scatter(flight, flat, split, route)
    # A bulk gather reads its input inside its job, which follows those that write the sums.
    Gathering(flight, sums, split, route._replace(method=route.method and BULK), matrix(out))
    return out


def _pipeline(
    flight: Flight, product: Product, split: Split, route: Route, out: torch.Tensor
) -> Traffic:
    """Each round multiplies and reduces a part of every rank's piece. `bulk` is one round."""
    assert route.format is not None
    dim, rank = split.dim, flight.comm.rank
    count = max(1, min(route.num_splits or 1, max(split.lengths)))
    parts = [Split(dim, tuple(shard_lengths(length, count))) for length in split.lengths]
    rounds = [
        Split(dim, lengths).shards(route.format, product.shape, product.dtype)
        for lengths in zip(*(part.lengths for part in parts), strict=True)
    ]
    reductions = [flight.lay_out(_reduction, shards, dim) for shards in rounds]
    # Jobs run one at a time, so all rounds can use the same bytes.
    buffer = flight.buffer(_reduction, rounds[0][0], max(each.nbytes for each in reductions))

    def job(reduction: Reduction, partial: torch.Tensor, sums: Destinations) -> None:
        reduction.run(flight.link, buffer, [partial], [NO_OPTIONS], sums.tensors, Scaling())
        sums.commit()

    for index, reduction in enumerate(reductions):
        regions = [split.region(peer).then(part.region(index)) for peer, part in enumerate(parts)]
        tokens = functools.partial(_joined, regions, dim)
        partial = (product if count == 1 else product.select(tokens)).compute()
        sums = Destinations([parts[rank].region(index).of(out)])
        flight.submit(functools.partial(job, reduction, partial, sums), route.method is not None)
    return functools.reduce(Traffic.plus, (each.traffic for each in reductions))


def _joined(regions: Sequence[Region], dim: int, tensor: torch.Tensor) -> torch.Tensor:
    return torch.cat([region.of(tensor) for region in regions], dim)


def _reduction(seat: Seat, shards: Shards, dim: int) -> Reduction:
    dtype = shards[0].dtype
    return Reduction(seat, by_peer([slices(shards, dim, 0, dtype)]), [dtype], dtype)


class _Ring:
    """In step s a rank computes the piece of the rank s places after it, and sends it there.

    No partial sum travels, so nothing is quantized twice. Its own piece comes last.
    """

    def __init__(self, seat: Seat, shards: Shards, dim: int) -> None:
        rank, nodes, direct = seat
        targets = [(rank + step) % nodes.size for step in range(1, nodes.size)]
        sources = targets[::-1]
        own = Placed(alone(shards[rank]))
        sent, end = lay_out((Placed(alone(shards[target])) for target in targets), 0)
        received, self.nbytes = lay_out((own for _ in sources), end)
        self._hops = [
            transport.ring_hop(transport.spans([send], direct), transport.spans([receive], direct))
            for send, receive in zip(
                zip(targets, sent, strict=True), zip(sources, received, strict=True), strict=True
            )
        ]

        split = Split(dim, tuple(shard.shape[dim] for shard in shards))
        self._own = split.region(rank)
        self._outgoing = [
            (split.region(target), Packer([slot], direct), _work_for_chunks(slot, direct))
            for target, slot in zip(targets, sent, strict=True)
        ]
        offsets = {source: slot.offset for source, slot in zip(sources, received, strict=True)}
        in_rank_order = [offsets.get(peer, OWN) for peer in range(nodes.size)]
        self._reducer = Reducer(Slot(*own, 0), in_rank_order, [shards[0].dtype], direct)

        plain = sum(shards[target].plain_bytes for target in targets)
        ring_share = (len(nodes.nodes) > 1) * plain // len(nodes.neighbours(rank))
        self.traffic = deliver.measure(seat, *self._hops).plus(Traffic(0, plain, 0, ring_share))

    def start(
        self, flight: Flight, buffer: torch.Tensor, product: Product, out: torch.Tensor
    ) -> None:
        steps = Steps(flight, buffer, self._hops)
        for step, (tokens, packer, regions) in enumerate(self._outgoing):
            piece = product.select(tokens.of)
            partial = piece.new_empty(piece.shape)
            for chunk, region in enumerate(regions):
                if region is not None:
                    piece.select(region.of).compute(region.of(partial))
                if chunk == 0:
                    packer.begin([partial], buffer, [NO_OPTIONS])
                packer.pack(chunk, [partial], buffer, [NO_OPTIONS])
                steps.send(step, chunk)

        own = product.select(self._own.of).compute()
        for chunk in range(len(self._reducer.chunks)):
            for step in range(len(self._hops)):
                steps.receive(step, chunk)
            flight.start(functools.partial(self._reducer.reduce, chunk, buffer, [own], [out], 1, 1))
        steps.finish()


def _work_for_chunks(slot: Slot, pipelined: bool) -> Sequence[Region | None]:
    """The tokens to multiply before each chunk of a piece can be packed."""
    regions = chunk_regions(slot.message, pipelined)
    fmt, shape, _ = slot.message.pieces[0].descriptor
    if not regions or fmt.needs_amax or max(shape[:-1]) == 1:
        return [Region(), *itertools.repeat(None, len(regions) - 1)]
    return regions
