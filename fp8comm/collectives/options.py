"""The keywords of the public calls, for the overloads that give each its return type."""

from collections.abc import Sequence
from typing import Literal, TypedDict

import torch
import torch.distributed as dist

from fp8comm.collectives.arguments import Outs
from fp8comm.formats import FormatLike
from fp8comm.runtime import ErrorFeedback
from fp8comm.storage import QuantizedTensorStorage, Scale, StochasticRounding

Blocking = Literal[False]
Async = Literal[True]
Fmt = FormatLike | None
Storage = QuantizedTensorStorage
Rank = int | None
Op = str | dist.ReduceOp | dist.ReduceOp.RedOpType


class Sending(TypedDict, total=False):
    rounding: StochasticRounding | None
    group: dist.ProcessGroup | None


class Receiving(TypedDict, total=False):
    device: torch.device | str | None
    group: dist.ProcessGroup | None


class AllToAllOptions(Sending, total=False):
    splits: Sequence[int] | None
    dim: int
    out: torch.Tensor | None
    agree: bool


class GatherOptions(Sending, total=False):
    dim: int | Sequence[int]
    out: Outs
    shared_scale: bool
    columnwise: bool | None
    scale: Scale | None
    ranks_per_node: int | None
    agree: bool


class AllReduceOptions(Sending, total=False):
    op: Op
    error_feedback: ErrorFeedback | None
    within_nodes: Fmt
    ranks_per_node: int | None
    agree: bool


class ReduceScatterOptions(AllReduceOptions, total=False):
    dim: int | Sequence[int]
    out: Outs
    scale: Scale | None
