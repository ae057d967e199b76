"""Compares all ranks' calls. Every rank sees every call, so all reach the same verdict."""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

from fp8comm import _text
from fp8comm.exchange import Topology
from fp8comm.runtime.control import frames
from fp8comm.runtime.control.frames import Call
from fp8comm.runtime.health import MismatchError
from fp8comm.wire import Descriptor

_MAX_LISTED = 4


@dataclasses.dataclass(frozen=True, eq=False)
class Agreement:
    """Every rank's call. Equal calls give one object while it is cached, so it can be a key."""

    calls: Sequence[Call]
    topology: Topology
    global_ranks: Sequence[int]
    known_ranks: Sequence[int]
    """The ranks whose calls are known. With `agree=False`, the others' are only assumed."""
    footprint: int = 0
    """Roughly the bytes of memory that it takes in a communicator's cache."""

    def require_equal(self, what: str, values: Iterable[Hashable]) -> None:
        """Raise unless `values`, one for each rank, are equal."""
        _require_equal(self.calls[0].operation, what, self.global_ranks, values)

    def matched(self, dims: Sequence[int | None]) -> list[Sequence[Descriptor]]:
        """For each tensor, every rank's descriptor. Shapes may differ only along its dim."""
        self.require_equal("number of tensors", (len(call.tensors) for call in self.calls))
        matched: list[Any] = list(zip(*(call.tensors for call in self.calls), strict=True))
        for index, (descriptors, dim) in enumerate(zip(matched, dims, strict=True)):
            which = f" for tensor {index}" if len(matched) > 1 else ""
            self.require_equal(f"format{which}", (tensor.format for tensor in descriptors))
            shapes = [tensor.shape for tensor in descriptors]
            if dim is None:
                self.require_equal(f"shape{which}", shapes)
            elif len({shape[:dim] + shape[dim + 1 :] for shape in shapes}) > 1:
                self.require_equal(f"shape{which}, apart from dim {dim},", shapes)
        return matched

    def lengths(self, dim: int | None) -> tuple[int, ...]:
        """Each rank's length along `dim` of the call's one tensor, which must match otherwise."""
        (shards,) = self.matched([dim])
        self.require_equal("dtype", (shard.dtype for shard in shards))
        return () if dim is None else tuple(shard.shape[dim] for shard in shards)

    def check_out_shapes(self, shapes_on: Callable[[int], Sequence[tuple[int, ...]]]) -> None:
        for rank in self.known_ranks:
            call = self.calls[rank]
            needed_shapes = shapes_on(rank) if call.out_shapes else ()
            for given, needed in zip(call.out_shapes, needed_shapes, strict=True):
                if given != needed:
                    raise MismatchError(
                        f"{call.operation} got a bad argument on rank {self.global_ranks[rank]}: "
                        f"out must have shape {needed}, but has {given}"
                    )


def judge(all_frames: Sequence[bytes], global_ranks: Sequence[int]) -> Agreement:
    """Raise `MismatchError` for a refusal, or if versions, operations or settings differ."""
    require_one_version(global_ranks, map(frames.version, all_frames))
    calls = list(map(decode := functools.cache(frames.decode), all_frames))
    raise_refusals(calls, global_ranks)
    _require_equal("fp8comm", "operation", global_ranks, (call.operation for call in calls))
    topology = Topology(list(map(frames.node, all_frames)))
    footprint = sum(map(len, all_frames)) + footprint_of(map(decode, set(all_frames)))
    agreement = Agreement(calls, topology, global_ranks, range(len(calls)), footprint)
    if any(call.settings != calls[0].settings for call in calls):
        settings = [dict(call.settings) for call in calls]
        for name in dict.fromkeys(name for chosen in settings for name in chosen):
            agreement.require_equal(name, (chosen.get(name) for chosen in settings))
    return agreement


def require_one_version(global_ranks: Sequence[int], versions: Iterable[str]) -> None:
    _require_equal("fp8comm", "version", global_ranks, versions)


def raise_refusals(calls: Iterable[Call], global_ranks: Sequence[int]) -> None:
    """Raise `MismatchError` if any of these ranks' calls is a refusal."""
    refusals = (call.refusal and (call.operation, *call.refusal) for call in calls)
    holders = _by_value(global_ranks, refusals)
    holders.pop(None, None)
    found = [
        f"{operation} {outcome} on {_text.ranks(ranks)}: {cause}"
        for (operation, outcome, cause), ranks in holders.items()
    ]
    if found:
        raise MismatchError("; ".join(found[:_MAX_LISTED]))


def footprint_of(calls: Iterable[Call]) -> int:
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
