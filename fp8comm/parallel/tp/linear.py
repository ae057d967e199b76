"""Tensor-parallel linear layers, as differentiable functions of DTensor parameters.

Dynamo does not look into the public ones. AOT autograd runs them as eager code does, down to the
custom ops. So they take only what a graph can hold: a layout is a dim, or None for `Replicate`.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.compiler import allow_in_graph
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from torch.nn.functional import linear

from fp8comm import _torch_private
from fp8comm.overlap import Split, matrix
from fp8comm.parallel.tp import ops
from fp8comm.parallel.tp.communication import Reference

Parameters = tuple[DTensor, DTensor | None]
Layouts = tuple[int | None, int | None, bool]
"""The input's layout (a DTensor brings its own), the output's, and `use_local_output`."""
_SHARED = "_fp8comm_shared"
"""The attribute in which `share` leaves an input's products, and whether it gathered the input."""


@allow_in_graph
def columnwise(module: Reference, x: Tensor, parameters: Parameters, layouts: Layouts) -> Tensor:
    mesh, (products, is_gathered) = parameters[0].device_mesh, getattr(x, _SHARED, (None, False))
    y = products.pop(_conditions(x, parameters), None) if products else None
    if y is None and is_gathered and isinstance(x, DTensor):
        y = linear(x.to_local(grad_placements=[Partial()]), *_operands(parameters))
    elif y is None:
        y, _ = _multiply(module, mesh, x, layouts[0], [parameters], False)
    last, dim = y.dim() - 1, _checked_dim(layouts[1], y)
    shape = (*y.shape[:-1], parameters[0].shape[0])
    if dim is None:
        y = _Features.apply(module[1], mesh, y, shape)
    elif dim != last:
        y = _wrap(y, mesh, last, shape).redistribute(placements=[Shard(dim)]).to_local()
    return y if layouts[2] else _wrap(y, mesh, dim, shape)


@allow_in_graph
def rowwise(module: Reference, x: Tensor, parameters: Parameters, layouts: Layouts) -> Tensor:
    mesh, last = parameters[0].device_mesh, x.dim() - 1
    if not isinstance(x, DTensor) and (dim := _checked_dim(layouts[0], x)) not in (None, last):
        x = DTensor.from_local(x, mesh, [Shard(dim or 0)])
    if isinstance(x, DTensor) and not x.placements[0].is_replicate():
        x = x.redistribute(placements=[Shard(last)])
    x, dim, _ = _unwrap(x, mesh, layouts[0])
    x = _Features.apply(module[0], mesh, x, None) if dim is None else x
    shape, dim = (*x.shape[:-1], parameters[0].shape[0]), _checked_dim(layouts[1], x)
    y = _Row.apply((module[0], mesh, dim, shape), x.to(_compute_dtype(x)), *_operands(parameters))
    return y if layouts[2] else _wrap(y, mesh, dim, shape)


@allow_in_graph
def share(module: Reference, x: DTensor, projections: list[Parameters], as_local: bool) -> Tensor:
    """Gather `x`, and attach its products with `projections`, which `columnwise` then uses."""
    records = torch.is_grad_enabled()
    # Outside inference mode a tensor has a version, which shows if the block writes to it.
    with torch.inference_mode(False), torch.set_grad_enabled(records):
        *products, whole = _multiply(module, x.device_mesh, x, None, projections, True)
        if not (is_gathered := isinstance(whole, DTensor)):
            whole = whole.clone() if whole.is_inference() else whole
            whole = _wrap(whole, x.device_mesh, None, x.shape)
        shared = whole.to_local() if as_local else whole
    conditions = (_conditions(shared, projection) for projection in projections)
    setattr(shared, _SHARED, (dict(zip(conditions, products, strict=True)), is_gathered))
    return shared


def _conditions(x: Tensor, parameters: Parameters) -> tuple[object, ...]:
    """A shared product's key. It changes if the block's code makes the product out of date."""
    state = (_torch_private.version(x), torch.is_grad_enabled(), _compute_dtype(x))
    return (*state, *map(id, parameters))


