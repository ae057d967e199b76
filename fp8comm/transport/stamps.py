"""Stamps: hashes that travel with a transfer, and show whether its two ends run one exchange.

The stamp that travels is that of the transfer's layout, XORed with that of the call's `Purpose`.
"""

import hashlib
from collections.abc import Sequence
from typing import NamedTuple

import torch

STAMP_BYTES = 8
ROOM_BYTES = 128
"""What a collective's buffer keeps free for a stamp. Messages stay aligned for a GPU's loads."""
MARK = 0xFF
"""The first byte of every stamp on the wire. No descriptor frame starts with it."""

_ADVICE = "all ranks must make the same calls in the same order, with sizes that match"


def stamp_of(*facts: object) -> int:
    """A 63-bit hash of `repr(facts)`, which is the same in every process."""
    digest = hashlib.blake2b(repr(facts).encode(), digest_size=STAMP_BYTES).digest()
    return int.from_bytes(digest, "little") >> 1


class Purpose(NamedTuple):
    """Tells apart calls whose transfers have the same layout, such as those of two equal layers."""

    name: str
    """For error messages."""
    stamp: int


UNNAMED = Purpose("a collective", 0)


def diverged(purpose: Purpose, peer: int | None = None) -> str:
    """The message for a rank that finds that `peer`, or some peer, runs another exchange."""
    other = "another rank" if peer is None else f"rank {peer}"
    return (
        f"the ranks have diverged: this one is in {purpose.name}, and {other} of the group in "
        f"another exchange; {_ADVICE}"
    )


def write(places: Sequence[torch.Tensor], stamps: Sequence[int]) -> None:
    """Fill each int64 tensor with its stamp. Nothing is uploaded, so a CUDA graph can hold it."""
    if len(places) == 1:
        places[0].fill_(stamps[0])
    elif places:
        torch._foreach_zero_(list(places))
        torch._foreach_add_(list(places), list(stamps))


def require(places: Sequence[torch.Tensor], stamps: Sequence[int], purpose: Purpose) -> None:
    """Fail unless each int64 tensor holds only its stamp.

    On a GPU the host does not wait: a kernel makes the check, and ends the CUDA context.
    """
    if len(places) == 1:
        matches = places[0] == stamps[0]
    elif places:
        matches = torch.cat(torch._foreach_sub(list(places), list(stamps))) == 0
    else:
        return
    # A kernel's message holds at most 255 bytes.
    message = diverged(purpose if len(purpose.name.encode()) < 80 else UNNAMED)
    torch._assert_async(matches if matches.numel() == 1 else matches.all(), message)
