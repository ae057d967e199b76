"""An all-gather whose parts can be multiplied as they arrive."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch

from fp8comm import exchange, runtime, storage
from fp8comm.exchange import Exchange, Input, Network, Pause, by_peer, slices, whole_tensors
from fp8comm.overlap import stock
from fp8comm.overlap.config import Route
from fp8comm.overlap.entries import RING
from fp8comm.overlap.jobs import Jobs
from fp8comm.overlap.pieces import Product, Region, Shards, Split, chunk_regions
from fp8comm.overlap.scaled import QuantizedWeight
from fp8comm.overlap.tuning import Tuning
from fp8comm.runtime import Handle, Job, record_stock
from fp8comm.storage import QuantizedTensorStorage, Recipe

Arrivals = Iterator[tuple[Region | None, Sequence[int]]]
"""Waits for data; yields a region ready to multiply, if any, and the ranks that just completed."""
Linears = Sequence[tuple[Any, torch.Tensor | None]]
"""Pairs of a K×N weight, which may be quantized, and its bias."""


class Gathering:
    """Building it starts to gather `x`. A ring advances only within `multiply` or `wait`.

    Each rank's shard is quantized once, whatever the method.
    """

    def __init__(
        self,
        jobs: Jobs,
        x: torch.Tensor | QuantizedTensorStorage,
        split: Split,
        route: Route,
        out: torch.Tensor | None = None,
        decodes: bool = True,
    ) -> None:
        if out is None:
            out = torch.empty(split.whole_shape(x.shape), dtype=x.dtype, device=x.device)
        self.values = out
        """The decoded concatenation. Only what has arrived is ready."""
        self._split, self._tuning, self._decodes = split, route.tuning, decodes
        if route.format is None:
            assert isinstance(x, torch.Tensor)
            record_stock(stock.all_gather(jobs.comm.group, x, split, out), route.counters)
            self._arrivals = _all_at_once(None, 0)
            return
        shards = split.shards(route.format, x.shape, x.dtype)
        # Without features a ring has no chunk to pause at, yet the products must be written.
        is_ring = route.method == RING and x.shape[-1] > 0
        source: Input = storage.dense(x) if isinstance(x, torch.Tensor) else [x]
        build = exchange.ring_gather if is_ring else _bulk
        stored = () if isinstance(x, torch.Tensor) else (0,)
        gather = jobs.exchange(build, shards, split.dim, stored)
        lease = jobs.lease(build, shards[0], [gather], route, out)
        self._shards, self._buffer, self._offsets = shards, lease.buffer, gather.offsets
        outs, recipe = [out] if decodes else [], Recipe(None, route.rounding)
        job = Job(jobs.queue, gather, [source], outs, lease=lease, recipe=recipe, meter=route.meter)
        runtime.record(gather.traffic, route.counters)
        if is_ring and not job.is_shape_only:
            pauses, chunk_bytes = jobs.pauses(job, route.tuning), jobs.network.chunk_bytes
            next(pauses)  # Packs this rank's shard, and sends it.
            self._arrivals = _around_ring(pauses, shards, split, chunk_bytes, route.tuning)
        else:
            is_overlapped = route.method is not None and not job.is_shape_only
            handle = jobs.submit(job, route.tuning, is_overlapped)
            self._arrivals = _all_at_once(handle, len(shards))

    def multiply(self, linears: Linears, needs_values: bool) -> list[torch.Tensor]:
        """`values @ weight + bias` for each pair, part by part as the values arrive.

        Quantized weights need `decodes=False`. Then `values` is filled only with `needs_values`,
        which must be set if a plain weight is among them.
        """
        outs = [self.values.new_empty((*self.values.shape[:-1], w.shape[1])) for w, _ in linears]
        if self._decodes:
            self._multiply_regions(linears, outs)
        else:
            self._multiply_shards(linears, outs, needs_values)
        return outs

    def wait(self) -> torch.Tensor:
        for _ in self._arrivals:
            pass
        return self.values

    def shard(self, rank: int) -> QuantizedTensorStorage:
        """View a shard in the reusable buffer. A peer's outlasts the call with `keeps_buffers`."""
        assert self._buffer is not None
        return self._shards[rank].view(self._buffer, self._offsets[rank])

    def _multiply_regions(self, linears: Linears, outs: list[torch.Tensor]) -> None:
        for region in (region for region, _ in self._arrivals if region):
            for (weight, bias), out in zip(linears, outs, strict=True):
                product = Product([(region.of(self.values), weight)], bias)
                product.compute(region.of(out), self._tuning)

    def _multiply_shards(self, linears: Linears, outs: list[torch.Tensor], fills: bool) -> None:
        weights = [w if isinstance(w, torch.Tensor) else QuantizedWeight(w) for w, _ in linears]
        for rank in (rank for _, ranks in self._arrivals for rank in ranks):
            region, shard = self._split.region(rank), self.shard(rank)
            values = region.of(self.values)
            if fills:
                shard.dequantize(out=values)
            for weight, out in zip(weights, outs, strict=True):
                if isinstance(weight, QuantizedWeight):
                    weight.multiply(shard, region.of(out), self._tuning)
                else:
                    Product([(values, weight)]).compute(region.of(out), self._tuning)
        for (_, bias), out in zip(linears, outs, strict=True):
            if bias is not None:
                out.add_(bias)


def _all_at_once(handle: Handle[None] | None, size: int) -> Arrivals:
    if handle:
        handle.wait()
    yield Region(), range(size)


def _around_ring(
    pauses: Iterator[Pause], shards: Shards, split: Split, chunk_bytes: int, tuning: Tuning
) -> Arrivals:
    """Yield a ring's arrivals chunk by chunk, or with `aggregate` two adjacent shards at a time."""
    held = None
    for pause in pauses:
        shard, chunks = split.region(pause.rank), chunk_regions(shards[pause.rank], chunk_bytes)
        whole = [pause.rank] if pause.chunk == len(chunks) - 1 else []
        if not tuning.aggregate:
            yield shard.then(chunks[pause.chunk]), whole
        elif whole:
            joined = held and _joined(shard, held)
            yield joined or held, whole
            held = None if joined else shard
    yield held, []


def _joined(first: Region, second: Region) -> Region | None:
    """The region of two shards, if `second` starts where `first` ends."""
    ((dim, start, length),), ((_, next_start, next_length),) = first.cuts, second.cuts
    return Region(((dim, start, length + next_length),)) if start + length == next_start else None


def _bulk(network: Network, shards: Shards, dim: int, stored: Sequence[int] = ()) -> Exchange:
    incoming = by_peer([slices(shards, dim, 0, shards[0].dtype)])
    return exchange.all_gather(network, whole_tensors([shards[network.rank]]), incoming, stored)
