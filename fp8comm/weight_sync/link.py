"""Carries a step between ranks that call `push` and ranks that call `pull`.

Each pair first swaps a greeting: the receiver says which step it holds, and the sender how many
messages follow. After the messages, the receiver confirms or refuses them. All ranks take their
pairs in one common order, so that no cycle of ranks waits on NCCL.
"""

import collections
import contextlib
import itertools
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from fp8comm import _streams, collectives, runtime, storage
from fp8comm.formats import get_format
from fp8comm.runtime import Call, Communicator, Handle, MismatchError
from fp8comm.weight_sync import deflating
from fp8comm.weight_sync.counters import timed

_TWO_GROUPS = (
    "group= of WeightSender holds the senders alone, and is seldom needed; group= of push and pull "
    "holds both sides"
)
# With two messages under way, the link need not wait for either end between them.
_IN_FLIGHT = 2
# A storage's dtype tells the receiver a message's form, so that it need not read a GPU's memory.
_PLAIN, _DEFLATED = torch.float32, torch.float16


class Offer(NamedTuple):
    """A sender's greeting. A receiver's is the run and the step that it holds."""

    senders: int
    base: tuple[int, int] | None
    """The run and the step that its changes follow, if it has any."""
    messages_of_changes: int
    messages_in_full: int


def world_rank() -> int | None:
    return dist.get_rank() if dist.is_initialized() else None


def check_has_no_receiver(senders: Communicator) -> None:
    """Raise if the group given to `WeightSender` is really the one that joins both sides.

    Its agreement would wait for the receivers forever. So the group's first and last rank greet
    each other first, as they do in `push` and `pull`. More pairs would each cost a connection.
    """
    ends = {min(senders.global_ranks), max(senders.global_ranks)}
    own = senders.global_ranks[senders.rank]
    if len(ends) == 2 and own in ends and senders.delivers(senders.control_device):
        (other,) = ends - {own}
        _greet(senders, other, Call("WeightSender"), "WeightSender")


