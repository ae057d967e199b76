"""What a stage of torch.distributed.pipelining privately knows of the tensors that it passes on."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, TypeVar

import torch

T = TypeVar("T")


class Output(NamedTuple):
    dtype: torch.dtype
    requires_grad: bool | None
    """None in torch 2.11, which infers shapes with gradients off."""


def outputs(stage: Any) -> list[Output]:
    """The stage's outputs, which are known once the schedule has prepared its forward pass."""
    if not hasattr(stage, "_stage_meta"):
        return [Output(meta.dtype, None) for meta in stage.get_outputs_meta()]
    return [Output(meta.dtype, meta.requires_grad) for meta in stage._stage_meta.outputs]


def with_gradients(stage: Any, side: Literal["input", "output"], items: Sequence[T]) -> list[T]:
    """Given an item for each input or output, keep those whose tensor's gradient is sent."""
    if not hasattr(stage, "_stage_meta"):
        return list(items)
    metas = getattr(stage._stage_meta, f"{side}_grads") or ()
    return [item for item, meta in zip(items, metas, strict=False) if meta is not None]
