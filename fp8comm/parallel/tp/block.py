"""Gathers a block's input once, and multiplies it for q, k and v while it arrives.

The block's own code runs unchanged: each projection finds its product on the tensor it is given.
"""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from torch.autograd.function import once_differentiable
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate
from torch.distributed.tensor.parallel import PrepareModuleInput

from fp8comm.formats import DTYPES
from fp8comm.overlap.pieces import Region
from fp8comm.parallel.tp.layers import HANDOVER, ColumnLayer, Handover, multiply
from fp8comm.parallel.tp.site import Settings, Site


class Block(Site):
    """A forward pre-hook."""

    operation, is_column = "PrepareModuleInput", True

    def __init__(
        self,
        mesh: DeviceMesh,
        settings: Settings,
        layouts: PrepareModuleInput,
        projections: Sequence[str] | None,
    ) -> None:
        super().__init__(mesh, settings)
        self._positional = None
        if layouts.input_layouts is not None and layouts.desired_input_layouts is not None:
            self._positional = list(
                zip(layouts.input_layouts, layouts.desired_input_layouts, strict=True)
            )
        self._keywords = {
            name: (layout, layouts.desired_input_kwarg_layouts.get(name))
            for name, layout in layouts.input_kwarg_layouts.items()
        }
        self._use_local_output, self._projections = layouts.use_local_output, projections

    @torch.compiler.disable
    def __call__(
        self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        if self._positional is not None and len(args) != len(self._positional):
            raise ValueError(
                f"{type(module).__name__} got {len(args)} positional input(s), but input_layouts "
                f"has {len(self._positional)}; name keyword inputs in input_kwarg_layouts"
            )
        waiting = self._consumers(module)
        pairs = zip(args, self._positional or itertools.repeat((None, None)), strict=False)
        args = tuple(self._prepare(value, *layouts, waiting) for value, layouts in pairs)
        named = {
            name: self._prepare(kwargs[name], *layouts, waiting)
            for name, layouts in self._keywords.items()
            if name in kwargs
        }
        return args, kwargs | named

    def _consumers(self, module: nn.Module) -> list[ColumnLayer]:
        if self._projections is None:
            children = list(module.children())
        else:
            children = list(map(module.get_submodule, self._projections))
            for name, child in zip(self._projections, children, strict=True):
                if not isinstance(child.forward, ColumnLayer):
                    raise ValueError(f"the projection {name!r} needs fp8comm.ColwiseParallel")
        # A projection that FSDP shards by itself has no whole weight until it is called.
        return [
            child.forward
            for child in children
            if isinstance(child.forward, ColumnLayer)
            and child.forward.input_layout.is_replicate()
            and not isinstance(child, FSDPModule)
        ]

    def _prepare(
        self, x: Any, layout: Placement | None, target: Placement | None, waiting: list[ColumnLayer]
    ) -> Any:
        """Takes the layers that it serves off `waiting`."""
        if layout is None:
            return x
        if not isinstance(x, torch.Tensor):
            raise TypeError(f"an input with a layout must be a tensor, but is {type(x).__name__}")
        if target is None or not target.is_replicate() or x.dtype not in DTYPES or x.dim() < 2:
            current = x.placements[0] if isinstance(x, DTensor) else layout
            return self._finish(self.redistribute(x, layout, target or current))

        local, split = self.unwrap(x, layout)
        layers = [each for each in waiting if each.module.weight.shape[1] == local.shape[-1]]
        waiting[:] = [each for each in waiting if each not in layers]
        if split is None and not layers:
            return self._finish(self.redistribute(x, layout, target))
        products, gathered = multiply(self, local, split, [each.linear(x) for each in layers])

        # Outside inference mode a tensor has a version, which shows if the block writes to it.
        records = torch.is_grad_enabled()
        with torch.inference_mode(False), torch.set_grad_enabled(records):
            if split is None:
                whole = self.redistribute(_with_version(local), target, target)
            else:
                values, split = gathered
                own = split.region(self.mesh.get_local_rank())
                whole = _Replicated.apply(_with_version(values.to(x.dtype)), self.mesh, own)
            handed = self._finish(whole)
        ready = {
            each: (each.conditions(handed), y) for each, y in zip(layers, products, strict=True)
        }
        setattr(handed, HANDOVER, Handover(ready, sums_gradient=split is not None))
        return handed

    def _finish(self, x: DTensor) -> torch.Tensor:
        return x.to_local() if self._use_local_output else x


class _Replicated(torch.autograd.Function):
    """Wraps a gathered tensor, and hands back its gradient unsummed.

    `DTensor.from_local` would all-reduce a partial gradient, which the gather then summed again.
    """

    @staticmethod
    def forward(ctx: Any, gathered: torch.Tensor, mesh: DeviceMesh, own: Region) -> DTensor:
        ctx.own = own
        return DTensor.from_local(gathered, mesh, [Replicate()], run_check=False)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: DTensor) -> tuple[torch.Tensor, None, None]:
        if grad.placements == (Partial(),):
            return grad.to_local(), None, None
        # Every rank has the whole gradient, so each adds in only its own tokens.
        whole = grad.full_tensor()
        partial = whole.new_zeros(whole.shape)
        ctx.own.of(partial).copy_(ctx.own.of(whole))
        return partial, None, None


def _with_version(x: torch.Tensor) -> torch.Tensor:
    return x.clone() if x.is_inference() else x
