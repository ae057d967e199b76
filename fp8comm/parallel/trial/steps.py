"""`Trial`: switches hooks off and on at an optimizer's steps, and times those."""

import contextlib
import functools
import itertools
import statistics
import weakref
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch

from fp8comm import _streams, _text
from fp8comm._torch_private.observing import is_in_outer_step
from fp8comm.parallel.trial import verdict
from fp8comm.parallel.trial.account import JOIN, Account
from fp8comm.parallel.trial.memory import measuring_peak
from fp8comm.runtime import Call, Communicator, agreeing, communicator

if TYPE_CHECKING:
    from fp8comm.parallel.handle import Hooks

DEFAULT_STEPS, _MIN_STEPS, _MAX_STEPS = 40, 24, 10_000
_BLOCK = 4
"""Its first step is not timed. The median of the others ignores an evaluation or a checkpoint."""
_ACCOUNTED_STEP = 2
"""In the warm-up, and after DDP has rebuilt its buckets."""
_MEMORY_BLOCKS = {2: "stock", 3: "quantized"}
"""The blocks in whose first step the peak memory is measured."""
_OPERATION = "trial"
_BYPASSED = (
    "has no verdict: a block of quantized steps never called the hooks. If a CUDA graph replays "
    "the forward and backward passes, they cannot switch; try it without the graph"
)
_UNSEEN_MEMORY = "Peak memory counts tensors, and not NCCL's buffers for fp8comm's subgroups."
_UNSEEN_TRAFFIC = "Not counted: symmetric memory (async TP), DeepEP, and replays of CUDA graphs."


def check_steps(steps: object) -> None:
    if type(steps) is not int or not _MIN_STEPS <= steps <= _MAX_STEPS:
        raise ValueError(f"a trial takes {_MIN_STEPS} to {_MAX_STEPS} steps, but got {steps!r}")


