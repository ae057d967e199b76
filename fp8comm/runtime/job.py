"""`Job`, the only code that runs an exchange's steps, with checks, rounding and counting."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch

from fp8comm import _torch_private, kernels, storage
from fp8comm.exchange import (
    Exchange,
    Input,
    LastPause,
    Move,
    Pause,
    Post,
    Run,
    Send,
    Sent,
    Step,
    Wait,
    direct,
)
from fp8comm.kernels import NO_OPTIONS, PackOptions
from fp8comm.runtime import counting, error_meter
from fp8comm.runtime.counting import Counters
from fp8comm.runtime.error_meter import Meter
from fp8comm.runtime.feedback import FeedbackStep
from fp8comm.runtime.handle import Handle
from fp8comm.runtime.leases import SCRATCH, Lease
from fp8comm.runtime.profiling import profiled
from fp8comm.runtime.queues import Queue
from fp8comm.storage import QuantizedTensorStorage, Recipe
from fp8comm.transport import UNNAMED, PeerTransport, Purpose, Transport

PLAIN = Recipe()


class Job:
    """Building it checks the tensors and draws the random keys. Calling it communicates.

    Args:
        outs: In any strides. Without them, the results stay in the lease's buffer, for `decode`.
        in_place: Whether `outs` may share memory with the inputs, which must outlast a failure.
        meter: Takes the error of what is quantized, while that is being measured.
        purpose: Stamped on its transfers, which fail if a peer's differs. `meter` overrides it.
    """

    def __init__(
        self,
        queue: Queue,
        exchange: Exchange,
        inputs: Sequence[Input],
        outs: Sequence[torch.Tensor] = (),
        *,
        lease: Lease = SCRATCH,
        recipe: Recipe = PLAIN,
        feedback: FeedbackStep | None = None,
        in_place: bool = False,
        meter: Meter | None = None,
        purpose: Purpose = UNNAMED,
    ) -> None:
        self.queue, self._exchange, self._inputs, self._lease = queue, exchange, inputs, lease
        self._purpose = meter.purpose(queue.transport.group) if meter else purpose
        is_measured = meter or counting.measuring
        self._measured = error_meter.listener(exchange, meter) if is_measured else None
        self._scale, self._feedback, buffer = recipe.scale, feedback, lease.buffer
        is_overwritten = in_place and exchange.writing_reads_inputs
        self._in_place, self._outs, self._written = in_place and not is_overwritten, outs, [*outs]
        self._result: Any = None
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
            buffer = self._lease.buffer
            touched = _tensors((self._inputs, self._outs, self._written, buffer, state))
            # A worker thread would not be under the caller's `FakeTensorMode`.
            start = Queue.start if self.is_shape_only else type(self.queue).start
            handle = start(self.queue, self, touched)
        handle._written = self._outs or list(_tensors(buffer))
        handle._results = list(_tensors((self._outs, buffer)))
        return handle

    def __call__(self) -> Any:
        exchange, lease, outs = self._exchange, self._lease, self._outs
        if self.is_shape_only:
            if self._feedback:
                self._feedback.advance(self._options)
            if lease.buffer is None:  # So that a memory estimate counts the buffer.
                self.queue.transport.allocate(exchange.nbytes)
            return self._result
        transport, buffer = lease.claim(self.queue, exchange, outs)
        options = self._feedback.advance(self._options) if self._feedback else self._options
        order = None
        if isinstance(transport, PeerTransport):
            if order := transport.window.order:
                order.acquire()
            is_kept = lease.buffer is not None and buffer is not transport.window.memory
            if outs and not (is_kept or transport.copying.use_ce):
                exchange = direct(exchange, not self._in_place, transport.copying.num_sm)
        # An in-place call writes only after all transfers succeed, so a failure leaves its input.
        steps = exchange.writing_last if self._in_place else exchange.steps
        steps = steps if outs else exchange.communicating
        if self._scale is None:
            _run_steps(steps, self._begin(transport, buffer, options))
        else:
            with self._scaled(options) as scaled:
                _run_steps(steps, self._begin(transport, buffer, scaled))
        if order:
            order.release()
        for out, written in zip(outs, self._written, strict=True):
            if out is not written:
                out.detach().copy_(written)
        _torch_private.increment_version(outs)
        return self._result

    def pauses(self, background: Callable[[Callable[[], None]], Any]) -> Iterator[Pause]:
        """Run it beside the caller's own work, which is done at each `Pause` that this yields.

        Kernels run on the caller's thread and stream. Transfers are passed to `background`, which
        starts them on the queue and returns a handle. The caller waits for all of those in the end.
        """
        transport, buffer = self._lease.claim(self.queue, self._exchange, self._outs)
        run, started = self._begin(transport, buffer, self._options), dict[object, Handle[None]]()
        steps = self._exchange.steps if self._outs else self._exchange.communicating
        # On a GPU a whole transfer is one background job, which starts at its `Send`.
        is_whole = transport.has_collectives

        def start(move: Move) -> Handle[None] | None:
            key = move.transfer if is_whole else move
            if key not in started and (isinstance(move, Send) or not is_whole):
                moves = [Post(move.transfer), move, Wait(move.transfer)] if is_whole else [move]
                started[key] = background(functools.partial(_run_steps, moves, run))
            return started.get(key)

        for done, step in enumerate(steps, 1):
            if isinstance(step, Move):
                if (handle := start(step)) and isinstance(step, Wait):
                    handle.wait()
            elif not isinstance(step, Pause):
                _run_steps([step], run)
            else:
                # A thread passes chunks on while the caller computes, so it gets all its jobs now.
                # A GPU may run launches in their order, so there each starts just before its pause.
                for later in steps[done:] if isinstance(step, Sent) and not is_whole else ():
                    if isinstance(later, Move):
                        start(later)
                yield step
            if isinstance(step, LastPause):
                rest = [left for left in steps[done:] if not (is_whole and isinstance(left, Move))]
                background(functools.partial(_run_steps, rest, run))
                return

    @staticmethod
    def decode(exchange: Exchange, buffer: torch.Tensor, out: Any, index: int = 0) -> None:
        """Write output `index`, a tensor or its `Columns`, from a buffer that has been filled."""
        is_direct = isinstance(out, list) or storage.is_dense(out)
        outputs = {index: out if is_direct else out.new_empty(out.shape)}
        kernels.check_buffer("message", buffer, exchange.nbytes, buffer.device)
        exchange.check((), outputs, buffer.device)
        run = Run(None, buffer, kernels.backend(buffer), outputs=outputs)
        _run_steps(exchange.writing.get(index, ()), run)
        if not is_direct:
            out.data.copy_(outputs[index])

    def _begin(
        self, transport: Transport, buffer: torch.Tensor, options: Sequence[PackOptions]
    ) -> Run:
        if type(buffer) is not torch.Tensor:  # As in a plan that was made under `FakeTensorMode`.
            kernels.check_buffer("message", buffer, 1, buffer.device)
        for of_stage in options:
            for name, tensor in () if of_stage is NO_OPTIONS else of_stage._asdict().items():
                kernels.check_buffer(name, tensor, tensor is not None, buffer.device)
        operands = self._inputs, self._written, options, self._exchange.views
        backend = kernels.backend(buffer)
        return Run(transport, buffer, backend, *operands, self._measured, self._purpose)

    @contextlib.contextmanager
    def _scaled(self, options: Sequence[PackOptions]) -> Iterator[list[PackOptions]]:
        """The options with the caller's own scale. A `DelayedScaling` advances afterwards."""
        (stage, *_), (x,) = self._exchange.stages, self._inputs
        assert isinstance(x, torch.Tensor)
        with Recipe(self._scale).step(x, stage.format) as (scale, seen_amax, *_):
            if scale is not None and stage.headroom > 1:
                scale = scale * stage.headroom
            yield [options[0]._replace(scale=scale, seen_amax=seen_amax), *options[1:]]
            if seen_amax is not None and stage.headroom > 1:
                seen_amax.div_(stage.headroom)


def _run_steps(steps: Iterable[Step], run: Run) -> None:
    for step in steps:
        if _torch_private.profiler_is_on():
            with profiled(step.label):
                step.run(run)
        else:
            step.run(run)


def _tensors(nested: object) -> Iterator[torch.Tensor]:
    if isinstance(nested, torch.Tensor):
        yield nested
    elif isinstance(nested, list | tuple):
        for item in nested:
            yield from _tensors(item)
    elif isinstance(nested, QuantizedTensorStorage):
        yield from nested._parts()
