"""The all-gather and the reduce-scatter that one FSDP2 unit calls in place of its own.

FSDP's buffers hold one row for each rank, and in it every parameter's padded shard. All rows are
alike, so one message describes them, and equal units share their tables.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from fp8comm import _streams
from fp8comm._torch_private import FSDPListener, FSDPParameter, FSDPUnit
from fp8comm.collectives import counting, deliver
from fp8comm.collectives.codec import Unpacker
from fp8comm.collectives.communicator import Communicator, Seat, communicator
from fp8comm.collectives.deliver import Delivery
from fp8comm.collectives.lanes import Handle
from fp8comm.collectives.message import Message, Piece, Placed
from fp8comm.collectives.operation import submit
from fp8comm.collectives.reduction import Reduction
from fp8comm.collectives.summing import Op, parse_op
from fp8comm.collectives.topology import Topology
from fp8comm.formats import DTYPES, Format
from fp8comm.kernels import NO_OPTIONS
from fp8comm.parallel.gradients import Gradients, Packing
from fp8comm.parallel.handle import Hooks
from fp8comm.parallel.selection import describe, exact_like
from fp8comm.wire import Descriptor

_LAYOUTS_KEPT = 32


class Gathering(NamedTuple):
    delivery: Delivery
    unpacker: Unpacker


class Scattering(NamedTuple):
    reduction: Reduction
    packing: Packing


class _Comm:
    """What both directions share. While the hooks are suspended, `stock` does the work."""

    def __init__(
        self, hooks: Hooks, unit: FSDPUnit, stock: Any, formats: Sequence[Format], nodes: Topology
    ) -> None:
        self.hooks, self.unit, self.stock, self.formats = hooks, unit, stock, formats
        self.shard_comm, self.nodes = communicator(unit.shard_group), nodes
        self._layout = functools.lru_cache(_LAYOUTS_KEPT)(self._lay_out)

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Any:
        return self.stock.allocate(size, dtype=dtype, device=device)

    def seat(self, comm: Communicator) -> Seat:
        """FSDP may also call us on a part of the shard group, or on a copy of it."""
        nodes, whole = self.nodes, self.shard_comm
        if comm is not whole:
            members = (whole.group_rank(rank, "each rank") for rank in comm.global_ranks)
            nodes = Topology([nodes.neighbours(member) for member in members])
        return comm.seat(nodes, self.unit.device)

    def _lay_out(self, *key: Any) -> Any:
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
        comm, device = communicator(group), output_tensor.device
        delivery, unpacker = self._layout(
            comm, self.unit.is_resharded, input_tensor.dtype, input_tensor.nbytes
        )
        lane, link = comm.lane(device), comm.transport(device)

        def job() -> None:
            buffer = lane.scratch(delivery.nbytes, device)
            delivery.run(link, buffer, [input_tensor], [NO_OPTIONS], unpacker, {0: output_tensor})

        counting.record(delivery.traffic, self.hooks.counters)
        # On CUDA, FSDP has put us on a stream of its own. On the CPU it would block on a prefetch.
        in_background = async_op or not _streams.has_streams(device)
        handle = submit(lane, "fsdp_all_gather", job, output_tensor, in_background)
        return _Work(handle) if handle else None

    def descriptor(self, position: int, dtype: torch.dtype | None = None) -> Descriptor:
        each = self.unit.parameters[position]
        return describe(self.formats[position], each.shard_shape, dtype or each.gather_dtype)

    def gathering(self, comm: Communicator, descriptors: Sequence[Descriptor]) -> Gathering:
        seat = self.seat(comm)

        def build() -> Gathering:
            rows = _rows(descriptors, comm.size)
            message = rows[0].message
            delivery = deliver.all_gather(seat, [message] * comm.size, Placed(message))
            return Gathering(delivery, delivery.unpacker(rows))

        return comm.remember((Gathering, seat, tuple(descriptors)), build)

    def _lay_out(self, *key: Any) -> Gathering:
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
        comm, device = communicator(group), output_tensor.device
        positions = self.unit.positions(announced)
        reduction, packing = self._layout(
            comm, positions, output_tensor.dtype, output_tensor.nbytes
        )
        names = tuple(self._names[position] for position in positions)
        lane, link = comm.lane(device), comm.transport(device)
        scaling, loss_scale = parse_op(op, comm.size)[1], self._gradients.loss_scale(device)

        def job() -> None:
            with self._gradients.step(names, packing, input_tensor, loss_scale) as options:
                buffer = lane.scratch(reduction.nbytes, device)
                reduction.run(link, buffer, [input_tensor], options, [output_tensor], scaling)

        counting.record(reduction.traffic, self.hooks.counters)
        # FSDP never waits for this one, so it must be complete, or on FSDP's stream, on return.
        submit(lane, "fsdp_reduce_scatter", job, (), async_op=False)
        return None

    def descriptor(self, position: int, dtype: torch.dtype | None = None) -> Descriptor:
        each = self.unit.parameters[position]
        return describe(self.formats[position], each.shard_shape, dtype or each.reduce_dtype)

    def scattering(self, comm: Communicator, descriptors: Sequence[Descriptor]) -> Scattering:
        seat, dtype = self.seat(comm), descriptors[0].dtype

        def build() -> Scattering:
            rows = _rows(descriptors, comm.size)
            reduction = Reduction(seat, rows, [dtype], dtype)
            elements = comm.size * rows[0].message.plain_bytes // dtype.itemsize
            return Scattering(reduction, Packing.of(reduction, rows, elements))

        return comm.remember((Scattering, seat, tuple(descriptors)), build)

    def _lay_out(self, *key: Any) -> Scattering:
        comm, positions, dtype, nbytes = key
        if dtype not in DTYPES:
            raise TypeError(
                f"these gradients have become {dtype} since register_fsdp, and only float32, "
                "float16 and bfloat16 are quantized; convert the model before registering it"
            )
        descriptors = [self.descriptor(position, dtype) for position in positions]
        _check_size("reduce-scatter", descriptors, nbytes)
        return self.scattering(comm, descriptors)


class _Work(dist.Work):
    """FSDP waits only for a real `Work`."""

    def __init__(self, handle: Handle[None]) -> None:
        super().__init__()
        self._handle = handle

    def wait(self, timeout: object = None) -> bool:
        self._handle.wait()
        return True

    def is_completed(self) -> bool:
        return self._handle.is_completed()


def changed_internals(cause: object) -> RuntimeError:
    return RuntimeError(
        f"FSDP in torch {torch.__version__} does not work as fp8comm expects: {cause}. "
        "Upgrade fp8comm, or use a torch from 2.11 to 2.14"
    )


def _rows(descriptors: Sequence[Descriptor], count: int) -> list[Placed]:
    pieces, offset = [], 0
    for descriptor in descriptors:
        pieces.append(Piece(descriptor, 0, descriptor.dtype, offset))
        offset += descriptor.plain_bytes
    message = Message(pieces)
    return [Placed(message, rank * offset) for rank in range(count)]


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
