"""Where a weight's bytes lie.

A *box* is a rectangular region of a tensor, such as one rank's shard. A weight travels as plain
tensors, its *planes*: itself, or if it is quantized its codes, scales and amax. Planes are compared
in *words*: elements, or four bytes of wider ones.
"""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from fp8comm import _torch_private, storage
from fp8comm.formats import Format, as_matrix, ceil_div
from fp8comm.kernels import changes
from fp8comm.storage import QuantizedTensorStorage, SeamError

Shape = tuple[int, ...]


class Box(NamedTuple):
    """A rectangular region of a tensor."""

    offset: Shape
    size: Shape

    @staticmethod
    def whole(shape: Sequence[int]) -> "Box":
        return Box((0,) * len(shape), tuple(shape))

    def of(self, x: torch.Tensor) -> torch.Tensor:
        if self.size == x.shape:
            return x
        return x[tuple(slice(at, at + size) for at, size in zip(*self, strict=True))]


@functools.lru_cache(maxsize=4096)
def local_boxes(
    shape: Shape, mesh_shape: Shape, coordinate: Shape, placements: tuple[Any, ...]
) -> tuple[Shape, list[tuple[Box, Box]]]:
    """A DTensor's local shape, and its boxes: each in the whole tensor, and in the local one."""
    cuts: list[list[tuple[int, int, int]]] = [[] for _ in shape]
    for placement, ranks, rank in zip(placements, mesh_shape, coordinate, strict=True):
        if hasattr(placement, "dim"):
            cuts[placement.dim].append((_torch_private.split_factor(placement), ranks, rank))
        elif not placement.is_replicate():
            raise ValueError(f"it is {placement}, and no rank holds its values; redistribute it")
    held = [_held_indices(size, dim_cuts) for size, dim_cuts in zip(shape, cuts, strict=True)]
    placed = [
        zip(runs, itertools.accumulate(map(len, runs), initial=0), strict=False) for runs in held
    ]
    boxes = []
    for sides in itertools.product(*placed):
        size = tuple(len(run) for run, _ in sides)
        in_whole, in_local = tuple(run.start for run, _ in sides), tuple(at for _, at in sides)
        boxes.append((Box(in_whole, size), Box(in_local, size)))
    return tuple(sum(map(len, runs)) for runs in held), boxes


def _held_indices(size: int, cuts: Sequence[tuple[int, int, int]]) -> list[range]:
    """This rank's indices along one dimension. A cut is (split factor, ranks, this rank)."""
    if not cuts:
        return [range(size)]
    (parts, ranks, rank), *later = cuts
    if later and parts == math.prod(cut[1] for cut in later):
        # FSDP over tensor parallelism: it shards what the later dimensions of the mesh have left.
        return _chunk(_held_indices(size, later), ranks, rank)
    runs = [range(size)]
    for parts, ranks, rank in cuts:
        shares = (_chunk(_chunk(runs, parts, part), ranks, rank) for part in range(parts))
        runs = list(itertools.chain(*shares))
    return runs


def _chunk(runs: Sequence[range], chunks: int, index: int) -> list[range]:
    """Chunk `index` of the concatenated ranges, as `torch.chunk` would cut them."""
    size = ceil_div(sum(map(len, runs)), chunks)
    starts = itertools.accumulate(map(len, runs), initial=-index * size)
    kept = (run[max(-at, 0) : max(size - at, 0)] for run, at in zip(runs, starts, strict=False))
    return [run for run in kept if run]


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

    @property
    def shares_tiles(self) -> bool:
        """Whether its shards may end inside a block, as `tiles` explains."""
        return self.format.is_fp8 and self.format.block_rows > 1

    def parts(self, shard: Box) -> "list[WeightPart]":
        """The shard's box in each plane, as parts whose `start` and `length` are yet to be set."""
        boxes = enumerate(self._boxes(shard))
        return [WeightPart(self, plane, box, 0, 0) for plane, box in boxes if box is not None]

    def _boxes(self, shard: Box) -> list[Box | None]:
        """Where a shard lies in each plane. A tensor-wide scale goes with the first shard."""
        fmt, wholes = self.format, [Box.whole(plane.shape) for plane in self.planes]
        if fmt.is_exact or shard.size == self.shape:
            return [shard if fmt.is_exact else whole for whole in wholes]
        shared: list[Box | None] = [None if any(shard.offset) else whole for whole in wholes]
        (*offset, col), (*size, cols) = shard
        first, across = (fmt.row_bytes(count, self.dtype) for count in (col, cols))
        data = Box((*offset, first), (*size, across))
        if fmt.has_single_scale:
            return [data, *shared[1:]]
        first, across = self._blocks(col, cols, self.shape[-1], fmt.block_cols, shard)
        if fmt.block_rows > 1:
            step = fmt.block_rows if tuple(size[1:]) == self.shape[1:-1] else 0
            row = offset[0] * math.prod(self.shape[1:-1]) if offset else 0
            top, down = self._blocks(row, math.prod(size), as_matrix(self.shape)[0], step, shard)
            offset, size = [top], [down]
        scales = Box((*offset, first), (*size, across))
        return [data, None if 0 in scales.size else scales, *shared[2:]]

    def _blocks(
        self, start: int, length: int, total: int, step: int, shard: Box
    ) -> tuple[int, int]:
        """The first block that starts in a range, and how many do. A `step` of 0 is `total`."""
        may_cut, step = self.shares_tiles and step, step or total
        if not may_cut and (start % step or (length % step and start + length < total)):
            raise SeamError(
                f"a shard of {self.names[0]}, {shard.size} at {shard.offset} of {self.shape}, ends "
                f"inside a block of {self.format} ({storage.describe_block(self.format)}); choose "
                "another format for it with weight_overrides"
            )
        return ceil_div(start, step), ceil_div(start + length, step) - ceil_div(start, step)


class WeightPart(NamedTuple):
    """Some consecutive words of a box, in one of a weight's planes."""

    weight: Weight
    plane: int
    box: Box
    start: int
    length: int

    @property
    def dtype(self) -> torch.dtype:
        return self.weight.planes[self.plane].dtype

    @property
    def width(self) -> int:
        return changes.word_bytes(self.dtype)

    @property
    def box_words(self) -> int:
        return math.prod(self.box.size) * self.dtype.itemsize // self.width


def planes_of(held: torch.Tensor | QuantizedTensorStorage) -> list[torch.Tensor]:
    """The planes of a tensor or a storage, as views of its memory."""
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
