"""Reads a module or a state dict as this rank's part of each tensor."""

import sys
from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import nn

from fp8comm import storage
from fp8comm.parallel.weights.boxes import Box, Shape, local_boxes
from fp8comm.storage import QuantizedTensor, QuantizedTensorStorage

Model = nn.Module | Mapping[str, Any]
Held = torch.Tensor | QuantizedTensorStorage

_DDP = nn.parallel.DistributedDataParallel


class Local(NamedTuple):
    """A tensor, under all its names if it is tied."""

    names: tuple[str, ...]
    shape: Shape
    dtype: torch.dtype
    shards: dict[Box, Held]
    value: Any


def entries(model: Model) -> dict[str, Any]:
    """By the names that a checkpoint has. FSDP reshards its parameters for this."""
    model = _layers(model)[-1]
    if not isinstance(model, nn.Module | Mapping):
        raise TypeError(f"expected a module or a state dict, but got {type(model).__name__}")
    state = model.state_dict(keep_vars=True) if isinstance(model, nn.Module) else model
    if not all(isinstance(name, str) for name in state):
        raise TypeError("the keys of a state dict must be strings")
    return {
        name.replace("_orig_mod.", ""): value
        for name, value in state.items()
        if not name.endswith("_extra_state")
    }


def read(model: Model) -> list[Local]:
    found: dict[Hashable, Local] = {}
    dtensor = _dtensor_class()
    with torch.no_grad():
        for name, value in entries(model).items():
            key, shards = _shards(name, value, isinstance(value, dtensor))
            names = (*found[key].names, name) if key in found else (name,)
            found[key] = Local(names, tuple(value.shape), value.dtype, shards, value)
    return list(found.values())


def groups(model: Model, with_replicas: bool = False) -> list[dist.ProcessGroup]:
    """Those that join this rank to the others that hold the model, in an order that all share."""
    dtensor = _dtensor_class()
    meshes = {each.device_mesh: 0 for each in entries(model).values() if isinstance(each, dtensor)}
    found = [group for mesh in meshes if mesh.get_coordinate() for group in mesh.get_all_groups()]
    if with_replicas:
        found += [each.process_group for each in _layers(model) if isinstance(each, _DDP)]
    return [group for group in dict.fromkeys(found) if group.size() > 1]


def _layers(model: Any) -> list[Any]:
    """The wrappers of DDP and torch.compile, and last the model in them."""
    inner = model.module if isinstance(model, _DDP) else getattr(model, "_orig_mod", None)
    return [model] if inner is None else [model, *_layers(inner)]


def _dtensor_class() -> Any:
    """Importing it is slow, and until somebody has, there is none."""
    return getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ())


def _shards(name: str, value: Any, is_dtensor: bool) -> tuple[Hashable, dict[Box, Held]]:
    """What tied tensors have in common, and the boxes that this rank holds."""
    held = value.to_local() if is_dtensor else value
    if not is_dtensor and isinstance(held, QuantizedTensor):
        held = held.quantized_storage
    if not is_dtensor and isinstance(held, QuantizedTensorStorage):
        memory = held.data
        if held.format.is_exact:
            held = memory.view(held._dtype).view(held.shape)
    else:
        memory = storage.require_plain(held, name)
    if memory.is_meta:
        raise ValueError(f"{name} is on the meta device, and has no values")
    place = (memory.device, memory.data_ptr()) if memory.numel() else id(value)
    key = place, value.shape, memory.stride(), value.dtype
    if not is_dtensor or not value.numel():
        return key, {Box.whole(value.shape): held}
    mesh = value.device_mesh
    if mesh.get_coordinate() is None:
        return key, {}
    layout = tuple(value.shape), mesh.shape, tuple(mesh.get_coordinate()), value.placements
    try:
        shape, boxes = local_boxes(*layout)
    except ValueError as error:
        raise ValueError(f"{name} cannot be kept in step: {error}") from None
    if shape != held.shape and (boxes or held.numel()):
        raise ValueError(
            f"{name} has the local shape {tuple(held.shape)}, but {value.placements} of "
            f"{tuple(value.shape)} give {shape}"
        )
    return key, {box: local.of(held) for box, local in boxes}
