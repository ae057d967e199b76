"""A transfer, which is plain data, and what a transport must do with one."""

import dataclasses
import enum
import weakref
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from fp8comm import kernels
from fp8comm.transport.journal import Journal
from fp8comm.transport.stamps import UNNAMED, Purpose


class Span(NamedTuple):
    """Adjacent bytes of the buffer that go to, or come from, one group rank."""

    peer: int
    offset: int
    nbytes: int


class Pattern(enum.Enum):
    """The collective that all ranks' spans form, for a transport that has a call for it."""

    ALL_GATHER = enum.auto()
    """One slot for each rank, all of one size and in rank order."""
    ALL_TO_ALL = enum.auto()
    """The spans of each direction lie back to back, in rank order."""
    SPARSE = enum.auto()
    """Like `ALL_TO_ALL`, but each rank has few peers, and the others should not be connected."""
    BROADCAST = enum.auto()
    PAIRS = enum.auto()
    """Sends and receives that must progress together. Other ranks take no part."""
    ONE_WAY = enum.auto()
    """One rank sends to another. Other ranks take no part."""


class Tag(enum.IntEnum):
    """Transfers with different tags never meet, nor do they meet the user's own receives."""

    EXCHANGE = 0x7F8C0000
    RELAY = 0x7F8C0001
    SEND = 0x7F8C0002
    RING = 0x7F8C0003
    SEND_RECV = 0x7F8C0004
    NEVER_SENT = 0x7F8C00FF


class Members(NamedTuple):
    """Ranks of the group, in ascending order, that have a communicator to themselves."""

    ranks: tuple[int, ...]
    is_node: bool


@dataclasses.dataclass(frozen=True, eq=False)
class Transfer:
    """The spans that this rank sends and receives, chunk by chunk. Both have every chunk."""

    pattern: Pattern
    sends: Sequence[Sequence[Span]]
    receives: Sequence[Sequence[Span]]
    tag: Tag = Tag.EXCHANGE
    remote_offsets: Mapping[int, int] | None = None
    """By source, what to add to a received span's offset to find it in that source's buffer.

    A source that is left out has 0. It is None on all ranks if peer memory cannot be used.
    """
    stamp: int | None = None
    """A hash of the layout, equal on all ranks. None sends the bytes bare."""
    sent_stamps: Mapping[int, int] = dataclasses.field(default_factory=dict)
    received_stamps: Mapping[int, int] = dataclasses.field(default_factory=dict)
    """By peer, a hash of what only that pair of ranks knows of the layout."""
    rooms: tuple[int, int] | None = None
    """The offsets of all sent and all received bytes, if each message has room for a stamp."""
    members: Members | None = None
    """The ranks that take part, if a transport with collectives should give them a subgroup."""
    round: int | None = None
    """Its round, in a sum that has several. Round n + 1 is sent before round n is waited for."""
    prepared: dict[str, Any] = dataclasses.field(default_factory=dict, repr=False)
    """Each transport's cache of what it derives from the spans."""


class Transport:
    """Moves bytes for one rank of a group, on one device."""

    chunk_bytes = 0
    """Larger messages are cut, so that packing, transfer and decoding overlap. 0 for never."""
    has_collectives = False
    """Whether it has native all-gather and broadcast calls, and takes each transfer whole."""
    journal: Journal | None = None
    """Records each transfer's stamp for the peers, once the ranks share host memory."""

    def __init__(self, group: dist.ProcessGroup, device: torch.device) -> None:
        self._group = weakref.ref(group)  # Destroying a group must free it.
        self.device = device

    @property
    def group(self) -> dist.ProcessGroup:
        group = self._group()
        if group is None:
            raise RuntimeError("the process group has been destroyed")
        return group

    def allocate(self, nbytes: int) -> torch.Tensor:
        """A buffer that the caller may keep."""
        return kernels.empty([nbytes], torch.uint8, self.device)

    def scratch(self, nbytes: int) -> torch.Tensor:
        """A buffer that is valid until the next one is asked for."""
        return self.allocate(nbytes)

    def free_scratch(self) -> None:
        """Give back any memory that `scratch` keeps."""

    def post(self, transfer: Transfer, buffer: torch.Tensor, purpose: Purpose = UNNAMED) -> Any:
        """Get ready to receive. Pass the result to `send` and `wait`, for every chunk in order.

        One of those fails if a peer's transfer has another stamp or purpose.
        """
        if self.journal:
            self.journal.ring.note((transfer.stamp or 0) ^ purpose.stamp)
        return transfer, buffer, purpose

    def send(self, posted: Any, chunk: int) -> None:
        raise NotImplementedError

    def wait(self, posted: Any, chunk: int) -> None:
        """Wait for a chunk to arrive; after the last one, also for all sends to finish."""

    def disconnect(self) -> None:
        """Make every wait on this group fail at once, here and on the peers, where that can be."""
