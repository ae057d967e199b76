"""What takes the place of an `nn.Linear`'s `forward`. Its parameters stay ordinary DTensors."""

from typing import Any, NamedTuple

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from fp8comm import _torch_private
from fp8comm.overlap.config import Route
from fp8comm.overlap.pieces import Split
from fp8comm.parallel.tp.linear import ColumnLinear, Cut, Exchange, Join, RowLinear
from fp8comm.parallel.tp.site import (
    Linear,
    Settings,
    Site,
    autocast_dtype,
    caster,
    checked_dim,
)

HANDOVER = "_fp8comm_handover"


class Handover(NamedTuple):
    """Rides on a block's gathered input, to the layers that it is given to."""

    products: dict["ColumnLayer", tuple[tuple[object, ...], torch.Tensor]]
    """What the block has computed for a layer during the gather, and under which conditions."""
    sums_gradient: bool
    """Whether the block takes a partial gradient for this input."""


class _Local(torch.autograd.Function):
    """`to_local`, which in torch 2.11 would give an unused projection a gradient of zeros."""

    @staticmethod
    def forward(ctx: Any, parameter: DTensor) -> torch.Tensor:
        ctx.set_materialize_grads(False)
        ctx.layout = (parameter.device_mesh, parameter.placements)
        ctx.sizes = {"shape": parameter.shape, "stride": parameter.stride()}
        return parameter.to_local().detach()

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor | None) -> DTensor | None:
        return None if grad is None else DTensor.from_local(grad, *ctx.layout, **ctx.sizes)


class Layer(Site):
    def __init__(
        self,
        module: nn.Linear,
        mesh: DeviceMesh,
        settings: Settings,
        layouts: tuple[Placement, Placement],
        use_local_output: bool,
    ) -> None:
        super().__init__(mesh, settings)
        self.module, self.use_local_output = module, use_local_output
        self.input_layout, self.output_layout = layouts

    def linear(self, x: torch.Tensor) -> Linear:
        """This rank's weight and bias. FSDP swaps the parameters, so they are looked up anew."""
        weight, bias = self.module.weight, self.module.bias
        assert isinstance(weight, DTensor) and isinstance(bias, DTensor | None)
        cast = caster(x)
        return cast(_Local.apply(weight)), None if bias is None else cast(_Local.apply(bias))


class ColumnLayer(Layer):
    operation, is_column = "ColwiseParallel", True

    @torch.compiler.disable
    def __call__(self, input: torch.Tensor) -> torch.Tensor:
        y = self._product(input)
        last, layout = y.dim() - 1, self.output_layout
        shape = (*y.shape[:-1], self.module.weight.shape[0])
        if layout.is_replicate():
            y = Join.apply(self._for_output(y, shape), y)
        elif not (isinstance(layout, Shard) and checked_dim(layout, y.dim()) == last):
            whole = self.wrap(y, Shard(last), shape).redistribute(placements=[layout])
            return whole.to_local() if self.use_local_output else whole
        return y if self.use_local_output else self.wrap(y, layout, shape)

    def conditions(self, x: torch.Tensor) -> tuple[object, ...]:
        """All that `x`'s product depends on, and that a block's own code could change."""
        parameters = (id(self.module.weight), id(self.module.bias))
        return (_torch_private.version(x), *parameters, torch.is_grad_enabled(), autocast_dtype(x))

    def _product(self, x: torch.Tensor) -> torch.Tensor:
        handover: Handover | None = getattr(x, HANDOVER, None)
        if handover and self in handover.products:
            conditions, product = handover.products.pop(self)
            if conditions == self.conditions(x):
                return product
        if handover and handover.sums_gradient and isinstance(x, DTensor):
            return nn.functional.linear(x.to_local(grad_placements=[Partial()]), *self.linear(x))
        local, split = self.unwrap(x, self.input_layout)
        (product,), _ = multiply(self, local, split, [self.linear(x)])
        return product

    def _for_output(self, y: torch.Tensor, shape: tuple[int, ...]) -> Exchange:
        split = Split.like_shard(shape, y.dim() - 1, self.mesh.size())
        exchange = self.open(y, (), gathers=split)
        if self.settings.spares_logits:
            return exchange._replace(routes=exchange.routes._replace(forward=Route()))
        return exchange


class RowLayer(Layer):
    operation, is_column = "RowwiseParallel", False

    @torch.compiler.disable
    def __call__(self, input: torch.Tensor) -> torch.Tensor:
        x, (weight, bias) = caster(input)(self._local(input)), self.linear(input)
        shape, layout = (*x.shape[:-1], weight.shape[0]), self.output_layout
        dim = checked_dim(layout, x.dim()) if isinstance(layout, Shard) else None
        exchange = self.open(x, [(weight, bias)], shape=shape, scatters=dim)
        y = RowLinear.apply(exchange, x, weight, bias)
        return y if self.use_local_output else self.wrap(y, layout, shape)

    def _local(self, x: torch.Tensor) -> torch.Tensor:
        """This rank's features of every token."""
        layout = x.placements[0] if isinstance(x, DTensor) else self.input_layout
        last = x.dim() - 1
        if type(layout) is Shard and checked_dim(layout, x.dim()) == last:
            return x.to_local() if isinstance(x, DTensor) else x
        if not layout.is_replicate():
            return self.redistribute(x, layout, Shard(last)).to_local()
        whole, _ = self.unwrap(x, Replicate())
        return Cut.apply(self.open(whole, (), scatters=last), whole)


def multiply(
    site: Site, x: torch.Tensor, split: Split | None, linears: list[Linear]
) -> tuple[list[torch.Tensor], Any]:
    """`x`, gathered if it is split, times each linear. Also returns the gathered `x` and split."""
    x = caster(x)(x) if linears else x
    if split is None and not (x.requires_grad and torch.is_grad_enabled()):
        return [nn.functional.linear(x, *linear) for linear in linears], None
    splits_features = split is not None and split.dim == x.dim() - 1
    exchange = site.open(x, () if splits_features else linears, gathers=split)
    *products, gathered = ColumnLinear.apply(exchange, x, *(p for each in linears for p in each))
    return products, (gathered, exchange.split)
