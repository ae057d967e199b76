"""`PipelineStage`: torch's, with packed buffers in the sends and receives that it lists.

Each buffer ends with a stamp, so a stage never decodes one that was meant for another receive.
"""

import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.distributed import pipelining

from fp8comm import _streams, exchange, storage
from fp8comm._torch_private import pipeline as torch_stage
from fp8comm.exchange import Exchange, Topology, whole_tensors, wire_stamp
from fp8comm.formats import DTYPES, Format, FormatLike
from fp8comm.parallel import pipeline_formats
from fp8comm.parallel.pipeline_formats import Boundaries, StageFormats
from fp8comm.runtime import Communicator, Counters, Job, communicator, lease, record_stock
from fp8comm.transport import STAMP_BYTES, Purpose, require_stamps, stamp_of, write_stamps
from fp8comm.wire import Descriptor

Ops = list[dist.P2POp]
_prepared = weakref.WeakKeyDictionary[Communicator, weakref.WeakSet["PipelineStage"]]()
"""This rank's stages that a schedule has prepared so far. Its last stage agrees for all."""


class _Crossing(NamedTuple):
    """One microbatch's activations or gradients, between the stage `boundary` and the next."""

    side: str
    boundary: int
    chunk: int


class _Packed(NamedTuple):
    """A tensor that crosses quantized, and the buffer that its send or receive holds instead."""

    tensor: torch.Tensor
    buffer: torch.Tensor
    exchange: Exchange
    purpose: Purpose

    @property
    def stamp(self) -> torch.Tensor:
        return self.buffer[-STAMP_BYTES:].view(torch.int64)


