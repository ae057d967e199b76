"""A tensor of which a receiver holds only some boxes, without a mesh that holds the rest."""

import collections
import dataclasses
from collections.abc import Iterable

import torch

from fp8comm.weight_sync.layout import Box, Shape


@dataclasses.dataclass(eq=False)
class PartialTensor:
    """A value for a receiver's dict. `shards` are contiguous, and may overlap in the whole."""

    shape: Shape
    dtype: torch.dtype
    shards: dict[Box, torch.Tensor]


def contains(outer: Box, inner: Box) -> bool:
    sides = zip(*outer, *inner, strict=True)
    return all(at <= start and start + length <= at + size for at, size, start, length in sides)


def joined(boxes: Iterable[Box]) -> list[Box]:
    """Fewer boxes with the same elements. Each given box lies within one of them."""
    found = list(dict.fromkeys(boxes))
    for dim in reversed(range(len(found[0].size) if found else 0)):
        found = _joined_along(found, dim)
    return [box for box in found if not any(box != x and contains(x, box) for x in found)]


def _joined_along(boxes: Iterable[Box], dim: int) -> list[Box]:
    """Join the boxes that touch along `dim` and are equal along the others."""
    lines = collections.defaultdict[Box, list[Box]](list)
    for box in sorted(boxes, key=lambda box: box.offset[dim]):
        line = lines[Box(_with(box.offset, dim, 0), _with(box.size, dim, 0))]
        if line and (gap := box.offset[dim] - line[-1].offset[dim]) <= line[-1].size[dim]:
            length = max(line[-1].size[dim], gap + box.size[dim])
            box = Box(line.pop().offset, _with(box.size, dim, length))
        line.append(box)
    return [box for line in lines.values() for box in line]


def _with(values: Shape, dim: int, value: int) -> Shape:
    return (*values[:dim], value, *values[dim + 1 :])
