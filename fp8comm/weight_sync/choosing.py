"""Decides the dtype and the format in which each tensor travels."""

import math
from collections.abc import Callable, Sequence
from typing import Literal

import torch

from fp8comm.formats import DTYPES, Format, FormatLike, get_format
from fp8comm.parallel import selection
from fp8comm.storage import QuantizedTensorStorage
from fp8comm.weight_sync.description import check_weight
from fp8comm.weight_sync.model import Local
from fp8comm.weight_sync.planes import Weight
from fp8comm.weight_sync.roles import Roles

DType = torch.dtype | Literal["auto"] | None
DTypes = DType | Callable[[str], DType]

_WIDE = (torch.float32, torch.float64)
_FLOATS = (*DTYPES, torch.float64)


def census(tensors: Sequence[Local], roles: Roles) -> tuple[int, int]:
    """How many elements are in ordinary float32 matrices, and how many are narrower floats."""
    wide = narrow = 0
    for local in tensors:
        if _stored(local) or (local.dtype.is_floating_point and local.dtype not in _WIDE):
            narrow += math.prod(local.shape)
        elif local.dtype in _WIDE and not (local.is_vector or local.names[0] in roles.unquantized):
            wide += math.prod(local.shape)
    return wide, narrow


def is_master_copy(of_all_ranks: Sequence[tuple[int, int]]) -> bool:
    """Whether float32 is the model's rule. Where it is the exception, it is there on purpose."""
    wide, narrow = map(sum, zip(*of_all_ranks, strict=True))
    return wide > narrow or not narrow


def weights(
    tensors: Sequence[Local],
    roles: Roles,
    is_master: bool,
    dtype: DTypes,
    fmt: FormatLike,
    overrides: selection.Overrides | None,
) -> list[Weight]:
    exact = get_format("exact")
    if get_format(fmt).is_exact and get_format(fmt) != exact:
        raise ValueError(f"exact weights keep all their bits, so fmt cannot be {fmt}")
    spared, dtypes = set(roles.unquantized), []
    for local in tensors:
        name = local.names[0]
        cast = _dtype_of(name, dtype) if local.dtype in _FLOATS else None
        if cast == "auto":
            is_wide = local.dtype in _WIDE
            cast = torch.bfloat16 if is_wide and is_master and name not in roles.delicate else None
            if is_wide and cast is None:
                spared.add(name)
        dtypes.append(cast or local.dtype)
    named = [selection.Named(local.names, local.value, ()) for local in tensors]
    formats = selection.select(named, "weights", fmt, overrides, frozenset(spared)).values()
    chosen = []
    for local, wanted, sent_dtype in zip(tensors, formats, dtypes, strict=True):
        if wanted.is_exact or local.dtype not in _FLOATS or 0 in local.shape:
            wanted = exact
        chosen.append(Weight(local.names, _stored(local) or wanted, sent_dtype, local.shape))
        check_weight(chosen[-1])
    return chosen


def _stored(local: Local) -> Format | None:
    shards = local.shards.values()
    return next((held.format for held in shards if isinstance(held, QuantizedTensorStorage)), None)


def _dtype_of(name: str, dtype: DTypes) -> DType:
    chosen = dtype(name) if callable(dtype) else dtype
    if chosen not in (*_FLOATS, "auto", None):
        raise TypeError(
            f"dtype is bfloat16, float16, float32, float64, 'auto' or None, but got {chosen!r} for "
            f"{name}"
        )
    return chosen
