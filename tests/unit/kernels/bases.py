"""Launches whose plain tensors have bases, as cases that `cases.check` can run and compare."""

import dataclasses
import math

import numpy as np
import torch

from fp8comm.kernels import Home
from tests.unit.kernels.cases import GUARD, Case, fill_tensor


class CaseWithBases(Case):
    """Each segment has a place of its own in the list, but they all share two buffers."""

    def launch(self, inner, plain, packed):
        count = len(self.table.segments)
        super().launch(inner, [*[plain] * count, *[inner["base"]] * count, inner["flags"]], packed)

    def _plain_nans(self, name, buffer):
        return super()._plain_nans("tensor" if name == "base" else name, buffer)


def with_bases(case, rng):
    """`case` with random bases and flags, and without any residual."""
    flat, count = case.table, len(case.table.segments)
    stride = math.gcd(*(peer.tensor_offset for peer in flat.peers)) or 1
    table = dataclasses.replace(
        flat,
        homes=tuple(Home(i, it.tensor_offset, stride) for i, it in enumerate(flat.segments)),
        peer_stride=stride,
        base_shift=count,
        flags_index=rng.choice((0, 2 * count)),
        prepared={},
    )
    base = case.buffers["tensor"].flip(0)
    if flat.dtype != torch.uint8:
        fill_tensor(np.random.default_rng(rng.getrandbits(64)), flat, base[GUARD:])
    flags = torch.tensor(rng.choices((0, 1, 1, 128), k=count + 2 * GUARD), dtype=torch.uint8)
    feedback = ("residual", "gain", "overflowed")
    buffers = {name: buffer for name, buffer in case.buffers.items() if name not in feedback}
    buffers |= {"base": base, "flags": flags}
    return CaseWithBases(**vars(case) | {"table": table, "buffers": buffers})
