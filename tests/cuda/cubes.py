"""Launches in `int8_cubic` at which a rough cube root would show."""

import itertools

import torch

from tests.cuda.launches import case_of, dense_table
from tests.unit.kernels.cases import GUARD

NAME = "int8_cubic"
ERRORS = list(itertools.product((-1024, 1024), repeat=2))
"""For the shim's `log2_error` and `exp2_error`: over 30 times what CUDA allows, both ways."""
KERNELS = ("aligned", "general")


def near_every_boundary(kernel, is_stochastic=False):
    """Packs the floats around each midpoint or, if it rounds stochastically, around each level."""
    cubes = torch.arange(128, dtype=torch.float64) ** 3 / 64**3
    boundaries = cubes[1:] if is_stochastic else (cubes[:-1] + cubes[1:]) / 2
    # With a factor just above 1, most boundaries are hit exactly, which makes a tie.
    scale = 7.8125
    factor = 1 / (torch.tensor(scale) * torch.tensor(64**3 / 127**3))
    middles = (boundaries / factor).float().view(torch.int32)
    sizes = (
        (middles[:, None] + torch.arange(-2, 3, dtype=torch.int32)).view(torch.float32).flatten()
    )
    sizes = torch.cat((sizes.clamp(max=scale), torch.tensor([0.0, 2.0**-149, 2.0**-126, 1e-9])))
    values = torch.cat((sizes, -sizes))
    blocks = torch.nn.functional.pad(values, (0, -len(values) % 63)).view(-1, 63)
    x = torch.nn.functional.pad(blocks, (1, 0), value=scale).flatten()
    scaled = set((x * factor).tolist())
    assert sum(boundary in scaled for boundary in boundaries.tolist()) > 100

    shape = (1, len(x) + (kernel == "general"))
    table = dense_table(NAME, [shape], torch.float32)
    case = case_of("pack", table)
    case.buffers["tensor"].zero_()[GUARD:][: x.nbytes] = x.view(torch.uint8)
    if is_stochastic:
        case.buffers["key"] = torch.arange(8 + 2 * GUARD, dtype=torch.uint8)
    return case
