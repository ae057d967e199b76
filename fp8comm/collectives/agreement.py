"""Agree, then move: ranks compare their calls before any payload travels.

Every rank sees every call, so all reach the same verdict and the group stays usable.
"""

import dataclasses
import functools
import json
import struct
from collections.abc import Hashable, Iterable, Sequence
from types import TracebackType
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from fp8comm import _streams, _text, _version
from fp8comm.collectives import topology
from fp8comm.collectives.communicator import Communicator, communicator
from fp8comm.collectives.counting import profiled
from fp8comm.collectives.topology import Topology
from fp8comm.collectives.transport import Transport
from fp8comm.wire import Descriptor

# These two never change, so that any two releases can tell each other that they differ.
FRAME_BYTES = 512
_HEADER = struct.Struct("<32s8sQ")  # Version, node, length of the JSON body that follows.

_MAX_CAUSE = 2000
_MAX_LISTED = 4


class MismatchError(ValueError):
    """The ranks' calls do not fit together. All of them raise it, and nothing has been sent."""

    __module__ = "fp8comm"


class Call(NamedTuple):
    """One rank's side of an operation. `operation` and `settings` must be equal on all ranks."""

    operation: str
    settings: tuple[tuple[str, str | int | float | None], ...] = ()
    tensors: tuple[Descriptor, ...] = ()
    stored: tuple[int, ...] = ()
    """Which of the tensors are storages."""
    out_shapes: tuple[tuple[int, ...], ...] = ()
    splits: tuple[int, ...] = ()
    residual_nodes: str | None = None
    """The fingerprint of the topology that this rank's error feedback was built for."""
    device: str | None = None
    format: str | None = None
    """These two are for operations in which not every rank has a tensor."""
    refusal: str | None = None


@dataclasses.dataclass(frozen=True, eq=False)
class Agreement:
    """Every rank's call. Equal calls give one object while it is cached, so it keys layouts."""

    calls: Sequence[Call]
    topology: Topology
    global_ranks: Sequence[int]

    def require_equal(self, what: str, values: Iterable[Hashable]) -> None:
        """Raise unless `values`, one for each rank, are equal."""
        _require_equal(self.calls[0].operation, what, self.global_ranks, values)


class Refusing:
    """Around a call's own checks: a rank that fails them still takes part, with the cause."""

    def __init__(self, comm: Communicator, operation: str, agree: bool = True) -> None:
        self._comm, self._operation, self._agree = comm, operation, agree

    def __enter__(self) -> None:
        pass

    def __exit__(
        self, kind: type | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if self._agree and isinstance(error, Exception):
            try:
                exchange(self._comm, refusal(self._operation, error))
            except MismatchError as mismatch:
                raise mismatch from error


def refusal(operation: str, error: Exception) -> Call:
    return Call(operation, refusal=f"{type(error).__name__}: {error}"[:_MAX_CAUSE])


def exchange(comm: Communicator, call: Call) -> Agreement:
    """Block until all ranks have made their call; raise `MismatchError` unless they match."""
    try:
        mine = frame(call, topology.node_id(comm.global_ranks[comm.rank]))
    except ValueError as error:
        mine = frame(refusal(call.operation, error), b"")
    device = comm.control_device
    link = comm.transport(device)
    with profiled("agree"):
        frames = comm.lane(device).run_for_host(lambda: _share(link, mine, device))
    return comm.remember(frames, lambda: _judge(frames, comm.global_ranks))


def assume(comm: Communicator, call: Call) -> Agreement:
    """Take the caller's word that every rank makes this very call."""
    nodes = comm.assumed_topology()
    return comm.remember(
        (call, nodes), lambda: Agreement([call] * comm.size, nodes, comm.global_ranks)
    )


def detect_topology(group: dist.ProcessGroup | None = None) -> Topology:
    """Find out which ranks share a node, for later calls with `agree=False`. All ranks call it."""
    comm = communicator(group)
    comm.detected = exchange(comm, Call("detect_topology")).topology
    return comm.detected


def frame(call: Call, node: bytes) -> bytes:
    """A call as bytes: `FRAME_BYTES` of them, or more where `frame_length` says so."""
    body = json.dumps(call._replace(tensors=tuple(map(_to_json, call.tensors)))).encode()
    header = _HEADER.pack(_version.__version__.encode(), node, len(body))
    return (header + body).ljust(FRAME_BYTES)


def frame_length(start: bytes) -> int:
    return max(FRAME_BYTES, _HEADER.size + _HEADER.unpack_from(start)[2])


def frame_version(start: bytes) -> str:
    return _HEADER.unpack_from(start)[0].rstrip(b"\0").decode(errors="replace")


def parse(whole: bytes) -> Call:
    call = Call(*_tuples(json.loads(whole[_HEADER.size :])))
    return call._replace(tensors=tuple(map(Descriptor.from_json, call.tensors)))


def as_tensor(data: bytes, device: torch.device) -> torch.Tensor:
    return _streams.upload(data, device)


def _share(link: Transport, mine: bytes, device: torch.device) -> tuple[bytes, ...]:
    def gather(data: bytes) -> tuple[bytes, ...]:
        return tuple(map(bytes, link.share(as_tensor(data, device)).cpu().numpy()))

    frames = gather(mine[:FRAME_BYTES])
    longest = max(map(frame_length, frames))
    return gather(mine.ljust(longest)) if longest > FRAME_BYTES else frames


def _judge(frames: Sequence[bytes], global_ranks: Sequence[int]) -> Agreement:
    _require_equal("fp8comm", "version", global_ranks, map(frame_version, frames))
    calls = list(map(functools.cache(parse), frames))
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
    nodes = Topology([_HEADER.unpack_from(each)[1] for each in frames])
    agreement = Agreement(calls, nodes, global_ranks)
    if any(call.settings != calls[0].settings for call in calls):
        settings = [dict(call.settings) for call in calls]
        for name in dict.fromkeys(name for each in settings for name in each):
            agreement.require_equal(name, (each.get(name) for each in settings))
    return agreement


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


_to_json: Any = functools.lru_cache(maxsize=4096)(Descriptor.to_json)


def _tuples(value: Any) -> Any:
    return tuple(map(_tuples, value)) if isinstance(value, list) else value
