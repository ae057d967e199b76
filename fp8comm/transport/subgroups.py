"""Communicators for some of a group's ranks, which those ranks build by themselves.

On a communicator that spans nodes, NCCL gives a node's ranks a few channels to share. On one within
a node it takes all channels for each peer, with buffers outside torch's allocator. A communicator
of our own has neither fault, since it can bound its channels.
"""

import weakref
from collections.abc import Collection, Hashable, Sequence

import torch
import torch.distributed as dist

from fp8comm import _streams, _torch_private
from fp8comm._torch_private import subgroups as torch_subgroups
from fp8comm.transport.base import Members
from fp8comm.transport.gloo import GlooTransport
from fp8comm.transport.stamps import stamp_of

# Each CTA is a channel. docs/collectives.md has the memory that they take, and why so many.
NODE_CTAS = 16
NETWORK_CTAS = 8


class Subgroups:
    """The subgroups of one group. They are destroyed with it."""

    def __init__(self, group: dist.ProcessGroup, global_ranks: Sequence[int]) -> None:
        self._group, self._global_ranks = weakref.ref(group), global_ranks
        self._made: dict[tuple[torch.device, tuple[int, ...]], dist.ProcessGroup | None] = {}

    def get(self, members: Members, device: torch.device) -> dist.ProcessGroup | None:
        """Their subgroup, or None for a backend that we cannot build. All of them must call it."""
        key = device, members.ranks
        if key not in self._made:
            if _streams.is_capturing(device):
                raise RuntimeError(
                    "ranks cannot connect while a CUDA graph is captured; make the same call once "
                    "before capturing"
                )
            with _torch_private.real_tensors():
                self._made[key] = self._connect(members, device)
        return self._made[key]

    def disconnect(self) -> None:
        """Make every wait on a subgroup fail at once, where its backend can."""
        for (device, _), made in self._made.items():
            if made and _torch_private.group_members(made)[1] == {"cpu": "gloo"}:
                GlooTransport(made, device, times_out=True).disconnect()

    def keys(self) -> set[Hashable]:
        return set(self._made)

    def close(self, kept: Collection[Hashable] = ()) -> None:
        """Destroy all but those with the keys `kept`. A later transfer would connect again."""
        for key in [key for key in self._made if key not in kept]:
            if subgroup := self._made.pop(key):
                torch_subgroups.destroy(subgroup)

    def _connect(self, members: Members, device: torch.device) -> dist.ProcessGroup | None:
        group, (ranks, is_node) = self._group(), members
        assert group is not None
        name = f"fp8comm-{device.type}-{stamp_of(ranks):x}"
        everyone = [self._global_ranks[rank] for rank in ranks]
        ctas = NODE_CTAS if is_node else NETWORK_CTAS
        made = torch_subgroups.create(
            group, device, name, ranks.index(group.rank()), everyone, ctas
        )
        if made:
            if not any(self._made.values()):
                _torch_private.when_destroyed(group, self.close)
            # NCCL connects two ranks, and allocates their buffers, at their first message.
            splits = [16] * len(ranks)
            sent = torch.zeros(sum(splits), dtype=torch.uint8, device=device)
            dist.all_to_all_single(torch.empty_like(sent), sent, splits, splits, group=made)
        return made
