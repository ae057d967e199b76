"""`QuantizedCommCallback` for Hugging Face's `Trainer`."""

import functools
import os
import sys
import traceback
import weakref
from typing import Any

from transformers import Trainer, TrainerCallback

from fp8comm.integrations._adapter import Adapter
from fp8comm.parallel import Hooks, Trial, saved_state

__all__ = ["QuantizedCommCallback"]

_USE_FSDP2 = 'pass fsdp=True and fsdp_config={"version": 2} to TrainingArguments'


class QuantizedCommCallback(TrainerCallback):
    """Quantizes what a `Trainer` sends under DDP or FSDP2: pass it in `callbacks`.

    Args:
        measure_every: Measure and log the error in one of this many steps; None for never.
        trial: True, or a number of steps: begin with a `Hooks.trial`, and print its report.
        options: As for `fp8comm.register`.
    """

    def __init__(
        self, *, measure_every: int | None = 500, trial: bool | int = False, **options: Any
    ) -> None:
        self._adapter = Adapter(measure_every, options, _USE_FSDP2, trial)
        self._trainers = weakref.WeakSet[Any]()

    @property
    def hooks(self) -> Hooks | None:
        """Those of the last `train()`. They are suspended once it has ended."""
        return self._adapter.hooks

    @property
    def trial(self) -> Trial | None:
        """That of the last run, if `trial=` asked for one."""
        return self._adapter.trial

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        trainer, resumed = _running()
        scaler = getattr(trainer.accelerator, "scaler", None)
        hooks = self._adapter.attach(trainer.model_wrapped, args.world_size, scaler)
        if resumed:
            saved_state.load(hooks, _folder(resumed), _folder(resumed))
        self._adapter.begin_trial(trainer.optimizer)
        if trainer not in self._trainers:
            # `on_save` tells when a checkpoint was due, not when or where one is written. This
            # method runs for each that can be resumed from, before it is marked as complete.
            self._trainers.add(trainer)
            save = trainer._save_optimizer_and_scheduler
            trainer._save_optimizer_and_scheduler = functools.partial(self._save, save)
        # The loggers are callbacks too, and see only what those before them have added.
        handler = trainer.callback_handler
        handler.callbacks = sorted(handler.callbacks, key=lambda callback: callback is not self)

    def on_step_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._adapter.begin_step(state.global_step)

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._adapter.end_step()

    def on_log(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if "loss" in (logs := kwargs["logs"]):
            metrics = self._adapter.metrics()
            logs.update(metrics)
            state.log_history[-1].update(metrics)

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._adapter.pause()

    def _save(self, save: Any, output_dir: str, *args: Any, **kwargs: Any) -> None:
        save(output_dir, *args, **kwargs)
        if self.hooks:
            saved_state.save_without_waiting(self.hooks, _folder(output_dir))


def _folder(checkpoint: str) -> saved_state.Folder:
    return saved_state.Folder(os.path.join(checkpoint, saved_state.FOLDER))


def _running() -> tuple[Any, str | None]:
    """The trainer that is calling us, and the checkpoint that it resumes from.

    A callback is told neither, nor is it given the DDP wrapper.
    """
    for frame, _ in traceback.walk_stack(sys._getframe()):
        found = frame.f_locals
        if isinstance(found.get("self"), Trainer) and "resume_from_checkpoint" in found:
            return found["self"], found["resume_from_checkpoint"]
    raise RuntimeError(
        "QuantizedCommCallback was not called from Trainer.train(); in a loop of your own, call "
        "fp8comm.register(model)"
    )
