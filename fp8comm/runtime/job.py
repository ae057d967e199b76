"""One run of an exchange, with its checks, rounding, error feedback and counting."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch

from fp8comm import _torch_private, kernels
from fp8comm._streams import StreamGuard
from fp8comm.exchange import Exchange, Input, Run, direct, profiled, run_steps
from fp8comm.kernels import NO_OPTIONS, PackOptions
from fp8comm.runtime import counting, error_meter
from fp8comm.runtime.counting import Counters
from fp8comm.runtime.error_meter import Meter
from fp8comm.runtime.feedback import FeedbackStep
from fp8comm.runtime.queues import Queue
from fp8comm.storage import QuantizedTensorStorage, Recipe
from fp8comm.transport import UNNAMED, PeerTransport, Purpose, Transport

PLAIN = Recipe()


class Job:
    """Building it checks the tensors and draws the random keys. Calling it communicates.

    Args:
        outs: In any strides. Without them, the results stay in `buffer`.
        buffer: By default, scratch memory of the transport's, which may be mapped by the peers.
        in_place: Whether `outs` may share memory with the inputs, which must outlast a failure.
        guard: Orders the streams that use `buffer` and `outs`, where the caller cannot.
        meter: Takes the error of what is quantized, while that is being measured.
        transport: The transport. By default, peer memory where that can be.
        purpose: The job fails if a peer's has another. A `meter`'s names take its place.
    """

    def __init__(
        self,
        queue: Queue,
        exchange: Exchange,
        inputs: Sequence[Input],
        outs: Sequence[torch.Tensor] = (),
        buffer: torch.Tensor | None = None,
        recipe: Recipe = PLAIN,
        feedback: FeedbackStep | None = None,
        in_place: bool = False,
        guard: StreamGuard | None = None,
        meter: Meter | None = None,
        transport: Transport | None = None,
        purpose: Purpose = UNNAMED,
    ) -> None:
        self._transport, self._purpose = (
            transport,
            meter.purpose(queue.transport.group) if meter else purpose,
        )
        self._measured = (
            error_meter.listener(exchange, meter) if meter or counting.measuring else None
        )
        self.queue, self._exchange, self._inputs, self._buffer = queue, exchange, inputs, buffer
        self._scale, self._feedback, self._guard = recipe.scale, feedback, guard
        self._in_place, self._outs, self._written = in_place, outs, [*outs]
        self._result: Any = None
        is_overwritten = in_place and exchange.finish_reads_inputs
        for index, out in enumerate(outs):
            if is_overwritten or not out.is_contiguous() or out.is_neg():
                self._written[index] = out.new_empty(out.shape)
        self._options = [NO_OPTIONS] * len(exchange.stages)
        example = outs[0] if outs else buffer if buffer is not None else next(_tensors(inputs))
        self.is_shape_only = _torch_private.is_shape_only(example)
        if self.is_shape_only:
            return
        exchange.check(inputs, self._written, queue.transport.device)
        if recipe.rounding:
            self._options = [recipe.rounded(stage.format, example) for stage in exchange.stages]

    def submit(
        self, name: str, result: Any, async_op: bool, counters: Sequence[Counters] = ()
    ) -> Any:
        """Count it, and run it after the queue's earlier jobs. Gives `result`, or its handle."""
        self._result = result
        counting.record(self._exchange.traffic, counters)
        if not (async_op or _torch_private.profiler_is_on()):
            return self.queue.run(self)
        with profiled(name):
            if not async_op:
                return self.queue.run(self)
            state = (self._options, self._scale, self._feedback and self._feedback.tensors)
            touched = _tensors((self._inputs, self._outs, self._written, self._buffer, state))
            # A worker thread would not be under the caller's `FakeTensorMode`.
            start = Queue.start if self.is_shape_only else type(self.queue).start
            handle = start(self.queue, self, touched)
        handle._written = self._outs or list(_tensors(self._buffer))
        handle._results = list(_tensors((self._outs, self._buffer)))
        return handle

    def __call__(self) -> Any:
        exchange, transport, buffer, queue = (
            self._exchange,
            self._transport,
            self._buffer,
            self.queue,
        )
        if (
            transport is None
            and exchange.window_spec
            and queue.peer_memory
            and not self.is_shape_only
        ):
            transport = queue.peer_memory.transport(exchange.window_spec)
        self._transport = transport = transport or queue.transport
        options = self._feedback.advance(self._options) if self._feedback else self._options
        if self.is_shape_only:
            if buffer is None:
                transport.allocate(exchange.nbytes)  # So that a memory estimate counts the buffer.
            return self._result
        if self._guard:
            self._guard.acquire(transport.device, _tensors((buffer, self._outs)))
        if buffer is None:
            buffer = transport.scratch(exchange.nbytes)
        order = None
        if isinstance(transport, PeerTransport):
            if order := transport.window.order:
                order.acquire()
            is_kept = self._buffer is not None and buffer is not transport.window.memory
            if self._outs and not (is_kept or transport.copying.use_ce):
                # A call in place writes only once its peers can no longer make it fail.
                self._exchange = direct(exchange, not self._in_place, transport.copying.num_sm)
        if self._scale is None:
            self._run(self.begin(buffer, options))
        else:
            self._run_scaled(buffer, options)
        if order:
            order.release()
        for out, written in zip(self._outs, self._written, strict=True):
            if out is not written:
                out.detach().copy_(written)
        _torch_private.increment_version(self._outs)
        return self._result

    def begin(self, buffer: torch.Tensor, options: Sequence[PackOptions] | None = None) -> Run:
        """For a caller that takes the exchange's steps itself."""
        options, backend = options or self._options, kernels.backend(buffer)
        if type(buffer) is not torch.Tensor:  # As in a plan that was made under `FakeTensorMode`.
            kernels.check_buffer("message", buffer, 1, buffer.device)
        for each in options:
            for name, tensor in () if each is NO_OPTIONS else each._asdict().items():
                kernels.check_buffer(name, tensor, tensor is not None, buffer.device)
        transport, views = self._transport or self.queue.transport, self._exchange.views
        tensors = self._inputs, self._written
        return Run(
            transport, buffer, backend, *tensors, options, views, self._measured, self._purpose
        )

    def _run(self, run: Run) -> None:
        if self._outs and not self._in_place:
            run_steps(self._exchange.steps, run)
            return
        self._exchange.start(run)
        if self._outs:
            self._exchange.finish(run)

    def _run_scaled(self, buffer: torch.Tensor, options: Sequence[PackOptions]) -> None:
        (stage,), (x,) = self._exchange.stages, self._inputs
        assert isinstance(x, torch.Tensor)
        with Recipe(self._scale).step(x, stage.format) as (scale, seen_amax, *_):
            if scale is not None and stage.headroom > 1:
                scale = scale * stage.headroom
            self._run(self.begin(buffer, [options[0]._replace(scale=scale, seen_amax=seen_amax)]))
            if seen_amax is not None and stage.headroom > 1:
                seen_amax.div_(stage.headroom)


def _tensors(nested: object) -> Iterator[torch.Tensor]:
    if isinstance(nested, torch.Tensor):
        yield nested
    elif isinstance(nested, list | tuple):
        for item in nested:
            yield from _tensors(item)
    elif isinstance(nested, QuantizedTensorStorage):
        yield from nested._parts()
