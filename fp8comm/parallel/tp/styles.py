"""Styles for `parallelize_module` that take torch's arguments, and formats."""

from collections.abc import Sequence
from typing import Any

from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, parallel

from fp8comm import _text
from fp8comm.formats import FormatLike
from fp8comm.overlap import COLUMN_LAYERS, ROW_LAYERS, Userbuffers, check_spelling
from fp8comm.parallel.tp.communication import Communication, Options, Overlap
from fp8comm.parallel.tp.modules import InputHook, ParallelLinear
from fp8comm.storage import StochasticRounding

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
        rounding: StochasticRounding | None = None,
        within_nodes: FormatLike | None = None,
        ranks_per_node: int | None = None,
        scaled_matmul: bool = False,
        **layouts: Any,
    ) -> None:
        super().__init__(**layouts)
        given = (activations, grads, overlap, buffers, agree, rounding, ranks_per_node)
        self.options = Options(
            *given, layer, scaled_matmul=scaled_matmul, within_nodes=within_nodes
        )
        if layer is not None or overlap is not None:
            check_layer(layer, self)

    def _apply(self, module: nn.Module, device_mesh: DeviceMesh) -> nn.Module:
        check_mesh(device_mesh)
        if reason := why_stock(self, module):
            _text.warn(f"{type(self).__name__} does not quantize here: {reason}")
            return super()._apply(module, device_mesh)  # type: ignore[safe-super]
        check_is_new(self, module)
        communication = Communication(device_mesh, self.options, self)
        parallelize(self, module, device_mesh, self.src_data_rank).install(communication)
        return module

    def __repr__(self) -> str:
        activations, grads = self.options.formats
        return f"{super().__repr__()[:-1]}, activations={activations}, grads={grads})"


class ColwiseParallel(_Quantized, parallel.ColwiseParallel):
    """torch's `ColwiseParallel`, with quantized collectives. It takes torch's arguments too.

    Args:
        activations: The format of the forward collective. None leaves it to torch.
        grads: The format of the backward collective. None leaves it to torch.
        overlap: An `OverlapConfig`, its file or its mapping. None is no overlap.
        layer: Whose entries of `overlap` apply: "qkv" or "fc1".
        buffers: `Userbuffers` to communicate in.
        agree: Whether ranks exchange the lengths of a sharded input at every call. False promises
            that local shards are even, and that DTensors have their true shape.
        rounding: A `StochasticRounding` for the gradients. Save its state with your checkpoint.
        within_nodes: In a group that spans nodes, a format for the hop of each sum within a node.
        ranks_per_node: Takes this many consecutive ranks for a node, in place of what is detected.
        scaled_matmul: Quantize the weights of layers that gather their input, too, and multiply
            the arriving bytes with torch's scaled matmul. The backward pass is unchanged.

    Raises:
        TypeError, ValueError: If an argument is wrong.
    """

    __module__ = "fp8comm"


class RowwiseParallel(_Quantized, parallel.RowwiseParallel):
    """torch's `RowwiseParallel`, with quantized collectives.

    It takes torch's arguments and those of `fp8comm.ColwiseParallel`. `layer` is "proj" or "fc2".
    Its forward pass gathers nothing, so `scaled_matmul` does not change it.
    """

    __module__ = "fp8comm"


class PrepareModuleInput(_Quantized, parallel.PrepareModuleInput):
    """torch's `PrepareModuleInput`, with one quantized gather for all of a block's projections.

    An input that becomes `Replicate()` is multiplied for each projection as it arrives, and their
    gradients for it are summed in one collective. It takes torch's arguments and those of
    `fp8comm.ColwiseParallel`.

    Args:
        projections: The names of the layers to serve. By default they are the block's children
            with `fp8comm.ColwiseParallel` that take a replicated input of that width.
    """

    __module__ = "fp8comm"

    def __init__(self, *, projections: Sequence[str] | None = None, **arguments: Any) -> None:
        super().__init__(**arguments)
        if isinstance(projections, str):
            raise TypeError(f"projections is a list of names, such as [{projections!r}]")
        self.projections = projections if projections is None else tuple(projections)


def parallelize(style: Any, module: nn.Module, mesh: DeviceMesh, src_rank: int | None) -> Any:
    """Shard `module` as torch's `style` does. Returns what the caller must then `install`."""
    if isinstance(style, LinearStyle):
        return ParallelLinear(module, mesh, style, src_rank)
    return InputHook(module, mesh, style)


def why_stock(style: Any, module: nn.Module) -> str | None:
    """Why torch's own style must handle `module`; None if ours can."""
    if isinstance(style, parallel.PrepareModuleInput):
        targets = *(style.desired_input_layouts or ()), *style.desired_input_kwarg_layouts.values()
        return None if Replicate() in targets else "no input becomes Replicate()"
    if not isinstance(module, nn.Linear):
        return f"{type(module).__name__} is not an nn.Linear"
    if getattr(module.forward, "__func__", None) not in (nn.Linear.forward, ParallelLinear.forward):
        return f"this {type(module).__name__} has a forward of its own"
    if set(module.state_dict(keep_vars=True)) - {"weight", "bias"}:
        return f"this {type(module).__name__} holds more than a weight and a bias"
    if style.output_layouts[0].is_partial():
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


def check_layer(layer: str | None, style: object) -> None:
    choices = " or ".join(map(repr, layers_for(style)))
    if layer is None:
        raise ValueError(f"overlap needs layer={choices}, to say which entries apply")
    check_spelling("layer", layer, COLUMN_LAYERS + ROW_LAYERS)
    if layer not in layers_for(style):
        raise ValueError(f"the layer of a {type(style).__name__} is {choices}, not {layer!r}")