class Link:
    """One call of `push` or `pull`, which `operation` names.

    `model_groups` and the world ranks `own_side` are those that hold this side's model.
    """

    def __init__(
        self,
        operation: str,
        group: dist.ProcessGroup | None,
        peers: int | Iterable[int],
        model_groups: Sequence[Communicator],
        own_side: Set[int | None],
    ) -> None:
        self._operation, self._group, self._comm = operation, group, runtime.communicator(group)
        name, self._counterpart = ("dst", "pull") if operation == "push" else ("src", "push")
        given = list(peers) if isinstance(peers, Iterable) else [peers]
        members, self._own = self._comm.global_ranks, self._comm.global_ranks[self._comm.rank]
        if any(type(peer) is not int or peer not in members for peer in given):
            raise ValueError(
                f"{name} must be global ranks of members of {operation}'s group, but is {given}; "
                f"{_TWO_GROUPS}"
            )
        if not given or len(set(given)) < len(given) or self._own in given:
            raise ValueError(f"{name} must list other ranks, each once, but is {given}")
        # Another group may come from outside this world, so its ranks say nothing of `own_side`.
        is_world = dist.is_initialized() and self._comm is runtime.communicator(None)
        if self._comm in model_groups or (is_world and not own_side.isdisjoint(given)):
            raise ValueError(
                f"{name} must list the other side, but {given} has ranks that share this side's "
                f"model, and so must call {operation} too; {_TWO_GROUPS}"
            )
        self.peers = sorted(given)
        self.error: Exception | None = None
        """The first error that left the group usable. It is raised when the peers are done."""
        self.seconds: dict[str, float] = {}
        """How long this rank has waited, by the phases of `SyncCounters`."""

    @contextlib.contextmanager
    def open(self) -> Iterator["Link"]:
        with self._comm.health:  # After Ctrl-C, a later call would take the rest of this step.
            yield self
        if self.error is not None:
            raise self.error

    def greet(self, note: Any) -> dict[int, Any]:
        """Swap `note`, or `error`, with all peers. Returns the notes of those that go on."""
        notes, call = {}, self._call(note)
        lower = [peer for peer in self.peers if peer < self._own]
        # The lowest and the highest rank meet first, which `check_has_no_receiver` relies on.
        for peer in lower + self.peers[len(lower) :][::-1]:
            try:
                with timed(self.seconds, "meet"):
                    notes[peer] = _greet(self._comm, peer, call, self._counterpart)
            except MismatchError as mismatch:
                self.error = self.error or mismatch
        return dict(sorted(notes.items()))

    def confirm(self, peers: Iterable[int]) -> None:
        """Tell the senders that their step was applied, or else the `error`."""
        for dst in map(self._comm.global_ranks.index, peers):
            runtime.send_frame(self._comm, dst, self._call(None)).wait()

    def await_confirmations(self, peers: Iterable[int]) -> None:
        for src in map(self._comm.global_ranks.index, peers):
            try:
                with timed(self.seconds, "transfer"):
                    runtime.recv_frame(self._comm, src)
            except MismatchError as refusal:
                self.error = self.error or refusal

    def send(
        self, peers: Sequence[int], messages: Iterable[torch.Tensor], is_full: bool, senders: int
    ) -> None:
        """Send each message to all `peers`, and make the next ones while it travels."""
        travelling = collections.deque[tuple[int, list[Handle[None]]]]()
        sent, started = 0, time.perf_counter()
        for message in messages:
            has_waited = False
            if len(travelling) == _IN_FLIGHT:
                nbytes, handles = travelling.popleft()
                has_waited = not all(handle.is_completed() for handle in handles)
                self._wait_for(handles)
                sent += nbytes
            device = message.device
            if device.type not in self._comm.backends or not self._comm.has_pairs(device):
                message = message.to(self._comm.control_device)
            stored, seconds = _as_storage(message, _PLAIN), time.perf_counter() - started
            may_deflate = is_full and has_waited and not _streams.has_streams(message.device)
            if may_deflate and deflating.pays(message, sent, seconds, senders):
                with timed(self.seconds, "deflate"):
                    if (deflated := deflating.deflate(message)) is not None:
                        stored = _as_storage(deflated, _DEFLATED)
            with timed(self.seconds, "transfer"):
                handles = [
                    collectives.send(stored, dst, group=self._group, async_op=True) for dst in peers
                ]
                travelling.append((len(stored.data), handles))
        for _, handles in travelling:
            self._wait_for(handles)

    def receive(self, counts: Mapping[int, int]) -> Iterator[torch.Tensor]:
        """Yield `counts[peer]` messages from each peer, receiving the next ones meanwhile."""
        pieces = range(max(counts.values(), default=0))
        order = [peer for piece in pieces for peer, count in counts.items() if piece < count]
        handles = (collectives.recv(peer, group=self._group, async_op=True) for peer in order)
        arriving = collections.deque[Handle[storage.QuantizedTensorStorage]]()
        for _ in order:
            with timed(self.seconds, "transfer"):
                arriving.extend(itertools.islice(handles, _IN_FLIGHT + 1 - len(arriving)))
                arrived = arriving.popleft().wait()
            message = arrived.data
            if arrived.dtype == _DEFLATED:
                with timed(self.seconds, "inflate"):
                    message = deflating.inflate(message)
            yield message

    def _wait_for(self, handles: Iterable[Handle[None]]) -> None:
        with timed(self.seconds, "transfer"):
            for handle in handles:
                handle.wait()

    def _call(self, note: Any) -> Call:
        if self.error is not None:
            return runtime.refusal(self._operation, self.error)
        return Call(self._operation, note=note)


def _as_storage(message: torch.Tensor, dtype: torch.dtype) -> storage.QuantizedTensorStorage:
    """The bytes as an `exact` storage, which `send` moves without reading them."""
    shape = (len(message) // dtype.itemsize,)
    return storage.build_storage(get_format("exact"), shape, dtype, message, None, None)


def _greet(comm: Communicator, peer: int, call: Call, expected: str) -> Any:
    """Swap calls with a global rank, and return its note. Raises unless it calls `expected`.

    The lower rank sends first, whatever it calls, so that the wrong two calls meet and do not hang.
    """
    index, own = comm.global_ranks.index(peer), comm.global_ranks[comm.rank]
    if own < peer:
        runtime.send_frame(comm, index, call).wait()
    try:
        theirs = runtime.recv_frame(comm, index)
    finally:  # A peer that refuses still waits for the answer. Any other error broke the group.
        if own > peer and comm.health.cause is None:
            runtime.send_frame(comm, index, call).wait()
    if theirs.operation == expected:
        return theirs.note
    calls = f"rank {own} calls {call.operation} while rank {peer} calls {theirs.operation}"
    if "WeightSender" not in (call.operation, theirs.operation):
        raise MismatchError(f"{calls}, but one side must push and the other pull")
    cause = f"{calls} on the same group: {_TWO_GROUPS}"
    if comm.size == 2:
        raise MismatchError(cause)
    with comm.health:  # Nothing can tell the other ranks, so break the group under them.
        raise ValueError(cause)
