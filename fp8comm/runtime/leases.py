"""The one place that chooses an exchange's buffer, and the transport that goes with it."""

import enum
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from fp8comm._streams import StreamGuard, has_streams
from fp8comm.exchange import Exchange
from fp8comm.runtime.queues import Queue
from fp8comm.transport import Copying, PeerTransport, Transport

# From this size, a plan's private buffer is itself mapped. Below it, a copy costs less.
_OWN_WINDOW_BYTES = 1 << 20


class Lifetime(enum.Enum):
    JOB = enum.auto()
    """One job. All jobs of a queue take turns with one window and one scratch buffer."""
    CALL = enum.auto()
    """Until `release`. It has a window to itself, so its holder may pack while other jobs run."""
    PLAN = enum.auto()
    """Any number of jobs. It maps and allocates now, since a CUDA graph's capture cannot."""


class Lease(NamedTuple):
    """Where an exchange runs. What is None here is chosen by `claim`, when a job's turn comes."""

    transport: Transport | None = None
    buffer: torch.Tensor | None = None
    guard: StreamGuard | None = None
    """Orders the streams that use the buffer and the outputs, which a plan's caller cannot."""
    lane: int | None = None
    """The number of the window that it holds until `release`."""

    def claim(
        self, queue: Queue, exchange: Exchange, outs: Sequence[torch.Tensor]
    ) -> tuple[Transport, torch.Tensor]:
        """The running job's transport and buffer. It may map, as all ranks do in queue order."""
        transport, buffer, guard, _ = self
        if transport is None and exchange.window_spec and queue.peer_memory:
            transport = queue.peer_memory.transport(exchange.window_spec)
        transport = transport or queue.transport
        if guard:
            guard.acquire(transport.device, outs if buffer is None else [buffer, *outs])
        return transport, transport.scratch(exchange.nbytes) if buffer is None else buffer

    def release(self, queue: Queue) -> None:
        """End a lease for a `CALL`, once the current stream has waited for its jobs."""
        if isinstance(self.transport, PeerTransport) and queue.peer_memory:
            if order := self.transport.window.order:
                order.release()
            queue.peer_memory.lent -= 1


SCRATCH = Lease()
"""The lease for a `JOB` whose buffer nobody reads afterwards."""


def lease(
    queue: Queue,
    exchange: Exchange,
    lifetime: Lifetime = Lifetime.JOB,
    *,
    private: bool = False,
    may_map: bool = True,
    copying: Copying = Copying(),  # noqa: B008
    allocate: Callable[[int], torch.Tensor] | None = None,
) -> Lease:
    """Choose peer memory where the ranks can map each other, and else the queue's transport.

    Args:
        private: No other lease may reuse the buffer, as when a result views it.
        may_map: False rules out peer memory for a `CALL` or a `PLAN`. All ranks must pass the same.
        copying: How a `CALL` reads its peers' memory.
        allocate: Gives a buffer of so many bytes, if it is not to lie in a window.
    """
    backend, nbytes = queue.transport, exchange.nbytes
    allocate = allocate or backend.allocate
    if lifetime is Lifetime.JOB:
        return Lease(None, allocate(nbytes) if private else None)

    memory, spec = queue.peer_memory if may_map else None, exchange.window_spec
    if lifetime is Lifetime.CALL:
        lane = memory.lent if memory else 0
        if memory and spec and memory.must_map(spec, lane):
            queue.run(lambda: memory.transport(spec, lane))
        if not (memory and (peers := memory.mapped(spec, lane))):
            return Lease(backend, allocate(nbytes))
        buffer = allocate(nbytes) if private else peers.scratch(nbytes)
        memory.lent += 1
        if peers.window.order:
            peers.window.order.acquire()
        return Lease(PeerTransport(backend, peers.window, copying), buffer, lane=lane)

    peers, guard = None, StreamGuard() if has_streams(backend.device) else None
    if memory and spec:
        owns_window = private and spec.nbytes >= _OWN_WINDOW_BYTES
        peers = queue.run(lambda: (memory.own_transport if owns_window else memory.transport)(spec))
        allocate = peers.scratch if peers and owns_window else allocate
    with torch.inference_mode(False):
        kept = allocate(nbytes).zero_() if private or not peers else None
    if guard:
        guard.acquire(backend.device, ())
    return Lease(peers or backend, kept, guard)