def _multiply(
    module: Reference,
    mesh: DeviceMesh,
    x: Tensor,
    dim: int | None,
    projections: list[Parameters],
    needs_whole: bool,
) -> Sequence[Any]:
    """Each projection of `x`; then all of `x`, as a DTensor if it had to be gathered."""
    x, dim, shape = _unwrap(x, mesh, dim)
    cast = x.to(_compute_dtype(x)) if projections else x
    if dim is None and not (projections and x.requires_grad and torch.is_grad_enabled()):
        return [*(linear(cast, *_operands(projection)) for projection in projections), x]
    flat = (projection[index] for index in (0, 1) for projection in projections)
    *products, whole = _Column.apply((module, mesh, dim, shape, x.dtype, needs_whole), cast, *flat)
    return [*products, x if whole is None else whole]


class _Column(torch.autograd.Function):
    """Multiplies `x` by any number of weights. `parameters` are the weights, then their biases.

    It returns the gathered `x` as a DTensor itself: `from_local` would all-reduce a partial
    gradient, which would then be summed again. It takes DTensor parameters because in torch 2.11
    `to_local` would give an unused projection a gradient of zeros.
    """

    @staticmethod
    def forward(ctx: Any, how: Any, x: Tensor, *parameters: Any) -> tuple[Tensor | None, ...]:
        (key, _, saved_as, kind), mesh, dim, shape, dtype, needs_whole = how
        count = len(parameters) // 2
        weights, biases = _operands(parameters[:count]), _operands(parameters[count:])
        keeps_input, whole, parts = any(ctx.needs_input_grad[2 : 2 + count]), None, []
        key = ops.agree(key, x, weights, dim, shape, "whole" if dim is None else kind)
        if dim is None:
            # A view that is made in here could not be changed in place.
            outs = [linear(x, *pair).detach() for pair in zip(weights, biases, strict=True)]
        else:
            saved_as *= keeps_input
            outs = ops.column_forward(key, x, shape, weights, biases, saved_as, needs_whole)
            whole, *parts = outs[count:]
            whole = _wrap(whole.to(dtype), mesh, None, whole.shape)
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*weights, *(parts or [x] * keeps_input))
        shapes = [getattr(parameter, "shape", ()) for parameter in parameters]
        ctx.how = key, mesh, x.shape, x.dtype, shapes
        return (*outs[:count], whole)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *incoming: Any) -> tuple[Tensor | None, ...]:
        if all(grad is None for grad in incoming):
            return (None,) * len(ctx.needs_input_grad)
        key, mesh, shape, dtype, shapes = ctx.how
        (*grads, whole), tensors = incoming, list(ctx.saved_tensors)
        term = summed = None
        if whole is not None and whole.placements == (Partial(),):
            term = whole.to_local().to(dtype)
        elif whole is not None:
            summed = whole.full_tensor().to(dtype)
        count, pairs = len(grads), zip(ctx.needs_input_grad[2:], grads * 2, strict=True)
        needs = [ctx.needs_input_grad[1], *(need and grad is not None for need, grad in pairs)]
        weights, saved, asked = tensors[:count], tensors[count:], needs[: count + 1]
        outs = ops.column_backward(key, [*grads, term, summed], shape, weights, saved, asked)
        outs += [_bias_grad(g) for g, need in zip(grads, needs[count + 1 :], strict=True) if need]
        x_grad, *rest = (outs.pop(0) if need else None for need in needs)
        pairs = zip(rest, shapes, strict=True)
        return None, x_grad, *(g if g is None else _wrap(g, mesh, 0, size) for g, size in pairs)


