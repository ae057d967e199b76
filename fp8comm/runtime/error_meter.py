"""The error that quantizing makes, by name. It is measured only on request, since that is slow."""

import collections
import contextlib
import functools
import math
import threading
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist

from fp8comm.exchange import Exchange
from fp8comm.runtime import counting
from fp8comm.runtime.communicator import agreement_counts
from fp8comm.transport import Purpose, stamp_of

_lock = threading.Lock()


class Errors:
    """The squared errors that one set of hooks has measured, by name, side and stage."""

    numbers: Mapping[dist.ProcessGroup, int] = types.MappingProxyType({})
    """Each group's count of agreements at registration, which identifies the hooks in stamps."""

    def __init__(self) -> None:
        self._blocks = 0  # Not thread-local: CUDA's backward runs on another thread.
        self._squares: dict[tuple[str, str, int], torch.Tensor] = {}
        self.numbers = agreement_counts()

    def __getstate__(self) -> dict[str, object]:
        # Groups cannot be pickled, and a copy of a model is not the original.
        return {name: value for name, value in vars(self).items() if name != "numbers"}

    @property
    def is_on(self) -> bool:
        return self._blocks > 0

    @contextlib.contextmanager
    def measuring(self) -> Iterator[None]:
        if not self.is_on:
            self._squares = {}
        self._blocks += 1
        try:
            yield
        finally:
            self._blocks -= 1

    def add(self, name: str, side: str, squares: torch.Tensor, stage: int = 0) -> None:
        with _lock:
            self._squares[name, side, stage] = squares + self._squares.get((name, side, stage), 0)

    def relative(self) -> dict[tuple[str, str], float]:
        """By name and side. The errors of successive stages are independent, so squares add."""
        total = collections.defaultdict[tuple[str, str], float](float)
        with _lock:
            for (name, side, _), squares in self._squares.items():
                lost, whole = squares.tolist()
                total[name, side] += lost / whole if whole else 0.0
        return {key: math.sqrt(squared) for key, squared in total.items()}


class Meter(NamedTuple):
    """Where to record a job's error: a name for each piece of a message, or one for all."""

    errors: Errors
    side: str
    names: Sequence[str]
    stage: int = 0
    """How often those values have been quantized before."""

    def purpose(self, group: dist.ProcessGroup) -> Purpose:
        return _purpose(self.errors.numbers.get(group, 0), self.side, tuple(self.names))


@functools.lru_cache(maxsize=4096)
def _purpose(hooks_number: int, side: str, names: tuple[str, ...]) -> Purpose:
    listed = ", ".join(names[:1]) + f" and {len(names) - 1} more" * (len(names) > 1)
    return Purpose(f"the exchange of {side} for {listed}", stamp_of(hooks_number, side, names))


def listener(
    exchange: Exchange, meter: Meter | None
) -> Callable[[int, int, torch.Tensor], None] | None:
    """The callback for each launch's squared error, or None if nobody is measuring."""
    blocks, meter = [*counting.measuring], meter if meter and meter.errors.is_on else None

    def measured(stage: int, offset: int, squares: torch.Tensor) -> None:
        squares = squares.cpu()
        counting.record_error(squares, blocks)
        if meter:
            position = exchange.position_at(stage, offset) if meter.names[1:] else 0
            # Only an all-reduce has views, and its last stage quantizes the sums.
            is_again = bool(exchange.views) and stage == len(exchange.stages) - 1
            turn = meter.stage + is_again - exchange.stages[stage].is_within_node
            meter.errors.add(meter.names[position], meter.side, squares, turn)

    return measured if blocks or meter else None
