"""Warns once about formats that are never used, as when a framework sends by another call."""

import functools
import weakref
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from fp8comm import _text

_STEPS = 10
_CALLS = 1000
"""For programs without an optimizer."""
_SETTING_UP = ("barrier", "broadcast")
"""Frameworks make these calls by the thousand before the first step."""

_watches = weakref.WeakSet["IdleWatch"]()


class IdleWatch:
    """Warns after some optimizer steps, or many calls, unless it is stopped or dropped before."""

    def __init__(self, subject: str, advice: str) -> None:
        self._subject, self._advice = subject, advice
        self._steps = self._calls = 0
        self._passed: dict[tuple[str, torch.dtype | None], tuple[int, int]] = {}
        """By method and dtype: the number of calls, and the bytes of the largest."""
        self.is_on, self.is_paused = True, False
        _count_steps()
        _watches.add(self)

    def stop(self) -> None:
        self.is_on = False
        _watches.discard(self)

    def passed(self, method: str, dtype: torch.dtype | None, nbytes: int) -> None:
        """Note a call that was left to torch."""
        calls, largest = self._passed.get((method, dtype), (0, 0))
        self._passed[method, dtype] = calls + 1, max(largest, nbytes)
        self._calls += method not in _SETTING_UP
        if self._calls == _CALLS:
            self._warn(f"{_CALLS} calls")

    def stepped(self) -> None:
        self._steps += not self.is_paused
        if self._steps == _STEPS:
            self._warn(f"{_STEPS} optimizer steps")

    def _warn(self, span: str) -> None:
        self.stop()
        kinds = sorted(self._passed.items(), key=lambda item: -item[1][1])
        listed = "; ".join(
            f"{calls} × {method}" + f" of {dtype}, up to {_text.size(largest)}" * bool(dtype)
            for (method, dtype), (calls, largest) in kinds
        )
        _text.warn(
            f"fp8comm: {self._subject} has quantized nothing in {span}. What passed through it: "
            f"{listed or 'nothing'}. {self._advice}"
        )


@functools.cache
def _count_steps() -> None:
    # It stays for good, since torch cannot remove a hook while it runs them.
    register_optimizer_step_post_hook(_after_step)


def _after_step(*args: Any) -> None:
    if not torch.compiler.is_compiling():
        for watch in list(_watches):
            watch.stepped()