class _Row(torch.autograd.Function):
    """Sums `x @ weight.t()` over the ranks, and adds the bias to the sum."""

    @staticmethod
    def forward(ctx: Any, how: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        key, mesh, dim, shape = how
        key = ops.agree(key, x, [weight], dim, shape, "whole")
        own = shape if dim is None else _shard(torch.empty(shape, device="meta"), mesh, dim).shape
        y = ops.row_forward(key, x, own, weight)
        ctx.how = key, dim, shape
        ctx.save_for_backward(x if ctx.needs_input_grad[2] else None, weight)
        return y if bias is None else y.add_(_shard(bias, mesh, 0) if dim == x.dim() - 1 else bias)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (key, dim, shape), (x, weight) = ctx.how, ctx.saved_tensors
        _, needs_input, needs_weight, needs_bias = ctx.needs_input_grad
        weights = [weight] * needs_input
        if dim is None:
            outs = [grad @ weight] if needs_input else []
        else:
            *outs, grad = ops.row_backward(key, grad, shape, weights, needs_weight or needs_bias)
        weight_grad = matrix(grad).t() @ matrix(x) if needs_weight else None
        return None, *(outs or [None]), weight_grad, _bias_grad(grad) if needs_bias else None


class _Features(torch.autograd.Function):
    """Gathers the last dim into a tensor of `shape`. With `shape=None`, takes this rank's part."""

    @staticmethod
    def forward(ctx: Any, key: Tensor, mesh: DeviceMesh, x: Tensor, shape: Any) -> Tensor:
        key = ops.agree(key, x, [], x.dim() - 1, shape or x.shape, "whole")
        ctx.how = key, mesh, None if shape else x.shape
        if shape:
            return ops.column_forward(key, x, shape, [], [], "")[0]
        return _shard(x, mesh, x.dim() - 1).clone(memory_format=torch.contiguous_format)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        key, mesh, shape = ctx.how
        if shape:
            return None, None, ops.row_backward(key, grad, shape, [], False)[0], None
        return None, None, _shard(grad, mesh, grad.dim() - 1).contiguous(), None


def _operands(parameters: Sequence[DTensor | None]) -> list[Any]:
    return [p if p is None else p.to_local().to(_compute_dtype(p)) for p in parameters]


def _bias_grad(grad: Tensor) -> Tensor:
    return matrix(grad).sum(0, dtype=grad.dtype)


def _unwrap(x: Tensor, mesh: DeviceMesh, dim: int | None) -> tuple[Tensor, int | None, list[int]]:
    """The local tensor, the dim along which it is sharded, and the whole tensor's shape."""
    shape = list(x.shape)
    if isinstance(x, DTensor):
        (layout,) = x.placements
        if type(layout) is Shard:
            return x.to_local(), _checked_dim(layout.dim, x), shape
        return (x.to_local() if layout.is_replicate() else x.full_tensor()), None, shape
    if (dim := _checked_dim(dim, x)) is not None:
        shape[dim] *= mesh.size()
    return x, dim, shape


def _wrap(local: Tensor, mesh: DeviceMesh, dim: int | None, shape: Sequence[int]) -> DTensor:
    """A DTensor whose whole shape is `shape`. By default `from_local` assumes even shards."""
    whole, layout = torch.empty(shape, device="meta"), Replicate() if dim is None else Shard(dim)
    return DTensor.from_local(local, mesh, [layout], shape=whole.shape, stride=whole.stride())


def _shard(x: Tensor, mesh: DeviceMesh, dim: int) -> Tensor:
    return Split.like_shard(x.shape, dim, mesh.size()).region(mesh.get_local_rank()).of(x)


def _checked_dim(dim: int | None, x: Tensor) -> int | None:
    if dim is not None and not -x.dim() <= dim < x.dim():
        raise ValueError(f"the layout {Shard(dim)!r} does not fit a tensor of {x.dim()} dimensions")
    return dim and dim % x.dim()


def _compute_dtype(x: Tensor) -> torch.dtype:
    """What autocast would make of an operand of `F.linear`."""
    kind = x.device.type
    is_on = torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)
    return torch.get_autocast_dtype(kind) if is_on else x.dtype
