"""The arithmetic of the rotated integer formats: the definition that every backend matches.

Only the forward transform rounds in a way that depends on order. All other sums are of integers.
"""

import torch
import torch.nn.functional as F

BLOCK = 64

# Bit i set negates element i. The pattern is a bent function: its transform is flat, so a constant
# block, or any other row of the Hadamard matrix, is spread evenly.
_SIGN_BITS = 0x660FC3AA3396A5FF
_SIGNS = [1.0 - 2 * (_SIGN_BITS >> index & 1) for index in range(BLOCK)]

# Rotated values first become *fine* integers, whose top bits are the code. For each code width: the
# fine value of a block's largest, and the low bits to drop. Two bits do better if that is clipped.
_GRIDS = {8: (4080.0, 5), 6: (4080.0, 7), 4: (4080.0, 9), 2: (2688.0, 10)}
# A stored scale is the worth of this many fine units: about the block's largest rotated value.
_SCALE_UNIT = 4096
# A block whose amax is below 1 / _BOOST is scaled up by this, to keep the encode factor finite.
_BOOST = 2.0**64


def encode(bits: int, values: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the payload and the bfloat16 scales of a finite float32 matrix."""
    (top, dropped), half = _GRIDS[bits], 1 << (bits - 1)
    blocks = F.pad(values, (0, -values.shape[1] % BLOCK)).unflatten(1, (-1, BLOCK))
    # Divided first, so that no sum can overflow.
    rotated = _transform(blocks * (values.new_tensor(_SIGNS) / BLOCK))
    amax = rotated.abs().amax(-1, keepdim=True)
    boost = torch.where(amax < 1 / _BOOST, _BOOST, 1.0).float()
    enc = (torch.full_like(amax, top) / (amax * boost)).clamp(max=torch.finfo(torch.float32).max)
    fine = (rotated * boost * enc).floor().int()
    steps = (fine >> dropped).clamp(-half, half - 1)

    # With this scale, the decoded block's projection on the input is the input's own length.
    middles = (2 * steps + 1) << (dropped - 1)
    squares, products = ((fine * other).sum(-1, keepdim=True) for other in (fine, middles))
    ratio = squares.float() / products.clamp(min=1).float()
    scales = (ratio * _SCALE_UNIT / enc / boost).squeeze(-1)
    scales = scales.clamp(max=torch.finfo(torch.bfloat16).max).bfloat16()
    return _pack(bits, (steps + half).to(torch.uint8)).flatten(1), scales


def decode(bits: int, data: torch.Tensor, scales: torch.Tensor, cols: int) -> torch.Tensor:
    """The float32 values. Nothing here rounds, but a product may overflow."""
    codes = _unpack(bits, data.unflatten(1, (-1, BLOCK * bits // 8)))
    sums = _transform(2 * codes.float() - (2**bits - 1))
    dec = scales.float()[..., None] * (2 ** _GRIDS[bits][1] / (2 * _SCALE_UNIT))
    values = sums * sums.new_tensor(_SIGNS) * dec
    return values.masked_fill(values == 0, 0).flatten(1)[:, :cols]


def _transform(blocks: torch.Tensor) -> torch.Tensor:
    """The Walsh-Hadamard transform of the last dimension, from the shortest stride up."""
    for stride in (1, 2, 4, 8, 16, 32):
        low, high = blocks.unflatten(-1, (-1, 2, stride)).unbind(-2)
        blocks = torch.stack((low + high, low - high), dim=-2).flatten(-3)
    return blocks


def _pack(bits: int, codes: torch.Tensor) -> torch.Tensor:
    if bits == 6:
        return torch.cat((_pack(4, codes >> 2), _pack(2, codes & 3)), dim=-1)
    shifts = torch.arange(0, 8, bits, dtype=torch.uint8, device=codes.device)
    return (codes.unflatten(-1, (-1, 8 // bits)) << shifts).sum(-1, dtype=torch.uint8)


def _unpack(bits: int, data: torch.Tensor) -> torch.Tensor:
    if bits == 6:
        return _unpack(4, data[..., : BLOCK // 2]) << 2 | _unpack(2, data[..., BLOCK // 2 :])
    shifts = torch.arange(0, 8, bits, dtype=torch.uint8, device=data.device)
    return (data[..., None] >> shifts).flatten(-2) & (2**bits - 1)
