"""The cubic element type, whose code q stands for (q / 64)³: the definition that backends match.

Every level, and every midpoint between two, is exact in float32. So a backend may start from any
rough cube root, since one exact comparison then settles the code.
"""

import torch

_UNIT = 64  # With it, both factors of a block are normal floats at any scale.
_TOP = 127


def encode(scaled: torch.Tensor) -> torch.Tensor:
    """The nearest codes, with ties away from zero."""
    levels = _levels(scaled.device)
    midpoints = (levels[:-1] + levels[1:]) * 0.5
    sizes = torch.bucketize(scaled.abs().contiguous(), midpoints, right=True)
    return torch.where(scaled < 0, -sizes, sizes).to(torch.int8).view(torch.uint8)


def decode(codes: torch.Tensor) -> torch.Tensor:
    roots = codes.view(torch.int8).float() * (1 / _UNIT)
    return roots * roots * roots


def snap(scaled: torch.Tensor, uniform: torch.Tensor) -> torch.Tensor:
    """Move each value to one of the two levels around it, the nearer one more often."""
    levels, size = _levels(scaled.device), scaled.abs().contiguous()
    lower = torch.bucketize(size, levels[1:-1], right=True)
    below, above = levels[lower], levels[lower + 1]
    return torch.where(size - below > (above - below) * uniform, above, below).copysign(scaled)


def _levels(device: torch.device) -> torch.Tensor:
    return decode(torch.arange(_TOP + 1, dtype=torch.uint8, device=device))
