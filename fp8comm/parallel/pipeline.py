"""`PipelineStage`: torch's, with packed buffers in the sends and receives that it lists."""

import weakref
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import pipelining

from fp8comm import exchange, kernels, storage
from fp8comm.exchange import Exchange, Run, whole_tensors
from fp8comm.formats import DTYPES, FormatLike, get_format
from fp8comm.parallel import registration
from fp8comm.parallel.selection import spelled
from fp8comm.runtime import Communicator, Counters, Job, communicator, record_stock
from fp8comm.wire import Descriptor

_OPERATION = "PipelineStage"
_latest = weakref.WeakKeyDictionary[Communicator, tuple[int, int, registration.Settings]]()
"""The index, the number of stages and the formats of the last stage that was built on a group."""


class PipelineStage(pipelining.PipelineStage):
    """A stage for torch's pipeline schedules that sends its activations and gradients quantized.

    Every stage of a pipeline must be one, with the same formats. Ranks compare those as they build
    their stages, so each must build equally many.

    Args:
        args, kwargs: As for `torch.distributed.pipelining.PipelineStage`.
        activations: The format of the forward pass, or None to send as torch does.
        grads: The same for the backward pass.

    Attributes:
        counters: What this stage has sent.

    Raises:
        MismatchError: On every rank, if formats differ or one rank has a bad argument.
    """

    def __init__(
        self,
        *args: Any,
        activations: FormatLike | None = "int8_hadamard",
        grads: FormatLike | None = "int8_hadamard",
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **kwargs)
        self._comm = comm = communicator(self.group)
        comm.adopt(torch.device(self.device))
        try:
            given = {"activations": activations, "grads": grads}
            self._formats = {side: f if f is None else get_format(f) for side, f in given.items()}
            settings = {side: spelled(fmt) for side, fmt in given.items()}
            self._check_like_earlier(settings)
        except Exception as error:
            raise registration.refuse(_OPERATION, [comm], error) from error
        (self._nodes,) = registration.agree(_OPERATION, [comm], settings, [{}])
        _latest[comm] = self.stage_index, self.num_stages, settings
        self.counters = Counters()
        self._arriving: dict[
            tuple[str, int], list[tuple[Exchange, torch.Tensor, torch.Tensor]]
        ] = {}

    def get_fwd_send_ops(self, fwd_chunk_id: int) -> list[dist.P2POp]:
        return [self._send("activations", op) for op in super().get_fwd_send_ops(fwd_chunk_id)]

    def get_bwd_send_ops(self, bwd_chunk_id: int) -> list[dist.P2POp]:
        return [self._send("grads", op) for op in super().get_bwd_send_ops(bwd_chunk_id)]

    def get_fwd_recv_ops(self, fwd_chunk_id: int) -> list[dist.P2POp]:
        return self._receive("activations", fwd_chunk_id, super().get_fwd_recv_ops(fwd_chunk_id))

    def get_bwd_recv_ops(self, bwd_chunk_id: int) -> list[dist.P2POp]:
        return self._receive("grads", bwd_chunk_id, super().get_bwd_recv_ops(bwd_chunk_id))

    def forward_one_chunk(self, fwd_chunk_id: int, *args: Any, **kwargs: Any) -> Any:
        self._decode("activations", fwd_chunk_id)
        return super().forward_one_chunk(fwd_chunk_id, *args, **kwargs)

    def backward_one_chunk(self, bwd_chunk_id: int, *args: Any, **kwargs: Any) -> Any:
        self._decode("grads", bwd_chunk_id)
        return super().backward_one_chunk(bwd_chunk_id, *args, **kwargs)

    def _check_like_earlier(self, settings: registration.Settings) -> None:
        index, count, earlier = _latest.get(self._comm, (0, 0, settings))
        is_same_pipeline = count == self.num_stages and index < self.stage_index
        if is_same_pipeline and earlier != settings:
            raise ValueError(
                f"all stages need the same formats, but stage {index} has {earlier} and stage "
                f"{self.stage_index} has {settings}"
            )

    def _send(self, side: str, op: dist.P2POp) -> dist.P2POp:
        packing, x = self._exchange(side, op), op.tensor
        if packing is None:
            record_stock(x.nbytes, [self.counters])
            return op
        queue = self._comm.queue(x.device)
        buffer = queue.transport.allocate(packing.nbytes)
        job = Job(queue, packing, [storage.dense(x)], buffer=buffer)
        return job.submit("pipeline_send", _carrying(op, buffer), False, [self.counters])

    def _receive(self, side: str, chunk: int, ops: list[dist.P2POp]) -> list[dist.P2POp]:
        arriving = self._arriving[side, chunk] = []
        for index, op in enumerate(ops):
            if decoding := self._exchange(side, op):
                buffer = self._comm.queue(op.tensor.device).transport.allocate(decoding.nbytes)
                arriving.append((decoding, buffer, op.tensor))
                ops[index] = _carrying(op, buffer)
        return ops

    def _decode(self, side: str, chunk: int) -> None:
        """A schedule has waited for a chunk's receives before it computes that chunk."""
        for decoding, buffer, out in self._arriving.pop((side, chunk), ()):
            written = out if storage.is_dense(out) else out.new_empty(out.shape)
            decoding.check((), [written], buffer.device)
            decoding.finish(Run(None, buffer, kernels.backend(buffer), outputs=[written]))
            if written is not out:
                out.data.copy_(written)

    def _exchange(self, side: str, op: dist.P2POp) -> Exchange | None:
        """None for a tensor that travels as it is. Both ends know all that decides it."""
        fmt, x, comm = self._formats[side], op.tensor, self._comm
        if fmt is None or x.dtype not in DTYPES or not x.numel():
            return None
        sent = Descriptor(fmt, tuple(x.shape), x.dtype)
        if not fmt.is_exact and sent.sections.nbytes >= sent.plain_bytes:
            return None
        network, peer = comm.network(comm.queue(x.device), self._nodes), op.group_peer
        return comm.cache.get(
            (PipelineStage, network, peer, sent),
            lambda: exchange.carried(network, peer, whole_tensors([sent])),
        )


def _carrying(op: dist.P2POp, buffer: torch.Tensor) -> dist.P2POp:
    made = object.__new__(dist.P2POp)
    vars(made).update(vars(op), tensor=buffer)
    return made
