"""Which ranks share a node."""

import functools
import hashlib
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from fp8comm import _text
from fp8comm.formats import Format
from fp8comm.transport import ROOM_BYTES, Members


class Topology:
    """A group's ranks by node. Nodes are numbered in the order of their lowest ranks."""

    def __init__(self, labels: Sequence[Hashable]) -> None:
        members: dict[Hashable, list[int]] = {}
        self._local_ranks = []
        for rank, label in enumerate(labels):
            self._local_ranks.append(len(members.setdefault(label, [])))
            members[label].append(rank)
        numbers = {label: node for node, label in enumerate(members)}
        self.size = len(labels)
        self.nodes = tuple(map(tuple, members.values()))
        self._node_of = tuple(numbers[label] for label in labels)
        self._hash = hash(self._node_of)

    @property
    def has_two_levels(self) -> bool:
        return 1 < len(self.nodes) < self.size

    @functools.cached_property
    def fingerprint(self) -> str:
        """Equal for topologies that divide a sum's work alike."""
        digest = hashlib.blake2b(str(self._node_of).encode(), digest_size=8)
        return digest.hexdigest() if self.has_two_levels else "flat"

    def neighbours(self, rank: int) -> tuple[int, ...]:
        return self.nodes[self._node_of[rank]]

    def refines(self, other: "Topology") -> bool:
        """Whether each of its nodes lies within one of `other`'s."""
        return len(set(zip(self._node_of, other._node_of, strict=True))) == len(self.nodes)

    def counterpart(self, rank: int, node: tuple[int, ...]) -> int:
        """The member of `node` that sends and receives for `rank`: on its own node, itself."""
        return node[self._local_ranks[rank] % len(node)]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Topology) and self._node_of == other._node_of

    def __hash__(self) -> int:
        return self._hash

    def __repr__(self) -> str:
        return f"Topology({'; '.join(map(_text.ranks, self.nodes))})"


@functools.lru_cache(maxsize=64)
def consecutive(size: int, ranks_per_node: int) -> Topology:
    return Topology([rank // ranks_per_node for rank in range(size)])


class Network(NamedTuple):
    """All that one rank's side of an exchange depends on, besides the messages."""

    rank: int
    topology: Topology
    chunk_bytes: int = 0
    has_collectives: bool = True
    """This and `chunk_bytes` are the `Transport` attributes of the same names."""
    within_nodes: Format | None = None
    """The lossy format of a sum's first hop, if the topology has two levels."""

    @property
    def size(self) -> int:
        return self.topology.size

    @property
    def node(self) -> tuple[int, ...]:
        return self.topology.neighbours(self.rank)

    @property
    def is_one_node(self) -> bool:
        return len(self.topology.nodes) == 1

    @property
    def counterparts(self) -> tuple[int, ...] | None:
        """The ranks at this one's place in each node. Nodes of unequal sizes have no such set."""
        nodes = self.topology.nodes
        if len(set(map(len, nodes))) > 1:
            return None
        return tuple(sorted(self.topology.counterpart(self.rank, node) for node in nodes))

    def subgroup(self, ranks: tuple[int, ...] | None) -> Members | None:
        """The communicator for sends among these ranks; None where the group's own serves."""
        if ranks is None or (len(ranks) == self.size and not self.is_one_node):
            return None
        return Members(ranks, is_node=ranks == self.node)

    @property
    def room(self) -> int:
        """The bytes for a stamp before each message of an all-gather or an all-to-all."""
        return ROOM_BYTES if self.has_collectives and self.size > 1 else 0

    @property
    def peers(self) -> list[int]:
        return [peer for peer in range(self.size) if peer != self.rank]
