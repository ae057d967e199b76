"""`register` for Hugging Face's accelerate."""

import contextlib
import functools
import itertools
import os
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from fp8comm.integrations._adapter import Adapter
from fp8comm.parallel import DDPHooks, Hooks, saved_state

if TYPE_CHECKING:
    from accelerate import Accelerator

__all__ = ["register"]

_USE_FSDP2 = "pass fsdp_version=2 to FullyShardedDataParallelPlugin, or set it in the configuration"


def register(
    accelerator: "Accelerator",
    model: nn.Module,
    *,
    measure_every: int | None = 500,
    trial: bool | int = False,
    **options: Any,
) -> Hooks:
    """Quantize what a model sends under DDP or FSDP2. All ranks call this, after `prepare`.

    From then on `save_state` and `load_state` cover the hooks, and `log` adds their figures. Of
    several prepared models, the second has its state and figures under "fp8comm_1", and so on.

    Args:
        accelerator: The one that has prepared the model and its optimizer.
        model: As `prepare` returned it.
        measure_every: Measure and log the error in one of this many steps; None for never.
        trial: True, or a number of steps: begin with a `Hooks.trial`, and print its report.
        options: As for `fp8comm.register`.

    Returns:
        The `Hooks`. After their `remove()`, or the accelerator's `free_memory()`, the accelerator
        does none of the above.
    """
    adapter = Adapter(measure_every, options, _USE_FSDP2, trial)
    hooks = adapter.attach(model, accelerator.num_processes, accelerator.scaler)
    if not hasattr(accelerator, "_fp8comm"):
        accelerator._fp8comm = _Registry(accelerator)
    accelerator._fp8comm.add(accelerator, model, adapter, hooks)
    return hooks


class _Entry:
    """One registered model. Its optimizer's steps tell the adapter when to measure."""

    def __init__(
        self, model: nn.Module, adapter: Adapter, hooks: Hooks, optimizer: Any, old_name: str
    ) -> None:
        self._model, self._loading = model, contextlib.ExitStack()
        self.adapter, self.hooks, self._steps = adapter, hooks, itertools.count(1)
        self.old_name = old_name
        """Its folder in checkpoints of earlier releases, in which all DDP models shared one."""
        adapter.begin_trial(optimizer)
        self._watching = optimizer and optimizer.register_step_post_hook(self._stepped)
        if optimizer:
            adapter.begin_step(0)

    def load(self, folder: saved_state.Folder, old: saved_state.Folder | None) -> None:
        """Under DDP one rank may load alone, so a mere choice of formats waits for training."""

        def load_once_training(*_: object) -> None:
            if torch.is_grad_enabled():
                self._loading.close()
                saved_state.load(self.hooks, folder, old)

        self._loading.close()
        if isinstance(self.hooks, DDPHooks) and not self.hooks._keeps_state:
            hook = torch.compiler.disable(load_once_training)
            self._loading.enter_context(self._model.register_forward_pre_hook(hook))
        else:
            saved_state.load(self.hooks, folder, old)

    def close(self) -> None:
        self._loading.close()
        self.adapter.end_step()
        self.adapter.end_trial()
        if self._watching:
            self._watching.remove()

    def _stepped(self, *_: object) -> None:
        self.adapter.end_step()
        self.adapter.begin_step(next(self._steps))


class _Registry:
    """An accelerator's registered models, by the name of their folder in its checkpoints."""

    def __init__(self, accelerator: "Accelerator") -> None:
        self._entries: dict[str, _Entry] = {}
        self._loading = ""
        accelerator.register_save_state_pre_hook(self._save)
        accelerator.register_load_state_pre_hook(self._note_checkpoint)
        wrappers: dict[str, Any] = {
            "load_state": self._load_state,
            "log": self._log,
            "free_memory": self._free_memory,
            "end_training": self._end_training,
        }
        for name, wrapper in wrappers.items():
            stock = getattr(accelerator, name)
            setattr(accelerator, name, functools.wraps(stock)(functools.partial(wrapper, stock)))

    def add(self, accelerator: Any, model: nn.Module, adapter: Adapter, hooks: Hooks) -> None:
        # accelerate lists a model without the wrappers that `prepare` returns around it.
        own, prepared = set(model.parameters()), accelerator._models
        same = (index for index, other in enumerate(prepared) if set(other.parameters()) == own)
        names = map(_name, itertools.chain(same, itertools.count(len(prepared))))
        name = next(name for name in names if name not in self._current())
        old_name = _name(next((index for index, other in enumerate(prepared) if other is model), 0))
        optimizers = [wrapped.optimizer for wrapped in accelerator._optimizers]
        optimizer = max(optimizers, key=functools.partial(_trained_by, own), default=None)
        self._entries[name] = _Entry(model, adapter, hooks, optimizer, old_name)

    def _current(self) -> dict[str, _Entry]:
        for name in [name for name, entry in self._entries.items() if entry.hooks._removed]:
            self._entries.pop(name).close()
        return self._entries

    def _save(self, models: object, weights: object, checkpoint: str) -> None:
        for name, entry in self._current().items():
            saved_state.save_without_waiting(
                entry.hooks, saved_state.Folder(os.path.join(checkpoint, name))
            )

    def _note_checkpoint(self, models: object, checkpoint: str) -> None:
        """Remember the folder for `_load_state`: this hook runs before the weights are loaded."""
        self._loading = checkpoint

    def _load_state(self, load_state: Any, *args: Any, **kwargs: Any) -> Any:
        result = load_state(*args, **kwargs)
        last_to_write = {entry.old_name: entry for entry in self._current().values()}
        for name, entry in self._entries.items():
            folder = saved_state.Folder(os.path.join(self._loading, name))
            old = saved_state.Folder(os.path.join(self._loading, entry.old_name))
            owns_old = last_to_write[entry.old_name] is entry
            entry.load(folder, old if owns_old else None)
        return result

    def _log(self, log: Any, values: dict[str, Any], *args: Any, **kwargs: Any) -> None:
        """Add the hooks' figures to the user's own call, since only that has a step number."""
        metrics = {
            key.replace(saved_state.FOLDER, name, 1): value
            for name, entry in self._current().items()
            for key, value in entry.adapter.metrics().items()
        }
        log(metrics | values, *args, **kwargs)

    def _end_training(self, end_training: Any, *args: Any, **kwargs: Any) -> None:
        for entry in self._current().values():
            entry.adapter.end_trial()
        end_training(*args, **kwargs)

    def _free_memory(self, free_memory: Any, *objects: Any) -> Any:
        while self._entries:
            self._entries.popitem()[1].close()
        return free_memory(*objects)


def _name(index: int) -> str:
    return f"{saved_state.FOLDER}_{index}" if index else saved_state.FOLDER


def _trained_by(parameters: set[nn.Parameter], optimizer: Any) -> int:
    """How many of `parameters` the optimizer holds."""
    return sum(held in parameters for group in optimizer.param_groups for held in group["params"])
