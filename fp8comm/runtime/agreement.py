"""Agree, then move: ranks compare their calls before any payload travels.

If they differ, all raise, and the group stays usable.
"""

from types import TracebackType

import torch.distributed as dist

from fp8comm import _streams, _torch_private
from fp8comm.exchange import Topology, profiled
from fp8comm.runtime import frames, nodes
from fp8comm.runtime.communicator import Communicator, communicator
from fp8comm.runtime.frames import Call
from fp8comm.runtime.health import MismatchError
from fp8comm.runtime.peer_memory import AGREEMENT
from fp8comm.runtime.queues import Queue
from fp8comm.runtime.verdict import Agreement, footprint_of, judge


class Agreeing:
    """Spans a call, from its own checks through `agree` to the start of its exchange.

    A rank that fails before `agree` still takes part, with the cause. One that fails after it
    leaves its peers waiting for payload, which breaks the group.
    """

    def __init__(self, comm: Communicator, operation: str, with_peers: bool = True) -> None:
        self._comm, self._operation, self.with_peers = comm, operation, with_peers
        self._is_checking, self._has_agreed = with_peers, False

    def __enter__(self) -> "Agreeing":
        return self

    def agree(self, call: Call) -> Agreement:
        self._is_checking = False
        agreed = (compare if self.with_peers else assume)(self._comm, call)
        self._has_agreed = self.with_peers
        return agreed

    def __exit__(
        self, kind: type | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if error is not None and self._has_agreed:
            self._comm.health.abandon(error)
        elif self._is_checking and isinstance(error, Exception):
            try:
                compare(self._comm, frames.refusal(self._operation, error))
            except MismatchError as mismatch:
                if not isinstance(error, Warning):
                    raise mismatch from error


def compare(comm: Communicator, call: Call) -> Agreement:
    """Block until all ranks have made their call; raise `MismatchError` unless they match."""
    try:
        mine = frames.encode(call, nodes.node_id(comm.global_ranks[comm.rank]))
    except ValueError as error:
        mine = frames.encode(frames.refusal(call.operation, error))
    queue = comm.queue(comm.control_device)
    if _streams.is_capturing(queue.transport.device):
        raise RuntimeError(
            "ranks cannot agree while a CUDA graph is captured; use a plan or agree=False"
        )
    with comm.health, profiled("agree"), _torch_private.real_tensors():
        all_frames = queue.run_for_host(lambda: _share(comm, queue, mine))
        comm.agreements += 1
        return comm.cache.get(all_frames, lambda: judge(all_frames, comm.global_ranks))


def assume(comm: Communicator, call: Call) -> Agreement:
    """Build the agreement without communicating: the caller promises equal calls."""
    topology, footprint = comm.assumed_topology(), footprint_of([call]) + 8 * comm.size
    return comm.cache.get(
        (call, topology),
        lambda: Agreement([call] * comm.size, topology, comm.global_ranks, [comm.rank], footprint),
    )


def detect_topology(group: dist.ProcessGroup | None = None) -> Topology:
    """Find out which ranks share a node, for later calls with `agree=False`. All ranks call it.

    Args:
        group: The process group; by default the world.

    Returns:
        The group's ranks by node, as `.nodes`.
    """
    comm = communicator(group)
    comm.detected = compare(comm, Call("detect_topology")).topology
    return comm.detected


def _share(comm: Communicator, queue: Queue, mine: bytes) -> tuple[bytes, ...]:
    def gather(data: bytes) -> tuple[bytes, ...]:
        nbytes = len(data)
        slots, mappable = comm.cache.get(
            ("frames", nbytes), lambda: frames.slots(comm.rank, comm.size, nbytes)
        )
        peers = queue.peer_memory and queue.peer_memory.transport(mappable, AGREEMENT)
        return frames.gather(peers or queue.transport, slots, data, comm.size)

    return frames.share(mine, gather)
