"""Runs a vLLM model's loader, as a dry run or for real, and stops a model that is half loaded."""

from collections.abc import Callable, Iterable
from typing import Any, NoReturn

import torch
from torch import nn
from vllm.model_executor.model_loader import reload as reloading
from vllm.model_executor.model_loader.reload import layerwise, meta, utils

from fp8comm import _torch_private
from fp8comm.integrations.vllm import filling

Weights = Iterable[tuple[str, torch.Tensor]]


@torch.no_grad()
def dry_run(model: Any, model_config: Any, weights: Weights) -> None:
    """Load into meta tensors, and raise unless the weights fit the model and fill it.

    vLLM's own `plan_loads` needs a reload under way, and refuses the layerwise mode and online
    quantization. This leaves the model as it was, in either mode.
    """
    live = dict(model.named_parameters(remove_duplicate=False))
    restore = _snapshot(model)
    try:
        for module in model.modules():
            filling.missing_shards(module)  # Forgets earlier loads.
            # vLLM would leave biases real. Loaders only read the maps of experts, and need them.
            for name, tensor in utils.get_layer_tensors(module).items():
                if name.endswith("bias") or name not in meta.SKIP_TENSORS:
                    setattr(module, name, meta.to_meta_tensor(tensor))
        reloading.initialize_layerwise_reload(model, defer_processing=True)
        try:
            reported = model.load_weights(weights)
        except Exception as error:
            raise ValueError(
                f"vLLM's loader refuses the trainer's tensors: {error!r:.500}. They need the "
                "checkpoint's names and shapes, for which WeightSender has rename=, merge_lora= "
                "and scale_suffix=. If they have those, pass whole_mirror=True to skip this dry run"
            ) from error
        filling.check(model, model_config, live, reported)
    finally:
        restore()


@torch.no_grad()
def reload(
    model: Any, model_config: Any, device: torch.device, weights: Weights, had_dry_run: bool
) -> None:
    live, restore = dict(model.named_parameters(remove_duplicate=False)), _snapshot(model)
    try:
        for module in () if had_dry_run else model.modules():
            filling.missing_shards(module)
        reloading.start_reload(model)
        reported = model.load_weights(weights)
        if not had_dry_run:
            filling.check(model, model_config, live, reported)
        reloading.finish_reload(model, model_config, device)
        if device.type != "cpu":  # A kernel that fails must do so before the workers agree.
            torch.accelerator.synchronize(device)
    except BaseException:
        restore()  # The next layerwise reload would add to this one's counts, and stop too soon.
        raise


class Refusal:
    """Makes a model raise when it is asked for output. vLLM only reports that it is not ready."""

    def __init__(self, model: nn.Module) -> None:
        # A CUDA graph replays `forward` without calling it, but the others run outside graphs.
        names = ("forward", "compute_logits", "compute_logits_local", "get_top_tokens")
        self._methods = [(model, name) for name in names if hasattr(model, name)]
        if isinstance(pooler := getattr(model, "pooler", None), nn.Module):
            self._methods.append((pooler, "forward"))
        self._replaced: dict[tuple[nn.Module, str], Any] = {}

    def begin(self, cause: BaseException) -> None:
        text = f"{type(cause).__name__}: {cause}"

        def refuse(*args: Any, **kwargs: Any) -> NoReturn:
            raise RuntimeError(
                f"the model is part-way between two steps, since its reload failed ({text}); call "
                "the trainer's send_weights again"
            )

        for module, name in self._methods:
            self._replaced.setdefault((module, name), vars(module).get(name))
            vars(module)[name] = refuse

    def end(self) -> None:
        while self._replaced:
            (module, name), earlier = self._replaced.popitem()
            del vars(module)[name]
            if earlier is not None:
                vars(module)[name] = earlier


def _snapshot(model: nn.Module) -> Callable[[], None]:
    """A function that gives all modules their present tensors back, and ends a layerwise reload."""
    saved = [
        (module, [(table, table.copy()) for table in _torch_private.own_tables(module)])
        for module in model.modules()
    ]

    def restore() -> None:
        for module, tables in saved:
            for table, contents in tables:
                table.clear()
                table.update(contents)
            layerwise.get_layerwise_info(module).reset()

    return restore
