"""Runs a vLLM model's loader, as a dry run or for real, and stops a model that is half loaded."""

import fnmatch
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NoReturn

import torch
from torch import nn
from vllm.model_executor.model_loader import reload as reloading
from vllm.model_executor.model_loader.reload import layerwise, meta, utils

from fp8comm import _torch_private

Weights = Iterable[tuple[str, torch.Tensor]]

HEAD = "lm_head.weight"
_NEEDED = ("weight", "bias", "weight_scale", "weight_scale_inv")
"""What a layer with a `quant_method` must load. Others, as a cache's scales, have defaults."""


def has_tied_head(model: nn.Module, model_config: Any) -> bool:
    """vLLM unsets the flag if the checkpoint has a head, and then ties an equal one anyway."""
    live = dict(model.named_parameters(remove_duplicate=False))
    heads = {id(parameter) for name, parameter in live.items() if name.endswith(HEAD)}
    is_shared = any(id(x) in heads for name, x in live.items() if not name.endswith(HEAD))
    return is_shared or getattr(model_config.hf_config, "tie_word_embeddings", False)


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
            _missing_shards(module)  # Forgets earlier loads.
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
        _check_filled(model, model_config, live, reported)
    finally:
        restore()


@torch.no_grad()
def reload(
    model: Any, model_config: Any, device: torch.device, weights: Weights, had_dry_run: bool
) -> None:
    live, restore = dict(model.named_parameters(remove_duplicate=False)), _snapshot(model)
    try:
        for module in () if had_dry_run else model.modules():
            _missing_shards(module)
        reloading.start_reload(model)
        reported = model.load_weights(weights)
        if not had_dry_run:
            _check_filled(model, model_config, live, reported)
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


def _missing_shards(module: Any) -> list[str]:
    """Parts of a fused layer that were not loaded, such as the k of a qkv."""
    return module.pop_missing_shards() if hasattr(module, "pop_missing_shards") else []


def _check_filled(
    model: nn.Module, model_config: Any, live: dict[str, nn.Parameter], reported: Any
) -> None:
    kept = model_config.sleep_preserve_parameter_names or ()
    names = _unloaded(model, live, reported)
    if missing := [name for name in names if not any(fnmatch.fnmatchcase(name, x) for x in kept)]:
        more = f" and {len(missing) - 3} more" if len(missing) > 3 else ""
        raise ValueError(
            f"the trainer's tensors do not fill vLLM's {', '.join(missing[:3])}{more}; send the "
            "whole checkpoint, with its frozen weights and any scales"
        )


def _unloaded(
    model: nn.Module, live: dict[str, nn.Parameter], reported: Iterable[str] | None
) -> Iterator[str]:
    """The parameters that were not loaded, which a reload would zero or leave as they were."""
    loaded, needed = set(reported or ()), []
    for prefix, module in model.named_modules():
        info, prefix = layerwise.get_layerwise_info(module), prefix and f"{prefix}."
        loaded.update(prefix + name for name, _ in info.loaded_weights)
        method = getattr(module, "quant_method", None)
        endings, quantizes = _NEEDED if method else "", getattr(method, "uses_meta_device", False)
        own = dict(module.named_parameters(recurse=False))
        needed += [
            prefix + name
            for name, parameter in own.items()
            if name.endswith(endings) and parameter.numel() and not (quantizes and "scale" in name)
        ]
        yield from (prefix + shard for shard in _missing_shards(module))
        experts = (own.get(name) for name in ("w13_weight", "w2_weight"))
        if 0 < info.load_numel < sum(getattr(x, "weight_loader_numel", 0) for x in experts):
            yield f"{prefix}w13_weight or w2_weight"
    tied = {id(live[name]) for name in loaded if name in live}
    for name in needed if reported is not None else ():
        is_loaded = not loaded.isdisjoint((name, name.replace(".base_layer.", ".")))
        if not is_loaded and id(live.get(name)) not in tied:
            yield name
