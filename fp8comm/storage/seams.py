"""Joining and cutting storages along a dimension, without requantizing."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch

from fp8comm._torch_private import is_shape_only
from fp8comm.formats import Format, as_matrix
from fp8comm.storage import layout
from fp8comm.storage.classes import QuantizedTensorStorage, assemble, joined
from fp8comm.storage.layout import SeamError
from fp8comm.storage.quantizing import allocate, transposed_codes


def merge(shards: Sequence[QuantizedTensorStorage], dim: int) -> QuantizedTensorStorage:
    """Join a gather's shards into one new storage, whose `_dtype` promotes as in `torch.cat`.

    Raises `SeamError` unless that is exact. Comparing the tensor scales of `fp8` and NVFP4 shards
    waits for the device. All shards have the same copies.
    """
    shape = _merged_shape(shards, dim)
    dtype = functools.reduce(torch.promote_types, (shard._dtype for shard in shards))
    shards = [shard.to(dtype) for shard in shards]
    rows = shards[0]._rowwise() and _merge_rows([shard._rowwise() for shard in shards], dim)
    return joined(rows, shards[0].columnwise and _merge_columns(shards, shape, dim), shape)


def _merge_columns(
    shards: Sequence[QuantizedTensorStorage], shape: torch.Size, dim: int
) -> QuantizedTensorStorage:
    """Merge the shards' column-wise copies, as if the shards had been joined along `dim`."""
    filled = [shard for shard in shards if shard.shape.numel()]
    copies: list[Any] = [shard.columnwise for shard in filled]
    first, transposed, runs = shards[0], as_matrix(shape)[::-1], math.prod(shape[:dim])
    if not filled:
        return allocate(first.format, torch.Size(transposed), first._dtype, first.device)
    try:
        if dim == len(shape) - 1 or len(filled) == 1:
            return _merge_rows(copies, 0)
        if runs == 1:
            return _merge_rows(copies, 1)
        if first.format.transposes_codes:
            # The view below would move square tiles, so transpose back and merge row-wise.
            matrices = zip(map(transposed_codes, copies), filled, strict=True)
            rows = [matrix.view(shard.shape) for matrix, shard in matrices]
            return transposed_codes(_merge_rows(rows, dim))
        return _merge_rows([copy.view(shape[-1], runs, -1) for copy in copies], 2).view(transposed)
    except SeamError as error:
        raise SeamError(
            f"the column-wise copies of shards with lengths {[s.shape[dim] for s in shards]} along "
            f"dim {dim} do not merge, though each decodes by itself: {error}"
        ) from None


def _merge_rows(shards: Sequence[QuantizedTensorStorage], dim: int) -> QuantizedTensorStorage:
    fmt, dtype, shape = shards[0].format, shards[0]._dtype, _merged_shape(shards, dim)
    filled = [shard for shard in shards if shard.shape.numel()]
    if not filled:
        return allocate(fmt, shape, dtype, shards[0].device)
    if len(filled) == 1:
        return filled[0].clone()
    for seam in itertools.accumulate(shard.shape[dim] for shard in filled[:-1]):
        _check_seam(fmt, shape, dim, seam, "merge")
    _check_tensor_scales(shards)

    data_shape, scale_shape = layout.part_shapes(fmt, shape, dtype)
    data = torch.cat([_rows(shard.data, shard, dim) for shard in filled], dim=1)
    if _has_block_scales(fmt):
        scale_inv = torch.cat([_rows(shard.scale_inv, shard, dim) for shard in filled], dim=1)
    else:
        scale_inv = filled[0].scale_inv.clone()
    amax = None if filled[0].amax is None else filled[0].amax.clone()
    return assemble(fmt, shape, dtype, data.view(data_shape), scale_inv.view(scale_shape), amax)


