"""`QuantizedCommCallback` for Hugging Face's `Trainer`."""

import os
import sys
import traceback
from typing import Any

from transformers import Trainer, TrainerCallback

from fp8comm.integrations import _state
from fp8comm.integrations._adapter import Adapter
from fp8comm.parallel import Hooks

__all__ = ["QuantizedCommCallback"]


class QuantizedCommCallback(TrainerCallback):
    """Quantizes what a `Trainer` sends under DDP or FSDP2: pass it in `callbacks`.

    Args:
        measure_every: Measure and log the error in one of this many steps; None for never.
        options: As for `fp8comm.register`.
    """

    def __init__(self, *, measure_every: int | None = 500, **options: Any) -> None:
        self._adapter = Adapter(measure_every, options)
        self._run_folder = ""

    @property
    def hooks(self) -> Hooks | None:
        """Those of the last `train()`. They are suspended once it has ended."""
        return self._adapter.hooks

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        trainer, resumed, trial = _running()
        self._run_folder = trainer._get_output_dir(trial)
        scaler = getattr(trainer.accelerator, "scaler", None)
        hooks = self._adapter.attach(trainer.model_wrapped, args.world_size, scaler)
        if resumed:
            _state.load(hooks, os.path.join(resumed, _state.FOLDER))
        # The loggers are callbacks too, and see only what those before them have added.
        handler = trainer.callback_handler
        handler.callbacks = sorted(handler.callbacks, key=lambda each: each is not self)

    def on_step_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._adapter.begin_step(state.global_step)

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._adapter.end_step()

    def on_log(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if "loss" in (logs := kwargs["logs"]):
            metrics = self._adapter.metrics()
            logs.update(metrics)
            state.log_history[-1].update(metrics)

    def on_save(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self.hooks and not args.save_only_model:
            checkpoint = os.path.join(self._run_folder, f"checkpoint-{state.global_step}")
            _state.save(self.hooks, os.path.join(checkpoint, _state.FOLDER))

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._adapter.pause()


def _running() -> tuple[Any, str | None, Any]:
    """The trainer that is calling us, the checkpoint that it resumes from, and its search's trial.

    A callback is told none of these, nor is it given the DDP wrapper.
    """
    for frame, _ in traceback.walk_stack(sys._getframe()):
        found = frame.f_locals
        if isinstance(found.get("self"), Trainer) and "resume_from_checkpoint" in found:
            return found["self"], found["resume_from_checkpoint"], found.get("trial")
    raise RuntimeError(
        "QuantizedCommCallback was not called from Trainer.train(); in a loop of your own, call "
        "fp8comm.register(model)"
    )
