"""Which ranks share a node."""

import functools
import hashlib
import os
import socket
from collections.abc import Hashable, Sequence
from pathlib import Path

from fp8comm import _text

RANKS_PER_NODE = "FP8COMM_RANKS_PER_NODE"
NODE = "FP8COMM_NODE"


class Topology:
    """A group's ranks by node. Nodes are numbered in the order of their lowest ranks."""

    def __init__(self, labels: Sequence[Hashable]) -> None:
        members: dict[Hashable, list[int]] = {}
        self._seats = []
        for rank, label in enumerate(labels):
            self._seats.append(len(members.setdefault(label, [])))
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
        return _digest(str(self._node_of)).hex() if self.has_two_levels else "flat"

    def neighbours(self, rank: int) -> tuple[int, ...]:
        return self.nodes[self._node_of[rank]]

    def deputy(self, rank: int, node: tuple[int, ...]) -> int:
        """The member of `node` that deals with `rank`. On its own node, that is `rank` itself."""
        return node[self._seats[rank] % len(node)]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Topology) and self._node_of == other._node_of

    def __hash__(self) -> int:
        return self._hash

    def __repr__(self) -> str:
        return f"Topology({'; '.join(map(_text.ranks, self.nodes))})"


@functools.lru_cache(maxsize=64)
def consecutive(size: int, ranks_per_node: int) -> Topology:
    return Topology([rank // ranks_per_node for rank in range(size)])


def check_ranks_per_node(value: object) -> None:
    if value is not None and (type(value) is not int or value < 1):
        raise ValueError(f"ranks_per_node must be a positive integer, but is {value!r}")


def ranks_per_node_override() -> int | None:
    text = os.environ.get(RANKS_PER_NODE)
    if not text:
        return None
    if not text.strip().isdecimal() or int(text) < 1:
        raise ValueError(f"{RANKS_PER_NODE} must be a positive integer, but is {text!r}")
    return int(text)


def node_id(global_rank: int) -> bytes:
    """Eight bytes that are equal on the ranks of one node."""
    override = ranks_per_node_override()
    return _digest(f"#{global_rank // override}" if override else os.environ.get(NODE) or _host())


@functools.lru_cache(maxsize=16)
def _digest(name: str) -> bytes:
    return hashlib.blake2b(os.fsencode(name), digest_size=8).digest()


@functools.cache
def _host() -> str:
    # Cloned machines may share a host name, but not a boot.
    boot = Path("/proc/sys/kernel/random/boot_id")
    return socket.gethostname() + (boot.read_text() if boot.exists() else "")
