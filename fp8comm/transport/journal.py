"""Tells a rank that waits in host memory whether its peer can still come.

Each rank notes the stamps of its latest transfers in a shared file. That shows a peer which is in
another exchange, even if it waits in another window or on a socket. The file is also the only one
that a group keeps open, which shows the peers that this rank is alive and still takes part.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from fp8comm import _C
from fp8comm.transport.shared_file import Offer, SharedFile
from fp8comm.transport.stamps import UNNAMED, diverged


class Journal:
    def __init__(self) -> None:
        self._file = SharedFile(_C.StampRing.nbytes)
        self.offer, self.hang_up = self._file.offer, self._file.close
        self.ring = _C.StampRing(self._file.memory.data_ptr())
        self.purpose = UNNAMED
        """The purpose of the latest transfer through a window, for error messages."""
        self._offers: dict[int, Offer] = {}

    def connect(self, offers: Mapping[int, Sequence[Any]]) -> None:
        if not self._offers:
            self._memories = self._file.map_all(offers)
            self._offers = {rank: Offer(*offer) for rank, offer in offers.items()}

    def why_not(self, peer: int) -> str | None:
        """Why waiting for `peer` is of no use, or None if it may be."""
        if self.ring.differs_from(self._memories[peer].data_ptr()):
            return diverged(self.purpose, peer)
        if not self.offer.is_open():
            return "an exchange on this process group was abandoned"
        if not self._offers[peer].is_open():
            return f"rank {peer} of the group has died, or has abandoned the exchange"
        return None
