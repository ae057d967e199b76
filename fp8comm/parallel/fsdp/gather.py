"""A unit's all-gather: packed from its shards, and decoded into its unsharded parameters."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist

from fp8comm import _streams, _torch_private, exchange
from fp8comm._torch_private.fsdp import FSDPParameter, trains
from fp8comm.exchange import Columns, Exchange
from fp8comm.parallel.fsdp.buffers import GatherBuffer, deferred, real
from fp8comm.parallel.fsdp.collective import UnitCollective, check_size, flat_rows
from fp8comm.parallel.selection import exact_like
from fp8comm.runtime import Communicator, Job, Meter, communicator, lease
from fp8comm.wire import Descriptor


class AllGather(UnitCollective):
    side = "weights"
    _is_exact = False
    """Whether torch's own gather brings, or has brought, the weights that the unit holds."""
    _trained_exactly = False
    """Whether torch's own gather served the last forward pass that recorded gradients."""
    _trained_in_eval_mode = False

    @property
    def quantizes(self) -> bool:
        return super().quantizes and not self._is_exact

    def before_unshard(self, async_op: bool) -> None:
        """Choose between true and decoded weights, and drop those held if they are the others.

        Weights that stay in the module outside a training step are true, since an EMA or an export
        may read them. Training gets decoded ones, whatever was gathered before it.
        """
        if all(fmt.is_exact for fmt in self.formats):
            return
        unit, forward_pass = self.unit, self.unit.forward_pass
        if _torch_private.is_backward_running():
            is_exact = self._trained_exactly
            if self._trained_in_eval_mode:
                self._warn_of_eval_mode()
        elif forward_pass is None:  # The user has called `unshard`, which may be a prefetch.
            is_exact = not (async_op and trains(unit.module))
        else:
            is_visible = unit.outlasts_forward or unit.is_idle
            is_held = self._is_exact and unit.is_gathered
            is_exact = not forward_pass.trains and (is_visible or is_held)
            if forward_pass.has_grad:
                self._trained_exactly = is_exact or not self.hooks.active
                self._trained_in_eval_mode = is_exact and self.hooks.active
        is_exact |= not self.hooks.active
        if is_exact != self._is_exact:
            unit.drop_gathered()
        self._is_exact = is_exact

    def _warn_of_eval_mode(self) -> None:
        if any(held.parameter.requires_grad for held in self.unit.parameters):
            self.whole.warn_once(
                "eval mode",
                "this model trains in eval mode, in which units that stay unsharded after their "
                "forward pass gather their weights unquantized; call model.train()",
            )

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Any:
        return self._stand_in(GatherBuffer, size, dtype, device)

    def __call__(
        self,
        output_tensor: torch.Tensor,
        input_tensor: torch.Tensor,
        group: dist.ProcessGroup,
        async_op: bool = False,
    ) -> dist.Work | None:
        x, out = input_tensor, output_tensor
        if not self.quantizes:
            return self._call_stock(
                x, output_tensor=out, input_tensor=x, group=group, async_op=async_op
            )
        if async_op and (buffer := deferred(x)):
            # The user's code runs before the shards are packed, and may change them.
            buffer.tensors = [shard.clone() for shard in buffer.tensors]
        with _torch_private.unseen_by_checkpoints():
            return self._gather(communicator(group), x, out, async_op)

    def _gather(
        self, comm: Communicator, x: torch.Tensor, out: torch.Tensor, async_op: bool
    ) -> dist.Work | None:
        lay_out = functools.partial(self._exchange, comm, self.unit.is_resharded, x.dtype, x.nbytes)
        # Decoded weights that are gathered again lose nothing more.
        buffer, meter = deferred(out), None if self.unit.is_resharded else self._meter(self.names)
        if buffer is not None and buffer is deferred(x):
            handle, buffer.decode, _ = self._start(comm, lay_out, buffer.tensors, async_op, meter)
        else:
            job = Job(comm.queue(x.device), lay_out(False), [real(x)], [real(out)], meter=meter)
            handle = self._submit(job, async_op)
        return handle and handle.work()

    def _start(
        self,
        comm: Communicator,
        lay_out: Callable[[bool], Exchange],
        shards: list[torch.Tensor],
        async_op: bool,
        meter: Meter | None = None,
    ) -> tuple[Any, Callable[[Any], None], torch.Tensor]:
        """Sends `shards`. Returns the handle, a function that decodes, and the buffer it reads."""
        queue = comm.queue(shards[0].device)
        memory = lease(queue, lay_out(True), private=True)
        job = Job(queue, lay_out(True), [shards], lease=memory, meter=meter)
        arrived: Any = memory.buffer
        handle, is_shape_only = self._submit(job, async_op), job.is_shape_only

        def decode(outs: Any) -> None:
            if handle:
                handle.wait()
            if not is_shape_only:
                Job.decode(lay_out(isinstance(outs, list)), arrived, outs)

        return handle, decode, arrived

    def _submit(self, job: Job, async_op: bool) -> Any:
        # On CUDA, FSDP has put us on a stream of its own. On the CPU it would block on a prefetch.
        in_background = async_op or not _streams.has_streams(self.unit.device)
        return job.submit("fsdp_all_gather", None, in_background, [self.hooks.counters])

    def alone(self, position: int) -> Exchange:
        return self._gathering(self.whole, [self._descriptor(position)], on_columns=False)

    def _dtype(self, position: int) -> torch.dtype:
        return self.unit.parameters[position].gather_dtype

    def _descriptors(self, dtype: torch.dtype) -> list[Descriptor]:
        # A uint8 buffer holds a mixture of dtypes.
        common = None if dtype == torch.uint8 else dtype
        return [self._descriptor(position, common) for position in range(len(self.formats))]

    def _lay_out(
        self,
        comm: Communicator,
        is_resharded: bool,
        dtype: torch.dtype,
        nbytes: int,
        on_columns: bool,
    ) -> Exchange:
        descriptors = self._descriptors(dtype)
        if is_resharded:
            shards = self.whole.size // comm.size
            pairs = zip(self.unit.parameters, descriptors, strict=True)
            descriptors = [_regathered(held, first, shards) for held, first in pairs]
        check_size("all-gather", descriptors, nbytes)
        return self._gathering(comm, descriptors, on_columns)

    def _gathering(
        self,
        comm: Communicator,
        descriptors: Sequence[Descriptor],
        on_columns: bool,
        as_differences: bool = False,
    ) -> Exchange:
        network = self._network(comm)

        def build() -> Exchange:
            rows = flat_rows(descriptors, comm.size)
            gather = exchange.all_gather(network, rows[0].message, rows)
            widths = tuple(shard.plain_bytes for shard in descriptors)
            columns = Columns(comm.size, widths, tuple(comm.size * width for width in widths))
            if as_differences:
                return columns.applied_to_differences(gather)
            return columns.applied(gather) if on_columns else gather

        key = AllGather, network, tuple(descriptors), on_columns, as_differences
        return comm.cache.get(key, build)


def _regathered(held: FSDPParameter, first: Descriptor, shards: int) -> Descriptor:
    """How the backward pass gathers a parameter that an integer `reshard_after_forward` has cut.

    Each rank then holds `shards` decoded shards, which must arrive unchanged. Quantizing twice
    keeps them only where the blocks are the same and the format finds the same scales again.
    """
    fmt, shape, _ = first
    same_blocks = len(shape) == 2 and held.shard_dim == 0 and fmt.block_rows == 1
    if same_blocks and fmt.survives_requantization:
        return first.with_length(0, shape[0] * shards)
    return exactly(first, shards)


def exactly(shard: Descriptor, shards: int = 1) -> Descriptor:
    """The descriptor of `shards` shards like this one, flat and unquantized."""
    return Descriptor(exact_like(shard.format), (math.prod(shard.shape) * shards,), shard.dtype)
