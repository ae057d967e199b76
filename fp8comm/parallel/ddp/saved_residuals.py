"""Saves and loads the residuals of gradients that `shares.balanced` divides anew.

Earlier releases divided every gradient by rows, and `dcp.load` fails on a tensor of another size
than the checkpoint's. So a saved residual keeps the length that it has by rows. What does not fit
goes under `KEY`, with the division, and is stowed as in `old_defaults`. A residual without such an
entry is laid out by rows. Its elements may now belong to other ranks' residuals, so its rank adds
it to the next gradient instead.
"""

import math
from typing import Any

import torch

from fp8comm.exchange import Stretch, Topology

KEY = "balanced"


def fitted(
    values: torch.Tensor, length: int, division: Stretch
) -> tuple[torch.Tensor, dict[str, Any]]:
    """A residual's values, cut or padded to `length`, and its entry under `KEY`."""
    kept = values.new_zeros(length)
    kept[: len(values)] = values[:length]
    return kept, {"division": _described(division), "surplus": values[length:].clone()}


def restored(name: str, saved: Any, entry: Any, length: int, division: Stretch) -> dict[str, Any]:
    """The residual of `length` values that `fitted` was given."""
    match saved, entry:
        case {"values": torch.Tensor() as kept}, {"surplus": torch.Tensor() as surplus}:
            if entry.get("division") != _described(division):
                raise ValueError(
                    f"the residual of {name!r} was saved for a gradient in {entry.get('division')}"
                    f", but here that is in {_described(division)}; do not load it"
                )
            return {**saved, "values": torch.cat([kept.cpu().flatten(), surplus.cpu()])[:length]}
    raise ValueError(f"the state's residual of {name!r} is incomplete")


def as_gradient(
    values: torch.Tensor, rows: Stretch, nodes: Topology, rank: int, divisor: int
) -> torch.Tensor:
    """What `rank` must add to its gradient to deliver a residual that is laid out by `rows`.

    That holds the share of each destination that the rank quantized for, then that of its own
    average.
    """
    sizes = [share * math.prod(rows.row) for share in rows.shares(nodes.size)]
    home = nodes.neighbours(rank) if nodes.has_two_levels else (rank,)
    served = [peer for peer in range(nodes.size) if nodes.counterpart(peer, home) == rank]
    *sent, averaged = values.float().split([*(sizes[peer] for peer in served), sizes[rank]])
    gradient = values.new_zeros(rows.elements, dtype=torch.float32)
    shares = gradient.split(sizes)
    for peer, part in zip(served, sent, strict=True):
        shares[peer].copy_(part)
    shares[rank].add_(averaged, alpha=divisor)
    return gradient


def _described(division: Stretch) -> str:
    return f"{division.length} parts of {division.row[0]}, from rank {division.first_longer}"
