"""What the collectives that an FSDP2 unit calls in place of its own have in common.

FSDP's buffers hold one row for each rank, and in it every parameter's padded shard. All rows are
alike, so one message describes them, and equal units share their tables. Usually the buffers hold
no memory (see `buffers`), and exchanges run on the parameters' own tensors, as `Columns`.
"""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar

import torch
import torch.distributed as dist

from fp8comm import _torch_private
from fp8comm._torch_private.fsdp import FSDPUnit
from fp8comm.exchange import Exchange, Network, Slot, Topology, back_to_back
from fp8comm.formats import Format
from fp8comm.parallel import old_defaults
from fp8comm.parallel.fsdp.buffers import Buffer, StandIn
from fp8comm.parallel.gradients import Gradients, Lossy
from fp8comm.parallel.handle import Hooks, Row
from fp8comm.parallel.registration import changed_internals
from fp8comm.parallel.selection import describe
from fp8comm.runtime import Communicator, Meter, communicator, record_stock
from fp8comm.wire import Descriptor

_EXCHANGES_KEPT = 32


class UnitCollective:
    """Replaces one of a unit's collectives: that of its "weights", "grads" or "replicas".

    Without `formats`, or while suspended, it calls torch's own, `stock`, and counts the bytes.
    """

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
        self._selected = formats
        self._exchange = functools.lru_cache(_EXCHANGES_KEPT)(self._lay_out)

    @functools.cached_property
    def whole(self) -> Communicator:
        """The communicator of the whole group on which this collective was registered."""
        return communicator(self.unit.group_of(self.side))

    @property
    def quantizes(self) -> bool:
        return bool(self.formats) and self.hooks.active

    def switch(self, is_on: bool) -> None:
        """Take the formats that it was made with, or none. The options may have changed too."""
        self.formats = self._selected if is_on else []
        self._exchange.cache_clear()

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Any:
        return self.stock.allocate(size, dtype=dtype, device=device)

    def alone(self, position: int) -> Exchange:
        """The exchange that would send only the parameter at `position`."""
        raise NotImplementedError

    def kept_bytes(self, position: int) -> int:
        """The memory that weight differences keep for one parameter."""
        return 0

    def had_no_state(self, position: int) -> bool:
        """Whether one parameter is quantized now, but was exact under `register`'s old default."""
        shape, dtype = self.unit.parameters[position].shard_shape, self._dtype(position)
        parts = self.nodes.size if self.side == "replicas" else 1  # An all-reduce cuts it again.
        return old_defaults.had_no_state(self.formats[position], shape, dtype, parts)

    def positions(self, only_trainable: bool) -> list[int]:
        trains = (held.parameter.requires_grad for held in self.unit.parameters)
        return [position for position, flag in enumerate(trains) if flag or not only_trainable]

    def residuals(self, only_trainable: bool) -> Iterator[tuple[str, Lossy]]:
        """The gradients that have a residual, with their names."""
        for position in self.positions(only_trainable) if self.gradients.residuals else ():
            if (alone := self.alone(position)).loses(0):
                held = self.unit.parameters[position]
                shape = f"{tuple(held.parameter.shape)}, split along dim {held.shard_dim},"
                yield self.names[position], Lossy(alone, shape)

    def rows(self) -> Iterator[Row]:
        positions = self.positions(only_trainable=self.side != "weights")
        if not self.formats:
            for position in positions:
                elements = math.prod(self.unit.parameters[position].shard_shape)
                sent = self._ring_bytes(elements * self._dtype(position).itemsize, self.nodes.size)
                yield Row(self.names[position], self.side, None, sent, sent)
            return
        parts = {position: self.alone(position) for position in positions}
        # The residual mirrors the whole buffer, so exact gradients take up room in it too.
        is_lossy = self.side != "weights" and any(alone.loses(0) for alone in parts.values())
        for position, alone in parts.items():
            (sent, plain, *_), fmt = alone.traffic, alone.stages[0].format
            kept = self.gradients.residual_bytes(alone) if is_lossy else self.kept_bytes(position)
            yield Row(self.names[position], self.side, fmt, plain, sent, kept)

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

    def _network(self, comm: Communicator) -> Network:
        """The network of `comm`, which may be a part of the registered group, or a copy of it."""
        nodes, whole = self.nodes, self.whole
        if comm is not whole:
            members = (whole.group_rank(rank, "each rank") for rank in comm.global_ranks)
            nodes = Topology([nodes.neighbours(member) for member in members])
        return comm.network(comm.queue(self.unit.device), nodes, self.gradients.within_nodes)


def flat_rows(
    descriptors: Sequence[Descriptor], count: int, dtype: torch.dtype | None = None
) -> list[Slot]:
    """The rows of a flat buffer that holds each piece as `dtype`, or as its own."""
    nbytes = sum(math.prod(shard.shape) * (dtype or shard.dtype).itemsize for shard in descriptors)
    message = back_to_back(descriptors, dtype)
    return [Slot(message, rank * nbytes) for rank in range(count)]


def check_size(collective: str, descriptors: Sequence[Descriptor], nbytes: int) -> None:
    expected = sum(descriptor.plain_bytes for descriptor in descriptors)
    if expected != nbytes:
        raise changed_internals(
            "FSDP", f"a unit's shards add up to {expected} bytes, but its {collective} has {nbytes}"
        )
