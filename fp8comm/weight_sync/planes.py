"""A weight travels as plain tensors, its planes: itself, or the parts of its storage."""

import functools
import math
from typing import NamedTuple

import torch

from fp8comm import storage
from fp8comm.formats import Format, as_matrix, ceil_div
from fp8comm.storage import QuantizedTensorStorage, SeamError
from fp8comm.weight_sync.boxes import Box, Shape


class Plane(NamedTuple):
    dtype: torch.dtype
    shape: Shape


class Weight(NamedTuple):
    """A whole tensor as the receiver gets it."""

    names: tuple[str, ...]
    format: Format
    dtype: torch.dtype
    shape: Shape

    @property
    def planes(self) -> tuple[Plane, ...]:
        return _planes(self.format, self.dtype, self.shape)

    def boxes(self, shard: Box) -> list[Box | None]:
        """Where a shard lies in each plane. A tensor-wide scale goes with the first shard."""
        fmt, wholes = self.format, [Box.whole(each.shape) for each in self.planes]
        if fmt.is_exact or shard.size == self.shape:
            return [shard if fmt.is_exact else each for each in wholes]
        shared: list[Box | None] = [None if any(shard.offset) else each for each in wholes]
        (*offset, col), (*size, cols) = shard
        first, across = (fmt.row_bytes(each, self.dtype) for each in (col, cols))
        data = Box((*offset, first), (*size, across))
        if fmt.has_single_scale:
            return [data, *shared[1:]]
        first, across = self._blocks(col, cols, self.shape[-1], fmt.block_cols, shard)
        if fmt.block_rows > 1:
            inner = math.prod(self.shape[1:-1])
            step = fmt.block_rows if tuple(size[1:]) == self.shape[1:-1] else 0
            rows = math.prod(offset[:1]) * inner * bool(offset), math.prod(size)
            offset, size = (
                [at] for at in self._blocks(*rows, as_matrix(self.shape)[0], step, shard)
            )
        return [data, Box((*offset, first), (*size, across)), *shared[2:]]

    def _blocks(
        self, start: int, length: int, total: int, step: int, shard: Box
    ) -> tuple[int, int]:
        """Which blocks of `step` a range covers. 0 stands for one block of all."""
        step = step or total
        if start % step or (length % step and start + length < total):
            raise SeamError(
                f"a shard of {self.names[0]}, {shard.size} at {shard.offset} of {self.shape}, ends "
                f"inside a block of {self.format} ({storage.describe_block(self.format)}); choose "
                "another format for it with weight_overrides"
            )
        return start // step, ceil_div(length, step)


def planes_of(held: torch.Tensor | QuantizedTensorStorage) -> list[torch.Tensor]:
    """They share its memory."""
    if isinstance(held, torch.Tensor):
        return [held]
    planes = _planes(held.format, held._dtype, tuple(held.shape))
    return [part.view(plane.shape) for part, plane in zip(held._parts(), planes, strict=False)]


@functools.lru_cache(maxsize=4096)
def _planes(fmt: Format, dtype: torch.dtype, shape: Shape) -> tuple[Plane, ...]:
    data, scales = storage.part_shapes(fmt, shape, dtype)
    if fmt.is_exact:
        return (Plane(dtype, shape),)
    if fmt.block_rows == 1 and 0 not in shape:
        scales = (*shape[:-1], scales[1])
    amax = [Plane(torch.float32, (1,))] if fmt.stores_amax else []
    return (Plane(torch.uint8, data), Plane(fmt.scale_dtype, scales), *amax)
