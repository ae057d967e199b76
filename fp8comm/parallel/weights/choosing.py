"""Decides how each tensor travels, and which rank sends each of its shards."""

import collections
import hashlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch

from fp8comm.formats import DTYPES, Format, FormatLike, get_format
from fp8comm.parallel import selection
from fp8comm.parallel.weights.description import check_weight
from fp8comm.parallel.weights.model import Local
from fp8comm.parallel.weights.planes import Weight
from fp8comm.runtime import MismatchError
from fp8comm.storage import QuantizedTensorStorage

DTypes = torch.dtype | Callable[[str], torch.dtype | None] | None

_FLOATS = (*DTYPES, torch.float64)


def weights(
    tensors: Sequence[Local], dtype: DTypes, fmt: FormatLike, overrides: selection.Overrides | None
) -> list[Weight]:
    exact = get_format("exact")
    if get_format(fmt).is_exact and get_format(fmt) != exact:
        raise ValueError(f"exact weights keep all their bits, so fmt cannot be {fmt}")
    named = [selection.Named(each.names, each.value, ()) for each in tensors]
    formats = selection.select(named, "weights", fmt, overrides).values()
    chosen = []
    for local, wanted in zip(tensors, formats, strict=True):
        is_float = local.dtype in _FLOATS
        if wanted.is_exact or not is_float or 0 in local.shape:
            wanted = exact
        cast = _dtype_of(local.names[0], dtype) if is_float else None
        chosen.append(
            Weight(local.names, _stored(local) or wanted, cast or local.dtype, local.shape)
        )
        check_weight(chosen[-1])
    return chosen


def digest(value: Any) -> str:
    return hashlib.blake2b(repr(value).encode(), digest_size=8).hexdigest()


def owners(held: Mapping[int, Iterable[tuple[str, str, str, int]]]) -> dict[str, int]:
    """The rank that sends each shard; replicas share the work.

    For each shard a rank lists digests of its name, its weight and itself, and its size.
    """
    holders, described = collections.defaultdict(list), dict[str, tuple[str, int]]()
    for rank, shards in held.items():
        for index, (name, weight, shard, size) in enumerate(shards):
            theirs, other = described.setdefault(name, (weight, rank))
            if theirs != weight:
                raise MismatchError(
                    f"WeightSender needs the same shapes, dtypes and formats on all ranks, but "
                    f"tensor {index} of rank {rank} is different on rank {other}"
                )
            holders[size, shard].append(rank)
    loads, chosen = collections.Counter[int](), {}
    for (size, shard), ranks in sorted(holders.items(), reverse=True):
        chosen[shard] = min(ranks, key=loads.__getitem__)
        loads[chosen[shard]] += size
    return chosen


def _stored(local: Local) -> Format | None:
    held = local.shards.values()
    return next((each.format for each in held if isinstance(each, QuantizedTensorStorage)), None)


def _dtype_of(name: str, dtype: DTypes) -> torch.dtype | None:
    chosen = dtype(name) if callable(dtype) else dtype
    if chosen is not None and chosen not in _FLOATS:
        raise TypeError(
            f"dtype is bfloat16, float16, float32, float64 or None, but got {chosen!r} for {name}"
        )
    return chosen
