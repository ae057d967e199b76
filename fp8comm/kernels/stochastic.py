"""Stochastic rounding: a counter-based generator, so that no backend's order of work matters."""

import torch

from fp8comm.kernels import cubic

_LOW = 0xFFFFFFFF

# Mantissa bits, and the exponent below which an element type's steps stop shrinking.
_GRIDS = {"e4m3": (3, -6), "e5m2": (2, -14), "e2m1": (1, 0), "int8": (7, 7)}


def uniform(key: torch.Tensor, index: torch.Tensor) -> torch.Tensor:
    """A multiple of 2^-24 in [0, 1) for each int64 element index."""
    bits = mix((index + key) & _LOW)
    bits = mix(bits ^ (((index >> 32) + (key >> 32)) & _LOW))
    return (bits >> 8).float() * 2.0**-24


def snap(element: str, scaled: torch.Tensor, uniform: torch.Tensor) -> torch.Tensor:
    """Move each value to one of the two codes around it, the nearer one more often."""
    if element == "cubic":
        return cubic.snap(scaled, uniform)
    mantissa_bits, min_exponent = _GRIDS[element]
    size = scaled.abs()
    exponent = (size.view(torch.int32) >> 23).clamp(min=min_exponent + 127)
    step = ((exponent - mantissa_bits) << 23).view(torch.float32)
    steps = size / step
    below = steps.floor()
    return ((below + (steps - below > uniform)) * step).copysign(scaled)


def mix(bits: torch.Tensor) -> torch.Tensor:
    """MurmurHash3's 32-bit finalizer, on the low half of int64."""
    bits = ((bits ^ (bits >> 16)) * 0x85EBCA6B) & _LOW
    bits = ((bits ^ (bits >> 13)) * 0xC2B2AE35) & _LOW
    return bits ^ (bits >> 16)
