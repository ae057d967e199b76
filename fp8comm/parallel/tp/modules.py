"""What a style puts on a module. Dynamo traces this file, so it does little but pass tensors on."""

from types import MethodType
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor, parallel

from fp8comm import _torch_private
from fp8comm.formats import DTYPES
from fp8comm.parallel.tp import linear
from fp8comm.parallel.tp.communication import Communication


class ParallelLinear:
    """Shards an `nn.Linear` as torch's style does. `install` then replaces its `forward`."""

    def __init__(self, module: Any, mesh: DeviceMesh, style: Any, src_rank: int | None) -> None:
        self._module, self._mesh, self._style = module, mesh, style
        self.is_column = isinstance(style, parallel.ColwiseParallel)
        self.input_layout, self._stock_hooks = style.input_layouts[0], list[Any]()
        layouts = (self.input_layout, style.output_layouts[0])
        self._dims: Any = tuple(layout.dim if type(layout) is Shard else None for layout in layouts)
        shards = (Shard(0), Shard(0)) if self.is_column else (Shard(1), Replicate())
        for name, layout in zip(("weight", "bias"), shards, strict=True):
            if (whole := getattr(module, name)) is not None:
                shard = distribute_tensor(whole, mesh, [layout], src_data_rank=src_rank)
                module.register_parameter(name, nn.Parameter(shard, whole.requires_grad))

    def install(self, communication: Communication) -> None:
        self._communication = communication
        while self._stock_hooks:
            self._stock_hooks.pop().remove()
        # For a bound method, unlike a callable object, all blocks can share one compiled graph.
        vars(self._module).setdefault("forward", self.forward)

    def uninstall(self) -> None:
        """Hand the module to torch's style, unless another library has wrapped this `forward`."""
        if self._module.forward == self.forward:
            del self._module.forward
            before, after = _torch_private.hooks_of_style(self._style, self._mesh)
            self._stock_hooks.append(self._module.register_forward_pre_hook(before))
            self._stock_hooks.append(self._module.register_forward_hook(after, prepend=True))

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        if self.input_layout.is_partial() and not isinstance(input, DTensor):
            input = DTensor.from_local(input, self._mesh, [self.input_layout])
        function = linear.columnwise if self.is_column else linear.rowwise
        parameters = self._module.weight, self._module.bias  # FSDP swaps them between calls.
        layouts = (*self._dims, self._style.use_local_output)
        return function(self._communication.reference(), input, parameters, layouts)


class InputHook:
    """Gathers a block's input once, and multiplies it for q, k and v while it arrives.

    The block's own code runs unchanged: each projection finds its product on the tensor it gets.
    """

    def __init__(self, module: nn.Module, mesh: DeviceMesh, style: Any) -> None:
        self._module, self._mesh, self._style = module, mesh, style
        self._id = module.register_forward_pre_hook(self, with_kwargs=True).id

    def install(self, communication: Communication) -> None:
        self._communication = communication
        _torch_private.replace_pre_hook(self._module, self._id, self)

    def uninstall(self) -> None:
        (stock,) = _torch_private.hooks_of_style(self._style, self._mesh)
        _torch_private.replace_pre_hook(self._module, self._id, stock)

    def __call__(self, module: nn.Module, args: Any, kwargs: Any) -> tuple[Any, Any]:
        style, waiting, kwargs = self._style, self._projections(module), dict(kwargs)
        if (layouts := style.input_layouts) is not None:
            if len(args) != len(layouts):
                raise ValueError(
                    f"{type(module).__name__} got {len(args)} positional input(s), but "
                    f"input_layouts has {len(layouts)}; name keyword inputs in input_kwarg_layouts"
                )
            triples = zip(args, layouts, style.desired_input_layouts, strict=True)
            args = tuple(self._prepare(*triple, waiting) for triple in triples)
        for name, layout in style.input_kwarg_layouts.items():
            if name in kwargs:
                target = style.desired_input_kwarg_layouts.get(name)
                kwargs[name] = self._prepare(kwargs[name], layout, target, waiting)
        return args, kwargs

    def _projections(self, module: nn.Module) -> list[Any]:
        names, found = getattr(self._style, "projections", None), []
        for name in dict(module.named_children()) if names is None else names:
            child = module.get_submodule(name)
            # When torch 2.11 compiles, `getattr` with a default finds no `__self__`.
            layer = child.forward.__self__ if isinstance(child.forward, MethodType) else None
            if isinstance(layer, ParallelLinear) and layer.is_column:
                # A projection that FSDP shards by itself has no whole weight until it is called.
                if layer.input_layout.is_replicate() and not isinstance(child, FSDPModule):
                    found.append((child.weight, child.bias))
            elif names is not None:
                raise ValueError(f"the projection {name!r} needs fp8comm.ColwiseParallel")
        return found

    def _prepare(self, x: Any, layout: Any, target: Any, waiting: list[Any]) -> Any:
        """Bring one input to its `target` layout. The projections it feeds leave `waiting`."""
        if layout is None:
            return x
        if not isinstance(x, torch.Tensor):
            raise TypeError(f"an input with a layout must be a tensor, but is {type(x).__name__}")
        x = x if isinstance(x, DTensor) else DTensor.from_local(x, self._mesh, [layout])
        as_local = self._style.use_local_output
        if target is not None and target.is_replicate() and x.dtype in DTYPES and x.dim() > 1:
            width = x.to_local().shape[-1]
            served = [projection for projection in waiting if projection[0].shape[1] == width]
            waiting[:] = [projection for projection in waiting if projection[0].shape[1] != width]
            return linear.share(self._communication.reference(), x, served, as_local)
        x = x if target is None else x.redistribute(placements=[target])
        return x.to_local() if as_local else x
