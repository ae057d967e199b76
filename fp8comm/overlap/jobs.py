"""Exchanges that run in the background, on a thread or a CUDA stream, while the caller computes."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from fp8comm import _torch_private, runtime
from fp8comm._streams import has_streams
from fp8comm.exchange import Exchange, Move, Network, Post, Run, Send, Topology, Wait, run_steps
from fp8comm.overlap.buffers import Userbuffers, spare_buffers
from fp8comm.overlap.config import Route
from fp8comm.overlap.entries import RING
from fp8comm.overlap.pieces import Shards
from fp8comm.overlap.tuning import UNTUNED, Tuning
from fp8comm.runtime import Communicator, Handle
from fp8comm.transport import Copying, PeerTransport, Transport, Window
from fp8comm.wire import Descriptor

Builder = Callable[[Network, Shards, int], Exchange]


class Channel(NamedTuple):
    """The group, topology and buffers that an agreed call's exchanges use."""

    comm: Communicator
    topology: Topology
    buffers: Userbuffers | None


class Jobs:
    """The background work of one call. Get one from `overlapping`, which waits for all of it."""

    def __init__(self, channel: Channel, device: torch.device, spare: Userbuffers | None) -> None:
        self.comm, self._buffers, self._spare = channel.comm, channel.buffers, spare
        self.queue, self._device = self.comm.queue(device), device
        self.network = self.comm.network(self.queue, channel.topology)
        self.at_end: list[Callable[[], object]] = []
        self.keeps_buffers = False
        """Whether the caller's results view the buffers, which rules out shared spare ones."""
        self.tuning = UNTUNED
        """Of the collective that was started last, and so runs beside the next matmul."""
        self._borrowed = 0
        self._windows: list[Window] = []
        self._sent: dict[object, Handle[None] | None] = {}
        # A job's tensors belong to the caller's stream. Holding the job keeps the allocator from
        # reusing them until that stream has waited for it.
        self._started: list[tuple[Callable[[], Any], Handle[Any]]] = []
        self._error: Exception | None = None

    def submit(
        self, job: Callable[[], Any], tuning: Tuning, overlapped: bool = True
    ) -> Handle[Any] | None:
        """Run `job` after the earlier jobs, and after what the caller has computed so far."""
        self.tuning = tuning
        if not overlapped:
            self.queue.run(job)
            return None
        with self.queue.prioritized(tuning.comm_priority):
            self._started.append((job, self.queue.start(job)))
        return self._started[-1][1]

    def move(self, step: Move, run: Run, tuning: Tuning) -> Handle[None] | None:
        """Start one step of a ring. On a GPU a transfer is one job, which starts at its send."""
        steps = [step]
        if self.network.has_collectives:
            if not isinstance(step, Send):
                return self._sent.get(step.transfer)
            steps = [Post(step.transfer), step, Wait(step.transfer)]
        self._sent[step.transfer] = self.submit(functools.partial(run_steps, steps, run), tuning)
        return self._sent[step.transfer]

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

    def memory(
        self,
        build: Builder,
        shard: Descriptor,
        exchanges: Sequence[Exchange],
        route: Route,
        out: torch.Tensor,
    ) -> tuple[torch.Tensor, Transport]:
        """A buffer and a transport for exchanges of one kind, with shards as wide as `shard`."""
        self._borrowed += 1
        nbytes, largest = max(each.nbytes for each in exchanges), None
        if self._buffers is not None:
            size = self.comm.size
            most = shard._replace(shape=(self._buffers._largest_shard(size), shard.shape[-1]))
            largest = self.exchange(build, (most,) * size, 0)
        transport: Transport = self.queue.transport
        if not _torch_private.is_shape_only(out) and (peers := self._lane(exchanges, largest)):
            transport = peers.copying_by(route.tuning.copying)
            if not self.keeps_buffers:
                return transport.scratch(nbytes), transport
        elif nbytes and route.tuning.copying != Copying() and self._is_on_nccl:
            self.comm.warn_once(
                "no peer memory",
                "use_ce and num_sm have no effect on NCCL; they need a group within one node, "
                f"and {runtime.PEER_MEMORY}=1",
            )
        if not nbytes:
            return transport.allocate(0), transport
        if self._buffers is not None and largest is not None:
            return self._buffers._lend(
                self._device, self._borrowed, nbytes, largest.nbytes
            ), transport
        if route.method == RING and self._spare is not None and not self.keeps_buffers:
            return self._spare._lend(self._device, self._borrowed, nbytes, nbytes), transport
        return transport.allocate(nbytes), transport

    @property
    def _is_on_nccl(self) -> bool:
        return has_streams(self._device) and self.comm.size > 1

    def _lane(
        self, exchanges: Sequence[Exchange], largest: Exchange | None
    ) -> PeerTransport | None:
        """A mapped buffer that is this call's until it ends, so that the caller can pack in it."""
        memory, needs = self.queue.peer_memory, [e.window_spec for e in exchanges if e.window_spec]
        if memory is None or not needs:
            return None
        if (
            largest
            and largest.window_spec
            and largest.window_spec.nbytes <= runtime.MAX_WINDOW_BYTES
        ):
            needs.append(largest.window_spec)
        need, lane = max(needs, key=lambda each: each.nbytes), memory.lent
        if memory.must_map(need, lane):
            self.queue.run(lambda: memory.transport(need, lane))
        if peers := memory.mapped(need, lane):
            memory.lent += 1
            self._windows.append(peers.window)
            if peers.window.order:
                peers.window.order.acquire()
            if self._buffers is not None:
                self._buffers._mapped[id(memory), lane] = peers.window.memory.numel()
        return peers

    def _return_lanes(self) -> None:
        while self._windows and self.queue.peer_memory:
            if order := self._windows.pop().order:
                order.release()
            self.queue.peer_memory.lent -= 1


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
            jobs._return_lanes()
            for held in (jobs._started, jobs._sent, jobs.at_end):
                held.clear()
    if errors:
        raise errors[0]
