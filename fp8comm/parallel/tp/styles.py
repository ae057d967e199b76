"""Styles for `parallelize_module` that take torch's arguments, and formats."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import (
    DTensor,
    Placement,
    Replicate,
    Shard,
    distribute_tensor,
    parallel,
)

from fp8comm import _text
from fp8comm.formats import FormatLike
from fp8comm.overlap import Userbuffers
from fp8comm.overlap.entries import COLUMN_LAYERS, ROW_LAYERS, check_spelling
from fp8comm.parallel.tp.block import Block
from fp8comm.parallel.tp.layers import ColumnLayer, RowLayer
from fp8comm.parallel.tp.site import Overlap, Settings, Site

LinearStyle = parallel.ColwiseParallel | parallel.RowwiseParallel


class _Quantized(parallel.ParallelStyle):
    """Takes our arguments, and passes the others on to torch's style of the same name."""

    def __init__(
        self,
        *,
        activations: FormatLike | None = None,
        grads: FormatLike | None = None,
        overlap: Overlap = None,
        layer: str | None = None,
        buffers: Userbuffers | None = None,
        agree: bool = True,
        **layouts: Any,
    ) -> None:
        super().__init__(**layouts)
        settings = Settings.checked(activations, grads, overlap, buffers, agree)
        if layer is not None:
            check_layer(layer, self)
        elif overlap is not None:
            choices = " or ".join(map(repr, layers_for(self)))
            raise ValueError(f"overlap needs layer={choices}, to say which entries apply")
        self.settings = dataclasses.replace(settings, layer=layer)

    def _apply(self, module: nn.Module, device_mesh: DeviceMesh) -> nn.Module:
        check_mesh(device_mesh)
        if reason := why_stock(self, module):
            _text.warn(f"{type(self).__name__} does not quantize here: {reason}")
            return super()._apply(module, device_mesh)  # type: ignore[safe-super]
        check_is_new(self, module)
        install(self, module, device_mesh, self.settings, self.src_data_rank)
        return module

    def __repr__(self) -> str:
        formats = f"activations={self.settings.activations}, grads={self.settings.grads}"
        return f"{super().__repr__()[:-1]}, {formats})"


class ColwiseParallel(_Quantized, parallel.ColwiseParallel):
    """torch's `ColwiseParallel`, with quantized collectives.

    `activations` is the format of the forward collective and `grads` that of the backward one;
    None leaves a side to torch. `overlap` is an `OverlapConfig`, whose entries for `layer` ("qkv"
    or "fc1") apply. `buffers` are `Userbuffers`. Ranks compare shapes at every call, so local
    shards may be uneven; `agree=False` promises that they are even, or DTensors of a true shape.
    """

    __module__ = "fp8comm"


class RowwiseParallel(_Quantized, parallel.RowwiseParallel):
    """torch's `RowwiseParallel`, with `fp8comm.ColwiseParallel`'s further arguments.

    `layer` is "proj" or "fc2".
    """

    __module__ = "fp8comm"


class PrepareModuleInput(_Quantized, parallel.PrepareModuleInput):
    """torch's `PrepareModuleInput`, with `fp8comm.ColwiseParallel`'s further arguments.

    An input that becomes `Replicate()` is gathered once and multiplied, as it arrives, for all the
    block's `projections`; their gradients for it are summed in one collective. By default these
    are its children with `fp8comm.ColwiseParallel` that take a replicated input of that width.
    """

    __module__ = "fp8comm"

    def __init__(self, *, projections: Sequence[str] | None = None, **arguments: Any) -> None:
        super().__init__(**arguments)
        if isinstance(projections, str):
            raise TypeError(f"projections is a list of names, such as [{projections!r}]")
        self.projections = projections if projections is None else tuple(projections)


def install(
    style: Any, module: nn.Module, mesh: DeviceMesh, settings: Settings, src_data_rank: int | None
) -> Site:
    """Lay `module` out as torch's `style` does, communicating as `settings` say."""
    site: Site
    if isinstance(style, parallel.PrepareModuleInput):
        site = Block(mesh, settings, style, getattr(style, "projections", None))
        module.register_forward_pre_hook(site, with_kwargs=True)
    else:
        assert isinstance(module, nn.Linear)
        is_column = isinstance(style, parallel.ColwiseParallel)
        placements: dict[str, Placement] = {
            "weight": Shard(0) if is_column else Shard(1),
            "bias": Shard(0) if is_column else Replicate(),
        }
        for name, placement in placements.items():
            if (whole := getattr(module, name)) is not None:
                shard = distribute_tensor(whole, mesh, [placement], src_data_rank=src_data_rank)
                module.register_parameter(name, nn.Parameter(shard, whole.requires_grad))
        layouts = (style.input_layouts[0], style.output_layouts[0])
        kind = ColumnLayer if is_column else RowLayer
        site = kind(module, mesh, settings, layouts, style.use_local_output)
        module.forward = site  # type: ignore[method-assign]
    return site


def why_stock(style: object, module: nn.Module) -> str | None:
    """Why torch's own style must handle `module`; None if ours can."""
    if isinstance(style, parallel.PrepareModuleInput):
        targets = (
            *(style.desired_input_layouts or ()),
            *style.desired_input_kwarg_layouts.values(),
        )
        return None if Replicate() in targets else "no input becomes Replicate()"
    if not isinstance(module, nn.Linear):
        return f"{type(module).__name__} is not an nn.Linear"
    forward = vars(module).get("forward")
    if type(module).forward is not nn.Linear.forward or not isinstance(forward, Site | None):
        return f"this {type(module).__name__} has a forward of its own"
    if set(module.state_dict(keep_vars=True)) - {"weight", "bias"}:
        return f"this {type(module).__name__} holds more than a weight and a bias"
    if isinstance(style, parallel.RowwiseParallel) and style.output_layouts[0].is_partial():
        return "a Partial output is not communicated"
    return None


def check_is_new(style: object, module: nn.Module) -> None:
    if isinstance(style, LinearStyle) and isinstance(module.weight, DTensor):
        raise ValueError(
            f"this {type(module).__name__} is already distributed. Use fp8comm's styles in place "
            "of torch's, not after them, and before fully_shard"
        )


def check_mesh(mesh: object) -> None:
    if not isinstance(mesh, DeviceMesh):
        raise TypeError(f"mesh must be a DeviceMesh, but is {type(mesh).__name__}")
    if mesh.ndim != 1:
        raise ValueError(f"the mesh has {mesh.ndim} dimensions; pass one, such as mesh['tp']")


def layers_for(style: object) -> tuple[str, str]:
    """The names that a style's module can have: in attention, and in an MLP."""
    return ROW_LAYERS if isinstance(style, parallel.RowwiseParallel) else COLUMN_LAYERS


def check_layer(layer: str, style: object) -> None:
    check_spelling("layer", layer, COLUMN_LAYERS + ROW_LAYERS)
    if layer not in layers_for(style):
        choices = " or ".join(map(repr, layers_for(style)))
        raise ValueError(f"the layer of a {type(style).__name__} is {choices}, not {layer!r}")
