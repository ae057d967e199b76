"""What a tensor-parallel module keeps between calls, and when its ranks compare those calls.

A custom op takes no Python object, so it finds its module by a key. The key is a CPU tensor, and so
an input of a compiled graph: were it a constant, each block of a model would be compiled anew.
"""

import dataclasses
import os
import weakref
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor.parallel import RowwiseParallel

from fp8comm import overlap, runtime
from fp8comm.exchange import Topology, consecutive
from fp8comm.formats import Format, FormatLike, check_dtype, get_format
from fp8comm.overlap import BULK, Jobs, OverlapConfig, Route, Routes, Split, Userbuffers
from fp8comm.parallel.gradients import Gradients
from fp8comm.parallel.handle import Hooks
from fp8comm.runtime import Call, Counters, Meter, MismatchError, agreeing, communicator
from fp8comm.storage import StochasticRounding
from fp8comm.wire import Descriptor

Overlap = OverlapConfig | Mapping[str, Any] | str | os.PathLike[str] | None
Reference = tuple[Tensor, Tensor, str, str]
"""A `Communication` as values that a compiled graph can hold: its key, the key for gathering its
output, the format in which a sharded input is saved ("" for unquantized), and `agree`'s `kind`."""

SIDES = ("activations", "grads", "wgrad")
"""What the table of `register_tp` calls a module's routes."""

_by_id = weakref.WeakValueDictionary[int, "Communication"]()


@dataclasses.dataclass
class Options:
    """The arguments that our styles take besides torch's."""

    activations: FormatLike | None
    grads: FormatLike | None
    overlap: Overlap
    buffers: Userbuffers | None
    agree: bool
    rounding: StochasticRounding | None
    ranks_per_node: int | None
    layer: str | None = None
    exact_logits: bool = False
    hooks: Hooks | None = None
    scaled_matmul: bool = False
    within_nodes: FormatLike | None = None

    def __post_init__(self) -> None:
        if isinstance(self.overlap, str | os.PathLike):
            self.overlap = OverlapConfig.from_yaml(self.overlap)
        elif not isinstance(self.overlap, OverlapConfig | None):
            self.overlap = OverlapConfig(self.overlap)
        max_tokens = overlap.max_tokens_of(self.buffers)
        runtime.check_ranks_per_node(self.ranks_per_node)
        self.formats = [f if f is None else get_format(f) for f in (self.activations, self.grads)]
        if self.scaled_matmul and self.activations is None and self.overlap is None:
            raise ValueError("scaled_matmul multiplies quantized activations; give their format")
        self.gradients = Gradients(self.grads, False, self.rounding)
        self.near = runtime.within_nodes_format(self.within_nodes)
        self.gradients.check([self.near] if self.near else [])
        self.compared: dict[str, Any] = {"max_tokens": max_tokens, "agree": bool(self.agree)}
        self.compared["ranks_per_node"] = self.ranks_per_node
        self.compared["within_nodes"] = self.near and str(self.near)
        self.compared["scaled_matmul"] = bool(self.scaled_matmul)
        self.compared["rounding"] = self.gradients.settings["rounding"]
        """What must be equal on all ranks, besides each module's routes."""


class Communication:
    """One module's routes, counters and topology."""

    def __init__(self, mesh: DeviceMesh, options: Options, style: object, name: str = "") -> None:
        self.mesh, self.options, self.style = mesh, options, type(style).__name__
        is_column = not isinstance(style, RowwiseParallel)
        activations, grads = options.formats
        routes = Routes(
            Route(activations), Route(grads), Route(activations if is_column else grads)
        )
        if isinstance(options.overlap, OverlapConfig) and options.layer:
            routes = options.overlap._routes(options.layer, activations, grads)
        hooks = options.hooks
        totals = (hooks.counters,) if hooks else ()
        meters = (Meter(hooks._errors, side, [name]) if hooks else None for side in SIDES)
        forward, backward, wgrad = (
            route._replace(counters=(Counters(), *totals), meter=meter)
            for route, meter in zip(routes, meters, strict=True)
        )
        # For its weight gradient, a column layer gathers its input, and a row layer a gradient.
        wgrad = wgrad._replace(rounding=None if is_column else options.rounding)
        self.routes = Routes(forward, backward._replace(rounding=options.rounding), wgrad)
        options.gradients.check(
            route.format for route in self.routes if route.format and route.rounding
        )
        self.stock_routes = Routes(*[Route(counters=totals)] * 3)
        self.spelled, saved = ", ".join(map(str, routes)), routes.wgrad.format
        self._saved_as = saved.name if saved and not saved.is_exact else ""
        self.agreed: dict[int | None, Topology] = {}
        """The topology, for each dim along which all ranks have compared a call."""
        self.__setstate__({})

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A copy needs keys of its own: one for torch's collectives, and one for its routes."""
        vars(self).update(state)
        _by_id[id(self)] = self
        self._keys = [self.key(is_active) for is_active in (False, True)]

    def key(self, is_active: bool, ndim: int = 0, split: Split | None = None) -> Tensor:
        dim, lengths = split or (-1, [0] * self.mesh.size())
        key = torch.tensor([id(self), is_active, ndim, dim, *lengths], device="cpu")
        vars(key)["owner"] = self  # A backward pass may outlive its module.
        return key

    def reference(self) -> Reference:
        is_active = self.options.hooks is None or self.options.hooks.active
        stock, ours = self._keys
        key = ours if is_active else stock
        output_key = stock if self.options.exact_logits else key
        kind = "compiled shard" if torch.compiler.is_compiling() else "shard"
        return key, output_key, self._saved_as if is_active else "", kind


