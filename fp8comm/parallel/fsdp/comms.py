"""The collectives that one FSDP2 unit calls in place of its own.

FSDP's buffers hold one row for each rank, and in it every parameter's padded shard. All rows are
alike, so one message describes them, and equal units share their tables.
"""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any, ClassVar

import torch
import torch.distributed as dist

from fp8comm import _streams, exchange
from fp8comm._torch_private import FSDPParameter, FSDPUnit
from fp8comm.collectives import Op, parse_op
from fp8comm.exchange import Exchange, Input, Network, Scaling, Slot, Sums, Topology, back_to_back
from fp8comm.formats import DTYPES, Format
from fp8comm.parallel.gradients import Gradients
from fp8comm.parallel.handle import Hooks
from fp8comm.parallel.selection import all_reduce_bytes, describe, exact_like, replicated
from fp8comm.runtime import Communicator, Job, communicator, record_stock
from fp8comm.wire import Descriptor

_EXCHANGES_KEPT = 32


class Comm:
    """One side of a unit. Without `formats`, or while suspended, it counts what `stock` sends."""

    side: ClassVar[str]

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

    def stock_bytes(self, position: int) -> int:
        """What torch sends for one parameter."""
        nbytes = (
            math.prod(self.unit.parameters[position].shard_shape) * self._dtype(position).itemsize
        )
        return self._ring_bytes(nbytes, self.nodes.size)

    def _ring_bytes(self, shard_bytes: int, ranks: int) -> int:
        return shard_bytes * (ranks - 1)

    def _leave(self, shard: torch.Tensor, **arguments: Any) -> dist.Work | None:
        nbytes = self._ring_bytes(shard.nbytes, arguments["group"].size())
        record_stock(nbytes, [self.hooks.counters])
        return self.stock(**arguments)

    def _dtype(self, position: int) -> torch.dtype:
        return self.unit.parameters[position].reduce_dtype

    def _descriptor(self, position: int, dtype: torch.dtype | None = None) -> Descriptor:
        shape = self.unit.parameters[position].shard_shape
        return describe(self.formats[position], shape, dtype or self._dtype(position))

    def _network(self, comm: Communicator) -> Network:
        """FSDP may also call us on a part of the group, or on a copy of it."""
        nodes, whole = self.nodes, self.whole
        if comm is not whole:
            members = (whole.group_rank(rank, "each rank") for rank in comm.global_ranks)
            nodes = Topology([nodes.neighbours(member) for member in members])
        return comm.network(comm.queue(self.unit.device), nodes)

    def _lay_out(self, *key: Any) -> Exchange:
        raise NotImplementedError


class AllGather(Comm):
    side = "weights"

    def __call__(
        self,
        output_tensor: torch.Tensor,
        input_tensor: torch.Tensor,
        group: dist.ProcessGroup,
        async_op: bool = False,
    ) -> dist.Work | None:
        x, out = input_tensor, output_tensor
        if not self.quantizes:
            return self._leave(x, output_tensor=out, input_tensor=x, group=group, async_op=async_op)
        comm = communicator(group)
        gather = self._exchange(comm, self.unit.is_resharded, x.dtype, x.nbytes)
        job = Job(comm.queue(x.device), gather, [x], [out])
        # On CUDA, FSDP has put us on a stream of its own. On the CPU it would block on a prefetch.
        in_background = async_op or not _streams.has_streams(x.device)
        handle = job.submit("fsdp_all_gather", None, in_background, [self.hooks.counters])
        return handle and handle.work()

    def alone(self, position: int) -> Exchange:
        return self._gathering(self.whole, [self._descriptor(position)])

    def _dtype(self, position: int) -> torch.dtype:
        return self.unit.parameters[position].gather_dtype

    def _gathering(self, comm: Communicator, descriptors: Sequence[Descriptor]) -> Exchange:
        network = self._network(comm)

        def build() -> Exchange:
            rows = _rows(descriptors, comm.size)
            return exchange.all_gather(network, rows[0].message, rows)

        return comm.cache.get((AllGather, network, tuple(descriptors)), build)

    def _lay_out(self, *key: Any) -> Exchange:
        comm, is_resharded, dtype, nbytes = key
        # A uint8 buffer holds a mixture of dtypes.
        common = None if dtype == torch.uint8 else dtype
        descriptors = [self._descriptor(position, common) for position in range(len(self.formats))]
        if is_resharded:
            shards = self.whole.size // comm.size
            pairs = zip(self.unit.parameters, descriptors, strict=True)
            descriptors = [_regathered(each, first, shards) for each, first in pairs]
        _check_size("all-gather", descriptors, nbytes)
        return self._gathering(comm, descriptors)


