"""The all-gather and the reduce-scatter that one FSDP2 unit calls in place of its own.

FSDP's buffers hold one row for each rank, and in it every parameter's padded shard. All rows are
alike, so one message describes them, and equal units share their tables.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

from fp8comm import _streams, exchange
from fp8comm._torch_private import FSDPListener, FSDPParameter, FSDPUnit
from fp8comm.collectives import Op, parse_op
from fp8comm.exchange import Exchange, Network, Scaling, Slot, Sums, Topology, back_to_back
from fp8comm.formats import DTYPES, Format
from fp8comm.parallel.gradients import Gradients
from fp8comm.parallel.handle import Hooks
from fp8comm.parallel.selection import describe, exact_like
from fp8comm.runtime import Communicator, Job, communicator
from fp8comm.wire import Descriptor

_EXCHANGES_KEPT = 32


class _Comm:
    """The base of the gather and the reduce-scatter. While suspended, they call `stock`."""

    def __init__(
        self, hooks: Hooks, unit: FSDPUnit, stock: Any, formats: Sequence[Format], nodes: Topology
    ) -> None:
        self.hooks, self.unit, self.stock, self.formats = hooks, unit, stock, formats
        self.shard_comm, self.nodes = communicator(unit.shard_group), nodes
        self._exchange = functools.lru_cache(_EXCHANGES_KEPT)(self._lay_out)

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Any:
        return self.stock.allocate(size, dtype=dtype, device=device)

    def network(self, comm: Communicator) -> Network:
        """FSDP may also call us on a part of the shard group, or on a copy of it."""
        nodes, whole = self.nodes, self.shard_comm
        if comm is not whole:
            members = (whole.group_rank(rank, "each rank") for rank in comm.global_ranks)
            nodes = Topology([nodes.neighbours(member) for member in members])
        return comm.network(comm.queue(self.unit.device), nodes)

    def _lay_out(self, *key: Any) -> Exchange:
        raise NotImplementedError


class AllGather(_Comm):
    def __call__(
        self,
        output_tensor: torch.Tensor,
        input_tensor: torch.Tensor,
        group: dist.ProcessGroup,
        async_op: bool = False,
    ) -> dist.Work | None:
        if not self.hooks.active:
            return self.stock(
                output_tensor=output_tensor,
                input_tensor=input_tensor,
                group=group,
                async_op=async_op,
            )
        comm, x = communicator(group), input_tensor
        gather = self._exchange(comm, self.unit.is_resharded, x.dtype, x.nbytes)
        job = Job(comm.queue(x.device), gather, [x], [output_tensor])
        # On CUDA, FSDP has put us on a stream of its own. On the CPU it would block on a prefetch.
        in_background = async_op or not _streams.has_streams(x.device)
        handle = job.submit("fsdp_all_gather", None, in_background, [self.hooks.counters])
        return handle and handle.work()

    def descriptor(self, position: int, dtype: torch.dtype | None = None) -> Descriptor:
        each = self.unit.parameters[position]
        return describe(self.formats[position], each.shard_shape, dtype or each.gather_dtype)

    def gathering(self, comm: Communicator, descriptors: Sequence[Descriptor]) -> Exchange:
        network = self.network(comm)

        def build() -> Exchange:
            rows = _rows(descriptors, comm.size)
            return exchange.all_gather(network, rows[0].message, rows)

        return comm.cache.get((AllGather, network, tuple(descriptors)), build)

    def _lay_out(self, *key: Any) -> Exchange:
        comm, is_resharded, dtype, nbytes = key
        # A uint8 buffer holds a mixture of dtypes.
        common = None if dtype == torch.uint8 else dtype
        descriptors = [self.descriptor(position, common) for position in range(len(self.formats))]
        if is_resharded:
            shards = self.shard_comm.size // comm.size
            pairs = zip(self.unit.parameters, descriptors, strict=True)
            descriptors = [_regathered(each, first, shards) for each, first in pairs]
        _check_size("all-gather", descriptors, nbytes)
        return self.gathering(comm, descriptors)


class ReduceScatter(_Comm, FSDPListener):
    def __init__(
        self,
        hooks: Hooks,
        unit: FSDPUnit,
        stock: Any,
        formats: Sequence[Format],
        nodes: Topology,
        names: Sequence[str],
        gradients: Gradients,
    ) -> None:
        super().__init__(hooks, unit, stock, formats, nodes)
        self._names, self._gradients = names, gradients

    def __call__(
        self,
        output_tensor: torch.Tensor,
        input_tensor: torch.Tensor,
        group: dist.ProcessGroup,
        op: Op,
        async_op: bool = False,
    ) -> dist.Work | None:
        announced, self.announced = self.announced, None
        if not self.hooks.active:
            return self.stock(
                output_tensor=output_tensor,
                input_tensor=input_tensor,
                group=group,
                op=op,
                async_op=async_op,
            )
        if announced is None:
            raise changed_internals("it reduced gradients without calling foreach_reduce")
        comm, out, positions = communicator(group), output_tensor, self.unit.positions(announced)
        scatter = self._exchange(comm, positions, out.dtype, out.nbytes, parse_op(op, comm.size)[1])
        names = tuple(self._names[position] for position in positions)
        job = self._gradients.job(comm.queue(out.device), scatter, names, input_tensor, out)
        # FSDP never waits for this one, so it must be complete, or on FSDP's stream, on return.
        return job.submit("fsdp_reduce_scatter", None, False, [self.hooks.counters])

    def descriptor(self, position: int, dtype: torch.dtype | None = None) -> Descriptor:
        each = self.unit.parameters[position]
        return describe(self.formats[position], each.shard_shape, dtype or each.reduce_dtype)

    def alone(self, position: int) -> Exchange:
        """One parameter's share of the unit's reduction."""
        return self._scattering(self.shard_comm, [self.descriptor(position)], Scaling())

    def _scattering(
        self, comm: Communicator, descriptors: Sequence[Descriptor], scaling: Scaling
    ) -> Exchange:
        network, dtype = self.network(comm), descriptors[0].dtype

        def build() -> Exchange:
            rows = _rows(descriptors, comm.size)
            return exchange.reduce_scatter(network, rows, Sums((dtype,), scaling), dtype)

        return comm.cache.get((ReduceScatter, network, tuple(descriptors), scaling), build)

    def _lay_out(self, *key: Any) -> Exchange:
        comm, positions, dtype, nbytes, scaling = key
        if dtype not in DTYPES:
            raise TypeError(
                f"these gradients have become {dtype} since register_fsdp, and only float32, "
                "float16 and bfloat16 are quantized; convert the model before registering it"
            )
        descriptors = [self.descriptor(position, dtype) for position in positions]
        _check_size("reduce-scatter", descriptors, nbytes)
        return self._scattering(comm, descriptors, scaling)


def changed_internals(cause: object) -> RuntimeError:
    return RuntimeError(
        f"FSDP in torch {torch.__version__} does not work as fp8comm expects: {cause}. "
        "Upgrade fp8comm, or use a torch from 2.11 to 2.14"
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
