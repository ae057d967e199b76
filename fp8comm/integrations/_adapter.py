"""What all adapters do: register, measure now and then, and say what to log."""

import contextlib
import inspect
import weakref
from typing import Any

import torch
from torch import nn

from fp8comm import _text
from fp8comm.parallel import Hooks, Row, is_data_parallel, register
from fp8comm.runtime import ErrorFeedback

_attached = weakref.WeakKeyDictionary[nn.Module, "weakref.ref[Hooks]"]()
"""A new trainer, with a new callback, may take over a model that is sharded already."""


class _Idle(Hooks):
    """For a script that is tried in a single process."""

    def rows(self) -> list[Row]:
        return []

    def __str__(self) -> str:
        return "Nothing is sent."


class Adapter:
    def __init__(self, measure_every: int | None, options: dict[str, Any]) -> None:
        if measure_every is not None and (type(measure_every) is not int or measure_every < 1):
            raise ValueError(f"measure_every is a positive integer or None, not {measure_every!r}")
        inspect.signature(register).bind(None, **options)  # A typo should not wait for training.
        self._measure_every, self._options = measure_every, options
        self.hooks: Hooks | None = None
        self._measuring = contextlib.ExitStack()
        self._is_measuring, self._errors = False, dict[str, float]()

    def attach(self, model: nn.Module, world_size: int, scaler: object = None) -> Hooks:
        """Begin a run, with no residuals. `scaler` is the framework's, if it has one."""
        self.end_step()
        for earlier in (self.hooks, _attached[model]() if model in _attached else None):
            if earlier:
                earlier.remove()
        options = dict(self._options)
        if options.get("error_feedback") is True and isinstance(scaler, torch.amp.GradScaler):
            options["error_feedback"] = ErrorFeedback(loss_scale=scaler)
        if world_size == 1 and not is_data_parallel(model):
            _text.warn("fp8comm: this job has one process, so nothing is sent")
            self.hooks = _Idle()
        else:
            self.hooks = register(model, **options)
            _attached[model] = weakref.ref(self.hooks)
        return self.hooks

    def pause(self) -> None:
        """After a run the model should be exact again, but its state may still be saved."""
        self.end_step()
        if self.hooks:
            self.hooks._suspend()

    def begin_step(self, steps_done: int) -> None:
        """It may be called again for each batch of a step."""
        is_due = self._measure_every and steps_done % self._measure_every == 0
        if is_due and self.hooks and not self._is_measuring:
            self._is_measuring = True
            self._measuring.enter_context(self.hooks.measuring())

    def end_step(self) -> None:
        if self._is_measuring and self.hooks:
            self._measuring.close()
            self._is_measuring, self._errors = False, {}
            for (_, side), error in self.hooks.errors().items():
                key = f"fp8comm/worst_{side}_error"
                self._errors[key] = max(error, self._errors.get(key, 0.0))

    def metrics(self) -> dict[str, float]:
        """This rank's bytes in this run, and the errors that have not been logged yet."""
        sent = self.hooks and self.hooks.counters
        if not sent or not sent.plain_bytes:
            return {}
        errors, self._errors = self._errors, {}
        ratio = (sent.bytes_sent + sent.stock_bytes) / (sent.plain_bytes + sent.stock_bytes)
        saved = sent.plain_bytes - sent.bytes_sent
        return {"fp8comm/bytes_saved": saved, "fp8comm/bytes_ratio": ratio, **errors}
