"""What adapters do: check the framework, register, measure now and then, and say what to log."""

import contextlib
import importlib.metadata
import inspect
import weakref
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from fp8comm import _text
from fp8comm.parallel import (
    DEFAULT_STEPS,
    Hooks,
    Row,
    Trial,
    check_steps,
    has_fsdp1,
    is_data_parallel,
    register,
)
from fp8comm.runtime import ErrorFeedback

_attached = weakref.WeakKeyDictionary[nn.Module, "weakref.ref[Hooks]"]()
"""Each model's hooks, which a new trainer's callback removes when it takes that model over."""
_RETRIES = 16
"""How many more steps are measured for a side that has quantized only zeros, NaN or Inf."""


class _Idle(Hooks):
    """Hooks that do nothing, for a script that is tried in a single process."""

    def rows(self) -> list[Row]:
        return []

    def __str__(self) -> str:
        return "Nothing is sent."


class Adapter:
    """One model's hooks and figures. `use_fsdp2` is the framework's advice for users of FSDP1."""

    def __init__(
        self,
        measure_every: int | None,
        options: dict[str, Any],
        use_fsdp2: str,
        trial: bool | int = False,
    ) -> None:
        if measure_every is not None and (type(measure_every) is not int or measure_every < 1):
            raise ValueError(f"measure_every is a positive integer or None, not {measure_every!r}")
        inspect.signature(register).bind(None, **options)  # A typo should not wait for training.
        self._measure_every, self._options, self._use_fsdp2 = measure_every, options, use_fsdp2
        self._trial_steps = DEFAULT_STEPS if trial is True else trial
        if trial is not False:
            check_steps(self._trial_steps)
        self.hooks: Hooks | None = None
        self.trial: Trial | None = None
        self._measuring = contextlib.ExitStack()
        self._is_measuring, self._errors = False, dict[str, float]()
        self._unmeasured, self._retries = set[str](), 0
        """The sides whose error is yet to be measured, and how many more steps may try."""

    def attach(self, model: nn.Module, world_size: int, scaler: object = None) -> Hooks:
        """Begin a run, with no residuals. `scaler` is the framework's, if it has one."""
        self._check(model)
        self.end_step()
        self._errors, self._retries = {}, 0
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

    def begin_trial(self, optimizer: Any) -> None:
        """After `attach`, and after loading any state: start the trial, if one was asked for."""
        if self._trial_steps and self.hooks and not isinstance(self.hooks, _Idle):
            self.trial = Trial([self.hooks], optimizer, self._trial_steps, prints=True)

    def end_trial(self) -> None:
        """Print what a trial has found, if the run was too short for it."""
        if self.trial:
            self.trial._stop("ended with the training")

    def _check(self, model: nn.Module) -> None:
        if has_fsdp1(model):
            raise TypeError(
                f"fp8comm supports FSDP2 and DDP, but this run uses FSDP1; {self._use_fsdp2}"
            )
        if any(kind.__name__ == "DeepSpeedEngine" for kind in type(model).__mro__):
            raise TypeError(
                "this adapter supports FSDP2 and DDP, but this run uses DeepSpeed. Either turn "
                f"DeepSpeed off and {self._use_fsdp2}; or drop the adapter, and call "
                "fp8comm.integrations.deepspeed.register(engine) once the engine is built. That "
                "is what accelerator.prepare returns, or at the start of training "
                "trainer.model_wrapped in transformers and trainer.strategy.model in Lightning"
            )

    def pause(self) -> None:
        """Suspend the hooks after a run. Removing them would drop state that may yet be saved."""
        self.end_step()
        self.end_trial()
        if self.hooks:
            self.hooks._suspend()

    def begin_step(self, steps_done: int) -> None:
        """Start measuring, if this step is due. It may be called for each batch of a step."""
        if not self.hooks or not self._measure_every or self._is_measuring:
            return
        if is_due := steps_done % self._measure_every == 0:
            self._unmeasured, self._retries = {row.side for row in self.hooks.rows()}, _RETRIES
        if self.trial and self.trial.is_running:  # Measuring would slow its quantized steps.
            return
        if not is_due:
            if not (self._unmeasured and self._retries):
                return
            self._retries -= 1
        self._is_measuring = True
        self._measuring.enter_context(self.hooks.measuring())

    def end_step(self) -> None:
        if not (self._is_measuring and self.hooks):
            return
        self._measuring.close()
        self._is_measuring, errors = False, self.hooks.errors()
        lossy = {row.side for row in self.hooks.rows() if row.format and not row.format.is_exact}
        for side in sorted(self._unmeasured):
            worst = max((errors[key] for key in errors if key[1] == side), default=None)
            # A first step often has nothing to lose: LoRA's gradients are zeros, float16's
            # overflow, and weight differences begin exactly. Its 0 says nothing of the format.
            if worst or side not in lossy:
                self._unmeasured.remove(side)
                if worst is not None:
                    self._errors[f"fp8comm/worst_{side}_error"] = worst

    def metrics(self) -> dict[str, float]:
        """This rank's bytes in this run, and the errors that have not been logged yet."""
        sent = self.hooks and self.hooks.counters
        if not sent or not sent.plain_bytes:
            return {}
        errors, self._errors = self._errors, {}
        ratio = (sent.bytes_sent + sent.stock_bytes) / (sent.plain_bytes + sent.stock_bytes)
        saved = sent.plain_bytes - sent.bytes_sent
        return {"fp8comm/bytes_saved": saved, "fp8comm/bytes_ratio": ratio, **errors}


def require(package: str, known: str, seams: Mapping[str, bool]) -> None:
    """Refuse a version of `package` that lacks one of `seams`, which say whether each is there."""
    if missing := [name for name, is_there in seams.items() if not is_there]:
        try:
            version = importlib.metadata.version(package)
        except importlib.metadata.PackageNotFoundError:  # It runs from a checkout.
            version = "of this version"
        raise RuntimeError(
            f"fp8comm needs {', '.join(missing)}, which {package} {version} does not have. Nothing "
            f"was registered. Upgrade fp8comm, or use {package} {known}"
        )
