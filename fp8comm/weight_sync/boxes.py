"""Which part of a whole tensor a rank holds."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from fp8comm import _torch_private
from fp8comm.formats import ceil_div

Shape = tuple[int, ...]


class Box(NamedTuple):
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
    runs = [_held(size, each) for size, each in zip(shape, cuts, strict=True)]
    placed = [
        zip(each, itertools.accumulate(map(len, each), initial=0), strict=False) for each in runs
    ]
    boxes = []
    for sides in itertools.product(*placed):
        size = tuple(len(run) for run, _ in sides)
        offsets = tuple(run.start for run, _ in sides), tuple(at for _, at in sides)
        boxes.append((Box(offsets[0], size), Box(offsets[1], size)))
    return tuple(sum(map(len, each)) for each in runs), boxes


def _held(size: int, cuts: Sequence[tuple[int, int, int]]) -> list[range]:
    """The indices that are left of one dimension after each cut, of parts, ranks and rank."""
    if not cuts:
        return [range(size)]
    (parts, ranks, rank), *later = cuts
    if later and parts == math.prod(each[1] for each in later):
        # FSDP over tensor parallelism: it shards what the later dimensions of the mesh have left.
        return _chunk(_held(size, later), ranks, rank)
    runs = [range(size)]
    for parts, ranks, rank in cuts:
        shares = (_chunk(_chunk(runs, parts, part), ranks, rank) for part in range(parts))
        runs = list(itertools.chain(*shares))
    return runs


def _chunk(runs: Sequence[range], chunks: int, index: int) -> list[range]:
    """As `torch.chunk` cuts their concatenation."""
    each = ceil_div(sum(map(len, runs)), chunks)
    starts = itertools.accumulate(map(len, runs), initial=-index * each)
    kept = (run[max(-at, 0) : max(each - at, 0)] for run, at in zip(runs, starts, strict=False))
    return [run for run in kept if run]
