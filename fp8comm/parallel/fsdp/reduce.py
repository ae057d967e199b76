"""A unit's two sums of gradients: a reduce-scatter among shards, an all-reduce among replicas."""

import itertools
import math
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

import torch
import torch.distributed as dist

from fp8comm import exchange
from fp8comm._torch_private.fsdp import FSDPUnit
from fp8comm.collectives import Op, parse_op
from fp8comm.exchange import Columns, Exchange, Input, Scaling, Sums
from fp8comm.formats import DTYPES, Format
from fp8comm.parallel.fsdp.buffers import ScatterBuffer, deferred, real
from fp8comm.parallel.fsdp.comm import Comm, changed_internals, check_size, flat_rows
from fp8comm.parallel.selection import all_reduce_bytes, replicated
from fp8comm.runtime import Communicator, communicator


class _Call(NamedTuple):
    """What decides a reduction's exchange."""

    comm: Communicator
    positions: tuple[int, ...]
    """Of the parameters that have a gradient."""
    dtype: torch.dtype
    scaling: Scaling = Scaling()
    columns: Columns | None = None
    """How the gradients lie, unless FSDP's buffer holds them."""
    gradient_dtype: torch.dtype | None = None


class _Reduction(Comm):
    operation: ClassVar[str]

    def alone(self, position: int) -> Exchange:
        return self._reducing(_Call(self.whole, (position,), self._dtype(position)))

    def _positions(self) -> tuple[int, ...]:
        if self.unit.reducing is None:
            raise changed_internals("it reduced gradients without calling foreach_reduce")
        return self.unit.reducing

    def _call(self, group: dist.ProcessGroup, dtype: torch.dtype, op: Op) -> _Call:
        comm = communicator(group)
        return _Call(comm, self._positions(), dtype, parse_op(op, comm.size)[1])

    def _reduce(self, call: _Call, x: Input, out: torch.Tensor) -> None:
        reduce = self._exchange(call, out.nbytes)
        names = tuple(self.names[position] for position in call.positions)
        job = self.gradients.job(call.comm.queue(out.device), reduce, self._meter(names), x, out)
        # FSDP never waits for it, so it must be complete, or on FSDP's stream, on return.
        job.submit(self.operation, None, False, [self.hooks.counters])

    def _lay_out(self, call: _Call, nbytes: int) -> Exchange:
        if call.dtype not in DTYPES:
            raise TypeError(
                f"these gradients have become {call.dtype} since register_fsdp, and only float32, "
                "float16 and bfloat16 are quantized; convert the model before registering it"
            )
        check_size("reduction", [self._descriptor(at, call.dtype) for at in call.positions], nbytes)
        return self._reducing(call)

    def _reducing(self, call: _Call) -> Exchange:
        raise NotImplementedError


class ReduceScatter(_Reduction):
    side, operation = "grads", "fsdp_reduce_scatter"

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Any:
        # FSDP also asks for the output, which has a single row.
        if self.quantizes and math.prod(size) == self.nodes.size * sum(self._shard_sizes()) > 0:
            return self._stand_in(ScatterBuffer, size, dtype, device)
        return super().allocate(size, dtype=dtype, device=device)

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
            return self._call_stock(
                out, output_tensor=out, input_tensor=x, group=group, op=op, **options
            )
        call = self._call(group, out.dtype, op)
        if buffer := deferred(x):
            gradients = buffer.gradients()
            dtype, lengths = gradients[0].dtype, tuple(each.nbytes for each in gradients)
            widths = tuple(size * dtype.itemsize for size in self._shard_sizes())
            columns = Columns(group.size(), widths, lengths)
            call = call._replace(columns=columns, gradient_dtype=dtype)
            self._reduce(call, columns.padded(gradients), out)
        else:
            self._reduce(call, real(x), out)
        return None

    def _shard_sizes(self) -> list[int]:
        return [math.prod(self.unit.parameters[each].shard_shape) for each in self._positions()]

    def _reducing(self, call: _Call) -> Exchange:
        comm, positions, dtype, scaling, columns, gradient_dtype = call
        network = self._network(comm)
        descriptors = tuple(self._descriptor(position, dtype) for position in positions)

        def build() -> Exchange:
            rows = flat_rows(descriptors, comm.size, gradient_dtype)
            scatter = exchange.reduce_scatter(network, rows, Sums((dtype,), scaling), dtype)
            return columns.applied(scatter) if columns else scatter

        key = ReduceScatter, network, descriptors, scaling, columns, gradient_dtype
        return comm.cache.get(key, build)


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
            return self._call_stock(tensor, tensor=tensor, group=group, op=op, **options)
        self._reduce(self._call(group, tensor.dtype, op), tensor, tensor)
        return None

    def _travels_in(self, position: int, fmt: Format) -> Format:
        shape = self.unit.parameters[position].shard_shape
        return replicated(fmt, shape, self._dtype(position), 0, self.nodes.size).format

    def _ring_bytes(self, shard_bytes: int, ranks: int) -> int:
        return all_reduce_bytes(shard_bytes, ranks)

    def _reducing(self, call: _Call) -> Exchange:
        comm, positions, dtype, scaling, *_ = call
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
