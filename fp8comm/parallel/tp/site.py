"""What every tensor-parallel module does before it communicates: check, agree, choose routes."""

import dataclasses
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard

from fp8comm.collectives.agreement import Call, MismatchError, Refusing
from fp8comm.collectives.communicator import communicator
from fp8comm.collectives.counting import Counters
from fp8comm.collectives.topology import Topology
from fp8comm.formats import Format, FormatLike, check_dtype, get_format
from fp8comm.overlap import OverlapConfig, Userbuffers
from fp8comm.overlap.config import Route, Routes
from fp8comm.overlap.entries import BULK
from fp8comm.overlap.flight import Channel, settle
from fp8comm.overlap.matmul import check_tokens
from fp8comm.overlap.pieces import Split
from fp8comm.parallel.handle import Hooks
from fp8comm.parallel.tp.linear import Exchange
from fp8comm.wire import Descriptor

Overlap = OverlapConfig | Mapping[str, Any] | str | os.PathLike[str] | None
Linear = tuple[torch.Tensor, torch.Tensor | None]


@dataclasses.dataclass(frozen=True)
class Settings:
    """The arguments that our styles take besides torch's."""

    activations: Format | None
    grads: Format | None
    overlap: OverlapConfig | None
    buffers: Userbuffers | None
    agree: bool
    layer: str | None = None
    spares_logits: bool = False
    hooks: Hooks | None = None

    @staticmethod
    def checked(
        activations: FormatLike | None,
        grads: FormatLike | None,
        overlap: Overlap,
        buffers: Userbuffers | None,
        agree: bool,
    ) -> "Settings":
        if isinstance(overlap, str | os.PathLike):
            overlap = OverlapConfig.from_yaml(overlap)
        elif not isinstance(overlap, OverlapConfig | None):
            overlap = OverlapConfig(overlap)
        if not isinstance(buffers, Userbuffers | None):
            raise TypeError(f"buffers must be Userbuffers, but is {type(buffers).__name__}")
        forward, backward = (
            fmt if fmt is None else get_format(fmt) for fmt in (activations, grads)
        )
        return Settings(forward, backward, overlap, buffers, bool(agree))

    def routes(self, is_column: bool) -> Routes:
        if self.overlap is None or self.layer is None:
            return Routes.without_overlap(is_column, self.activations, self.grads)
        return self.overlap._routes(self.layer, self.activations, self.grads)


