"""Exchanges that run in the background, on a thread or a CUDA stream, while the caller computes."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from fp8comm import runtime
from fp8comm.exchange import Exchange, Move, Network, Post, Run, Topology, Wait
from fp8comm.overlap.buffers import Userbuffers, spare_buffers
from fp8comm.overlap.pieces import Shards
from fp8comm.runtime import Call, Communicator, Handle
from fp8comm.wire import Descriptor

Builder = Callable[[Network, Shards, int], Exchange]


class Channel(NamedTuple):
    """The group, topology and buffers that an agreed call's exchanges use."""

    comm: Communicator
    topology: Topology
    buffers: Userbuffers | None


def settle(
    comm: Communicator, call: Call, dim: int | None, agree: bool
) -> tuple[Topology, tuple[int, ...]]:
    """Compare the ranks' calls. Their one tensor may differ along `dim`; returns its lengths."""
    agreed = (runtime.compare if agree else runtime.assume)(comm, call)
    (shards,) = agreed.matched([dim])
    agreed.require_equal("dtype", (shard.dtype for shard in shards))
    return agreed.topology, () if dim is None else tuple(shard.shape[dim] for shard in shards)


class Jobs:
    """The background work of one call. Get one from `overlapping`, which waits for all of it."""

    def __init__(self, channel: Channel, device: torch.device, spare: Userbuffers | None) -> None:
        self.comm, self._buffers, self._spare = channel.comm, channel.buffers, spare
        self.queue, self._device = self.comm.queue(device), device
        self.network = self.comm.network(self.queue, channel.topology)
        self.at_end: list[Callable[[], object]] = []
        self.keeps_buffers = False
        """Whether the caller's results view the buffers, which rules out shared spare ones."""
        self._borrowed = 0
        self._sent: dict[object, Handle[None] | None] = {}
        # A job's tensors belong to the caller's stream. Holding the job keeps the allocator from
        # reusing them until that stream has waited for it.
        self._started: list[tuple[Callable[[], Any], Handle[Any]]] = []
        self._error: Exception | None = None

    def submit(self, job: Callable[[], Any], overlapped: bool = True) -> Handle[Any] | None:
        """Run `job` after the earlier jobs, and after what the caller has computed so far."""
        if not overlapped:
            self.queue.run(job)
            return None
        self._started.append((job, self.queue.start(job)))
        return self._started[-1][1]

    def move(self, step: Move, run: Run) -> Handle[None] | None:
        """Start one step of a ring. On NCCL a transfer is one call, so only its send is a job."""
        if self.network.has_collectives and isinstance(step, Post | Wait):
            step.run(run)
            return self._sent.get(step.transfer)
        self._sent[step.transfer] = handle = self.submit(lambda: step.run(run))
        return handle

    def beside(self, work: Callable[[], object] | None) -> None:
        """Run the caller's function. An error is raised at the end, as peers still need data."""
        try:
            if work:
                work()
        except Exception as error:
            self._error = error

    def exchange(self, build: Builder, shards: Shards, dim: int) -> Exchange:
        key = (build, self.network, shards, dim)
        return self.comm.cache.get(key, lambda: build(*key[1:]))

    def buffer(self, build: Builder, shard: Descriptor, nbytes: int, is_ring: bool) -> torch.Tensor:
        """At least `nbytes`, for an exchange of this kind with shards as wide as `shard`."""
        self._borrowed += 1
        if self._buffers is not None:
            size = self.comm.size
            largest = shard._replace(shape=(self._buffers._largest_shard(size), shard.shape[-1]))
            capacity = self.exchange(build, (largest,) * size, 0).nbytes
            return self._buffers._lend(self._device, self._borrowed, nbytes, capacity)
        if is_ring and self._spare is not None and not self.keeps_buffers:
            return self._spare._lend(self._device, self._borrowed, nbytes, nbytes)
        return self.queue.transport.allocate(nbytes)


@contextlib.contextmanager
def overlapping(channel: Channel, device: torch.device) -> Iterator[Jobs]:
    """When the block ends, all that it started is complete, as the caller's stream sees it."""
    buffers = channel.buffers or spare_buffers(channel.comm, device)
    with buffers._reserved(device) if buffers else contextlib.nullcontext():
        jobs = Jobs(channel, device, buffers)
        try:
            with channel.comm.health:
                yield jobs
                for finish in jobs.at_end:
                    finish()
        finally:
            # Wait for every job, even after one has failed: they write to memory that is reused.
            errors = [jobs._error] if jobs._error else []
            for _, handle in jobs._started:
                try:
                    handle.wait()
                except Exception as error:
                    errors.append(error)
            for held in (jobs._started, jobs._sent, jobs.at_end):
                held.clear()
    if errors:
        raise errors[0]
