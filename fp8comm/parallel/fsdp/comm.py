"""What the collectives that an FSDP2 unit calls in place of its own have in common.

FSDP's buffers hold one row for each rank, and in it every parameter's padded shard. All rows are
alike, so one message describes them, and equal units share their tables. As a rule those buffers
are stand-ins, and the exchanges run on their `Columns`.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import torch
import torch.distributed as dist

from fp8comm import _torch_private
from fp8comm._torch_private.fsdp import FSDPUnit
from fp8comm.exchange import Exchange, Network, Slot, Topology, back_to_back
from fp8comm.formats import Format
from fp8comm.parallel import old_defaults
from fp8comm.parallel.fsdp.buffers import Buffer, StandIn
from fp8comm.parallel.gradients import Gradients
from fp8comm.parallel.handle import Hooks
from fp8comm.parallel.selection import describe
from fp8comm.runtime import Communicator, Meter, communicator, record_stock
from fp8comm.wire import Descriptor

_EXCHANGES_KEPT = 32


class Comm:
    """One side of a unit. Without `formats`, or while suspended, it counts what `stock` sends."""

    side: ClassVar[str]
    _lay_out: Callable[..., Exchange]
    """Builds the exchange for one kind of call. `_exchange` remembers the results."""

    def __init__(
        self,
        hooks: Hooks,
        unit: FSDPUnit,
        names: Sequence[str],
        formats: Sequence[Format],
        nodes: Topology,
        gradients: Gradients,
    ) -> None:
        self.hooks, self.unit, self.names, self.formats = hooks, unit, names, formats
        self.nodes, self.gradients, self.stock = nodes, gradients, unit.comm(self.side)
        self._exchange = functools.lru_cache(_EXCHANGES_KEPT)(self._lay_out)

    @classmethod
    def group_of(cls, unit: FSDPUnit) -> dist.ProcessGroup | None:
        return unit.shard_group

    @functools.cached_property
    def whole(self) -> Communicator:
        return communicator(self.group_of(self.unit))

    @property
    def quantizes(self) -> bool:
        return bool(self.formats) and self.hooks.active

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Any:
        return self.stock.allocate(size, dtype=dtype, device=device)

    def alone(self, position: int) -> Exchange:
        """One parameter's share of the unit's collective."""
        raise NotImplementedError

    def kept_bytes(self, position: int) -> int:
        """The memory that weight differences keep for one parameter."""
        return 0

    def had_no_state(self, position: int) -> bool:
        """Whether one parameter is quantized now, but was exact under `register`'s old default."""
        travels_in = functools.partial(self._travels_in, position)
        return old_defaults.had_no_state(self.formats[position], travels_in)

    def stock_bytes(self, position: int) -> int:
        """What torch sends for one parameter."""
        elements = math.prod(self.unit.parameters[position].shard_shape)
        return self._ring_bytes(elements * self._dtype(position).itemsize, self.nodes.size)

    def _stand_in(
        self, kind: type[Buffer], size: Sequence[int], dtype: torch.dtype, device: torch.device
    ) -> torch.Tensor:
        def allocate(use: str) -> torch.Tensor:
            self.whole.warn_once(
                "flat buffers",
                f"FSDP in torch {torch.__version__} uses its buffers in a way that fp8comm does "
                f"not know ({use}). Values are not affected, but steps take a copy more",
            )
            return self.stock.allocate(size, dtype=dtype, device=device)

        # Under `FakeTensorMode` there is no copy to save.
        if self.quantizes and _torch_private.is_real(torch.empty(0, device=device)):
            return StandIn(kind(math.prod(size), dtype, device, allocate), size)
        return self.stock.allocate(size, dtype=dtype, device=device)

    def _meter(self, names: Sequence[str]) -> Meter:
        return Meter(self.hooks._errors, self.side, names)

    def _ring_bytes(self, shard_bytes: int, ranks: int) -> int:
        return shard_bytes * (ranks - 1)

    def _call_stock(self, shard: torch.Tensor, **arguments: Any) -> dist.Work | None:
        nbytes = self._ring_bytes(shard.nbytes, arguments["group"].size())
        record_stock(nbytes, [self.hooks.counters])
        return self.stock(**arguments)

    def _dtype(self, position: int) -> torch.dtype:
        return self.unit.parameters[position].reduce_dtype

    def _descriptor(self, position: int, dtype: torch.dtype | None = None) -> Descriptor:
        shape = self.unit.parameters[position].shard_shape
        return describe(self.formats[position], shape, dtype or self._dtype(position))

    def _travels_in(self, position: int, fmt: Format) -> Format:
        """`fmt`, or `exact` where that would not shrink the parameter."""
        return describe(
            fmt, self.unit.parameters[position].shard_shape, self._dtype(position)
        ).format

    def _network(self, comm: Communicator) -> Network:
        """FSDP may also call us on a part of the group, or on a copy of it."""
        nodes, whole = self.nodes, self.whole
        if comm is not whole:
            members = (whole.group_rank(rank, "each rank") for rank in comm.global_ranks)
            nodes = Topology([nodes.neighbours(member) for member in members])
        return comm.network(comm.queue(self.unit.device), nodes)


def flat_rows(
    descriptors: Sequence[Descriptor], count: int, dtype: torch.dtype | None = None
) -> list[Slot]:
    """The rows of a flat buffer that holds each piece as `dtype`, or as its own."""
    nbytes = sum(math.prod(each.shape) * (dtype or each.dtype).itemsize for each in descriptors)
    message = back_to_back(descriptors, dtype)
    return [Slot(message, rank * nbytes) for rank in range(count)]


def check_size(collective: str, descriptors: Sequence[Descriptor], nbytes: int) -> None:
    expected = sum(descriptor.plain_bytes for descriptor in descriptors)
    if expected != nbytes:
        raise changed_internals(
            f"a unit's shards add up to {expected} bytes, but its {collective} has {nbytes}"
        )


def changed_internals(cause: object) -> RuntimeError:
    return RuntimeError(
        f"FSDP in torch {torch.__version__} does not work as fp8comm expects: {cause}. "
        "Upgrade fp8comm, or use a torch from 2.11 to 2.16"
    )
