"""A unit's two sums of gradients: a reduce-scatter among shards, an all-reduce among replicas."""

import math
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

import torch
import torch.distributed as dist

from fp8comm import exchange
from fp8comm.collectives import Op, parse_op
from fp8comm.exchange import Columns, Exchange, Input, Scaling, Sums
from fp8comm.formats import DTYPES
from fp8comm.parallel.fsdp.background import BackgroundSums, SumBuffer
from fp8comm.parallel.fsdp.buffers import ScatterBuffer, deferred, real, unused
from fp8comm.parallel.fsdp.collective import UnitCollective, check_size, flat_rows
from fp8comm.parallel.registration import changed_internals
from fp8comm.parallel.selection import all_reduce_bytes
from fp8comm.parallel.shares import balanced, by_rows, in_one_buffer
from fp8comm.runtime import Communicator, communicator


class _Layout(NamedTuple):
    """Everything on which a reduction's exchange depends: the key under which it is cached."""

    comm: Communicator
    positions: tuple[int, ...]
    """The positions in the unit of the parameters that have a gradient."""
    dtype: torch.dtype
    scaling: Scaling = Scaling()
    columns: Columns | None = None
    """The layout of the gradients' own tensors; None if FSDP has copied them into its buffer."""
    gradient_dtype: torch.dtype | None = None
    narrow_dtype: torch.dtype | None = None
    """The gradients' dtype, if it is narrower than `dtype` and the same on all ranks."""


class _Reduction(UnitCollective):
    operation: ClassVar[str]

    def alone(self, position: int) -> Exchange:
        return self._build(_Layout(self.whole, (position,), self._dtype(position)))

    def _positions(self) -> tuple[int, ...]:
        if self.unit.reducing is None:
            raise changed_internals("FSDP", "it reduced gradients without calling foreach_reduce")
        return self.unit.reducing

    def _layout(self, group: dist.ProcessGroup, dtype: torch.dtype, op: Op) -> _Layout:
        comm = communicator(group)
        return _Layout(comm, self._positions(), dtype, parse_op(op, comm.size)[1])

    def _reduce(self, layout: _Layout, x: Input, out: torch.Tensor, async_op: bool = False) -> Any:
        reduce = self._exchange(layout, out.nbytes)
        names = tuple(self.names[position] for position in layout.positions)
        job = self.gradients.job(layout.comm.queue(out.device), reduce, self._meter(names), x, out)
        return job.submit(self.operation, out, async_op, [self.hooks.counters])

    def _lay_out(self, layout: _Layout, nbytes: int) -> Exchange:
        if layout.dtype not in DTYPES:
            raise TypeError(
                f"these gradients have become {layout.dtype} since register_fsdp, and only "
                "float32, float16 and bfloat16 are quantized; convert the model before "
                "registering it"
            )
        descriptors = [self._descriptor(position, layout.dtype) for position in layout.positions]
        check_size("reduction", descriptors, nbytes)
        return self._build(layout)

    def _build(self, layout: _Layout) -> Exchange:
        raise NotImplementedError


class ReduceScatter(_Reduction):
    """FSDP never waits for it. On return it is done, or on FSDP's stream, or in `background`."""

    side, operation = "grads", "fsdp_reduce_scatter"
    background: BackgroundSums | None = None

    def alone(self, position: int) -> Exchange:
        dtype, computed = self._dtype(position), self.unit.parameters[position].gather_dtype
        narrow = computed if computed.itemsize < dtype.itemsize else None
        return self._build(_Layout(self.whole, (position,), dtype, narrow_dtype=narrow))

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Any:
        # FSDP also asks for the output, which has a single row.
        if self.quantizes and math.prod(size) == self.nodes.size * sum(self._shard_sizes()) > 0:
            return self._stand_in(ScatterBuffer, size, dtype, device)
        if self.background and self.background.suits(self.unit):
            return self._stand_in(SumBuffer, size, dtype, device)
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
        layout = self._layout(group, out.dtype, op)
        addends: Input
        if buffer := deferred(x):
            gradients = buffer.gradients()
            dtype, lengths = gradients[0].dtype, tuple(gradient.nbytes for gradient in gradients)
            widths = tuple(size * dtype.itemsize for size in self._shard_sizes())
            columns = Columns(group.size(), widths, lengths)
            # After accumulation, a rank that skipped the unit then may differ from the others.
            is_narrow = dtype.itemsize < out.itemsize and not self.unit.has_accumulated
            narrow = dtype if is_narrow else None
            layout = layout._replace(columns=columns, gradient_dtype=dtype, narrow_dtype=narrow)
            addends = columns.padded(gradients)
        else:
            addends = real(x)
        if self.background and (sums := unused(out)):
            flat = self.stock.allocate(out.shape, dtype=out.dtype, device=out.device)
            self.background.follow(self.unit, sums, self._reduce(layout, addends, flat, True))
        else:
            self._reduce(layout, addends, real(out))
        return None

    def _shard_sizes(self) -> list[int]:
        held = self.unit.parameters
        return [math.prod(held[position].shard_shape) for position in self._positions()]

    def _build(self, layout: _Layout) -> Exchange:
        comm, positions, dtype, scaling, columns, gradient_dtype, narrow_dtype = layout
        network = self._network(comm)
        descriptors = tuple(self._descriptor(position, dtype) for position in positions)

        def build() -> Exchange:
            rows = flat_rows(descriptors, comm.size, gradient_dtype)
            sums = Sums((dtype,), scaling)
            scatter = exchange.reduce_scatter(network, rows, sums, dtype, narrow_dtype=narrow_dtype)
            return columns.applied(scatter) if columns else scatter

        key = ReduceScatter, network, descriptors, scaling, columns, gradient_dtype, narrow_dtype
        return comm.cache.get(key, build)


class AllReduce(_Reduction):
    """Sums over the replicas the reduce-scatter's output: one padded shard of each gradient."""

    side, operation = "replicas", "fsdp_all_reduce"

    def __call__(
        self, tensor: torch.Tensor, group: dist.ProcessGroup, op: Op, **options: Any
    ) -> dist.Work | None:
        if not self.quantizes:
            return self._call_stock(tensor, tensor=tensor, group=group, op=op, **options)
        self._reduce(self._layout(group, tensor.dtype, op), tensor, tensor)
        return None

    def _ring_bytes(self, shard_bytes: int, ranks: int) -> int:
        return all_reduce_bytes(shard_bytes, ranks)

    def _build(self, layout: _Layout) -> Exchange:
        comm, positions, dtype, scaling, *_ = layout
        shards = zip(self.formats, self.unit.parameters, strict=True)
        divided = [by_rows(fmt, held.shard_shape, dtype, comm.size) for fmt, held in shards]
        if not self.gradients.residuals:  # Saved residuals are laid out by rows.
            divided = balanced(divided, comm.size)
        parts = in_one_buffer([divided[position] for position in positions], comm.size)
        network, sums = self._network(comm), Sums((dtype,), scaling)
        return comm.cache.get(
            (AllReduce, network, parts, sums),
            lambda: exchange.all_reduce(network, parts, [dtype], sums, dtype),
        )
