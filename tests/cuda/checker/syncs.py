"""Counts the times that the host would wait for the GPU."""

import contextlib
from typing import NamedTuple

from tests.cuda.checker import faults

BACKLOG = "backlog"
"""In a clock: the compute that was queued on the caller's stream when the counting began."""

_watchers = []


class HostSync(NamedTuple):
    cause: str
    drains_caller: bool
    """It waits for the caller's backlog, and not only for work on a side stream."""
    place: str


@contextlib.contextmanager
def watching(callers_clock, tick):
    callers_clock[BACKLOG] = tick
    _watchers.append((tick, []))
    try:
        yield _watchers[-1][1]
    finally:
        _watchers.pop()


def record(cause, awaited_clock):
    for tick, seen in _watchers:
        drains = awaited_clock.get(BACKLOG, 0) >= tick
        seen.append(HostSync(cause, drains, faults.show(faults.place())))