class PipelineStage(pipelining.PipelineStage):
    """A stage for torch's pipeline schedules that sends its activations and gradients quantized.

    Every stage of a pipeline must be one. Ranks compare formats in the schedule's first step, which
    raises `MismatchError` on all of them if stages differ, or a list does not fit its outputs.

    Args:
        args, kwargs: As for `torch.distributed.pipelining.PipelineStage`.
        activations: The format of one output: the first float that needs a gradient, or, where
            gradients are off, the first float. The others, such as masks and positions, travel as
            they are, and with None all do. Or a list with a format or None for each output of this
            stage. Stages that give no list must give the same.
        grads: The same for the gradients of those outputs.

    Attributes:
        counters: What this stage has sent.

    Raises:
        ValueError: If a format is unknown.
    """

    def __init__(
        self,
        *args: Any,
        activations: FormatLike | Sequence[FormatLike | None] | None = "int8_cubic",
        grads: FormatLike | Sequence[FormatLike | None] | None = "int8_cubic",
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **kwargs)
        self._comm = communicator(self.group)
        self._comm.adopt(torch.device(self.device))
        self._formats = StageFormats(self.stage_index, activations, grads)
        self._agreed: tuple[Boundaries, Topology] | None = None
        self.counters = Counters()
        self._number = 0  # The group's count of agreements, which tells equal pipelines apart.
        self._arriving: dict[tuple[str, int], list[_Packed]] = {}

    def get_fwd_send_ops(self, fwd_chunk_id: int) -> Ops:
        ops = super().get_fwd_send_ops(fwd_chunk_id)
        if ops and not _streams.is_capturing(ops[0].tensor.device):
            self._formats.check_choice([op.tensor for op in ops])
        return self._send(_Crossing("activations", self.stage_index, fwd_chunk_id), ops)

    def get_fwd_recv_ops(self, fwd_chunk_id: int) -> Ops:
        ops = super().get_fwd_recv_ops(fwd_chunk_id)
        return self._receive(_Crossing("activations", self.stage_index - 1, fwd_chunk_id), ops)

    def get_bwd_send_ops(self, bwd_chunk_id: int) -> Ops:
        ops = super().get_bwd_send_ops(bwd_chunk_id)
        return self._send(_Crossing("grads", self.stage_index - 1, bwd_chunk_id), ops)

    def get_bwd_recv_ops(self, bwd_chunk_id: int) -> Ops:
        ops = super().get_bwd_recv_ops(bwd_chunk_id)
        return self._receive(_Crossing("grads", self.stage_index, bwd_chunk_id), ops)

    def forward_one_chunk(self, fwd_chunk_id: int, *args: Any, **kwargs: Any) -> Any:
        self._decode("activations", fwd_chunk_id)
        return super().forward_one_chunk(fwd_chunk_id, *args, **kwargs)

    def backward_one_chunk(self, bwd_chunk_id: int, *args: Any, **kwargs: Any) -> Any:
        self._decode("grads", bwd_chunk_id)
        return super().backward_one_chunk(bwd_chunk_id, *args, **kwargs)

    def _prepare_forward_infra(self, *args: Any, **kwargs: Any) -> Any:
        """A schedule calls this on its stages in order, before it sends any activation.

        So each rank takes part in one agreement, at its last stage, however many it has.
        """
        result = super()._prepare_forward_infra(*args, **kwargs)
        if not self.is_last:
            self._formats.choose(torch_stage.outputs(self), self.has_backward)
        held = [i for i, rank in self.stage_index_to_group_rank.items() if rank == self.group_rank]
        if self.stage_index == min(held):
            _prepared.pop(self._comm, None)
        _prepared.setdefault(self._comm, weakref.WeakSet()).add(self)
        if self.stage_index == max(held):
            stages = list(_prepared.pop(self._comm))
            formats = [stage._formats for stage in stages]
            agreed = pipeline_formats.agree(self._comm, formats, self.num_stages)
            for stage in stages:
                stage._agreed, stage._number = agreed, self._comm.agreements
        return result

    def _paired(self, crossing: _Crossing, ops: Ops) -> list[tuple[dist.P2POp, Format | None]]:
        """Each of `ops`, with the format that the stages have agreed on for it."""
        if self._agreed is None:
            raise RuntimeError(
                f"stage {self.stage_index} has not agreed on formats with the other ranks; make "
                "every stage an fp8comm.PipelineStage, and run them by one of torch's schedules"
            )
        side, boundary, _ = crossing
        formats: Sequence[Format | None] = self._agreed[0].get((side, boundary), ())
        if side == "grads":
            is_ahead = boundary == self.stage_index
            formats = torch_stage.with_gradients(self, "output" if is_ahead else "input", formats)
        # On torch's fake backend a rank learns no formats from the others.
        return list(zip(ops, formats or [None] * len(ops), strict=True)) if ops else []

    def _send(self, crossing: _Crossing, ops: Ops) -> Ops:
        for op, fmt in self._paired(crossing, ops):
            if packed := self._substitute(crossing, op, fmt):
                self._pack(packed)
            else:
                record_stock(op.tensor.nbytes, [self.counters])
        return ops

    def _pack(self, packed: _Packed) -> None:
        write_stamps([packed.stamp], [packed.purpose.stamp])
        queue = self._comm.queue(packed.tensor.device)
        memory = lease(queue, packed.exchange, private=True, allocate=lambda _: packed.buffer)
        job = Job(queue, packed.exchange, [storage.dense(packed.tensor)], lease=memory)
        job.submit("pipeline_send", None, False, [self.counters])

    def _receive(self, crossing: _Crossing, ops: Ops) -> Ops:
        arriving = (self._substitute(crossing, op, fmt) for op, fmt in self._paired(crossing, ops))
        self._arriving[crossing.side, crossing.chunk] = list(filter(None, arriving))
        return ops

    def _decode(self, side: str, chunk: int) -> None:
        """Decode what has arrived for a chunk. The schedule has already waited for it."""
        for packed in self._arriving.pop((side, chunk), ()):
            if self._comm.delivers(packed.buffer.device):
                with self._comm.health:
                    require_stamps([packed.stamp], [packed.purpose.stamp], packed.purpose)
            Job.decode(packed.exchange, packed.buffer, packed.tensor)

    def _substitute(
        self, crossing: _Crossing, op: dist.P2POp, fmt: Format | None
    ) -> _Packed | None:
        """Give `op` a buffer in place of its tensor, if that is packed. Both ends decide alike."""
        x, comm, peer = op.tensor, self._comm, op.group_peer
        if fmt is None or x.dtype not in DTYPES or not x.numel():
            return None
        sent = Descriptor(fmt, tuple(x.shape), x.dtype)
        if not fmt.is_exact and sent.sections.nbytes >= sent.plain_bytes:
            return None
        assert self._agreed is not None
        queue = comm.queue(x.device)
        network = comm.network(queue, self._agreed[1])
        carried = comm.cache.get(
            (PipelineStage, network, peer, sent),
            lambda: exchange.carried(network, peer, whole_tensors([sent])),
        )
        op.tensor = queue.transport.allocate(carried.nbytes + STAMP_BYTES)
        name = f"the {crossing.side} of microbatch {crossing.chunk} in stage {self.stage_index}"
        purpose = Purpose(name, stamp_of(self._number, *crossing, wire_stamp(sent)))
        return _Packed(x, op.tensor, carried, purpose)
