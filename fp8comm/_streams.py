"""CUDA stream ordering for state that callers cannot see, and so cannot order themselves."""

from collections.abc import Iterable
from typing import Any

import torch


def is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def may_wait_on(stream: torch.cuda.Stream) -> bool:
    """No stream may wait across the edge of a graph's capture."""
    capturing = torch.cuda.is_current_stream_capturing()
    with torch.cuda.stream(stream):
        return capturing == torch.cuda.is_current_stream_capturing()


class Turns:
    """Lets streams take turns at some tensors. It costs nothing while the stream stays the same."""

    def __init__(self) -> None:
        self._stream: torch.cuda.Stream | None = None

    def take(self, device: torch.device, tensors: Iterable[torch.Tensor]) -> None:
        """Order the current stream behind the one that had the last turn."""
        if device.type != "cuda":
            return
        stream = torch.cuda.current_stream(device)
        # A capture need not wait on work outside it: it starts by synchronizing.
        if self._stream is not None and stream != self._stream and may_wait_on(self._stream):
            stream.wait_stream(self._stream)
            for tensor in tensors:
                tensor.record_stream(stream)
        self._stream = stream

    def __reduce__(self) -> tuple[Any, ...]:
        return Turns, ()
