"""Values that expose a wrong collective at any world size, and the comparison of two results.

They repeat with a prime period and use no random generator. Their size drifts over eight powers of
two, so that a block's scale does not fit its neighbour. In a sum only two ranks contribute to each
element, with one sign. So rounding stays small beside every element, and one lost rank is large.
"""

import math
from collections.abc import Sequence

import torch

from fp8comm.formats import ceil_div
from fp8comm.parallel.choosing.link import Payload
from fp8comm.runtime import Communicator

_PERIOD = 65537
_DRIFTS_IN_A_PERIOD = 15
_COMPARED_AT_ONCE = 1 << 20

# Relative errors. Three roundings to `int8_cubic` give these values at most 6%, and 1.3% in rms.
_WORST_LIMIT, _RMS_LIMIT = 0.08, 0.02
_FEWEST_FOR_RMS = 4096


def shards(payload: Payload, comm: Communicator, device: torch.device) -> list[torch.Tensor]:
    """This rank's flat shards, to gather."""
    return _filled(_period(comm.rank, device), payload.sizes, payload.source_dtype)


def addends(
    sizes: Sequence[int], dtype: torch.dtype, comm: Communicator, device: torch.device
) -> list[torch.Tensor]:
    """This rank's flat tensors, to sum."""
    first, second = (_hashed(salt, device) % comm.size == comm.rank for salt in (1, 2))
    return _filled(_period(comm.rank, device) * (first | second), sizes, dtype)


def difference(ours: Sequence[torch.Tensor], stock: Sequence[torch.Tensor]) -> str | None:
    """How far the results are apart, if rounding cannot explain that."""
    worst, squares = stock[0].new_zeros(2, dtype=torch.float32).unbind()
    for tensors in zip(ours, stock, strict=True):
        parts = (tensor.flatten().split(_COMPARED_AT_ONCE) for tensor in tensors if tensor.numel())
        for found, expected in zip(*parts, strict=True):
            errors = (found.float() / expected).sub_(1).abs_()
            worst = torch.maximum(worst, errors.max())
            squares = squares + errors.square_().sum()
    rms = math.sqrt(float(squares) / max(sum(map(torch.numel, stock)), _FEWEST_FOR_RMS))
    if float(worst) <= _WORST_LIMIT and rms <= _RMS_LIMIT:
        return None
    return f"up to {float(worst):.1%} in an element, and {rms:.1%} in rms"


def _period(rank: int, device: torch.device) -> torch.Tensor:
    turns = torch.arange(_PERIOD, dtype=torch.float32, device=device) / _PERIOD
    drift = torch.sin(turns * (2 * math.pi * _DRIFTS_IN_A_PERIOD)).mul(4).exp2()
    signs = _hashed(0, device) % 2 * 2 - 1
    return drift * signs * (1 + _hashed(3 + rank, device).float() / _PERIOD)


def _hashed(salt: int, device: torch.device) -> torch.Tensor:
    """For each place in a period, a number below `_PERIOD` that looks random."""
    places = torch.arange(_PERIOD, device=device) * 40503 + salt * 7919
    return (places % _PERIOD) ** 3 % _PERIOD


def _filled(period: torch.Tensor, sizes: Sequence[int], dtype: torch.dtype) -> list[torch.Tensor]:
    values = period.to(dtype).repeat(ceil_div(sum(sizes), _PERIOD))[: sum(sizes)]
    # A tensor of its own is aligned, as a model's are.
    return [part.clone() for part in values.split(list(sizes))]