class Site:
    """One module's place in the communication."""

    operation: str
    is_column: bool

    def __init__(self, mesh: DeviceMesh, settings: Settings) -> None:
        self.mesh = mesh
        self.configure(settings)

    def configure(self, settings: Settings) -> None:
        self.settings = settings
        totals = (settings.hooks.counters,) if settings.hooks else ()
        routes = settings.routes(self.is_column)
        self.routes = Routes(*(each._replace(counters=(Counters(), *totals)) for each in routes))
        self._spelled = ", ".join(map(str, routes))
        self._topology: Topology | None = None

    def open(
        self,
        x: torch.Tensor,
        linears: Sequence[Linear],
        *,
        shape: Sequence[int] | None = None,
        gathers: Split | None = None,
        scatters: int | None = None,
    ) -> Exchange:
        """Agree on a tensor of `shape`, by default that of `x`, which `linears` will multiply.

        `gathers` is how the tensor is split if this rank's view is right; `scatters` is the dim
        that its sum is split along. With neither, it is summed whole.
        """
        comm, settings = communicator(self.mesh.get_group()), self.settings
        is_active = settings.hooks is None or settings.hooks.active
        routes = self.routes if is_active else Routes(Route(), Route(), Route())
        buffers = settings.buffers if is_active else None
        shape, split = tuple(x.shape if shape is None else shape), gathers

        # The first call compares even where the caller has promised that there is no need.
        compares = settings.agree or self._topology is None
        with Refusing(comm, self.operation, compares):
            comm.check_device(x.device)
            check_operands(x, linears)
            check_tokens(buffers, ())
        if compares:
            compared = (
                ("routes", self._spelled if is_active else "suspended"),
                ("dim", gathers.dim if gathers else scatters),
                ("max_tokens", buffers.max_tokens if buffers else None),
                ("agree", settings.agree),
            )
            call = Call(self.operation, compared, (Descriptor(_EXACT, shape, x.dtype),))
            topology, lengths = settle(comm, call, gathers.dim if gathers else None, True)
            if gathers and not settings.agree and lengths != gathers.lengths:
                raise MismatchError(
                    f"{self.operation} has agree=False, but the ranks' lengths along dim "
                    f"{gathers.dim} are {list(lengths)}; leave agree on for uneven local tensors"
                )
            self._topology, split = topology, gathers and Split(gathers.dim, lengths)
        assert self._topology is not None
        if scatters is not None:
            split = Split.like_shard(shape, scatters, comm.size)

        if split and split.dim == len(shape) - 1:
            # A matmul needs whole rows, so there is nothing to interleave, nor tokens to size by.
            routes = Routes(
                *(r._replace(method=r.method and BULK, num_splits=None) for r in routes)
            )
            buffers = None
        check_tokens(buffers, (split.whole_shape(shape) if split else shape)[:-1])
        return Exchange(Channel(comm, self._topology, buffers), routes, split)

    def unwrap(self, x: torch.Tensor, layout: Placement) -> tuple[torch.Tensor, Split | None]:
        """The local tensor, and how it claims to be split: None if it is replicated."""
        if isinstance(x, DTensor):
            (layout,) = x.placements
        if type(layout) is not Shard and not layout.is_replicate():
            x, layout = self.redistribute(x, layout, Replicate()), Replicate()
        local = x.to_local() if isinstance(x, DTensor) else x
        if not isinstance(layout, Shard):
            return local, None
        dim, size = checked_dim(layout, x.dim()), self.mesh.size()
        if isinstance(x, DTensor):
            return local, Split.like_shard(x.shape, dim, size)
        return local, Split(dim, (x.shape[dim],) * size)

    def redistribute(self, x: torch.Tensor, layout: Placement, target: Placement) -> DTensor:
        """With torch's own collectives."""
        if not isinstance(x, DTensor):
            x = DTensor.from_local(x, self.mesh, [layout], run_check=False)
        return x if x.placements == (target,) else x.redistribute(placements=[target])

    def wrap(self, local: torch.Tensor, layout: Placement, shape: Sequence[int]) -> DTensor:
        """`from_local` alone would take the shards to be even."""
        whole = torch.empty(shape, device="meta")
        return DTensor.from_local(
            local, self.mesh, [layout], run_check=False, shape=whole.shape, stride=whole.stride()
        )


_EXACT = get_format("exact")


def checked_dim(layout: Shard, ndim: int) -> int:
    if not -ndim <= layout.dim < ndim:
        raise ValueError(f"the layout {layout!r} does not fit a tensor of {ndim} dimensions")
    return layout.dim % ndim


def check_operands(x: torch.Tensor, linears: Sequence[Linear]) -> None:
    check_dtype(x.dtype, "the input")
    for weight, _ in linears:
        if x.shape[-1:] != weight.shape[1:]:
            raise ValueError(
                f"this rank's weight takes {weight.shape[1]} features, "
                f"but its input has shape {tuple(x.shape)}; check input_layouts"
            )
        if x.dtype != weight.dtype:
            raise ValueError(f"the input is {x.dtype}, but the weight is {weight.dtype}")


def autocast_dtype(x: torch.Tensor) -> torch.dtype | None:
    kind = x.device.type
    is_on = torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)
    return torch.get_autocast_dtype(kind) if is_on else None


def caster(x: torch.Tensor) -> Callable[[Any], Any]:
    """What autocast would do to the operands of `F.linear`."""
    dtype = autocast_dtype(x)
    return lambda each: each if dtype is None or each is None else each.to(dtype)