class Trial:
    """Stock against quantized steps, from `Hooks.trial`. Print it for the report.

    Attributes:
        speedup: A stock step's time over a quantized one's. It is None until the trial has ended,
            and then equal on all ranks, as are the next two. It stays None if the steps bypassed
            the hooks, as the replays of a CUDA graph do.
        interval: The 95% interval of `speedup`, as (low, high).
        peak_memory: The bytes of a "stock" and of a "quantized" step, on the rank that took most:
            those of tensors on a GPU, and else the resident set. It is empty while torch records
            the history of allocations, or if another allocator than torch's own is in use.
    """

    __module__ = "fp8comm"

    def __init__(
        self, hooks: Sequence["Hooks"], optimizer: Any, steps: int, prints: bool = False
    ) -> None:
        """All of `hooks` switch together. If it `prints`, their first rank does so at the end."""
        groups = dict.fromkeys(group for handle in hooks for group in handle._groups)
        self._comms = [communicator(group) for group in groups]
        with agreeing(self._comms, _OPERATION) as ranks:
            check_steps(steps)
            optimizer = _unwrapped(optimizer)
            _check_hooks(hooks)
            for _ in self._comms:
                ranks.agree(Call(_OPERATION, (("steps", steps),)))
        self.speedup: float | None = None
        self.interval: tuple[float, float] | None = None
        self.peak_memory: dict[str, int] = {}
        self._hooks, self._steps, self._device = list(hooks), steps, _device(self._comms)
        self._prints = prints and all(comm.rank == 0 for comm in self._comms)
        self._warm_up = _BLOCK + steps % _BLOCK
        self._ends: list[_streams.Moment] = []
        self._account, self._peaks = Account(), dict[str, int]()
        self._stock, self._watching = contextlib.ExitStack(), contextlib.ExitStack()
        self._calls_before, self._has_quantized = self._calls(), False
        self._calls_at_switch, self._was_bypassed = 0, False
        self._optimizer, self._parameters = weakref.ref(optimizer), _parameter_ids(optimizer)
        self._other_optimizers = weakref.WeakSet[torch.optim.Optimizer]()
        """Those that have stepped since ours last did."""
        self._saved_alone = sum(map(_saved_alone, hooks))
        self._result: verdict.Estimate | None = None
        self._why_stopped = ""
        for handle in hooks:
            handle._trial = self
        # The hook outlasts the trial: torch cannot remove one while it is calling the hooks.
        optimizer.register_step_post_hook(torch.compiler.disable(self._stepped))

    @property
    def is_running(self) -> bool:
        """False once it has taken all its steps, or was stopped."""
        return bool(self._hooks)

    def stop(self) -> None:
        """End it early, and leave the hooks as they were. All ranks call this at the same step."""
        self._stop("was stopped")

    def __str__(self) -> str:
        found, taken = self._result, len(self._ends)
        if found:
            title = f"fp8comm's trial of {taken} steps"
        elif self._was_bypassed:
            title = f"fp8comm's trial {_BYPASSED}."
        else:
            state = self._why_stopped or "is unfinished"
            title = f"fp8comm's trial {state}, after {taken} of {self._steps} steps"
            found = _estimate(self._block_times())
            title += ". On this rank alone" if found else ": too few for a verdict."
        parts = [f"{title}:\n{self._comparison(found)}" if found else title]
        is_on_gpu = self._device.type == "cuda"
        if is_on_gpu and found and self._peaks:
            parts.append(_UNSEEN_MEMORY)
        if taken > _ACCOUNTED_STEP:
            parts.append(f"What this rank sends in one step:\n{self._account}")
            parts += [_UNSEEN_TRAFFIC] if is_on_gpu else []
        return "\n\n".join(parts)

    def __repr__(self) -> str:
        return f"<Trial, {len(self._ends)} of {self._steps} steps: speedup={self.speedup}>"

    def _stepped(self, optimizer: torch.optim.Optimizer, *_: object) -> None:
        if not self.is_running or is_in_outer_step(optimizer):
            return
        if _streams.is_capturing(self._device):
            self._stop("cannot switch within a CUDA graph, and stopped")
            return
        # Whatever the trial itself does at a step's end must fall into a step that is not timed.
        self._watching.close()
        self._ends.append(_streams.Moment(self._device))
        self._has_quantized |= self._calls() > self._calls_before
        self._other_optimizers.clear()
        step = len(self._ends)
        block, position = divmod(step - self._warm_up, _BLOCK)
        if block > 0 and position == 0:
            self._end_block(block - 1)
        if step == self._steps:
            self._finish()
        elif step == _ACCOUNTED_STEP:
            self._watching.enter_context(self._account.recording())
        elif step == _ACCOUNTED_STEP + 1:
            if any(entry.caller == JOIN for entry in self._account.others()):
                self._stop("stopped, since ranks under `Join` would switch at different steps")
        elif block >= 0 and position == 0:
            self._begin_block(block)

    def _stop_if_replaced_by(self, optimizer: torch.optim.Optimizer) -> None:
        """Call it before each optimizer's step.

        A single step of another one means nothing: ours may wrap it, or take turns with it.
        """
        if not self.is_running or optimizer is self._optimizer() or is_in_outer_step(optimizer):
            return
        if optimizer in self._other_optimizers and self._parameters & _parameter_ids(optimizer):
            self._stop("stopped, since another optimizer took over")
        self._other_optimizers.add(optimizer)

    def _end_block(self, block: int) -> None:
        if block % 2 and self._calls() == self._calls_at_switch:
            rows = (row for hooks in self._hooks for row in hooks.rows())
            self._was_bypassed |= any(row.format and row.bytes_sent for row in rows)
        self._calls_at_switch = self._calls()

    def _begin_block(self, block: int) -> None:
        self._stock.close()
        for hooks in self._hooks if block % 2 == 0 else ():
            self._stock.enter_context(hooks.suspended())
        if kind := _MEMORY_BLOCKS.get(block):
            # A stock job would have no residuals, which suspended hooks still hold.
            rows = (row for hooks in self._hooks for row in hooks.rows() if kind == "stock")
            unneeded = sum(row.residual_bytes for row in rows)
            report = functools.partial(self._note_peak, kind, unneeded)
            self._watching.enter_context(measuring_peak(self._device, report))

    def _note_peak(self, kind: str, unneeded: int, peak: int) -> None:
        self._peaks[kind] = peak - unneeded

    def _calls(self) -> int:
        return sum(hooks.counters.calls for hooks in self._hooks)

    def _block_times(self) -> list[float]:
        """The time for a step in each whole block, stock and quantized in turns. The host waits."""
        ends = self._ends[self._warm_up :]
        blocks = (ends[first : first + _BLOCK] for first in range(0, len(ends), _BLOCK))
        return [
            statistics.median(end.seconds_since(start) for start, end in itertools.pairwise(block))
            for block in blocks
            if len(block) == _BLOCK
        ]

    def _finish(self) -> None:
        self._release()
        with agreeing(self._comms, "the end of a trial") as ranks:
            mine = self._block_times(), self._peaks, self._has_quantized, self._was_bypassed
            shared = ranks.share(mine)
        times, peaks, have_quantized, were_bypassed = zip(*shared.values(), strict=True)
        self._was_bypassed = any(were_bypassed)
        if self._was_bypassed:
            self._print()
            return
        self._result = found = _estimate([max(block) for block in zip(*times, strict=True)])
        assert found
        self.speedup, self.interval = found.speedup, (found.low, found.high)
        self._has_quantized = any(have_quantized)
        for kind in _MEMORY_BLOCKS.values():
            if measured := [theirs[kind] for theirs in peaks if kind in theirs]:
                self.peak_memory[kind] = max(measured)
        self._print()

    def _stop(self, why: str) -> None:
        if self.is_running:
            self._why_stopped = why
            self._release()
            # The times would wait for the GPU, which a capture forbids.
            self._print(f"fp8comm's trial {why}." if _streams.is_capturing(self._device) else "")

    def _release(self) -> None:
        self._hooks = []
        self._watching.close()
        self._stock.close()

    def _print(self, instead: str = "") -> None:
        if self._prints:
            print(f"\n{instead or self}\n", flush=True)

    def _comparison(self, found: verdict.Estimate) -> str:
        peaks = self.peak_memory or self._peaks
        rows = [
            (kind, f"{seconds * 1e3:.1f} ms", _text.size(peaks[kind]) if kind in peaks else "-")
            for kind, seconds in (("stock", found.stock), ("quantized", found.quantized))
        ]
        return (
            f"{_text.table(['', 'step', 'peak memory'], rows)}\n"
            f"Speed-up: {found.speedup:.2f}× (95% interval: {found.low:.2f} to {found.high:.2f}).\n"
            f"{verdict.in_words(found, self._has_quantized, self._saved_alone)}"
        )


