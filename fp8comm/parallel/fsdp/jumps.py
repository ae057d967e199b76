"""Finds the weights that have changed too much to travel as a quantized difference.

A checkpoint that is loaded in place, a rollback or an EMA's swap calls no hook, and may move no
version counter, so only the values can tell. The answer decides the size of the next gather, so
the ranks must share it and the host must read it. That happens once in a forward pass, for all
units together.
"""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import torch
import torch.distributed as dist

from fp8comm import _streams, _torch_private, kernels
from fp8comm._torch_private.fsdp import FSDPUnit

_LARGEST_CHANGE = 1 / 8
"""As a share of a row's norm. Four bits lose about a ninth of that: 1.4% of the weights."""


class Decision(NamedTuple):
    """What all ranks do in one unit's next gather."""

    restores: bool
    """Whether a loaded state must first be gathered into the copy."""
    exact: frozenset[int]
    """The positions of the parameters that travel whole and exactly."""


class Voter(Protocol):
    unit: FSDPUnit

    def votes(self, shards: Sequence[torch.Tensor]) -> torch.Tensor:
        """This rank's wishes for a `Decision`, as flags: `restores`, then one per parameter."""


class JumpCheck:
    """Makes the `Decision`s of a shard group's units, which add themselves to `voters`."""

    def __init__(self, group: dist.ProcessGroup) -> None:
        self._group, self.voters = group, list[Voter]()
        self._forward_pass: object = None
        self._decisions: dict[Voter, Decision] = {}

    def forget(self, voter: Voter) -> None:
        self._decisions.pop(voter, None)

    def decision(self, voter: Voter, shards: Sequence[torch.Tensor]) -> Decision:
        """All ranks call it before they gather the unit of `voter`. `shards` are that unit's."""
        if not _torch_private.is_real(shards[0]):
            return Decision(False, frozenset())
        if _streams.is_capturing(voter.unit.device):
            raise RuntimeError(
                "with weight_differences=True the host decides in each forward pass which weights "
                "travel exactly, and a CUDA graph cannot; register without it, or do not capture"
            )
        forward_pass = voter.unit.forward_pass
        if forward_pass is None or forward_pass is not self._forward_pass:
            self._forward_pass, self._decisions = forward_pass, {}
        if voter not in self._decisions:
            votes = {voter: voter.votes(shards)}
            for other in self.voters:
                is_due = forward_pass and other.unit.forward_pass is forward_pass
                if is_due and other is not voter and other not in self._decisions:
                    parameters = other.unit.parameters
                    # Any other unit votes by itself, once FSDP has moved or padded its shards.
                    if all(map(other.unit.is_plain, parameters)):
                        votes[other] = other.votes([held.shard for held in parameters])
            self._count(votes)
        return self._decisions.pop(voter)

    def _count(self, votes: dict[Voter, torch.Tensor]) -> None:
        flags = torch.cat(list(votes.values())).to(torch.uint8)
        dist.all_reduce(flags, dist.ReduceOp.MAX, self._group)
        agreed = iter(_streams.download(flags))
        for voter, own in votes.items():
            restores, *exact = (next(agreed) for _ in range(len(own)))
            positions = frozenset(position for position, flag in enumerate(exact) if flag)
            self._decisions[voter] = Decision(bool(restores), positions)


def has_jumped(shard: torch.Tensor, last: torch.Tensor, columns: int) -> torch.Tensor:
    """Whether any row of `shard` is far from that row of `last`, or either is not finite.

    `shard` counts as rounded to the dtype of `last`.
    """
    change, size = kernels.compare_rows(shard.view(-1, columns), last.view(-1, columns)).unbind(1)
    # An optimizer moves small rows as far as the others, so they may move as a typical row may.
    excess = change.sub(size.clamp(min=size.mean()), alpha=_LARGEST_CHANGE)
    return ~(excess.amax() <= 0)
