"""The ranks of a group or a mesh compare their calls before any payload travels.

If the calls differ, or one rank has a bad argument, all ranks raise, and the groups stay usable.
"""

from collections.abc import Mapping, Sequence
from types import TracebackType
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist

from fp8comm import _streams, _torch_private
from fp8comm.runtime import nodes
from fp8comm.runtime.control import frames
from fp8comm.runtime.control.frames import Call, Setting
from fp8comm.runtime.control.verdict import Agreement, footprint_of, judge
from fp8comm.runtime.health import MismatchError
from fp8comm.runtime.profiling import profiled
from fp8comm.transport import Transport, stamp_of

if TYPE_CHECKING:  # A communicator's peer memory imports this module.
    from fp8comm.runtime.communicator import Communicator
    from fp8comm.runtime.queues import Queue

# Frames have a window of their own: on CUDA they must not wait for payload or a graph's replay.
_LANE = "agreement"


class Agreeing:
    """A `with` block that spans a call: its own checks, the comparison, and the payload's start.

    In it, call `agree` once for each group, or `share` once. If a rank raises before that, all
    ranks raise `MismatchError` with that cause. If it raises later, its peers are left waiting for
    payload, so the group is marked as broken.

    Args:
        comms: One group, or a mesh's groups in the same order on all ranks. With an empty list
            this rank is alone, and its errors pass unchanged.
        operation: The call's name in errors.
        with_peers: False if the caller promises equal calls. Nothing is then sent.
    """

    def __init__(
        self, comms: "Communicator | list[Communicator]", operation: str, with_peers: bool = True
    ) -> None:
        self.comms = comms if isinstance(comms, list) else [comms]
        self.operation, self.with_peers = operation, with_peers
        self._waiting, self._has_agreed = list(self.comms), False

    def __enter__(self) -> "Agreeing":
        return self

    def agree(self, call: Call, details: Mapping[str, Setting] | None = None) -> Agreement:
        """Compare `call` in the next group. Raises `MismatchError` unless all ranks' calls match.

        `details` are further settings, which may be many: a hash travels as the call's note, and
        they follow only if the hashes differ, so that the error can name the difference.
        """
        comm = self._waiting.pop(0)
        if not self.with_peers:
            return _assume(comm, call)
        if details is None:
            agreed = _compare(comm, call)
        else:
            listed = tuple(details.items())
            agreed = _compare(comm, call._replace(note=f"{stamp_of(listed):016x}"))
            if len(set(digests := [theirs.note for theirs in agreed.calls])) > 1:
                _compare(comm, Call(call.operation, listed))
                agreed.require_equal("order of parameters (as a hash)", digests)
        self._has_agreed = not self._waiting
        return agreed

    def share(self, note: Any) -> dict[int, Any]:
        """The `note` of every rank of the mesh, by ascending global rank. A lone rank is rank 0."""
        notes = {self.comms[0].global_ranks[self.comms[0].rank] if self.comms else 0: note}
        for _ in self.comms:
            calls = self.agree(Call(self.operation, note=tuple(notes.items()))).calls
            notes = {rank: theirs for call in calls for rank, theirs in call.note}
        return dict(sorted(notes.items()))

    def __exit__(
        self, kind: type | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if error is not None and self._has_agreed:
            for comm in self.comms:
                comm.health.abandon(error)
        elif self.with_peers and isinstance(error, Exception):
            # A mesh's other rows learn of an error through the groups that have yet to compare.
            mismatches = []
            for comm in self._waiting:
                try:
                    _compare(comm, frames.refusal(self.operation, error))
                except MismatchError as mismatch:
                    mismatches.append(mismatch)
            is_own = len(self._waiting) == len(self.comms)
            if mismatches and is_own and not isinstance(error, Warning):
                raise mismatches[0] from error


agreeing = Agreeing  # A `with` statement reads better with the verb.


def compare_on(transport: Transport, global_ranks: Sequence[int], call: Call) -> Agreement:
    """Compare calls from within a job of the group's queue, where `agreeing` would deadlock."""
    rank, size = transport.group.rank(), len(global_ranks)
    mine = _encode(call, global_ranks[rank])
    everyones = frames.all_gather(mine, size, lambda n: (transport, frames.slots(rank, size, n)[0]))
    return judge(everyones, global_ranks)


def slowest(
    mesh: Sequence["Communicator"], device: torch.device, seconds: Sequence[float]
) -> list[float]:
    """The largest of each value over the mesh. On a GPU it is a barrier with little skew."""
    for comm in mesh:
        values = torch.tensor(seconds, dtype=torch.float64, device=device)
        dist.all_reduce(values, dist.ReduceOp.MAX, comm.group)
        seconds = values.tolist()
    return list(seconds)


def _compare(comm: "Communicator", call: Call) -> Agreement:
    mine, queue = _encode(call, comm.global_ranks[comm.rank]), comm.queue(comm.control_device)
    if _streams.is_capturing(queue.transport.device):
        raise RuntimeError(
            "ranks cannot agree while a CUDA graph is captured; use a plan or agree=False"
        )
    with comm.health, profiled("agree"), _torch_private.real_tensors():
        everyones = queue.run_for_host(lambda: _gather_frames(comm, queue, mine))
        comm.agreements += 1
        return comm.cache.get(everyones, lambda: judge(everyones, comm.global_ranks))


def _assume(comm: "Communicator", call: Call) -> Agreement:
    """The agreement that would result if every rank made this same call."""
    topology, footprint = comm.assumed_topology(), footprint_of([call]) + 8 * comm.size
    return comm.cache.get(
        (call, topology),
        lambda: Agreement([call] * comm.size, topology, comm.global_ranks, [comm.rank], footprint),
    )


def _encode(call: Call, global_rank: int) -> bytes:
    """The call's frame; or a refusal's, if the note or the node's environment variable is bad."""
    try:
        return frames.encode(call, nodes.node_id(global_rank))
    except (TypeError, ValueError) as error:
        return frames.encode(frames.refusal(call.operation, error))


def _gather_frames(comm: "Communicator", queue: "Queue", mine: bytes) -> tuple[bytes, ...]:
    def route(nbytes: int) -> frames.Carrier:
        transfer, window = comm.cache.get(
            ("frames", nbytes), lambda: frames.slots(comm.rank, comm.size, nbytes)
        )
        mapped = queue.peer_memory and queue.peer_memory.transport(window, _LANE)
        return mapped or queue.transport, transfer

    return frames.all_gather(mine, comm.size, route)
