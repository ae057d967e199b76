"""`QuantizedCommCallback` for Lightning's `Trainer`."""

import functools
import os
from typing import Any

import fsspec
from lightning.pytorch import Callback

from fp8comm.integrations import _state
from fp8comm.integrations._adapter import Adapter
from fp8comm.parallel import Hooks

__all__ = ["QuantizedCommCallback"]


class QuantizedCommCallback(Callback):
    """Quantizes what a `Trainer` sends under DDP, or FSDP2 with `ModelParallelStrategy`.

    Args:
        measure_every: Measure and log the error in one of this many steps; None for never.
        options: As for `fp8comm.register`.
    """

    def __init__(self, *, measure_every: int | None = 500, **options: Any) -> None:
        self._adapter = Adapter(measure_every, options)
        self._strategy: Any = None
        self._steps_done = 0

    @property
    def hooks(self) -> Hooks | None:
        """Those of the last `fit()`. They are suspended once it has ended."""
        return self._adapter.hooks

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        strategy, scaler = trainer.strategy, getattr(trainer.precision_plugin, "scaler", None)
        hooks = self._adapter.attach(strategy.model, trainer.world_size, scaler)
        if trainer.ckpt_path:
            _state.load(hooks, _folder(trainer.ckpt_path))
        if strategy is not self._strategy:
            # No hook of a callback learns a checkpoint's path, or that one is removed.
            self._strategy = strategy
            strategy.save_checkpoint = functools.partial(self._save, strategy.save_checkpoint)
            strategy.remove_checkpoint = functools.partial(self._remove, strategy.remove_checkpoint)

    def on_train_batch_start(self, trainer: Any, *args: Any) -> None:
        self._steps_done = trainer.global_step
        self._adapter.begin_step(trainer.global_step)

    def on_train_batch_end(self, trainer: Any, *args: Any) -> None:
        if trainer.global_step == self._steps_done:
            return
        self._adapter.end_step()
        every = trainer.log_every_n_steps
        is_due = every and trainer.global_step // every > self._steps_done // every
        if is_due and (metrics := self._adapter.metrics()):
            for logger in trainer.loggers:
                logger.log_metrics(metrics, trainer.global_step - 1)

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        self._adapter.pause()

    def _save(self, save: Any, checkpoint: Any, filepath: Any, *args: Any, **kwargs: Any) -> None:
        is_resumable = "optimizer_states" in checkpoint
        save(checkpoint, filepath, *args, **kwargs)
        if self.hooks and is_resumable:
            _state.save(self.hooks, _folder(filepath))

    def _remove(self, remove: Any, filepath: Any) -> None:
        if self.hooks:
            _state.remove(self.hooks, f"{filepath}.{_state.FOLDER}")
        remove(filepath)


def _folder(checkpoint: str | os.PathLike[str]) -> str:
    """Inside a checkpoint that is a folder, and beside one that is a file."""
    path = os.path.realpath(checkpoint) if os.path.islink(checkpoint) else os.fspath(checkpoint)
    files, place = fsspec.url_to_fs(path)
    return f"{path}/{_state.FOLDER}" if files.isdir(place) else f"{path}.{_state.FOLDER}"
