"""Exchanges that run in the background, on a thread or a CUDA stream, while the caller computes."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from fp8comm import _torch_private, runtime
from fp8comm._streams import has_streams
from fp8comm.exchange import Exchange, Pause, Topology
from fp8comm.formats import Format
from fp8comm.overlap.buffers import Userbuffers, spare_buffers
from fp8comm.overlap.config import Route
from fp8comm.overlap.entries import RING
from fp8comm.overlap.pieces import Shards
from fp8comm.overlap.tuning import UNTUNED, Tuning
from fp8comm.runtime import Communicator, Handle, Job, Lease, Lifetime
from fp8comm.transport import Copying, PeerTransport
from fp8comm.wire import Descriptor

Builder = Callable[..., Exchange]
"""Takes a network, the shards, the dim along which they are split, and any further options."""


class Jobs:
    """The background work of one call, in the group, topology and buffers that it agreed on.

    Args:
        keeps_buffers: Whether the caller's results view the buffers, which rules out spare ones.
    """

    def __init__(
        self,
        comm: Communicator,
        device: torch.device,
        topology: Topology,
        buffers: Userbuffers | None,
        *,
        within_nodes: Format | None = None,
        keeps_buffers: bool = False,
    ) -> None:
        self.comm, self.queue, self._device = comm, comm.queue(device), device
        self.network = comm.network(self.queue, topology, within_nodes)
        self._buffers, self._keeps_buffers = buffers, keeps_buffers
        self._spare = None if buffers or keeps_buffers else spare_buffers(comm, device)
        self.tuning = UNTUNED
        """The tuning of the latest collective, which runs beside the next matmul."""
        self._leases: list[Lease] = []
        # A job's tensors belong to the caller's stream. Holding the job keeps the allocator from
        # reusing them until that stream has waited for it.
        self._started: list[tuple[Callable[[], Any], Handle[Any]]] = []
        self._errors: list[Exception] = []

    @contextlib.contextmanager
    def running(self, name: str) -> Iterator["Jobs"]:
        """When the block ends, all that it started is complete, as the caller's stream sees it."""
        buffers = self._buffers or self._spare
        reserved = buffers._reserved(self._device) if buffers else contextlib.nullcontext()
        with runtime.profiled(name), reserved:
            try:
                with self.comm.health:
                    yield self
            finally:
                # Wait for every job, even after one has failed: they write to reused memory.
                for _, handle in self._started:
                    try:
                        handle.wait()
                    except Exception as error:
                        self._errors.append(error)
                for lease in reversed(self._leases):
                    lease.release(self.queue)
                self._started, self._leases = [], []
        if self._errors:
            raise self._errors[0]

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

    def pauses(self, job: Job, tuning: Tuning) -> Iterator[Pause]:
        """Run a ring's `job`, yielding wherever the caller may multiply while transfers go on."""
        return job.pauses(lambda transfers: self.submit(transfers, tuning))

    def beside(self, work: Callable[[], object] | None) -> None:
        """Run the caller's function. An error is raised at the end, as peers still need data."""
        try:
            if work:
                work()
        except Exception as error:
            self._errors.append(error)

    def exchange(self, build: Builder, shards: Shards, dim: int, *options: object) -> Exchange:
        key = (build, self.network, shards, dim, *options)
        return self.comm.cache.get(key, lambda: build(*key[1:]))

    def lease(
        self,
        build: Builder,
        shard: Descriptor,
        exchanges: Sequence[Exchange],
        route: Route,
        out: torch.Tensor,
    ) -> Lease:
        """A buffer that fits each of `exchanges`, and is released when the call ends."""
        nbytes = capacity = max(exchange.nbytes for exchange in exchanges)
        specs = [exchange.window_spec for exchange in exchanges if exchange.window_spec]
        owner = self._spare if route.method == RING else None
        if self._buffers is not None:  # Size them for the same exchange with `max_tokens` tokens.
            owner, size = self._buffers, self.comm.size
            most = shard._replace(shape=(owner._largest_shard(size), shard.shape[-1]))
            largest = self.exchange(build, (most,) * size, 0)
            capacity, reserved = largest.nbytes, largest.window_spec
            if route.method == RING:  # Short calls go in bulk, which keeps room for stamps.
                capacity += 2 * (size - 1) * self.network.room
            if specs and reserved and reserved.nbytes <= runtime.MAX_WINDOW_BYTES:
                specs.append(reserved)
        spec = max(specs, key=lambda spec: spec.nbytes, default=None)
        lend = None
        if owner and nbytes:
            lend = functools.partial(owner._lend, self._device, len(self._leases), capacity)
        lease = runtime.lease(
            self.queue,
            Exchange(nbytes, (), window_spec=spec),
            Lifetime.CALL,
            private=self._keeps_buffers,
            may_map=not _torch_private.is_shape_only(out),
            copying=route.tuning.copying,
            allocate=lend,
        )
        self._leases.append(lease)
        is_on_nccl = has_streams(self._device) and self.comm.size > 1
        if isinstance(lease.transport, PeerTransport):
            if self._buffers is not None:
                window = lease.transport.window
                self._buffers._mapped[id(self.queue), lease.lane] = window.memory.numel()
        elif nbytes and route.tuning.copying != Copying() and is_on_nccl:
            self.comm.warn_once(
                "no peer memory",
                "use_ce and num_sm have no effect on NCCL; they need a group within one node, "
                f"and {runtime.PEER_MEMORY}=1",
            )
        return lease
