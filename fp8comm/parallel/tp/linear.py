"""Tensor-parallel linear layers on local tensors, as autograd functions.

Weights are as `nn.Linear` keeps them: output features × input features.
"""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch.autograd.function import once_differentiable

from fp8comm import storage
from fp8comm._torch_private import waited
from fp8comm.collectives.counting import profiled
from fp8comm.overlap import scatter
from fp8comm.overlap.config import Route, Routes
from fp8comm.overlap.flight import Channel, Flight, flying
from fp8comm.overlap.gather import Gathering
from fp8comm.overlap.matmul import multiply_arrivals
from fp8comm.overlap.pieces import Product, Split, matrix
from fp8comm.storage import QuantizedTensorStorage

Maybe = torch.Tensor | None


class Exchange(NamedTuple):
    """How one call of a layer communicates, forward and backward."""

    channel: Channel
    routes: Routes
    split: Split | None
    """How the layer's sharded side is split; None where that side is replicated."""

    @contextlib.contextmanager
    def flying(self, name: str, device: torch.device) -> Iterator[Flight]:
        with profiled(name), flying(self.channel, device) as flight:
            yield flight

    def reduce(self, flight: Flight, product: Product, route: Route) -> torch.Tensor:
        if self.split is None:
            return scatter.all_reduce(flight, product, route)
        return scatter.reduce_scatter(flight, product, self.split, route)


class ColumnLinear(torch.autograd.Function):
    """Gathers `x` once and multiplies it by any number of weights, each followed by its bias.

    Returns the products, then the gathered `x` (None if it came replicated). The gradient of that
    is taken as a partial one, which the ranks still have to sum.
    """

    @staticmethod
    def forward(
        ctx: Any, exchange: Exchange, x: torch.Tensor, *parameters: Any
    ) -> tuple[Maybe, ...]:
        x, weights = waited(x), parameters[::2]
        linears = [(w.t(), bias) for w, bias in zip(weights, parameters[1::2], strict=True)]
        ctx.exchange, ctx.rebuild = exchange, None
        ctx.set_materialize_grads(False)
        keeps_input = any(ctx.needs_input_grad[2::2])
        kept: Sequence[Maybe] = (x if keeps_input else None, None, None)
        if exchange.split is None:
            outs, gathered = [Product([(x, w)], bias).compute() for w, bias in linears], None
        else:
            with exchange.flying("column_forward", x.device) as flight:
                gathering = Gathering(flight, x, exchange.split, exchange.routes.forward)
                outs, gathered = multiply_arrivals(gathering, linears), gathering.values
                if keeps_input and (shard := _shard_to_save(exchange, gathering, x)):
                    header = (shard.format, shard.shape, shard._dtype)
                    ctx.rebuild = functools.partial(storage.build_storage, *header)
                    kept = (shard.data, shard.scale_inv, shard.amax)
        ctx.save_for_backward(*kept, *weights)
        return (*outs, gathered)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *incoming: Maybe) -> tuple[Maybe, ...]:
        exchange: Exchange = ctx.exchange
        x, scales, amax, *weights = ctx.saved_tensors
        *grads, gathered_grad = (each if each is None else waited(each) for each in incoming)
        terms = [(grad, w) for grad, w in zip(grads, weights, strict=True) if grad is not None]
        example = terms[0][0] if terms else gathered_grad
        if example is None:
            return (None,) * len(ctx.needs_input_grad)

        x_grad = gathering = None
        with exchange.flying("column_backward", example.device) as flight:
            if x is not None and exchange.split is not None:
                shard = ctx.rebuild(x, scales, amax) if ctx.rebuild else x
                gathering = Gathering(flight, shard, exchange.split, exchange.routes.wgrad)
            # The dgrad matmul runs beside that gather, and the wgrad matmuls beside this sum.
            if ctx.needs_input_grad[1]:
                product = Product(terms, gathered_grad)
                x_grad = exchange.reduce(flight, product, exchange.routes.backward)
            whole = gathering.wait() if gathering else x
            parameter_grads = []
            for index, grad in enumerate(grads):
                needs = ctx.needs_input_grad[2 + 2 * index :]
                parameter_grads.append(_weight_grad(grad, whole) if needs[0] else None)
                parameter_grads.append(_bias_grad(grad) if needs[1] else None)
        return (None, x_grad, *parameter_grads)


