"""`register` for Hugging Face's accelerate."""

import functools
import itertools
import os
from typing import TYPE_CHECKING, Any

from torch import nn

from fp8comm.integrations import _state
from fp8comm.integrations._adapter import Adapter
from fp8comm.parallel import Hooks

if TYPE_CHECKING:
    from accelerate import Accelerator

__all__ = ["register"]


def register(
    accelerator: "Accelerator", model: nn.Module, *, measure_every: int | None = 500, **options: Any
) -> Hooks:
    """Quantize what a model sends under DDP or FSDP2. All ranks call this, after `prepare`.

    From then on `save_state` and `load_state` cover the hooks, and `log` adds their figures.

    Args:
        accelerator: The one that has prepared the model and its optimizer.
        model: As `prepare` returned it.
        measure_every: Measure and log the error in one of this many steps; None for never.
        options: As for `fp8comm.register`.

    Returns:
        The `Hooks`. After their `remove()`, the accelerator does none of the above.
    """
    adapter = Adapter(measure_every, options)
    hooks = adapter.attach(model, accelerator.num_processes, accelerator.scaler)
    index = next((i for i, each in enumerate(accelerator._models) if each is model), 0)
    name = f"{_state.FOLDER}_{index}" if index else _state.FOLDER
    steps, log = itertools.count(1), accelerator.log

    def save(models: object, weights: object, checkpoint: str) -> None:
        if not hooks._removed:
            _state.save(hooks, os.path.join(checkpoint, name))

    def load(models: object, checkpoint: str) -> None:
        if not hooks._removed:
            _state.load(hooks, os.path.join(checkpoint, name))

    def stepped(*_: object) -> None:
        adapter.end_step()
        adapter.begin_step(next(steps))

    # Logging by ourselves would need a step number, and only the caller knows how it counts.
    @functools.wraps(log)
    def log_more(values: dict[str, Any], *args: Any, **kwargs: Any) -> None:
        metrics = {} if hooks._removed else adapter.metrics()
        named = {key.replace(_state.FOLDER, name, 1): each for key, each in metrics.items()}
        log(named | values, *args, **kwargs)

    accelerator.register_save_state_pre_hook(save)
    accelerator.register_load_state_pre_hook(load)
    accelerator.log = log_more
    for prepared in accelerator._optimizers[index : index + 1] or accelerator._optimizers[:1]:
        prepared.optimizer.register_step_post_hook(stepped)
        adapter.begin_step(0)
    return hooks