class ModuleCall:
    """What a key stands for: a module, its routes and buffers, and after `agree` a split."""

    def __init__(self, key: Tensor) -> None:
        identity, self.is_active, ndim, dim, *lengths = key.numpy().tolist()
        self.module = module = _by_id[identity]
        self.comm = communicator(module.mesh.get_group())
        self.split: Any = None if dim < 0 else Split(dim, tuple(lengths))
        self.routes = module.routes if self.is_active else module.stock_routes
        self.buffers = module.options.buffers if self.is_active else None
        if self.split and dim == ndim - 1:
            # A matmul needs whole rows, so there is nothing to interleave, nor tokens to size by.
            whole = (r._replace(method=r.method and BULK, num_splits=None) for r in self.routes)
            self.routes, self.buffers = Routes(*whole), None

    def scaled_format(self, x: Tensor) -> Format | None:
        """The format to quantize the weights in for a scaled matmul with `x`, if one is used."""
        fmt = self.routes.forward.format
        if not self.module.options.scaled_matmul or fmt is None or fmt.is_exact:
            return None
        if self.split.dim == x.dim() - 1:
            overlap.warn_of_decoding("its input is split along the features, and not the tokens")
            return None
        return fmt

    def overlapping(self, name: str, device: torch.device) -> AbstractContextManager[Jobs]:
        topology = self.module.agreed[self.split.dim if self.split else None]
        near = self.module.options.near
        return Jobs(self.comm, device, topology, self.buffers, within_nodes=near).running(name)


def agree(
    key: Tensor, x: Tensor, weights: list[Tensor], dim: int | None, shape: Sequence[int], kind: str
) -> Tensor:
    """Check a call whose whole tensor has `shape`, and is split along `dim`. Returns its key.

    `kind` is "whole" if every rank knows that shape: then only a first call is compared. A "shard"
    does not tell how long its peers are, and a "compiled shard" has to fit `shape`.
    """
    call, is_shard, splits_features = ModuleCall(key), kind != "whole", dim == len(shape) - 1
    module, comm, options = call.module, call.comm, call.module.options
    split = None if dim is None else Split.like_shard(shape, dim, comm.size)
    compares = dim not in module.agreed or (is_shard and options.agree)
    if compares:
        comm.adopt(weights[0].device if weights else x.device)
    with agreeing(comm, module.style, compares) as ranks:
        comm.check_device(x.device)
        _check_operands(x, [] if is_shard and splits_features else weights)
        overlap.check_tokens(call.buffers)
        if compares:
            settings: dict[str, Any] = {"suspension": not call.is_active, "dim": dim}
            if dim not in module.agreed:
                settings |= {"routes": module.spelled, **options.compared}
            if kind == "compiled shard":
                settings["whole shape (compiled code takes shards to be even)"] = str(shape)
            sent = Descriptor(get_format("exact"), tuple(x.shape if is_shard else shape), x.dtype)
            agreed = ranks.agree(Call(module.style, tuple(settings.items()), (sent,)))
    if compares:
        lengths = agreed.lengths(dim if is_shard else None)
        if split and is_shard and lengths != split.lengths:
            if kind != "shard" or not options.agree:
                raise MismatchError(
                    f"{module.style}: the ranks' lengths along dim {dim} are {list(lengths)}; for "
                    "uneven local tensors leave agree on, and do not compile"
                )
            split = Split(split.dim, lengths)
        per_node = options.ranks_per_node
        module.agreed[dim] = consecutive(comm.size, per_node) if per_node else agreed.topology
    if not splits_features:
        overlap.check_tokens(call.buffers, (split.whole_shape(shape) if split else shape)[:-1])
    return module.key(call.is_active, len(shape), split)


def _check_operands(x: Tensor, weights: Sequence[Tensor]) -> None:
    check_dtype(x.dtype, "the input")
    for weight in weights:
        if x.shape[-1:] != weight.shape[1:]:
            raise ValueError(
                f"this rank's weight takes {weight.shape[1]} features, "
                f"but its input has shape {tuple(x.shape)}; check input_layouts"
            )
        if x.dtype != weight.dtype:
            raise ValueError(f"the input is {x.dtype}, but the weight is {weight.dtype}")