class RowLinear(torch.autograd.Function):
    """Sums `x @ weight.t()` over the ranks, and adds the bias to the sum."""

    @staticmethod
    def forward(
        ctx: Any, exchange: Exchange, x: torch.Tensor, weight: torch.Tensor, bias: Maybe
    ) -> torch.Tensor:
        x = waited(x)
        with exchange.flying("row_forward", x.device) as flight:
            out = exchange.reduce(flight, Product([(x, weight.t())]), exchange.routes.forward)
        ctx.exchange = exchange
        ctx.save_for_backward(x if ctx.needs_input_grad[2] else None, weight)
        if bias is not None and exchange.split and exchange.split.dim == out.dim() - 1:
            bias = exchange.split._replace(dim=0).region(exchange.channel.comm.rank).of(bias)
        return out if bias is None else out.add_(bias)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[Maybe, ...]:
        exchange: Exchange = ctx.exchange
        _, needs_input, needs_weight, needs_bias = ctx.needs_input_grad
        (x, weight), grad, split = ctx.saved_tensors, waited(grad), exchange.split
        if split is None:
            x_grads = [Product([(grad, weight)]).compute()] if needs_input else []
        else:
            _, dgrad, wgrad = exchange.routes
            with exchange.flying("row_backward", grad.device) as flight:
                first = second = Gathering(flight, grad, split, dgrad if needs_input else wgrad)
                if needs_input and (needs_weight or needs_bias) and wgrad.format != dgrad.format:
                    second = Gathering(flight, grad, split, wgrad)
                x_grads = multiply_arrivals(first, [(weight, None)] * needs_input)
                grad = second.wait()
        return (
            None,
            x_grads[0] if needs_input else None,
            _weight_grad(grad, x) if needs_weight else None,
            _bias_grad(grad) if needs_bias else None,
        )


class Join(torch.autograd.Function):
    """From shards to a replicated tensor, whose gradient is replicated too."""

    @staticmethod
    def forward(ctx: Any, exchange: Exchange, x: torch.Tensor) -> torch.Tensor:
        ctx.exchange = exchange
        return _gathered(exchange, waited(x), exchange.routes.forward)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[Maybe, ...]:
        return None, _own_shard(ctx.exchange, waited(grad))


class Cut(torch.autograd.Function):
    """From a replicated tensor to this rank's shard."""

    @staticmethod
    def forward(ctx: Any, exchange: Exchange, x: torch.Tensor) -> torch.Tensor:
        ctx.exchange = exchange
        return _own_shard(exchange, waited(x))

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[Maybe, ...]:
        return None, _gathered(ctx.exchange, waited(grad), ctx.exchange.routes.backward)


def _shard_to_save(
    exchange: Exchange, gathering: Gathering, x: torch.Tensor
) -> QuantizedTensorStorage | None:
    """None where `x` itself serves."""
    fmt = exchange.routes.wgrad.format
    if fmt is None or fmt.is_exact:
        return None
    if fmt == exchange.routes.forward.format:
        return gathering.shard(exchange.channel.comm.rank).clone()  # The buffer will be reused.
    return storage.quantize(x, fmt)


def _weight_grad(grad: Maybe, x: torch.Tensor) -> Maybe:
    return None if grad is None else Product([(matrix(grad).t(), matrix(x))]).compute()


def _bias_grad(grad: Maybe) -> Maybe:
    return None if grad is None else matrix(grad).sum(0, dtype=grad.dtype)


def _gathered(exchange: Exchange, x: torch.Tensor, route: Route) -> torch.Tensor:
    assert exchange.split is not None
    with exchange.flying("gather", x.device) as flight:
        return Gathering(flight, x, exchange.split, route).wait()


def _own_shard(exchange: Exchange, whole: torch.Tensor) -> torch.Tensor:
    assert exchange.split is not None
    shard = exchange.split.region(exchange.channel.comm.rank).of(whole)
    return shard.clone(memory_format=torch.contiguous_format)
