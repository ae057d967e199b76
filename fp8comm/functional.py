"""Differentiable collectives, whose backward passes are quantized too.

They are custom ops, so they work under `torch.compile(fullgraph=True)` and activation
checkpointing. They run with `agree=False`: the caller promises that all ranks make the same call.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

from fp8comm import _torch_private, collectives
from fp8comm.collectives import Op, check_is_no_torch_argument, explaining, parse_op
from fp8comm.formats import Format, FormatLike, check_dtype, get_format
from fp8comm.runtime import process_group

__all__ = ["all_gather", "all_reduce", "all_to_all", "reduce_scatter"]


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
    op, name = _checked_op(op, group), _torch_private.group_name(group)
    return _kept(_reduce_scatter(x, _spell(fmt), _spell(grads or fmt), op, dim, name))


def all_reduce(
    x: torch.Tensor,
    fmt: FormatLike,
    op: Op = "sum",
    *,
    grads: FormatLike | None = None,
    group: dist.ProcessGroup | None = None,
) -> torch.Tensor:
    """Sum `x` over the ranks, sending it quantized. The backward pass is an all-reduce too.

    Args:
        x: A float32, float16 or bfloat16 tensor, of the same shape on all ranks.
        op: "sum" or "avg".
        fmt, grads, group: As for `functional.all_gather`.

    Returns:
        A new tensor, with the same bits on all ranks.
    """
    group = process_group(group)
    _check_tensor(x)
    op, name = _checked_op(op, group), _torch_private.group_name(group)
    return _all_reduce(x, _spell(fmt), _spell(grads or fmt), op, name)


@explaining(
    4,
    splits="pass input_splits= for the rows that leave, and output_splits= for those that arrive",
    input_split_sizes="pass input_splits=",
    output_split_sizes="pass output_splits=",
)
def all_to_all(
    x: torch.Tensor,
    fmt: FormatLike,
    output_splits: Sequence[int] | None = None,
    input_splits: Sequence[int] | None = None,
    *,
    grads: FormatLike | None = None,
    group: dist.ProcessGroup | None = None,
) -> torch.Tensor:
    """Send each rank some rows of `x`, quantized. The backward pass sends their gradients back.

    Args:
        x: A float32, float16 or bfloat16 tensor, which is cut along dim 0.
        output_splits: How many rows come from each rank; by default equally many.
        input_splits: How many rows go to each rank; by default equally many. Any may be 0.
        fmt, grads, group: As for `functional.all_gather`.

    Returns:
        The decoded rows from all ranks, in their order.
    """
    group, _, fmt = process_group(group), _checked_dim(x, 0), _spell(fmt)
    received = _listed(output_splits, "output_splits", x, group.size())
    sent = _listed(input_splits, "input_splits", x, group.size())
    name = _torch_private.group_name(group)
    return _kept(_all_to_all(x, fmt, _spell(grads or fmt), received, sent, name))


@torch.library.custom_op("fp8comm::all_gather_op", mutates_args=())
def _all_gather(
    x: torch.Tensor, fmt: str, grads: str, dim: int, length: int, group: str
) -> torch.Tensor:
    _parse(grads)  # A wrong name must not wait for the backward pass.
    out = _resized(x, dim, length)
    collectives.gather_shards(x, _parse(fmt), dim, out, _torch_private.group_by_name(group))
    return out


@torch.library.custom_op("fp8comm::reduce_scatter_op", mutates_args=())
def _reduce_scatter(
    x: torch.Tensor, fmt: str, grads: str, op: str, dim: int, group: str
) -> torch.Tensor:
    _parse(grads)
    members = _torch_private.group_by_name(group)
    return collectives.reduce_scatter(x, _parse(fmt), op=op, dim=dim, group=members, agree=False)


@torch.library.custom_op("fp8comm::all_reduce_op", mutates_args=())
def _all_reduce(x: torch.Tensor, fmt: str, grads: str, op: str, group: str) -> torch.Tensor:
    _parse(grads)
    total = x.clone(memory_format=torch.contiguous_format)
    members = _torch_private.group_by_name(group)
    return collectives.all_reduce(total, _parse(fmt), op=op, group=members, agree=False)


@torch.library.custom_op("fp8comm::all_to_all_op", mutates_args=())
def _all_to_all(
    x: torch.Tensor, fmt: str, grads: str, received: Sequence[int], sent: Sequence[int], group: str
) -> torch.Tensor:
    _parse(grads)
    members = _torch_private.group_by_name(group)
    return collectives.exchange_rows(x, _parse(fmt), sent, received, members)


_all_reduce.register_fake(lambda x, *_: x.new_empty(x.shape))
_all_to_all.register_fake(lambda x, fmt, grads, received, *_: _resized(x, 0, sum(received)))
_all_gather.register_fake(lambda x, fmt, grads, dim, length, _: _resized(x, dim, length))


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


def _reduce_backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
    fmt, grads, op, group = ctx.arguments
    return _all_reduce(grad, grads, fmt, op, group), *[None] * 4


def _rows_backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
    fmt, grads, received, sent, group = ctx.arguments
    return _kept(_all_to_all(grad, grads, fmt, sent, received, group)), *[None] * 5


_all_reduce.register_autograd(_reduce_backward, setup_context=_save)
_all_to_all.register_autograd(_rows_backward, setup_context=_save)
_all_gather.register_autograd(_gather_backward, setup_context=_save)
_reduce_scatter.register_autograd(_scatter_backward, setup_context=_save)


@torch.library.custom_op("fp8comm::keep", mutates_args=())
def _keep(result: torch.Tensor) -> None:
    pass


_keep.register_fake(lambda result: None)
_torch_private.declare_effect(_keep)


def _kept(result: torch.Tensor) -> torch.Tensor:
    """Stop the compiler from dropping a collective with an empty result, for which peers wait.

    `_keep` declares a side effect. A collective that did so itself could not be recomputed.
    """
    from torch.fx.experimental.symbolic_shapes import guard_or_false  # It is slow to import.

    if guard_or_false(result.numel() == 0):  # A size that depends on data is never assumed empty.
        _keep(result.detach())
    return result


def _checked_op(op: Op, group: dist.ProcessGroup) -> str:
    if op not in ("sum", "avg"):
        op, _ = parse_op(op, group.size())
    if op not in ("sum", "avg"):
        raise ValueError(f"op must be 'sum' or 'avg', but is {op}; multiply x by the factor")
    return str(op)


def _listed(splits: Sequence[int] | None, name: str, x: torch.Tensor, ranks: int) -> list[int]:
    if splits is None:
        if x.shape[0] % ranks:
            raise ValueError(
                f"{x.shape[0]} rows do not split evenly over {ranks} ranks; pass {name}"
            )
        return [x.shape[0] // ranks] * ranks
    if not isinstance(splits, list | tuple):
        raise TypeError(
            f"{name} is a list of ints, but got a {type(splits).__name__}; use .tolist()"
        )
    return list(splits)


def _check_tensor(x: torch.Tensor) -> None:
    if not isinstance(x, torch.Tensor):
        raise TypeError(f"x must be a tensor, but is {type(x).__name__}")
    check_dtype(x.dtype, "x")


def _checked_dim(x: torch.Tensor, dim: int) -> int:
    _check_tensor(x)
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
        check_is_no_torch_argument(fmt)
        raise TypeError(f"a format is a name or a Format, but got {type(fmt).__name__}")
    return f"{fmt.name}:{fmt.element}:{fmt.pow2}:{fmt.scale_rounding}:{fmt.nonfinite}"


@functools.cache
def _parse(text: str) -> Format:
    check_is_no_torch_argument(text)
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
