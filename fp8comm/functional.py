"""Differentiable `all_gather` and `reduce_scatter`: each is the other's backward.

They are custom ops, so they work under `torch.compile(fullgraph=True)` and activation
checkpointing. They run with `agree=False`: the caller promises that all ranks make the same call.
"""

import dataclasses
import functools
from typing import Any

import torch
import torch.distributed as dist

from fp8comm import _torch_private, collectives
from fp8comm.collectives import Op, gather_shards, parse_op
from fp8comm.formats import Format, FormatLike, check_dtype, get_format
from fp8comm.runtime import process_group

__all__ = ["all_gather", "reduce_scatter"]


def all_gather(
    x: torch.Tensor,
    fmt: FormatLike,
    *,
    grads: FormatLike | None = None,
    dim: int = 0,
    length: int | None = None,
    group: dist.ProcessGroup | None = None,
) -> torch.Tensor:
    """Join all ranks' `x`, sending it quantized. The backward pass is a reduce-scatter.

    Args:
        x: A float32, float16 or bfloat16 tensor.
        fmt: The format of the forward pass, such as "mxfp8".
        grads: The format of the backward pass; by default `fmt`.
        dim: Along which the shards join.
        length: The result's length along `dim`, if the shards are the uneven pieces into which
            `Shard` splits it. By default they must be equal.
        group: The process group; by default the world.

    Returns:
        The decoded tensor, in the dtype of `x`.
    """
    group, dim = process_group(group), _checked_dim(x, dim)
    if length is None:
        length = x.shape[dim] * group.size()
    name = _torch_private.group_name(group)
    return _all_gather(x, _spell(fmt), _spell(grads or fmt), dim, length, name)


def reduce_scatter(
    x: torch.Tensor,
    fmt: FormatLike,
    *,
    grads: FormatLike | None = None,
    op: Op = "sum",
    dim: int = 0,
    group: dist.ProcessGroup | None = None,
) -> torch.Tensor:
    """Sum `x` over the ranks, sending it quantized. The backward pass is an all-gather.

    Args:
        x: A float32, float16 or bfloat16 tensor, of the same shape on all ranks.
        op: "sum" or "avg".
        dim: Along which the sum is split, as `Shard` splits.
        fmt, grads, group: As for `functional.all_gather`.

    Returns:
        This rank's piece.
    """
    group, dim = process_group(group), _checked_dim(x, dim)
    if op not in ("sum", "avg"):
        op, _ = parse_op(op, group.size())
    if op not in ("sum", "avg"):
        raise ValueError(f"op must be 'sum' or 'avg', but is {op}; multiply x by the factor")
    name = _torch_private.group_name(group)
    return _kept(_reduce_scatter(x, _spell(fmt), _spell(grads or fmt), op, dim, name))


@torch.library.custom_op("fp8comm::all_gather_op", mutates_args=())
def _all_gather(
    x: torch.Tensor, fmt: str, grads: str, dim: int, length: int, group: str
) -> torch.Tensor:
    _parse(grads)  # A wrong name must not wait for the backward pass.
    out = _resized(x, dim, length)
    gather_shards(x, _parse(fmt), dim, out, _torch_private.group_by_name(group))
    return out


@torch.library.custom_op("fp8comm::reduce_scatter_op", mutates_args=())
def _reduce_scatter(
    x: torch.Tensor, fmt: str, grads: str, op: str, dim: int, group: str
) -> torch.Tensor:
    _parse(grads)
    members = _torch_private.group_by_name(group)
    return collectives.reduce_scatter(x, _parse(fmt), op=op, dim=dim, group=members, agree=False)


@_all_gather.register_fake
def _(x: torch.Tensor, fmt: str, grads: str, dim: int, length: int, group: str) -> torch.Tensor:
    return _resized(x, dim, length)


@_reduce_scatter.register_fake
def _(x: torch.Tensor, fmt: str, grads: str, op: str, dim: int, group: str) -> torch.Tensor:
    members = _torch_private.group_by_name(group)
    full = (x.shape[dim] + members.size() - 1) // members.size()
    left = torch.sym_max(0, x.shape[dim] - members.rank() * full)
    return _resized(x, dim, torch.sym_min(full, left))


def _save(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
    ctx.shape, ctx.arguments = inputs[0].shape, inputs[1:]


def _gather_backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
    fmt, grads, dim, _, group = ctx.arguments
    return _kept(_reduce_scatter(grad, grads, fmt, "sum", dim, group)), *[None] * 5


def _scatter_backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
    fmt, grads, op, dim, group = ctx.arguments
    whole = _all_gather(grad, grads, fmt, dim, ctx.shape[dim], group)
    if op == "avg":
        whole = whole / _torch_private.group_by_name(group).size()
    return whole, *[None] * 5


_all_gather.register_autograd(_gather_backward, setup_context=_save)
_reduce_scatter.register_autograd(_scatter_backward, setup_context=_save)


@torch.library.custom_op("fp8comm::keep", mutates_args=())
def _keep(result: torch.Tensor) -> None:
    pass


_keep.register_fake(lambda result: None)
_torch_private.declare_effect(_keep)


def _kept(result: torch.Tensor) -> torch.Tensor:
    """The compiler drops a call whose result is empty, though the other ranks wait for it.

    The collectives cannot have the effect themselves: torch then fails to recompute them.
    """
    if result.numel() == 0:
        _keep(result.detach())
    return result


def _checked_dim(x: torch.Tensor, dim: int) -> int:
    if not isinstance(x, torch.Tensor):
        raise TypeError(f"x must be a tensor, but is {type(x).__name__}")
    check_dtype(x.dtype, "x")
    if not -x.ndim <= dim < x.ndim:
        raise ValueError(f"dim {dim} is out of range for shape {tuple(x.shape)}")
    return dim % x.ndim


def _resized(x: torch.Tensor, dim: int, length: int) -> torch.Tensor:
    return x.new_empty((*x.shape[:dim], length, *x.shape[dim + 1 :]))


def _spell(fmt: FormatLike) -> str:
    """An op's schema has no type for a `Format`, so it travels as text."""
    if isinstance(fmt, str):
        return fmt
    if not isinstance(fmt, Format):
        raise TypeError(f"a format is a name or a Format, but got {type(fmt).__name__}")
    return f"{fmt.name}:{fmt.element}:{fmt.pow2}:{fmt.scale_rounding}:{fmt.nonfinite}"


@functools.cache
def _parse(text: str) -> Format:
    if text.count(":") != 4:
        return get_format(text)
    name, element, pow2, rounding, nonfinite = text.split(":")
    return dataclasses.replace(
        get_format(name),
        element=element,
        pow2=pow2 == "True",
        scale_rounding=rounding,
        nonfinite=nonfinite,
    )
