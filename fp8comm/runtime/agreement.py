"""Agree, then move: ranks compare their calls before any payload travels.

Every rank sees every call, so all reach the same verdict and the group stays usable.
"""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterable, Sequence
from types import TracebackType
from typing import Any

import torch.distributed as dist

from fp8comm import _streams, _text, _torch_private
from fp8comm.exchange import Network, Topology, consecutive, equal_slots, profiled
from fp8comm.runtime import frames, nodes
from fp8comm.runtime.communicator import Communicator, communicator
from fp8comm.runtime.frames import FRAME_BYTES, Call
from fp8comm.runtime.health import MismatchError
from fp8comm.runtime.queues import Queue
from fp8comm.wire import Descriptor

_MAX_LISTED = 4


@dataclasses.dataclass(frozen=True, eq=False)
class Agreement:
    """Every rank's call. Equal calls give one object while it is cached, so it keys layouts."""

    calls: Sequence[Call]
    topology: Topology
    global_ranks: Sequence[int]
    speaks_for: Sequence[int]
    """The ranks whose calls are known, and not assumed."""
    footprint: int = 0

    def require_equal(self, what: str, values: Iterable[Hashable]) -> None:
        """Raise unless `values`, one for each rank, are equal."""
        _require_equal(self.calls[0].operation, what, self.global_ranks, values)

    def matched(self, dims: Sequence[int | None]) -> list[Sequence[Descriptor]]:
        """For each tensor, every rank's descriptor. Shapes may differ only along its dim."""
        self.require_equal("number of tensors", (len(call.tensors) for call in self.calls))
        matched: list[Any] = list(zip(*(call.tensors for call in self.calls), strict=True))
        for index, (descriptors, dim) in enumerate(zip(matched, dims, strict=True)):
            which = f" for tensor {index}" if len(matched) > 1 else ""
            self.require_equal(f"format{which}", (each.format for each in descriptors))
            shapes = [each.shape for each in descriptors]
            if dim is None:
                self.require_equal(f"shape{which}", shapes)
            elif len({shape[:dim] + shape[dim + 1 :] for shape in shapes}) > 1:
                self.require_equal(f"shape{which}, apart from dim {dim},", shapes)
        return matched

    def check_out_shapes(self, shapes_on: Callable[[int], Sequence[tuple[int, ...]]]) -> None:
        for rank in self.speaks_for:
            call = self.calls[rank]
            needed_shapes = shapes_on(rank) if call.out_shapes else ()
            for given, needed in zip(call.out_shapes, needed_shapes, strict=True):
                if given != needed:
                    raise MismatchError(
                        f"{call.operation} got a bad argument on rank {self.global_ranks[rank]}: "
                        f"out must have shape {needed}, but has {given}"
                    )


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
        return comm.cache.get(all_frames, lambda: _judge(all_frames, comm.global_ranks))


def assume(comm: Communicator, call: Call) -> Agreement:
    """Build the agreement without communicating: the caller promises equal calls."""
    topology, footprint = comm.assumed_topology(), _footprint([call]) + 8 * comm.size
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
        nbytes, network = len(data), Network(comm.rank, consecutive(comm.size, comm.size))
        slots = comm.cache.get(("frames", nbytes), lambda: equal_slots(network, nbytes))
        # Every slot starts with our frame, so torch's fake backend, which moves nothing, agrees.
        whole = _streams.download(frames.move(queue.transport, slots, data * comm.size))
        return tuple(whole[start : start + nbytes] for start in range(0, len(whole), nbytes))

    starts = gather(mine[:FRAME_BYTES])
    longest = max(map(frames.length, starts))
    return gather(mine.ljust(longest)) if longest > FRAME_BYTES else starts


def _judge(all_frames: Sequence[bytes], global_ranks: Sequence[int]) -> Agreement:
    _require_equal("fp8comm", "version", global_ranks, map(frames.version, all_frames))
    calls = list(map(decode := functools.cache(frames.decode), all_frames))
    causes = _by_value(
        global_ranks, (call.refusal and (call.operation, call.refusal) for call in calls)
    )
    causes.pop(None, None)
    if causes:
        raise MismatchError(
            "; ".join(
                f"{operation} got a bad argument on {_text.ranks(ranks)}: {cause}"
                for (operation, cause), ranks in list(causes.items())[:_MAX_LISTED]
            )
        )
    _require_equal("fp8comm", "operation", global_ranks, (call.operation for call in calls))
    topology = Topology(list(map(frames.node, all_frames)))
    footprint = sum(map(len, all_frames)) + _footprint(map(decode, set(all_frames)))
    agreement = Agreement(calls, topology, global_ranks, range(len(calls)), footprint)
    if any(call.settings != calls[0].settings for call in calls):
        settings = [dict(call.settings) for call in calls]
        for name in dict.fromkeys(name for each in settings for name in each):
            agreement.require_equal(name, (each.get(name) for each in settings))
    return agreement


def _footprint(calls: Iterable[Call]) -> int:
    return sum(300 * (len(call.tensors) + len(call.settings)) for call in calls)


def _require_equal(
    subject: str, what: str, global_ranks: Sequence[int], values: Iterable[Hashable]
) -> None:
    holders = _by_value(global_ranks, values)
    if len(holders) > 1:
        found = [
            f"{_text.ranks(ranks)} {'has' if len(ranks) == 1 else 'have'} {value}"
            for value, ranks in list(holders.items())[:_MAX_LISTED]
        ]
        if len(holders) > _MAX_LISTED:
            found.append(f"there are {len(holders) - _MAX_LISTED} more values")
        raise MismatchError(
            f"{subject} needs the same {what} on all ranks, but {' and '.join(found)}"
        )


def _by_value(global_ranks: Sequence[int], values: Iterable[Any]) -> dict[Any, list[int]]:
    holders: dict[Any, list[int]] = {}
    for rank, value in zip(global_ranks, values, strict=True):
        holders.setdefault(value, []).append(rank)
    return holders
