"""Stand-ins for CUDA's streams, events and graph capture.

Work runs at once, so values can still be tested. A stream only keeps a vector clock: for each
stream, the last piece of its work that this one is sure to come after.
"""

import contextlib
import itertools
import threading
import time
import weakref

import torch

from tests.cuda.checker import faults, syncs

_ticks = itertools.count(1)
_finished = 0  # The host has seen all work up to this tick end.
_seen = {}  # By stream, the last tick that the host has waited for. All later work follows it.
_streams = weakref.WeakSet()


class Stream:
    device = torch.device("cpu")

    def __init__(self, device=None, priority=0):
        self.cuda_stream, self.priority = next(_ticks), priority
        self.clock = {}
        self.capture = None
        self.freed = []
        """Other streams' accesses to memory that has gone back to this stream's pool."""
        _streams.add(self)

    def enqueue(self):
        """Add a piece of work, and return its tick."""
        self.clock[self] = tick = next(_ticks)
        return tick

    def follows(self, other, tick):
        return tick <= _finished or tick <= self.clock.get(other, 0) or tick <= _seen.get(other, 0)

    def follow(self, clock):
        for stream, tick in clock.items():
            if not self.follows(stream, tick):
                self.clock[stream] = tick

    def record_event(self, event=None):
        event = event or Event()
        event.record(self)
        return event

    def wait_event(self, event):
        if event.capture is not self.capture:
            if self.capture is not None:
                faults.refuse("capture", f"waits for work outside it, at {_here()}")
            if not event.capture:
                faults.refuse("capture", f"an event of one that has ended is used at {_here()}")
            self.capture = event.capture
            self.capture.append(self)
        self.follow(event.clock)

    def wait_stream(self, other):
        self.wait_event(other.record_event())

    def synchronize(self):
        self.record_event().synchronize()


class Event:
    def __init__(self, **options):
        self.clock, self.capture = {}, None

    def record(self, stream=None):
        stream = stream or current()
        self.clock = {each: tick for each, tick in stream.clock.items() if tick > _finished}
        self.capture, self._seconds = stream.capture, time.perf_counter()

    def elapsed_time(self, later):
        return (later._seconds - self._seconds) * 1e3

    def wait(self, stream=None):
        (stream or current()).wait_event(self)

    def query(self):
        if self.capture is not None:
            faults.refuse("capture", f"a captured event is queried at {_here()}")
        return True

    def synchronize(self):
        host_waits(self, "synchronize")


default = Stream()


class _Entered(threading.local):
    def __init__(self):
        self.streams = [default]


_entered = _Entered()


def current(device=None):
    return _entered.streams[-1]


@contextlib.contextmanager
def use(stream):
    _entered.streams.append(stream or current())
    try:
        yield
    finally:
        _entered.streams.pop()


def is_capturing():
    return current().capture is not None


def host_waits(awaited, cause, blocks=True):
    """The host waits until a stream or an event is reached. Unless it `blocks`, it only may."""
    if awaited.capture is not None or is_capturing():
        faults.refuse("capture", f"{cause} makes the host wait, at {_here()}")
    syncs.record(cause, awaited.clock)
    for stream, tick in list(awaited.clock.items()) if blocks else ():
        if stream is not syncs.BACKLOG:
            _seen[stream] = max(tick, _seen.get(stream, 0))


def now():
    return next(_ticks)


def has_finished(tick):
    return tick <= _finished


def finish_all():
    global _finished
    _finished = next(_ticks)
    _seen.clear()
    for stream in list(_streams):  # Or a clock would name every stream that there has ever been.
        backlog = stream.clock.get(syncs.BACKLOG)
        stream.clock.clear()
        if backlog:
            stream.clock[syncs.BACKLOG] = backlog


def synchronize(device=None):
    host_waits(default, "synchronize")
    finish_all()


@contextlib.contextmanager
def capture():
    """Applies the rules of `torch.cuda.graph`. `graphs.capture` also records the work."""
    finish_all()
    origin = Stream()
    members = origin.capture = [origin]
    try:
        with use(origin):
            yield
        if not all(origin.follows(each, each.clock.get(each, 0)) for each in members):
            faults.refuse("capture", f"ends with a stream that is not joined, at {_here()}")
    finally:
        for each in members:
            each.capture = None
        members.clear()
        finish_all()


@contextlib.contextmanager
def host_syncs():
    """Yields a list that gets a `HostSync` for each time that the host would wait for the GPU."""
    with syncs.watching(current().clock, next(_ticks)) as seen:
        yield seen


def _here():
    return faults.show(faults.place())
