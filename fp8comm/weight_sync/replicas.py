"""Shards that several ranks hold: which rank sends each, and whether they are really equal."""

import collections
import hashlib
import itertools
import math
import zlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from fp8comm.kernels import changes
from fp8comm.runtime import MismatchError
from fp8comm.weight_sync.layout import Box, Weight, planes_of
from fp8comm.weight_sync.model import ShardData

Fingerprint = tuple[str, str, int]
"""A shard's digest, its tensor's name, and a checksum of its values."""


class Claim(NamedTuple):
    """What a rank tells the others about one of its shards. The strings are short hashes."""

    name: str
    weight: str
    shard: str
    size: int
    family: int
    """Equal on ranks whose copies need no comparison, as DDP's replicas; see `model.families`."""


def claim(weight: Weight, box: Box, family: int) -> Claim:
    name, described, shard = map(_digest, (weight.names[0], weight, (weight, box)))
    return Claim(name, described, shard, math.prod(box.size), family)


class Replicas:
    """Who sends and who compares each shard. All ranks derive this alike from all claims."""

    def __init__(self, claims: Mapping[int, Iterable[Sequence[Any]]]) -> None:
        holders = collections.defaultdict[tuple[int, str], dict[int, int]](dict)
        described, self._covered = dict[str, tuple[str, int]](), collections.Counter[str]()
        for rank, listed in claims.items():
            for index, (name, weight, shard, size, family) in enumerate(listed):
                theirs, other = described.setdefault(name, (weight, rank))
                if theirs != weight:
                    raise MismatchError(
                        f"WeightSender needs the same shapes, dtypes and formats on all ranks, but "
                        f"tensor {index} of rank {rank} is different on rank {other}"
                    )
                self._covered[name] += 0 if holders[size, shard] else size
                holders[size, shard][rank] = family
        self.owners: dict[str, int] = {}
        """The rank that sends each shard. Replicas share the work."""
        self.witnesses: dict[str, set[int]] = {}
        """For a shard whose copies might differ, the ranks that compare it at each step."""
        loads = collections.Counter[int]()
        for (size, shard), families in sorted(holders.items(), reverse=True):
            self.owners[shard] = min(families, key=loads.__getitem__)
            loads[self.owners[shard]] += size
            if len(by_family := {family: rank for rank, family in families.items()}) > 1:
                self.witnesses[shard] = set(by_family.values())

    def check_covers(self, weight: Weight) -> None:
        """Raise unless the ranks' distinct shards add up to the whole weight."""
        held, whole = self._covered[_digest(weight.names[0])], math.prod(weight.shape)
        if held != whole:
            advice = (
                "shard it alike, or rename one"
                if held > whole
                else "put them all in group= of WeightSender"
            )
            raise ValueError(
                f"{weight.names[0]} has {whole} elements, but the ranks' different shards of it "
                f"have {held}; {advice}"
            )


def fingerprints(shards: Mapping[tuple[str, str], ShardData]) -> list[Fingerprint]:
    """A checksum of each shard's values. The keys are `Claim.shard` and the tensor's name."""
    planes = [planes_of(held) for held in shards.values()]
    of_planes = iter(changes.checksums(list(itertools.chain(*planes))))
    return [
        (*key, zlib.crc32(b"".join(next(of_planes).tobytes() for _ in own)))
        for key, own in zip(shards, planes, strict=True)
    ]


def check_equal(of_ranks: Mapping[int, Iterable[Fingerprint]]) -> None:
    seen: dict[str, tuple[int, int]] = {}
    for rank, listed in of_ranks.items():
        for shard, name, checksum in listed:
            theirs, other = seen.setdefault(shard, (checksum, rank))
            if theirs != checksum:
                raise MismatchError(
                    f"ranks {other} and {rank} both have {name}, but with different values, and "
                    "only one can be sent. Give pipeline stages and experts the names that they "
                    "have in the whole model, as the keys of a dict; make replicas equal"
                )


def _digest(value: Any) -> str:
    return hashlib.blake2b(repr(value).encode(), digest_size=8).hexdigest()
