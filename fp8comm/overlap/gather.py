"""An all-gather whose parts can be multiplied as they arrive."""

import collections
import functools
from collections.abc import Iterator, Sequence

import torch

from fp8comm import exchange, runtime, storage
from fp8comm.exchange import (
    Exchange,
    Input,
    Move,
    Network,
    Pause,
    Run,
    Step,
    Wait,
    by_peer,
    run_steps,
    slices,
    whole_tensors,
)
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
        self._buffer = values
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
    buffer, transport = jobs.memory(build, shards[0], [gather], route, out)
    recipe = Recipe(None, route.rounding)
    job = Job(
        jobs.queue,
        gather,
        [source],
        [out] * decodes,
        buffer,
        recipe,
        meter=route.meter,
        transport=transport,
    )
    runtime.record(gather.traffic, route.counters)
    if is_ring and not job.is_shape_only:
        ring = _Ring(out, shards, route.tuning, split, jobs, job.begin(buffer))
        ring.start(gather.steps, decodes)
        gathering: Gathering = ring
    else:
        gathering = Gathering(out, shards, route.tuning)
        is_overlapped = route.method is not None and not job.is_shape_only
        gathering._pending = [jobs.submit(job, route.tuning, is_overlapped)]
    gathering._buffer, gathering._offsets = buffer, gather.offsets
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
        run: Run,
    ) -> None:
        super().__init__(values, shards, tuning)
        self._split, self._jobs, self._run = split, jobs, run
        self._steps = collections.deque[Step]()
        self._moving: dict[Step, Handle[None] | None] = {}
        self._held: Region | None = None

    def start(self, steps: Sequence[Step], decodes: bool) -> None:
        """Pack this rank's shard, and send it."""
        self._steps += (step for step in steps if decodes or step.output is None)
        while self._steps and not (
            self._steps[0].output == 0 or isinstance(self._steps[0], Wait | Pause)
        ):
            self._take(self._steps.popleft())
        # A thread passes chunks on during the matmuls, so it gets all its jobs now. A GPU may run
        # launches in their order, so there each step goes just before its matmul.
        for step in () if self._jobs.network.has_collectives else self._steps:
            if isinstance(step, Move):
                self._moving[step] = self._jobs.move(step, self._run, self.tuning)
        self._jobs.at_end.append(self.wait)

    def advance(self) -> Region | None:
        while self._steps:
            step = self._steps.popleft()
            if isinstance(step, Pause):
                chunks = chunk_regions(self._shards[step.rank], self._jobs.network.chunk_bytes)
                if not self.tuning.aggregate:
                    return self._split.region(step.rank).then(chunks[step.chunk])
                if step.chunk == len(chunks) - 1 and (ready := self._paired(step.rank)):
                    return ready
            self._take(step)
        last, self._held = self._held, None
        return last

    def shards(self, split: Split) -> Iterator[tuple[Region, QuantizedTensorStorage]]:
        while self._steps:
            step = self._steps.popleft()
            if not isinstance(step, Pause):
                self._take(step)
                continue
            chunks = chunk_regions(self._shards[step.rank], self._jobs.network.chunk_bytes)
            if step.chunk == len(chunks) - 1:
                yield split.region(step.rank), self.shard(step.rank)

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

    def _take(self, step: Step) -> None:
        if not isinstance(step, Move):
            run_steps([step], self._run)
            return
        handle = self._moving.pop(step, None) or self._jobs.move(step, self._run, self.tuning)
        if handle and isinstance(step, Wait):
            handle.wait()


def _bulk(network: Network, shards: Shards, dim: int, stored: Sequence[int]) -> Exchange:
    incoming = by_peer([slices(shards, dim, 0, shards[0].dtype)])
    return exchange.all_gather(network, whole_tensors([shards[network.rank]]), incoming, stored)


_BUILDERS = {
    (is_ring, is_stored): functools.partial(build, stored=[0] * is_stored)
    for is_ring, build in enumerate((_bulk, exchange.ring_gather))
    for is_stored in (False, True)
}
