"""Exchanges that run on the group's lane, a thread or a CUDA stream, while the caller computes."""

import collections
import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Protocol, TypeVar

import torch

from fp8comm.collectives import agreement
from fp8comm.collectives.agreement import Call
from fp8comm.collectives.communicator import Communicator, Seat
from fp8comm.collectives.lanes import Handle
from fp8comm.collectives.operation import matched_tensors
from fp8comm.collectives.topology import Topology
from fp8comm.collectives.transport import Hop, Transfer
from fp8comm.overlap.buffers import Userbuffers
from fp8comm.overlap.pieces import Shards
from fp8comm.wire import Descriptor


class Layout(Protocol):
    @property
    def nbytes(self) -> int: ...


L = TypeVar("L", bound=Layout)


class Channel(NamedTuple):
    """What exchanges run over, once the ranks have agreed."""

    comm: Communicator
    topology: Topology
    buffers: Userbuffers | None


def settle(
    comm: Communicator, call: Call, dim: int | None, agree: bool
) -> tuple[Topology, tuple[int, ...]]:
    """Compare the ranks' calls. Their one tensor may differ along `dim`; returns its lengths."""
    agreed = agreement.exchange(comm, call) if agree else agreement.assume(comm, call)
    (shards,) = matched_tensors(agreed, [dim])
    agreed.require_equal("dtype", (shard.dtype for shard in shards))
    return agreed.topology, () if dim is None else tuple(shard.shape[dim] for shard in shards)


class Flight:
    """The jobs of one call. Get one from `flying`, which waits for them all."""

    def __init__(self, channel: Channel, device: torch.device) -> None:
        self.comm, self._buffers = channel.comm, channel.buffers
        self.device = device
        self.seat = self.comm.seat(channel.topology, device)
        self.link = self.comm.transport(device)
        self._lane = self.comm.lane(device)
        self._borrowed = 0
        self.unqueued: list[Iterator[object]] = []
        """Each starts jobs as it is advanced. Peers wait for those, so landing runs it out."""
        # A job's tensors belong to the caller's stream. Holding the job keeps the allocator from
        # reusing them until that stream has waited for it.
        self._jobs: list[tuple[Callable[[], Any], Handle[Any]]] = []

    def start(self, job: Callable[[], Any]) -> Handle[Any]:
        """Run `job` after the earlier jobs, and after what the caller has computed so far."""
        handle = self._lane.start(job)
        self._jobs.append((job, handle))
        return handle

    def submit(self, job: Callable[[], Any], overlapped: bool) -> Handle[Any] | None:
        if overlapped:
            return self.start(job)
        self._lane.run(job)
        return None

    def lay_out(self, kind: Callable[[Seat, Shards, int], L], shards: Shards, dim: int) -> L:
        key = (kind, self.seat, shards, dim)
        return self.comm.remember(key, lambda: kind(self.seat, shards, dim))

    def buffer(
        self, kind: Callable[[Seat, Shards, int], Layout], shard: Descriptor, nbytes: int
    ) -> torch.Tensor:
        """At least `nbytes`, for an exchange of this kind with shards as wide as `shard`."""
        if self._buffers is None:
            return torch.empty(nbytes, dtype=torch.uint8, device=self.device)
        size = self.comm.size
        largest = shard._replace(shape=(self._buffers._largest_shard(size), shard.shape[-1]))
        capacity = self.lay_out(kind, (largest,) * size, 0).nbytes
        self._borrowed += 1
        return self._buffers._lend(self.device, self._borrowed, nbytes, capacity)

    def _land(self) -> None:
        # Wait for every job, even after one has failed: they write to memory that is then reused.
        errors = []
        for _, handle in self._jobs:
            try:
                handle.wait()
            except Exception as error:
                errors.append(error)
        self._jobs.clear()
        self.unqueued.clear()
        if errors:
            raise errors[0]


@contextlib.contextmanager
def flying(channel: Channel, device: torch.device) -> Iterator[Flight]:
    """When the block ends, all that it started is complete, as the caller's stream sees it."""
    with channel.buffers._reserved(device) if channel.buffers else contextlib.nullcontext():
        flight = Flight(channel, device)
        try:
            yield flight
        finally:
            try:
                for steps in flight.unqueued:
                    collections.deque(steps, maxlen=0)
            finally:
                flight._land()


class Steps:
    """The steps of a ring, as jobs. Call `send` and `receive` for each chunk in order.

    On NCCL a step's send and receive are one call, so only `send` costs a job.
    """

    def __init__(self, flight: Flight, buffer: torch.Tensor, hops: list[Hop]) -> None:
        if hops:
            flight.comm.check_point_to_point(flight.device, "use NCCL, or the method 'bulk'")
        self._flight, self._direct = flight, flight.link.direct
        self._transfers: list[Transfer] = []
        self._sent: dict[int, Handle[None]] = {}

        def begin() -> None:
            self._transfers += (flight.link.begin(buffer, hop) for hop in hops)

        if self._direct:
            flight.start(begin)
            return
        begin()
        if flight.device not in flight.comm.ready_for_rings:
            # NCCL connects a group in its first call, which every rank must then take part in.
            token = torch.zeros(16, dtype=torch.uint8, device=flight.device)
            flight.start(lambda: flight.link.share(token))
            flight.comm.ready_for_rings.add(flight.device)

    def send(self, step: int, chunk: int) -> None:
        self._sent[step] = self._flight.start(lambda: self._transfers[step].send(chunk))

    def receive(self, step: int, chunk: int) -> Handle[None]:
        if not self._direct:
            return self._sent[step]
        return self._flight.start(lambda: self._transfers[step].wait(chunk))

    def finish(self) -> None:
        def finish() -> None:
            for transfer in self._transfers:
                transfer.finish()

        if self._direct:
            self._flight.start(finish)
