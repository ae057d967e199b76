"""All that the library does with CUDA streams, outside the kernels' own launches.

Other modules ask `has_streams`, and not the device's type, so that the tests' stream checker can
send CPU tensors down the same branches.
"""

import contextlib
import functools
import time
from collections.abc import Iterable, Iterator
from typing import Any

import torch


def has_streams(device: torch.device) -> bool:
    return device.type == "cuda"


def is_capturing(device: torch.device) -> bool:
    return has_streams(device) and torch.cuda.is_current_stream_capturing()


def synchronize(device: torch.device) -> None:
    """Make the host wait for all work on the device."""
    if has_streams(device):
        torch.cuda.synchronize(device)


def upload(data: bytes, device: torch.device) -> torch.Tensor:
    """`data` as a uint8 tensor on `device`. The host does not wait."""
    tensor = torch.frombuffer(bytearray(data), dtype=torch.uint8)
    # From pageable memory, the copy would make the host wait for the stream.
    return tensor.pin_memory().to(device, non_blocking=True) if has_streams(device) else tensor


def move(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """`tensor.to(device)`, but the host does not wait for an upload."""
    # A capture must fail on the plain copy: a replay would read pinned memory that is gone.
    if tensor.is_cpu and has_streams(device) and not is_capturing(device):
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def download(tensor: torch.Tensor) -> bytes:
    """The bytes of a uint8 tensor. The host waits for the current stream."""
    return tensor.cpu().numpy().tobytes()


def keep_alive(tensor: torch.Tensor) -> None:
    """Keep the allocator from reusing `tensor`'s memory while the current stream may use it."""
    if has_streams(tensor.device):
        tensor.record_stream(torch.cuda.current_stream(tensor.device))


def future(device: torch.device) -> torch.futures.Future[Any]:
    """A future that orders its readers' streams behind the stream that completes it."""
    return torch.futures.Future(devices=[device] if device.type == "cuda" else None)


class Mark:
    """An event that marks the work enqueued on a stream so far."""

    def __init__(self, stream: torch.cuda.Stream, device: torch.device) -> None:
        self._event = stream.record_event()
        self._stream, self._device = stream, device
        self._captured = is_capturing(device)
        self.joined = False

    def join(self, results: Iterable[torch.Tensor] = ()) -> None:
        """Make the current stream wait for the marked work, and keep `results` alive for it."""
        # CUDA refuses to wait on an event across the start or end of a graph's capture. Nor is
        # that needed: a capture starts after all earlier work, and ends with its streams joined.
        if self._captured == is_capturing(self._device) and _may_wait_on(self._stream):
            stream = torch.cuda.current_stream(self._device)
            stream.wait_event(self._event)
            for tensor in results:
                tensor.record_stream(stream)
            self.joined = True

    def entered(self) -> contextlib.AbstractContextManager[Any]:
        """Make the marked stream the current one."""
        return torch.cuda.stream(self._stream)

    def is_reached(self) -> bool:
        return self._event.query()


class Moment:
    """When the current stream gets here, or without streams the host. Taking one never waits."""

    def __init__(self, device: torch.device) -> None:
        self._seconds, self._event = time.perf_counter(), None
        if has_streams(device):
            self._event = torch.cuda.Event(enable_timing=True)
            self._event.record(torch.cuda.current_stream(device))

    def seconds_since(self, earlier: "Moment") -> float:
        """The host waits until both have come."""
        if self._event is None or earlier._event is None:
            return self._seconds - earlier._seconds
        earlier._event.synchronize()
        self._event.synchronize()
        return earlier._event.elapsed_time(self._event) / 1e3


class StreamOrder:
    """Each use of some memory waits for the one before, and for nothing else on its stream."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._last: Mark | None = None
        self.is_captured = False
        """Whether a CUDA graph holds the memory's address."""

    def acquire(self) -> None:
        self.is_captured |= is_capturing(self._device)
        if self._last is not None:
            self._last.join()

    def release(self) -> None:
        self._last = Mark(torch.cuda.current_stream(self._device), self._device)


class SideStream:
    """A stream beside the caller's. As in CUDA, a lower number is a higher priority."""

    def __init__(self, device: torch.device, priority: int = -1) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device, priority=priority)

    def entered(self) -> contextlib.AbstractContextManager[Any]:
        """Make this stream the current one, without waiting for the caller's stream."""
        return torch.cuda.stream(self._stream)

    @contextlib.contextmanager
    def forked(self, tensors: Iterable[torch.Tensor]) -> Iterator[None]:
        """Make this stream current after the caller's work, and keep `tensors` alive for it."""
        caller = torch.cuda.current_stream(self._device)
        self._stream.wait_stream(caller)
        for tensor in tensors:
            # The allocator must not hand these out again, even if the caller never joins.
            tensor.record_stream(self._stream)
        try:
            with self.entered():
                yield
        except BaseException:
            # The caller gets no handle to wait on, so its stream must wait here.
            caller.wait_stream(self._stream)
            raise

    def mark(self) -> Mark:
        return Mark(self._stream, self._device)


@contextlib.contextmanager
def at_priority(device: torch.device, priority: int) -> Iterator[None]:
    """Run the block's work in the current stream's order, but on a stream of this priority."""
    side = _of_priority(device, priority)
    with side.forked(()):
        yield
    side.mark().join()


_of_priority = functools.cache(SideStream)


class StreamGuard:
    """Orders the streams that use some tensors which the caller cannot see, such as a residual."""

    def __init__(self) -> None:
        self._stream: torch.cuda.Stream | None = None

    def acquire(self, device: torch.device, tensors: Iterable[torch.Tensor]) -> None:
        """Make the current stream wait for the last stream that used these tensors."""
        if not has_streams(device):
            return
        stream = torch.cuda.current_stream(device)
        # A capture need not wait on work outside it: it starts by synchronizing.
        if self._stream is not None and stream != self._stream and _may_wait_on(self._stream):
            stream.wait_stream(self._stream)
            for tensor in tensors:
                tensor.record_stream(stream)
        self._stream = stream

    def __reduce__(self) -> tuple[Any, ...]:
        return StreamGuard, ()


Turns = StreamGuard  # The name in pickles of version 1.


def _may_wait_on(stream: torch.cuda.Stream) -> bool:
    """Whether `stream` and the current one are both in a graph's capture, or both outside."""
    capturing = torch.cuda.is_current_stream_capturing()
    with torch.cuda.stream(stream):
        return capturing == torch.cuda.is_current_stream_capturing()