def _estimate(blocks: Sequence[float]) -> verdict.Estimate | None:
    return verdict.estimate(blocks[::2], blocks[1::2]) if len(blocks) >= 4 else None


def _saved_alone(hooks: "Hooks") -> float:
    """The seconds that "auto" saw its collectives save in a pass, with no computation beside them.

    It is 0 unless every quantized side was measured.
    """
    if not (choice := hooks._choice):
        return 0.0
    sides = [side for side in ("weights", "grads", "replicas") if choice.formats[side]]
    if not all(side in choice._seconds for side in sides):
        return 0.0
    return sum(stock - min(ours) for stock, *ours in map(choice._seconds.__getitem__, sides))


def _unwrapped(optimizer: Any) -> torch.optim.Optimizer:
    """torch's optimizer within the wrapper of accelerate or Lightning, which calls no hooks."""
    while isinstance(inner := getattr(optimizer, "optimizer", None), torch.optim.Optimizer):
        optimizer = inner
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise TypeError(f"a trial counts an Optimizer's steps, but got {type(optimizer).__name__}")
    return optimizer


def _parameter_ids(optimizer: torch.optim.Optimizer) -> set[int]:
    return {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}


def _check_hooks(hooks: Sequence["Hooks"]) -> None:
    if any(handle._trial and handle._trial.is_running for handle in hooks):
        raise ValueError("these hooks are in a trial already; let it end, or call its stop()")
    if not all(handle.active for handle in hooks):
        raise ValueError("a trial needs active hooks, but these are suspended or removed")


def _device(comms: Sequence[Communicator]) -> torch.device:
    """Where the steps run. Parameters cannot tell, since FSDP may have offloaded them."""
    if comms and "cuda" in comms[0].backends and torch.cuda.is_initialized():
        return comms[0].device_of_type("cuda")
    return torch.device("cpu")
