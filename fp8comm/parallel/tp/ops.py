"""The custom ops: each is a collective with the matmuls that it overlaps, on local tensors.

`agree` takes a module's key, and the others take the key that it returns. Weights are as
`nn.Linear` keeps them: output × input features. `shape` tells the compiler what to expect. An op
can return no None, so a list of results holds only those that were asked for.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fp8comm import storage
from fp8comm.formats import get_format
from fp8comm.overlap import Gathering, Product, matrix, reduce
from fp8comm.parallel.tp import communication
from fp8comm.parallel.tp.communication import ModuleCall

Shape = Sequence[int]
Tensors = list[Tensor]
OptionalTensors = list[Tensor | None]


def _op(function: Callable[..., Any]) -> Any:
    # The replay of a CUDA graph would skip the agreement and the counters.
    name, tags = f"fp8comm::tp_{function.__name__}", (torch.Tag.cudagraph_unsafe,)
    return torch.library.custom_op(name, function, mutates_args=(), tags=tags)


@_op
def column_forward(
    key: Tensor,
    x: Tensor,
    shape: Shape,
    weights: Tensors,
    biases: OptionalTensors,
    fmt: str,
    whole: bool = True,
) -> Tensors:
    """Gather `x`. Returns its products, the gathered `x`, and this shard's tensors in `fmt`.

    Without `whole`, the gathered `x` may hold any values.
    """
    call = ModuleCall(key)
    forward, _, wgrad = call.routes
    with call.overlapping("column_forward", x.device) as jobs:
        scaled = call.scaled_format(x) if weights else None
        gathering = Gathering(jobs, x, call.split, forward, decodes=scaled is None)
        operands = (storage.quantize(weight, scaled) if scaled else weight for weight in weights)
        linears = [(weight.t(), bias) for weight, bias in zip(operands, biases, strict=True)]
        outs = [*gathering.multiply(linears, whole), gathering.values]
        if fmt and wgrad.format:
            if wgrad.format == forward.format:
                shard = gathering.shard(call.comm.rank).clone()  # The buffer will be reused.
            else:
                shard = storage.quantize(x, wgrad.format)
            outs += [part for part in (shard.data, shard.scale_inv, shard.amax) if part is not None]
    return outs


@_op
def column_backward(
    key: Tensor,
    grads: OptionalTensors,
    shape: Shape,
    weights: Tensors,
    saved: Tensors,
    needs: list[bool],
) -> Tensors:
    """The gradients of the input, which has `shape`, and of each weight, as far as `needs` says.

    `grads` are those of the products, and then two for the gathered input: this rank's term of its
    gradient, or else the sum. `saved` is the input or its parts, if a weight needs it.
    """
    example = next(grad for grad in grads if grad is not None)
    call, (*grads, addend, summed) = ModuleCall(key), grads
    if summed is not None:
        # Every rank has the whole gradient, so each adds in only its own tokens.
        own, addend = call.split.region(call.comm.rank), summed.new_zeros(summed.shape)
        own.of(addend).copy_(own.of(summed))
    _, backward, wgrad = call.routes
    x: Any = saved[0] if saved else None
    if len(saved) > 1 and wgrad.format:
        amax = saved[2] if wgrad.format.stores_amax else None
        x = storage.build_storage(wgrad.format, shape, example.dtype, x, saved[1], amax)
    with call.overlapping("column_backward", example.device) as jobs:
        gathering = saved and call.split and Gathering(jobs, x, call.split, wgrad)
        # The dgrad matmul runs beside that gather, and the wgrad matmuls beside this sum.
        terms = [(grad, w) for grad, w in zip(grads, weights, strict=True) if grad is not None]
        outs = [reduce(jobs, Product(terms, addend), call.split, backward)] if needs[0] else []
        x = gathering.wait() if gathering else x
        wanted = (grad for grad, need in zip(grads, needs[1:], strict=True) if need)
        products = (Product([(matrix(grad).t(), matrix(x))]) for grad in wanted)  # type: ignore[arg-type]
        return outs + [product.compute(None, jobs.tuning) for product in products]


@_op
def row_forward(key: Tensor, x: Tensor, shape: Shape, weight: Tensor) -> Tensor:
    """Sum `x @ weight.t()` over the ranks, and keep this rank's part."""
    call = ModuleCall(key)
    with call.overlapping("row_forward", x.device) as jobs:
        return reduce(jobs, Product([(x, weight.t())]), call.split, call.routes.forward)


@_op
def row_backward(key: Tensor, grad: Tensor, shape: Shape, weights: Tensors, wgrad: bool) -> Tensors:
    """Returns the gathered `grad`'s products, then itself, in the wgrad format if `wgrad`."""
    call = ModuleCall(key)
    dgrad, last = call.routes.backward, call.routes.wgrad if wgrad else call.routes.backward
    with call.overlapping("row_backward", grad.device) as jobs:
        first = second = Gathering(jobs, grad, call.split, dgrad if weights else last)
        if weights and last.format != dgrad.format:
            second = Gathering(jobs, grad, call.split, last)
        return [*first.multiply([(weight, None) for weight in weights], True), second.wait()]


agree = _op(communication.agree)
agree.register_fake(lambda key, *_: torch.empty_like(key))
row_forward.register_fake(lambda key, x, shape, weight: x.new_empty(shape))


@row_backward.register_fake
def _(key: Tensor, grad: Tensor, shape: Shape, weights: Tensors, wgrad: bool) -> Tensors:
    return [grad.new_empty((*shape[:-1], n)) for n in (*(w.shape[1] for w in weights), shape[-1])]


@column_forward.register_fake
def _(
    key: Tensor, x: Tensor, shape: Shape, weights: Tensors, biases: Any, name: str, *_: Any
) -> Tensors:
    outs = [x.new_empty((*shape[:-1], n)) for n in (*(w.shape[0] for w in weights), shape[-1])]
    if fmt := name and get_format(name):
        outs.append(x.new_empty(fmt.data_shape(x.shape, x.dtype), dtype=torch.uint8))
        outs.append(x.new_empty(fmt.scale_shape(x.shape), dtype=fmt.scale_dtype))
        outs += [x.new_empty(1, dtype=torch.float32)] if fmt.stores_amax else []
    return outs


@column_backward.register_fake
def _(key: Tensor, grads: Any, shape: Shape, weights: Tensors, _: Any, needs: Any) -> Tensors:
    pairs = zip([shape, *(weight.shape for weight in weights)], needs, strict=True)
    example = next(grad for grad in grads if grad is not None)
    return [example.new_empty(size) for size, need in pairs if need]