def narrow(
    storage: QuantizedTensorStorage, dim: int, start: int, length: int
) -> QuantizedTensorStorage:
    """Cut out `start : start + length` along `dim`, sharing the parts that stay contiguous.

    The piece is row-wise only. Raises `SeamError` if either end falls inside a block.
    """
    fmt, dtype, whole = storage.format, storage._dtype, storage.shape
    shape = torch.Size((*whole[:dim], length, *whole[dim + 1 :]))
    if shape.numel() == 0:
        return allocate(fmt, shape, dtype, storage.device)
    for seam in (start, start + length):
        if 0 < seam < whole[dim]:
            _check_seam(fmt, whole, dim, seam, "cut")

    # The piece starts where the payload and scales of `0 : start` would end.
    before = (*whole[:dim], start, *whole[dim + 1 :])
    data_before, scales_before = layout.part_shapes(fmt, before, dtype)
    data_shape, scale_shape = layout.part_shapes(fmt, shape, dtype)
    data = _cut(_rows(storage.data, storage, dim), data_before, data_shape)
    scale_inv = storage.scale_inv
    if _has_block_scales(fmt) and length < whole[dim]:
        scale_inv = _cut(_rows(scale_inv, storage, dim), scales_before, scale_shape)
    return assemble(fmt, shape, dtype, data, scale_inv, storage.amax)


def _has_block_scales(fmt: Format) -> bool:
    return not fmt.is_exact and not fmt.has_single_scale


def _rows(part: torch.Tensor, storage: QuantizedTensorStorage, dim: int) -> torch.Tensor:
    """View the payload or scales as a matrix with a row for each index before `dim`."""
    if part is storage.scale_inv and dim == len(storage.shape) - 1:
        return part  # Several rows of a tile share one row of scales.
    return part.view(math.prod(storage.shape[:dim]), -1)


def _cut(rows: torch.Tensor, before: layout.Shape, shape: layout.Shape) -> torch.Tensor:
    start, length = math.prod(before) // len(rows), math.prod(shape) // len(rows)
    return rows.narrow(1, start, length).contiguous().view(shape)


def _check_seam(fmt: Format, shape: torch.Size, dim: int, seam: int, verb: str) -> None:
    """Raise unless index `seam` of `dim` lies between blocks, and therefore between bytes."""
    if not _has_block_scales(fmt):
        return
    if dim < len(shape) - 1:
        step = fmt.block_rows // math.gcd(fmt.block_rows, math.prod(shape[dim + 1 : -1]))
        # Tiles continue across the leading dimensions, so the end of `dim` must be aligned too.
        repeats = math.prod(shape[:dim]) > 1
        if repeats and seam % step == 0:
            seam = shape[dim]
    else:
        step = fmt.block_cols
    if step and seam % step == 0:
        return
    way_out = f"use pieces that are multiples of {step}" if step else "use another dimension"
    raise SeamError(
        f"cannot {verb} {fmt} of shape {tuple(shape)} along dim {dim}: the seam at {seam} falls "
        f"inside a block ({layout.describe_block(fmt)}); {way_out}, or dequantize"
    )


def _check_tensor_scales(shards: Sequence[QuantizedTensorStorage]) -> None:
    fmt = shards[0].format
    if not fmt.needs_amax or is_shape_only(shards[0].data):
        return
    scales = {
        index: shard.scale_inv.view(1) if shard.amax is None else shard.amax
        for index, shard in enumerate(shards)
        if shard.shape.numel()
    }
    (first, wanted), *others = zip(scales, torch.cat(list(scales.values())).tolist(), strict=True)
    for index, found in others:
        if found != wanted:
            name = "amax" if fmt.stores_amax else "scale"
            raise SeamError(
                f"cannot merge {fmt} shards whose tensor scales differ: shard {first} has {name} "
                f"{wanted:.9g} and shard {index} has {found:.9g}; gather with shared_scale=True, "
                "or dequantize"
            )


def _merged_shape(shards: Sequence[QuantizedTensorStorage], dim: int) -> torch.Size:
    first = shards[0].shape
    return torch.Size((*first[:dim], sum(shard.shape[dim] for shard in shards), *first[dim + 1 :]))
