"""Reads a module or a state dict: its tensors' names, this rank's shards, and its groups."""

import functools
import sys
import types
import weakref
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from fp8comm import runtime, storage
from fp8comm._torch_private.torchao import master_weight
from fp8comm.kernels import changes
from fp8comm.parallel import selection
from fp8comm.storage import QuantizedTensor, QuantizedTensorStorage
from fp8comm.weight_sync.layout import Box, Shape, local_boxes, planes_of
from fp8comm.weight_sync.lora import Merge
from fp8comm.weight_sync.partial import PartialTensor

_DDP = nn.parallel.DistributedDataParallel
_DDP_PREFIX = "module."
_STATISTICS = ("running_mean", "running_var", "num_batches_tracked")
_ALL_RANKS = -1
# Two views count as overlapping if numpy needs more steps to decide. Its stubs refuse an int.
_MAX_WORK: Any = 100_000
_mesh_shapes = weakref.WeakKeyDictionary[Any, Shape]()  # torch computes one anew each time.

Model = nn.Module | Mapping[str, Any]
ShardData = torch.Tensor | QuantizedTensorStorage
PlaneKey = tuple[str, Box, int]
"""A tensor's name, a shard of it, and the plane's number."""


class ModelTensor(NamedTuple):
    """One of the model's tensors, with all its names if it is tied, and this rank's shards."""

    names: tuple[str, ...]
    shape: Shape
    dtype: torch.dtype
    shards: dict[Box, ShardData]
    value: Any
    """The state dict's entry itself."""
    own_names: tuple[str, ...] = ()
    """On a sender, the state dict's keys; `names` are then those that it sends."""
    merge: Merge | None = None

    @property
    def is_vector(self) -> bool:
        return sum(size > 1 for size in self.shape) <= 1

    @property
    def is_statistic(self) -> bool:
        """Whether it is a running statistic of one of torch's norms, which replicas each keep."""
        return (self.own_names or self.names)[0].endswith(_STATISTICS)


def state_dict(model: Model) -> dict[str, Any]:
    """The state dict, without wrappers' parts in its names. FSDP reshards to give it."""
    model = _layers(model)[-1]
    if not isinstance(model, nn.Module | Mapping):
        raise TypeError(f"expected a module or a state dict, but got {type(model).__name__}")
    state = model.state_dict(keep_vars=True) if isinstance(model, nn.Module) else model
    if not all(isinstance(name, str) for name in state):
        raise TypeError("the keys of a state dict must be strings")
    names = list(map(selection.unwrapped, state))
    if isinstance(model, Mapping) and _have_prefix(names):
        names = [name.removeprefix(_DDP_PREFIX) for name in names]
    found: dict[str, Any] = {}
    for name, (key, value) in zip(names, state.items(), strict=True):
        if not name.endswith("_extra_state") and found.setdefault(name, value) is not value:
            raise ValueError(f"without its wrappers' parts, {key} is a second {name}; rename it")
    return found


def _other_spellings(model: Model, names: Collection[str]) -> list[tuple[str, str]]:
    """Pairs of a name with `module.` added or removed, as a sender may have it, and the name.

    A dict cannot say whether `module.` is DDP's prefix or the name of a model's only child.
    """
    if isinstance(model, Mapping) and _have_prefix(list(map(selection.unwrapped, model))):
        return [(_DDP_PREFIX + name, name) for name in names]
    return [(name.removeprefix(_DDP_PREFIX), name) for name in names] if _have_prefix(names) else []


def module_of(model: Model) -> nn.Module | None:
    """The module inside the wrappers, or None for a dict."""
    inner = _layers(model)[-1]
    return inner if isinstance(inner, nn.Module) else None


def read(model: Model) -> list[ModelTensor]:
    found: dict[Hashable, ModelTensor] = {}
    with torch.no_grad():
        for name, value in state_dict(model).items():
            key, shards = shards_of(name, value)
            names = (*found[key].names, name) if key in found else (name,)
            found[key] = ModelTensor(names, tuple(value.shape), value.dtype, shards, value)
    return list(found.values())


def communicators(model: Model, with_ddp: bool = False) -> list[runtime.Communicator]:
    """The groups of the model's meshes, and of its DDP wrapper, in the same order on all ranks."""
    dtensor = _dtensor_class()
    meshes = {x.device_mesh: 0 for x in state_dict(model).values() if isinstance(x, dtensor)}
    groups = [group for mesh in meshes if mesh.get_coordinate() for group in mesh.get_all_groups()]
    if with_ddp:
        groups += [layer.process_group for layer in _layers(model) if isinstance(layer, _DDP)]
    return [runtime.communicator(group) for group in dict.fromkeys(groups) if group.size() > 1]


