"""How an all-reduce divides each gradient among the ranks.

A quantized gradient's division never depends on what it is reduced with, so that its residual can
follow it.
"""

import math
from collections.abc import Iterable, Sequence

import torch

from fp8comm.exchange import Stretch
from fp8comm.formats import Format, ceil_div
from fp8comm.parallel.selection import describe

_WIDEST_BLOCK = 128
# From this many rows for each rank, one row more is not worth a layout for each equal layer.
_EVEN_ENOUGH = 32
_LARGE_JOB = 64
# A share of a short gradient is at least this many times as small as a message, which it pads.
_SHORT_SHARES_IN_A_MESSAGE = 128


def by_rows(fmt: Format, shape: Sequence[int], dtype: torch.dtype, ranks: int) -> Stretch:
    """A gradient that is divided as FSDP would shard it; by elements if it travels exactly."""
    rows, *rest = shape or (1,)
    shard = describe(fmt, (ceil_div(rows, ranks), *rest), dtype)
    length = rows if len(shard.shape) > 1 else math.prod(shape)
    return Stretch(shard.format, 0, 0, length, shard.shape[1:])


def balanced(gradients: Iterable[Stretch], ranks: int) -> list[Stretch]:
    """Divide anew the matrices whose rows would leave the last ranks with nothing.

    Their rows are cut between blocks where the format allows it, and the ranks take turns at what
    is left over. A gather pads each rank's message to the longest, so this saves bytes on all.
    """
    divided, next_longer = [], dict[int, int]()
    for gradient in gradients:
        fmt, rows = gradient.format, gradient.length
        if gradient.row and gradient.elements and ceil_div(rows, ranks) * (ranks - 1) >= rows:
            (cols,) = gradient.row
            width = math.gcd(cols, _WIDEST_BLOCK)
            if fmt.block_rows != 1 or not fmt.block_cols or width % fmt.block_cols:
                width = cols
            rows, first = rows * cols // width, 0
            if rows % ranks and rows < _EVEN_ENOUGH * ranks:
                first = next_longer.get(width, 0)
                next_longer[width] = (first + rows) % ranks
            gradient = gradient._replace(length=rows, row=(width,), first_longer=first)
        divided.append(gradient)
    return divided


def in_one_buffer(gradients: Sequence[Stretch], ranks: int) -> tuple[Stretch, ...]:
    """The gradients, back to back.

    In a large job, a short exact gradient beside large ones goes to a few ranks. The others then
    share one `Message`, which makes the layout quick. An exact sum is the same on any rank.
    """
    elements = sum(gradient.elements for gradient in gradients)
    widest = 1 << (elements // ranks // _SHORT_SHARES_IN_A_MESSAGE >> 1).bit_length()
    placed, start, first = [], 0, 0
    for gradient in gradients:
        length, width = gradient.length, math.gcd(gradient.length, widest)
        if ranks > _LARGE_JOB and gradient.format.is_exact and 0 < length // width < ranks:
            gradient = gradient._replace(length=length // width, row=(width,), first_longer=first)
            first = (first + gradient.length) % ranks
        placed.append(gradient._replace(start=start))
        start += gradient.elements
    return tuple(placed)
