"""An all-gather whose parts can be multiplied as they arrive."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from fp8comm import exchange, runtime, storage
from fp8comm.exchange import Exchange, Input, Network, Pause, by_peer, slices, whole_tensors
from fp8comm.overlap import stock
from fp8comm.overlap.config import Route
from fp8comm.overlap.entries import RING
from fp8comm.overlap.jobs import Jobs
from fp8comm.overlap.pieces import Region, Shards, Split, chunk_regions
from fp8comm.overlap.tuning import UNTUNED, Tuning
from fp8comm.runtime import Handle, Job, record_stock
from fp8comm.storage import QuantizedTensorStorage, Recipe


class Gathering:
    """An all-gather under way."""

    def __init__(self, values: torch.Tensor, shards: Shards = (), tuning: Tuning = UNTUNED) -> None:
        self._shards, self.tuning = shards, tuning
        self.values = values
        """The decoded concatenation. Only the regions that `advance` has returned are ready."""
        self._pending: list[Handle[None] | None] = [None]
        self._buffer: Any = None
        self._offsets: Sequence[int] = ()

    def advance(self) -> Region | None:
        """Wait for the next part of `values`. None once all are there."""
        if not self._pending:
            return None
        if handle := self._pending.pop():
            handle.wait()
        return Region()

    def wait(self) -> torch.Tensor:
        while self.advance():
            pass
        return self.values

    def shards(self, split: Split) -> Iterator[tuple[Region, QuantizedTensorStorage]]:
        """In place of `advance`, where nothing is decoded: each shard once it has arrived."""
        self.wait()
        for rank in range(len(self._shards)):
            yield split.region(rank), self.shard(rank)

    def shard(self, rank: int) -> QuantizedTensorStorage:
        """A view of a buffer that a later call may reuse. A peer's needs `keeps_buffers`."""
        return self._shards[rank].view(self._buffer, self._offsets[rank])


def all_gather(
    jobs: Jobs,
    x: torch.Tensor | QuantizedTensorStorage,
    split: Split,
    route: Route,
    out: torch.Tensor | None = None,
    decodes: bool = True,
) -> Gathering:
    """Start gathering `x`. Each rank's shard is quantized once, whatever the method."""
    if out is None:
        out = torch.empty(split.whole_shape(x.shape), dtype=x.dtype, device=x.device)
    if route.format is None:
        assert isinstance(x, torch.Tensor)
        record_stock(stock.all_gather(jobs.comm.group, x, split, out), route.counters)
        return Gathering(out)
    shards, is_ring = split.shards(route.format, x.shape, x.dtype), route.method == RING
    source: Input = storage.dense(x) if isinstance(x, torch.Tensor) else [x]
    build = _BUILDERS[is_ring, not isinstance(x, torch.Tensor)]
    gather = jobs.exchange(build, shards, split.dim)
    lease, recipe = jobs.lease(build, shards[0], [gather], route, out), Recipe(None, route.rounding)
    outs = [out] if decodes else []
    job = Job(jobs.queue, gather, [source], outs, lease=lease, recipe=recipe, meter=route.meter)
    runtime.record(gather.traffic, route.counters)
    if is_ring and not job.is_shape_only:
        pauses = jobs.pauses(job, route.tuning)
        next(pauses)  # Packs this rank's shard, and sends it.
        gathering: Gathering = _Ring(out, shards, route.tuning, split, jobs, pauses)
        jobs.at_end.append(gathering.wait)
    else:
        gathering = Gathering(out, shards, route.tuning)
        is_overlapped = route.method is not None and not job.is_shape_only
        gathering._pending = [jobs.submit(job, route.tuning, is_overlapped)]
    gathering._buffer, gathering._offsets = lease.buffer, gather.offsets
    return gathering


class _Ring(Gathering):
    """Kernels run with the caller's matmuls, and transfers in the background."""

    def __init__(
        self,
        values: torch.Tensor,
        shards: Shards,
        tuning: Tuning,
        split: Split,
        jobs: Jobs,
        pauses: Iterator[Pause],
    ) -> None:
        super().__init__(values, shards, tuning)
        self._split, self._chunk_bytes, self._pauses = split, jobs.network.chunk_bytes, pauses
        self._held: Region | None = None

    def advance(self) -> Region | None:
        for pause in self._pauses:
            chunks = chunk_regions(self._shards[pause.rank], self._chunk_bytes)
            if not self.tuning.aggregate:
                return self._split.region(pause.rank).then(chunks[pause.chunk])
            if pause.chunk == len(chunks) - 1 and (ready := self._paired(pause.rank)):
                return ready
        last, self._held = self._held, None
        return last

    def shards(self, split: Split) -> Iterator[tuple[Region, QuantizedTensorStorage]]:
        for pause in self._pauses:
            if pause.chunk == len(chunk_regions(self._shards[pause.rank], self._chunk_bytes)) - 1:
                yield split.region(pause.rank), self.shard(pause.rank)

    def _paired(self, rank: int) -> Region | None:
        """Holds a shard back until the one before it has arrived, which comes next in the ring."""
        held, self._held = self._held, self._split.region(rank)
        if held is None:
            return None
        ((dim, start, length),), ((_, held_start, held_length),) = self._held.cuts, held.cuts
        if start + length != held_start:
            return held
        self._held = None
        return Region(((dim, start, length + held_length),))


def _bulk(network: Network, shards: Shards, dim: int, stored: Sequence[int]) -> Exchange:
    incoming = by_peer([slices(shards, dim, 0, shards[0].dtype)])
    return exchange.all_gather(network, whole_tensors([shards[network.rank]]), incoming, stored)


_BUILDERS = {
    (is_ring, is_stored): functools.partial(build, stored=[0] * is_stored)
    for is_ring, build in enumerate((_bulk, exchange.ring_gather))
    for is_stored in (False, True)
}