def families(
    model: Model, tensors: Sequence[ModelTensor], rank: int, has_stages: bool
) -> list[int]:
    """For each tensor, a number that is equal on ranks whose copies need no comparison.

    Those are the replicas of a DTensor in its mesh, of a tensor that DDP manages, and of a buffer.
    `has_stages` says that there may be further ranks, outside the meshes and DDP.
    """
    wrappers = [layer for layer in _layers(model) if isinstance(layer, _DDP)]
    ignored = {selection.unwrapped(name) for ddp in wrappers for name in ddp.parameters_to_ignore}
    dtensor, module = _dtensor_class(), module_of(model)
    buffers = set() if module is None else set(map(id, module.buffers()))
    meshes = {local.value.device_mesh for local in tensors if isinstance(local.value, dtensor)}
    first_ranks = {mesh: int(mesh.mesh.min()) for mesh in meshes if mesh.get_coordinate()}
    of_model = _ALL_RANKS
    if has_stages:
        of_ddp = (min(runtime.communicator(ddp.process_group).global_ranks) for ddp in wrappers)
        of_model = min([*first_ranks.values(), *of_ddp], default=rank)

    def family(local: ModelTensor) -> int:
        if local.is_statistic:
            return _ALL_RANKS
        if isinstance(local.value, dtensor):
            return first_ranks.get(local.value.device_mesh, rank)
        is_replicated = bool(wrappers) or id(local.value) in buffers
        return of_model if is_replicated and ignored.isdisjoint(local.own_names) else rank

    return list(map(family, tensors))


def _have_prefix(names: Collection[str]) -> bool:
    return all(name.startswith(_DDP_PREFIX) for name in names)


def _layers(model: Any) -> list[Any]:
    """The wrappers of DDP and torch.compile, and last the model in them."""
    inner = model.module if isinstance(model, _DDP) else getattr(model, "_orig_mod", None)
    return [model] if inner is None else [model, *_layers(inner)]


def _dtensor_class() -> Any:
    """`DTensor` for `isinstance`, or `()` if nobody has made that slow import yet."""
    return getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ())


def shards_of(
    name: str, value: Any, takes_master_weight: bool = False
) -> tuple[Hashable, dict[Box, ShardData]]:
    """A key that is equal for tied tensors, and the shards that this rank holds."""
    is_dtensor = isinstance(value, _dtensor_class())
    if isinstance(value, PartialTensor):
        return id(value), dict(value.shards)
    held = value.to_local() if is_dtensor else value
    if takes_master_weight:  # Only to read: a write would leave torchao's cached scale behind.
        held = master_weight(held)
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
    key = place, value.shape, memory.stride(), value.dtype, memory.is_conj(), memory.is_neg()
    if not is_dtensor or not value.numel():
        return key, {Box.whole(value.shape): held}
    mesh = value.device_mesh
    if (coordinate := mesh.get_coordinate()) is None:
        return key, {}
    mesh_shape = _mesh_shapes.get(mesh) or _mesh_shapes.setdefault(mesh, mesh.shape)
    try:
        shape, boxes = local_boxes(value.shape, mesh_shape, tuple(coordinate), value.placements)
    except ValueError as error:
        raise ValueError(f"{name} cannot be kept in step: {error}") from None
    if shape != held.shape and (boxes or held.numel()):
        raise ValueError(
            f"{name} has the local shape {tuple(held.shape)}, but {value.placements} of "
            f"{tuple(value.shape)} give {shape}"
        )
    return key, {box: local.of(held) for box, local in boxes}


class ModelView:
    """The receiver's tensors as they are now, to be found by the names in a step's messages."""

    def __init__(self, model: Model) -> None:
        self.tensors = {local.names[0]: local for local in read(model)}
        by_name = {name: local for local in self.tensors.values() for name in local.names}
        self._by_name = {
            spelling: by_name[name] for spelling, name in _other_spellings(model, by_name)
        } | by_name

    def find(self, name: str) -> ModelTensor | None:
        return self._by_name.get(name) or self._by_name.get(selection.unwrapped(name))

    @functools.cached_property
    def addresses(self) -> list[tuple[Any, ...]]:
        planes = self.planes(self.tensors).items()
        return [(name, x.device, x.data_ptr(), x.shape, x.stride()) for (name, _, _), x in planes]

    @functools.cached_property
    def overlapping(self) -> set[str]:
        """The tensors that share an element with another, and are not simply tied to it."""
        found: set[str] = set()
        reaching: list[tuple[str, torch.Tensor, int]] = []
        planes = sorted(self.planes(self.tensors).items(), key=lambda plane: plane[1].data_ptr())
        for (name, _, _), x in planes:
            reaching = [earlier for earlier in reaching if earlier[2] > x.data_ptr()]
            for other, y, _ in reaching:
                if other != name and _share_memory(x, y):
                    found.update((name, other))
            reaching.append((name, x, x.data_ptr() + changes.reach(x)))
        return found

    def planes(self, names: Iterable[str]) -> dict[PlaneKey, torch.Tensor]:
        """The planes of these tensors' shards, apart from empty ones."""
        return {
            (name, box, index): plane
            for name in names
            for box, held in self.tensors[name].shards.items()
            for index, plane in enumerate(planes_of(held))
            if plane.numel()
        }


def _share_memory(x: torch.Tensor, y: torch.Tensor) -> bool:
    try:
        return x.device == y.device and np.shares_memory(_outline(x), _outline(y), _MAX_WORK)
    except RuntimeError:  # numpy's TooHardError.
        return True


def _outline(x: torch.Tensor) -> Any:
    """An array with the tensor's addresses. They may be a GPU's, so it must never be read."""
    interface = {
        "version": 3,
        "data": (x.data_ptr(), True),
        "typestr": f"|V{x.itemsize}",
        "shape": tuple(x.shape),
        "strides": tuple(stride * x.itemsize for stride in x.stride()),
    }
    return np.asarray(types.SimpleNamespace(__array_interface__=interface))
