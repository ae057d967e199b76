"""Counters of the bytes sent and of the error made, which show that compression is on."""

import contextlib
import dataclasses
import math
import threading
from collections.abc import Iterator, Sequence

import torch

from fp8comm import _text
from fp8comm.exchange import Traffic


@dataclasses.dataclass(eq=False)
class Counters:
    """What this rank has sent, descriptors aside. Sum over the ranks for the job's traffic.

    Attributes:
        calls: The number of collectives.
        bytes_sent: Payload and scales.
        plain_bytes: What the plain collective, as a ring, would send in the tensors' own dtypes.
        bytes_between_nodes: The part of `bytes_sent` that left this node.
        plain_bytes_between_nodes: This rank's share of what that ring would send out of its node.
        stock_bytes: What hooks have left to torch's own collectives, as a ring would send it. No
            other counter includes it.
    """

    __module__ = "fp8comm"

    calls: int = 0
    bytes_sent: int = 0
    plain_bytes: int = 0
    bytes_between_nodes: int = 0
    plain_bytes_between_nodes: int = 0
    _squares: torch.Tensor | None = dataclasses.field(default=None, repr=False)
    stock_bytes: int = 0

    @property
    def bytes_within_nodes(self) -> int:
        """The part of `bytes_sent` that stayed on this node."""
        return self.bytes_sent - self.bytes_between_nodes

    @property
    def relative_error(self) -> float | None:
        """‖sent − original‖ / ‖original‖ over what was quantized under `count(error=True)`.

        With error feedback, the original includes the residual.
        """
        if self._squares is None:
            return None
        error, original = self._squares.tolist()
        return math.sqrt(error / original) if original else 0.0

    def __str__(self) -> str:
        parts = [f"{self.calls} calls sent {compared(self.bytes_sent, self.plain_bytes)}"]
        if self.plain_bytes_between_nodes:
            between = compared(self.bytes_between_nodes, self.plain_bytes_between_nodes)
            parts.append(f"between nodes {between}")
        if stock := self.stock_bytes:
            parts.append(
                f"with torch's own {compared(self.bytes_sent + stock, self.plain_bytes + stock)}"
            )
        if self.relative_error is not None:
            parts.append(f"relative error {self.relative_error:.2%}")
        return "; ".join(parts)


_lock = threading.Lock()
_totals = Counters()
_counting = [_totals]
measuring: list[Counters] = []


def counters() -> Counters:
    """A snapshot of everything that this process has sent."""
    with _lock:
        return dataclasses.replace(_totals)


@contextlib.contextmanager
def count(*, error: bool = False) -> Iterator[Counters]:
    """Count the calls made inside a `with` block, on any thread.

    Args:
        error: Also decode all that is quantized, which is slow, to measure `relative_error`.

    Returns:
        A context manager that gives the block's `Counters`.
    """
    block = Counters()
    lists = (_counting, measuring) if error else (_counting,)
    with _lock:
        for active in lists:
            active.append(block)
    try:
        yield block
    finally:
        with _lock:
            for active in lists:
                active.remove(block)


@contextlib.contextmanager
def uncounted() -> Iterator[None]:
    """Keep the block's calls, which are not the user's, out of the totals and of `count`."""
    with _lock:
        paused = _counting[:], measuring[:]
        _counting[:] = measuring[:] = []
    try:
        yield
    finally:
        with _lock:
            _counting[:0], measuring[:0] = paused


def record(traffic: Traffic, also: Sequence[Counters] = ()) -> None:
    """Count one call: in the totals, in every open `count` block, and in `also`."""
    with _lock:
        for block in (*_counting, *also):
            block.calls += 1
            block.bytes_sent += traffic.sent
            block.plain_bytes += traffic.plain
            block.bytes_between_nodes += traffic.between_nodes
            block.plain_bytes_between_nodes += traffic.plain_between_nodes


def record_stock(nbytes: int, also: Sequence[Counters] = ()) -> None:
    """Count what a hook leaves to torch."""
    with _lock:
        for block in (*_counting, *also):
            block.stock_bytes += nbytes


def record_error(squares: torch.Tensor, blocks: Sequence[Counters]) -> None:
    with _lock:
        for block in blocks:
            block._squares = squares if block._squares is None else block._squares + squares


def compared(sent: int, plain: int) -> str:
    ratio = f" ({sent / plain:.2f}×)" if plain else ""
    return f"{_text.size(sent)} in place of {_text.size(plain)}{ratio}"
