"""The keywords of the public calls, for the overloads that give each its return type."""

from collections.abc import Sequence
from typing import Literal, TypedDict

import torch
import torch.distributed as dist

from fp8comm.collectives.arguments import Outs
from fp8comm.runtime import ErrorFeedback
from fp8comm.storage import Scale, StochasticRounding

Blocking = Literal[False]
Async = Literal[True]
Op = str | dist.ReduceOp | dist.ReduceOp.RedOpType


class SendOptions(TypedDict, total=False):
    rounding: StochasticRounding | None
    group: dist.ProcessGroup | None


class RecvOptions(TypedDict, total=False):
    device: torch.device | str | None
    group: dist.ProcessGroup | None


class AllToAllOptions(SendOptions, total=False):
    splits: Sequence[int] | None
    dim: int
    out: torch.Tensor | None
    agree: bool


class GatherOptions(SendOptions, total=False):
    dim: int | Sequence[int]
    out: Outs
    shared_scale: bool
    scale: Scale | None
    ranks_per_node: int | None
    agree: bool


class SumOptions(SendOptions, total=False):
    op: Op
    error_feedback: ErrorFeedback | None
    ranks_per_node: int | None
    agree: bool


class ScatterOptions(SumOptions, total=False):
    dim: int | Sequence[int]
    out: Outs
    scale: Scale | None
