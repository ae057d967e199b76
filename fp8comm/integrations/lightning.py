"""`QuantizedCommCallback` for Lightning's `Trainer`."""

import contextlib
import functools
import os
from typing import Any

import fsspec
from lightning.pytorch import Callback
from lightning.pytorch.plugins.io import TorchCheckpointIO

from fp8comm.integrations._adapter import Adapter
from fp8comm.parallel import Hooks, Trial, saved_state

__all__ = ["QuantizedCommCallback"]

_USE_FSDP2 = "use ModelParallelStrategy, and call fully_shard in the module's configure_model"
_STATES = "fp8comm_states"
"""The subfolder for the states of single-file checkpoints. They cannot lie beside those, since
Lightning takes any name there that contains "hpc_ckpt_" for a checkpoint."""


class QuantizedCommCallback(Callback):
    """Quantizes what a `Trainer` sends under DDP, or FSDP2 with `ModelParallelStrategy`.

    Args:
        measure_every: Measure and log the error in one of this many steps; None for never.
        trial: True, or a number of steps: begin with a `Hooks.trial`, and print its report.
        options: As for `fp8comm.register`.
    """

    def __init__(
        self, *, measure_every: int | None = 500, trial: bool | int = False, **options: Any
    ) -> None:
        self._adapter = Adapter(measure_every, options, _USE_FSDP2, trial)
        self._strategy: Any = None
        self._steps_done = 0

    @property
    def hooks(self) -> Hooks | None:
        """Those of the last `fit()`. They are suspended once it has ended."""
        return self._adapter.hooks

    @property
    def trial(self) -> Trial | None:
        """That of the last run, if `trial=` asked for one."""
        return self._adapter.trial

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        strategy, scaler = trainer.strategy, getattr(trainer.precision_plugin, "scaler", None)
        hooks = self._adapter.attach(strategy.model, trainer.world_size, scaler)
        if trainer.ckpt_path:
            saved_state.load(hooks, *_folders(strategy, _resolved(trainer.ckpt_path)))
        self._adapter.begin_trial(next(iter(trainer.optimizers), None))
        if strategy is not self._strategy:
            # No hook of a callback learns a checkpoint's path, or that one is removed.
            self._strategy = strategy
            save, remove = strategy.save_checkpoint, strategy.remove_checkpoint
            strategy.save_checkpoint = functools.partial(self._save, save)
            strategy.remove_checkpoint = functools.partial(self._remove, remove)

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
        if self.hooks and is_resumable and saved_state.keeps_state(self.hooks):
            # Only rank 0's path counts, and another rank may have counted the files differently.
            filepath = self._strategy.broadcast(_resolved(filepath))
            saved_state.save(self.hooks, _folders(self._strategy, filepath)[0])
        self._remove_states(filepath, only_old=is_resumable)

    def _remove(self, remove: Any, filepath: Any) -> None:
        self._remove_states(filepath, only_old=False)
        remove(filepath)

    def _remove_states(self, filepath: Any, only_old: bool) -> None:
        """Remove the state kept beside a single-file checkpoint. A folder takes its own along."""
        folder, old = _beside(self._strategy, os.fspath(filepath))
        if self.hooks and old and not isinstance(folder, _PluginFolder):
            saved_state.remove(self.hooks, old)
        if self.hooks and not only_old:
            saved_state.remove(self.hooks, folder)


class _PluginFolder(saved_state.Folder):
    """A folder in a store that only the trainer's `CheckpointIO` can reach."""

    def __init__(self, path: str, plugin: Any) -> None:
        super().__init__(path)
        self._plugin = plugin

    def write(self, name: str, record: dict[str, Any], keep_as: str | None) -> None:
        """A plugin cannot rename, and has already replaced the earlier file's checkpoint."""
        self._plugin.save_checkpoint(record, f"{self.path}/{name}")

    def read(self, name: str) -> dict[str, Any] | None:
        try:
            return dict(self._plugin.load_checkpoint(f"{self.path}/{name}"))
        except Exception:  # Each store has an error of its own for a missing file.
            return None

    def has(self, name: str) -> bool:
        return False

    def names(self) -> list[str]:
        return []

    def remove(self, name: str) -> None:
        with contextlib.suppress(Exception):
            self._plugin.remove_checkpoint(f"{self.path}/{name}")


def _resolved(checkpoint: str | os.PathLike[str]) -> str:
    return os.path.realpath(checkpoint) if os.path.islink(checkpoint) else os.fspath(checkpoint)


def _folders(
    strategy: Any, checkpoint: str
) -> tuple[saved_state.Folder, saved_state.Folder | None]:
    """Where a checkpoint's state lies, and where the releases that wrote no digests put it."""
    folder, old = _beside(strategy, checkpoint)
    if not isinstance(folder, _PluginFolder):
        files, place = fsspec.url_to_fs(checkpoint)
        if files.isdir(place):
            folder = old = saved_state.Folder(f"{checkpoint}/{saved_state.FOLDER}")
    return folder, old


def _beside(strategy: Any, checkpoint: str) -> tuple[saved_state.Folder, saved_state.Folder | None]:
    """As `_folders`, for a checkpoint that is a single file."""
    name = f"{os.path.basename(checkpoint)}.{saved_state.FOLDER}"
    path = f"{checkpoint.removesuffix(os.path.basename(checkpoint))}{_STATES}/{name}"
    old = saved_state.Folder(f"{checkpoint}.{saved_state.FOLDER}")
    scheme, _ = fsspec.core.split_protocol(checkpoint)
    if scheme is None:
        return saved_state.Folder(path), old
    plugin = writer = strategy.checkpoint_io
    while inner := getattr(writer, "checkpoint_io", None):  # As in `AsyncCheckpointIO`.
        writer = inner
    try:
        fsspec.get_filesystem_class(scheme)
    except (ValueError, ImportError):
        return _PluginFolder(path, plugin), None
    is_stock = isinstance(writer, TorchCheckpointIO)
    return saved_state.Folder(path) if is_stock else _PluginFolder(path, plugin), old
