"""What a tensor-parallel module keeps between calls, and when its ranks compare those calls.

A custom op takes no Python object, so it finds its module by a key. The key is a CPU tensor, and so
an input of a compiled graph: were it a constant, each block of a model would be compiled anew.
"""

import contextlib
import dataclasses
import itertools
import os
import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor.parallel import RowwiseParallel

from fp8comm.exchange import Topology, profiled
from fp8comm.formats import FormatLike, check_dtype, get_format
from fp8comm.overlap import (
    BULK,
    Channel,
    Jobs,
    OverlapConfig,
    Route,
    Routes,
    Split,
    Userbuffers,
    check_tokens,
    overlapping,
    settle,
)
from fp8comm.parallel.handle import Hooks
from fp8comm.runtime import Agreeing, Call, Counters, MismatchError, communicator
from fp8comm.wire import Descriptor

Overlap = OverlapConfig | Mapping[str, Any] | str | os.PathLike[str] | None
Reference = tuple[Tensor, Tensor, str, str]
"""A `Communication` in terms that a graph can hold: its key, the key for gathering its output, the
format in which a sharded input is saved ("" for as it is), and that input's `kind` for `agree`."""

_numbers = itertools.count()
_by_number = weakref.WeakValueDictionary[int, "Communication"]()


@dataclasses.dataclass
class Options:
    """The arguments that our styles take besides torch's."""

    activations: FormatLike | None
    grads: FormatLike | None
    overlap: Overlap
    buffers: Userbuffers | None
    agree: bool
    layer: str | None = None
    exact_logits: bool = False
    hooks: Hooks | None = None

    def __post_init__(self) -> None:
        if isinstance(self.overlap, str | os.PathLike):
            self.overlap = OverlapConfig.from_yaml(self.overlap)
        elif not isinstance(self.overlap, OverlapConfig | None):
            self.overlap = OverlapConfig(self.overlap)
        if not isinstance(self.buffers, Userbuffers | None):
            raise TypeError(f"buffers must be Userbuffers, but is {type(self.buffers).__name__}")
        self.formats = [f if f is None else get_format(f) for f in (self.activations, self.grads)]

    def compared(self) -> dict[str, Any]:
        """What must be equal on all ranks, besides each module's routes."""
        return {"max_tokens": self.buffers and self.buffers.max_tokens, "agree": bool(self.agree)}


class Communication:
    """One module's routes, counters and topology."""

    def __init__(self, mesh: DeviceMesh, options: Options, style: object) -> None:
        self.mesh, self.options, self.style = mesh, options, type(style).__name__
        if isinstance(options.overlap, OverlapConfig) and options.layer:
            routes = options.overlap._routes(options.layer, *options.formats)
        else:
            routes = Routes.without_overlap(
                not isinstance(style, RowwiseParallel), *options.formats
            )
        totals = (options.hooks.counters,) if options.hooks else ()
        self.routes = Routes(*(each._replace(counters=(Counters(), *totals)) for each in routes))
        self.compared = {"routes": ", ".join(map(str, routes)), **options.compared()}
        saved = routes.wgrad.format
        self._saved_as = saved.name if saved and not saved.is_exact else ""
        self.agreed: dict[int | None, Topology] = {}
        """For each dim that it has communicated along. All ranks have an entry, or none has."""
        self.__setstate__({})

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A copy needs keys of its own: one for torch's collectives, and one for its routes."""
        vars(self).update(state)
        _by_number[number := next(_numbers)] = self
        self._keys = [self.key(number, is_active) for is_active in (False, True)]

    def key(
        self, number: int, is_active: bool, ndim: int = 0, split: Split | None = None
    ) -> Tensor:
        dim, lengths = split or (-1, [0] * self.mesh.size())
        key = torch.tensor([number, is_active, ndim, dim, *lengths], device="cpu")
        vars(key)["owner"] = self  # A backward pass may outlive its module.
        return key

    def reference(self) -> Reference:
        is_active = self.options.hooks is None or self.options.hooks.active
        output_key = self._keys[is_active and not self.options.exact_logits]
        kind = "compiled shard" if torch.compiler.is_compiling() else "shard"
        return self._keys[is_active], output_key, self._saved_as if is_active else "", kind


class ModuleCall:
    """What a key stands for. Once ranks have agreed on a call, its key also holds their split."""

    def __init__(self, key: Tensor) -> None:
        self._number, self._is_active, ndim, dim, *lengths = key.numpy().tolist()
        self.module = module = _by_number[self._number]
        self.comm = communicator(module.mesh.get_group())
        self.split: Any = None if dim < 0 else Split(dim, tuple(lengths))
        self.routes = module.routes if self._is_active else Routes(Route(), Route(), Route())
        self._buffers = module.options.buffers if self._is_active else None
        if self.split and dim == ndim - 1:
            # A matmul needs whole rows, so there is nothing to interleave, nor tokens to size by.
            whole = (r._replace(method=r.method and BULK, num_splits=None) for r in self.routes)
            self.routes, self._buffers = Routes(*whole), None

    def agree(
        self, x: Tensor, weights: list[Tensor], dim: int | None, shape: Sequence[int], kind: str
    ) -> Tensor:
        """Check a call whose tensor has `shape` in all, and is split along `dim`; return its key.

        `kind` is "whole" if every rank knows that shape: then only a first call is compared. A
        "shard" does not tell how long its peers are, and a "compiled shard" has to fit `shape`.
        """
        module, is_shard, is_first = self.module, kind != "whole", dim not in self.module.agreed
        split = None if dim is None else Split.like_shard(shape, dim, self.comm.size)
        splits_features, agree = dim == len(shape) - 1, module.options.agree
        compares = is_first or (is_shard and agree)
        with Agreeing(self.comm, module.style, compares):
            self.comm.check_device(x.device)
            _check_operands(x, [] if is_shard and splits_features else weights)
            check_tokens(self._buffers, ())
        if compares:
            settings: dict[str, Any] = {"suspension": not self._is_active, "dim": dim}
            settings |= module.compared if is_first else {}
            if kind == "compiled shard":
                settings["whole shape (compiled code takes shards to be even)"] = str(shape)
            sent = Descriptor(get_format("exact"), tuple(x.shape if is_shard else shape), x.dtype)
            call = Call(module.style, tuple(settings.items()), (sent,))
            topology, lengths = settle(self.comm, call, dim if is_shard else None, True)
            if split and is_shard and lengths != split.lengths:
                if kind != "shard" or not agree:
                    raise MismatchError(
                        f"{module.style} {'is compiled' if agree else 'has agree=False'}, but the "
                        f"ranks' lengths along dim {dim} are {list(lengths)}; for uneven local "
                        "tensors leave agree on and do not compile"
                    )
                split = Split(split.dim, lengths)
            module.agreed[dim] = topology
        if not splits_features:
            check_tokens(self._buffers, (split.whole_shape(shape) if split else shape)[:-1])
        return module.key(self._number, self._is_active, len(shape), split)

    @contextlib.contextmanager
    def overlapping(self, name: str, device: torch.device) -> Iterator[Jobs]:
        topology = self.module.agreed[self.split.dim if self.split else None]
        with (
            profiled(name),
            overlapping(Channel(self.comm, topology, self._buffers), device) as jobs,
        ):
            yield jobs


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