class _Reduction(Comm):
    """What the two reductions of gradients share."""

    operation: ClassVar[str]

    def alone(self, position: int) -> Exchange:
        return self._reducing(self.whole, (position,), self._dtype(position), Scaling())

    def _reduce(self, x: Input, out: torch.Tensor, group: dist.ProcessGroup, op: Op) -> None:
        if (positions := self.unit.reducing) is None:
            raise changed_internals("it reduced gradients without calling foreach_reduce")
        comm = communicator(group)
        reduce = self._exchange(comm, positions, out.dtype, out.nbytes, parse_op(op, comm.size)[1])
        names = tuple(self.names[position] for position in positions)
        job = self.gradients.job(comm.queue(out.device), reduce, names, x, out)
        # FSDP never waits for it, so it must be complete, or on FSDP's stream, on return.
        job.submit(self.operation, None, False, [self.hooks.counters])

    def _reducing(
        self, comm: Communicator, positions: Sequence[int], dtype: torch.dtype, scaling: Scaling
    ) -> Exchange:
        raise NotImplementedError

    def _lay_out(self, *key: Any) -> Exchange:
        comm, positions, dtype, nbytes, scaling = key
        if dtype not in DTYPES:
            raise TypeError(
                f"these gradients have become {dtype} since register_fsdp, and only float32, "
                "float16 and bfloat16 are quantized; convert the model before registering it"
            )
        _check_size("reduction", [self._descriptor(each, dtype) for each in positions], nbytes)
        return self._reducing(comm, positions, dtype, scaling)


class ReduceScatter(_Reduction):
    side, operation = "grads", "fsdp_reduce_scatter"

    def __call__(
        self,
        output_tensor: torch.Tensor,
        input_tensor: torch.Tensor,
        group: dist.ProcessGroup,
        op: Op,
        **options: Any,
    ) -> dist.Work | None:
        x, out = input_tensor, output_tensor
        if not self.quantizes:
            return self._leave(
                out, output_tensor=out, input_tensor=x, group=group, op=op, **options
            )
        self._reduce(x, out, group, op)
        return None

    def _reducing(
        self, comm: Communicator, positions: Sequence[int], dtype: torch.dtype, scaling: Scaling
    ) -> Exchange:
        network = self._network(comm)
        descriptors = tuple(self._descriptor(position, dtype) for position in positions)

        def build() -> Exchange:
            rows = _rows(descriptors, comm.size)
            return exchange.reduce_scatter(network, rows, Sums((dtype,), scaling), dtype)

        return comm.cache.get((ReduceScatter, network, descriptors, scaling), build)


class AllReduce(_Reduction):
    """Between replicas, on what the reduce-scatter has left: one padded shard of each gradient."""

    side, operation = "replicas", "fsdp_all_reduce"

    @classmethod
    def group_of(cls, unit: FSDPUnit) -> dist.ProcessGroup | None:
        return unit.replica_group

    def __call__(
        self, tensor: torch.Tensor, group: dist.ProcessGroup, op: Op, **options: Any
    ) -> dist.Work | None:
        if not self.quantizes:
            return self._leave(tensor, tensor=tensor, group=group, op=op, **options)
        self._reduce(tensor, tensor, group, op)
        return None

    def _ring_bytes(self, shard_bytes: int, ranks: int) -> int:
        return all_reduce_bytes(shard_bytes, ranks)

    def _reducing(
        self, comm: Communicator, positions: Sequence[int], dtype: torch.dtype, scaling: Scaling
    ) -> Exchange:
        shapes = [self.unit.parameters[position].shard_shape for position in positions]
        starts = itertools.accumulate(map(math.prod, shapes), initial=0)
        parts = tuple(
            replicated(self.formats[position], shape, dtype, start, comm.size)
            for position, shape, start in zip(positions, shapes, starts, strict=False)
        )
        network, sums = self._network(comm), Sums((dtype,), scaling)
        return comm.cache.get(
            (AllReduce, network, parts, sums),
            lambda: exchange.all_reduce(network, parts, [dtype], sums, dtype),
        )


SIDES: dict[str, type[Comm]] = {each.side: each for each in (AllGather, ReduceScatter, AllReduce)}


def changed_internals(cause: object) -> RuntimeError:
    return RuntimeError(
        f"FSDP in torch {torch.__version__} does not work as fp8comm expects: {cause}. "
        "Upgrade fp8comm, or use a torch from 2.11 to 2.16"
    )


def _rows(descriptors: Sequence[Descriptor], count: int) -> list[Slot]:
    message = back_to_back(descriptors)
    return [Slot(message, rank * message.plain_bytes) for rank in range(count)]


def _regathered(each: FSDPParameter, first: Descriptor, shards: int) -> Descriptor:
    """Several shards that have been decoded once, as the backward pass gathers them again.

    It must see the forward pass's weights. Quantizing twice keeps them only where the blocks are
    the same and their scales are powers of two.
    """
    fmt, shape, dtype = first
    same_blocks = len(shape) == 2 and each.shard_dim == 0 and fmt.block_rows == 1
    if same_blocks and fmt.survives_requantization:
        return first.with_length(0, shape[0] * shards)
    return Descriptor(exact_like(fmt), (math.prod(shape) * shards,), dtype)


def _check_size(collective: str, descriptors: Sequence[Descriptor], nbytes: int) -> None:
    expected = sum(descriptor.plain_bytes for descriptor in descriptors)
    if expected != nbytes:
        raise changed_internals(
            f"a unit's shards add up to {expected} bytes, but its {collective} has {nbytes}"
        )
