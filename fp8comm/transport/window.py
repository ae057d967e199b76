"""All that the peer-memory protocol needs of a back end: peers' buffers, a signal and a wait."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import torch

from fp8comm._streams import StreamOrder

Timeout = Callable[[], float]
"""Gives the group's timeout in seconds, which a user may change at any time."""


class Signals(Protocol):
    """One bit for each peer, direction and channel, and one stamp for each rank."""

    def put(self, peer: int, channel: int, /) -> None:
        """Signal `peer`, once it has taken the last signal on this channel."""

    def take(self, peer: int, channel: int, /) -> None:
        """Wait for a signal from `peer`, and clear it."""

    def sign(self, stamp: int, /) -> None:
        """Say which exchange this rank's next signals belong to. No peer may still be reading."""

    def stranger(self, peers: Sequence[int], stamp: int, /) -> int | None:
        """Which of `peers`, whose signals have been taken, has signed another stamp.

        On a GPU it gives None at once, and a kernel fails if there is one.
        """


class Window:
    """One buffer on each rank of a node, which all of them map. Peers are named by group rank.

    Each rank builds its own, and connects it with the `offer` of every rank of the node.
    """

    memory: torch.Tensor
    offer: Any
    """What the peers need to map it, as JSON."""
    peers: dict[int, torch.Tensor]
    signals: Signals
    order: StreamOrder | None = None
    """On CUDA, makes each use of the memory wait for the one before."""

    def connect(self, offers: Mapping[int, Any], timeout: Timeout) -> None:
        """Set `peers` and `signals`, or raise `OSError` or `RuntimeError`."""
        raise NotImplementedError

    def withdraw_offer(self) -> None:
        """All peers have connected, so free what only that needed."""


class ClosedWindow(Window):
    """Replaces a destroyed group's window, so that a plan which still holds it fails clearly."""

    def __getattr__(self, name: str) -> Any:
        raise RuntimeError("the process group has been destroyed")
