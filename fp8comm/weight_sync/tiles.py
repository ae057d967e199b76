"""FP8 as inference engines take it: tiles that several ranks share, and scales under own names.

A tile that a shard ends in is *cut*. Its holders agree on its amax, so each finds the codes that
quantizing the whole tensor would give. The shard with a tile's first element sends its scale.
"""

import itertools
import math
from collections.abc import Iterable, Sequence

import torch
from torch.nn import functional

from fp8comm import storage
from fp8comm.formats import as_matrix, ceil_div, get_format
from fp8comm.weight_sync.layout import Box, Weight, WeightPart, planes_of

_CODES = {"e4m3": torch.float8_e4m3fn, "e5m2": torch.float8_e5m2}


class Tiling:
    """How a shard lies among its weight's blocks.

    A format takes a weight as one tall matrix. With `by_matrix`, as in checkpoints, each of a stack
    of experts' matrices starts its own tiles.
    """

    def __init__(self, weight: Weight, box: Box, by_matrix: bool) -> None:
        self._format, shape = weight.format, weight.shape
        if not by_matrix:
            row = box.offset[0] * math.prod(shape[1:-1]) if len(shape) > 1 else 0
            shape, box = as_matrix(shape), Box((row, *box.offset[-1:]), as_matrix(box.size))
        self._box, fmt = box, self._format
        self._steps = (*(1 for _ in shape[2:]), fmt.block_rows, fmt.block_cols or shape[-1])
        self.grid = tuple(map(ceil_div, shape, self._steps))
        """The shape of the weight's scales."""
        ends = [at + size for at, size in zip(*box, strict=True)]
        self.is_cut = any(
            at % step or (end % step and end < whole)
            for at, end, whole, step in zip(box.offset, ends, shape, self._steps, strict=True)
        )
        last = list(map(ceil_div, ends, self._steps))
        self._touched = _between(map(int.__floordiv__, box.offset, self._steps), last)
        self.owned = _between(map(ceil_div, box.offset, self._steps), last)

    def measure(self, x: torch.Tensor, amaxes: torch.Tensor) -> None:
        """Raise `amaxes`, of shape `grid`, to the shard's own in the tiles along its edges."""
        x, amaxes = x.reshape(self._box.size), self._touched.of(amaxes)
        for dim, end in itertools.product((-2, -1), (0, -1)):
            before, after = self._margins(dim)
            if (before, after)[end]:
                length = min(self._steps[dim] - (before, after)[end], x.shape[dim])
                start = (x.shape[dim] - length) * -end
                across = -3 - dim  # The other side of the matrix.
                line = x.narrow(dim, start, length).abs().nan_to_num_(0, 0).amax(dim)
                line = functional.pad(line, self._margins(across))
                found = line.unflatten(-1, (-1, self._steps[across])).amax(-1)
                amaxes.select(dim, end).clamp_(min=found.float())

    def quantize(self, x: torch.Tensor, amaxes: torch.Tensor | None) -> list[torch.Tensor]:
        """The shard's codes, and the scales that it owns. A cut shard needs all ranks' `amaxes`."""
        size, (rows, cols) = self._box.size, self._steps[-2:]
        if not self.is_cut and not (size[-2] % rows and math.prod(size[:-2]) > 1):
            return planes_of(storage.quantize(x, self._format))
        (top, bottom), (left, right) = self._margins(-2), self._margins(-1)
        padded = functional.pad(x.reshape(size), (left, right, top, bottom))
        if amaxes is not None:
            # One element of each cut tile's padding stands for the values that other ranks hold.
            amaxes = self._touched.of(amaxes)
            if top:
                padded[..., 0, ::cols] = amaxes[..., 0, :]
            if bottom:
                padded[..., -1, ::cols] = amaxes[..., -1, :]
            if left:
                padded[..., ::rows, 0] = amaxes[..., 0]
            if right:
                padded[..., ::rows, -1] = amaxes[..., -1]
        codes, scales = planes_of(storage.quantize(padded, self._format))
        codes = codes[..., top : top + size[-2], left : left + size[-1]]
        scales = scales.view(self._touched.size)[..., min(top, 1) :, min(left, 1) :]
        return [codes.contiguous(), scales.contiguous()]

    def _margins(self, dim: int) -> tuple[int, int]:
        """How far the tiles that the shard touches reach beyond it, before and after."""
        at, step = self._box.offset[dim], self._steps[dim]
        return at % step, -(at + self._box.size[dim]) % step


def _between(first: Iterable[int], last: Sequence[int]) -> Box:
    offset = tuple(first)
    return Box(offset, tuple(end - at for at, end in zip(offset, last, strict=True)))


def split(weight: Weight, suffix: str | None) -> list[Weight]:
    """The weight; or if it is quantized and there is a `suffix`, its codes and its scales."""
    fmt, exact = weight.format, get_format("exact")
    if fmt.is_exact or suffix is None:
        return [weight]
    if not fmt.is_fp8 or fmt.has_single_scale or len(weight.shape) < 2:
        raise ValueError(
            "scale_suffix takes matrices in FP8 with a scale for each block or row, as in "
            f"'fp8_tile', but {weight.names[0]} is {fmt} of shape {weight.shape}"
        )
    names, grid = (
        (name + suffix for name in weight.names),
        Tiling(weight, Box.whole(weight.shape), True).grid,
    )
    codes = Weight(weight.names, exact, _CODES[fmt.element], weight.shape)
    return [codes, Weight(tuple(names), exact, fmt.scale_dtype, grid)]


def split_parts(weight: Weight, box: Box, suffix: str | None) -> list[WeightPart]:
    """A shard's parts in the tensors that `split` gives."""
    if weight.format.is_exact or suffix is None:
        return weight.parts(box)
    if not weight.shares_tiles:
        weight.parts(box)  # Raises if the shard ends inside a block.
    (codes, scales), owned = split(weight, suffix), Tiling(weight, box, True).owned
    return codes.parts(box) + ([] if 0 in owned.size else scales.parts(owned))
