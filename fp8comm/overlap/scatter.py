"""Sums of a matmul over the ranks, sent while the rest of it is still being computed.

Both functions return with the matmul enqueued. Their result is ready when `Jobs.running` ends.
"""

import functools
import math
from collections.abc import Sequence

import torch

from fp8comm import exchange, runtime
from fp8comm.exchange import Exchange, Network, Sums, Traffic, by_peer, shard_lengths, slices
from fp8comm.overlap import stock
from fp8comm.overlap.config import Route
from fp8comm.overlap.entries import BULK, RING
from fp8comm.overlap.gather import Gathering
from fp8comm.overlap.jobs import Jobs
from fp8comm.overlap.pieces import Product, Region, Shards, Split, chunk_regions, matrix
from fp8comm.runtime import Job
from fp8comm.storage import Recipe
from fp8comm.wire import Descriptor


def reduce_scatter(jobs: Jobs, product: Product, split: Split, route: Route) -> torch.Tensor:
    out = product.new_empty(split.shard_shape(product.shape, jobs.comm.rank))
    if route.format is None:
        sent = stock.reduce_scatter(jobs.comm.group, product.compute(), split, out)
        runtime.record_stock(sent, route.counters)
    else:
        method = _ring if route.method == RING else _pipeline
        runtime.record(method(jobs, product, split, route, out), route.counters)
    return out


def reduce(jobs: Jobs, product: Product, split: Split | None, route: Route) -> torch.Tensor:
    """A reduce-scatter, or without `split` an all-reduce.

    The all-reduce scatters by whole tokens, so that no block is cut, and then gathers the sums.
    """
    if split:
        return reduce_scatter(jobs, product, split, route)
    if route.format is None:
        total = product.compute()
        runtime.record_stock(stock.all_reduce(jobs.comm.group, total), route.counters)
        return total
    out, flat = product.new_empty(product.shape), product.select(matrix)
    split = Split.like_shard(flat.shape, 0, jobs.comm.size)
    sums = reduce_scatter(jobs, flat, split, route)
    # A bulk gather reads its input inside its job, which follows those that write the sums.
    meter = route.meter and route.meter._replace(stage=1)
    again = route._replace(method=route.method and BULK, meter=meter)
    Gathering(jobs, sums, split, again, matrix(out))  # `Jobs.running` waits for it.
    return out


def _pipeline(
    jobs: Jobs, product: Product, split: Split, route: Route, out: torch.Tensor
) -> Traffic:
    """Each round multiplies and reduces a part of every rank's piece. `bulk` is one round."""
    assert route.format is not None
    dim, recipe = split.dim, Recipe(None, route.rounding)
    count = max(1, min(route.num_splits or 1, max(split.lengths)))
    parts = [Split(dim, tuple(shard_lengths(length, count))) for length in split.lengths]
    rounds = [
        Split(dim, lengths).shards(route.format, product.shape, product.dtype)
        for lengths in zip(*(part.lengths for part in parts), strict=True)
    ]
    scatters = [jobs.exchange(_bulk, shards, dim) for shards in rounds]
    # Jobs run one at a time, so all rounds can use the same bytes.
    lease = jobs.lease(_bulk, rounds[0][0], scatters, route, out)
    # With `bulk`, the matmul overlaps the previous collective, so it takes that one's tuning.
    tuning = jobs.tuning if route.method == BULK else route.tuning
    for index, scatter in enumerate(scatters):
        regions = [split.region(peer).then(part.region(index)) for peer, part in enumerate(parts)]
        tokens = functools.partial(_joined, regions, dim)
        partial = (product if count == 1 else product.select(tokens)).compute(None, tuning)
        sums = parts[jobs.comm.rank].region(index).of(out)
        job = Job(
            jobs.queue, scatter, [partial], [sums], lease=lease, recipe=recipe, meter=route.meter
        )
        jobs.submit(job, route.tuning, route.method is not None and not job.is_shape_only)
    return functools.reduce(Traffic.plus, (scatter.traffic for scatter in scatters))


def _ring(jobs: Jobs, product: Product, split: Split, route: Route, out: torch.Tensor) -> Traffic:
    """Multiply each rank's piece just before it is packed. This rank's own comes last."""
    assert route.format is not None
    rank, shards = jobs.comm.rank, split.shards(route.format, product.shape, product.dtype)
    ring = jobs.exchange(_ring_exchange, shards, split.dim)
    lease = jobs.lease(_ring_exchange, shards[0], [ring], route, out)
    # Each piece is packed before the next is computed, so all can use the same memory.
    sizes = [math.prod(shard.shape) for shard in shards]
    memory = product.new_empty([max(sizes)])
    pieces = [memory[:size].view(shard.shape) for size, shard in zip(sizes, shards, strict=True)]
    inputs, recipe = pieces[rank:] + pieces[:rank], Recipe(None, route.rounding)
    job = Job(jobs.queue, ring, inputs, [out], lease=lease, recipe=recipe, meter=route.meter)
    for pause in () if job.is_shape_only else jobs.pauses(job, route.tuning):
        chunk_bytes = 0 if pause.rank == rank else jobs.network.chunk_bytes
        for region in _needed(shards[pause.rank], chunk_bytes)[pause.chunk : pause.chunk + 1]:
            tokens = split.region(pause.rank).then(region)
            product.select(tokens.of).compute(region.of(pieces[pause.rank]), route.tuning)
    return ring.traffic


def _needed(piece: Descriptor, chunk_bytes: int) -> Sequence[Region]:
    """The tokens to multiply before each chunk of a piece can be packed."""
    is_whole = piece.format.needs_amax or max(piece.shape[:-1]) == 1
    return [Region()] if is_whole else chunk_regions(piece, chunk_bytes)


def _joined(regions: Sequence[Region], dim: int, tensor: torch.Tensor) -> torch.Tensor:
    return torch.cat([region.of(tensor) for region in regions], dim)


def _bulk(network: Network, shards: Shards, dim: int) -> Exchange:
    dtype = shards[0].dtype
    messages = by_peer([slices(shards, dim, 0, dtype)])
    # The caller has rounds of its own, and buffers that are sized for them.
    return exchange.reduce_scatter(network, messages, Sums((dtype,)), dtype, count=1)


def _ring_exchange(network: Network, shards: Shards, dim: int) -> Exchange:
    return exchange.ring_scatter(network, shards)
