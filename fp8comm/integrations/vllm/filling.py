"""Whether a load has reached all of a vLLM model. A reload would zero the rest, or leave it."""

import fnmatch
from collections.abc import Iterable, Iterator
from typing import Any

from torch import nn
from vllm.model_executor.model_loader.reload import direct, layerwise

HEAD = "lm_head.weight"
_NEEDED = ("weight", "bias", "weight_scale", "weight_scale_inv", "input_scale")
"""What a layer with a `quant_method` must load. Others, as a cache's scales, have defaults."""

Parameters = dict[str, nn.Parameter]


def has_tied_head(model: nn.Module, model_config: Any) -> bool:
    """vLLM unsets the flag if the checkpoint has a head, and then ties an equal one anyway."""
    live = dict(model.named_parameters(remove_duplicate=False))
    heads = {id(parameter) for name, parameter in live.items() if name.endswith(HEAD)}
    is_shared = any(id(x) in heads for name, x in live.items() if not name.endswith(HEAD))
    return is_shared or getattr(model_config.hf_config, "tie_word_embeddings", False)


def missing_shards(module: Any) -> list[str]:
    """Parts of a fused layer that were not loaded, such as the k of a qkv."""
    return module.pop_missing_shards() if hasattr(module, "pop_missing_shards") else []


def check(
    model: nn.Module, model_config: Any, live: Parameters, reported: Iterable[str] | None
) -> None:
    """`live` are the parameters from before the load, and `reported` is what the loader gave."""
    kept = model_config.sleep_preserve_parameter_names or ()
    reported = None if reported is None else set(reported)
    names = _unloaded(model, live, reported)
    if missing := [name for name in names if not any(fnmatch.fnmatchcase(name, x) for x in kept)]:
        more = f" and {len(missing) - 3} more" if len(missing) > 3 else ""
        advice = "send the whole checkpoint, with its frozen weights and any scales"
        if reported is None or missing[0] in reported:
            advice += ". If they do, this model's loader needs VLLM_RELOAD_MODE=direct"
        raise ValueError(
            f"the trainer's tensors do not fill vLLM's {', '.join(missing[:3])}{more}; {advice}"
        )


def _unloaded(model: nn.Module, live: Parameters, reported: set[str] | None) -> Iterator[str]:
    buffered, needed, on_meta = set[str](), list[str](), set[str]()
    for prefix, module in model.named_modules():
        info, prefix = layerwise.get_layerwise_info(module), prefix and f"{prefix}."
        own, first = dict(module.named_parameters(recurse=False)), info.restore_metadata[0]
        buffered.update(prefix + name for name, _ in info.loaded_weights)
        needed += (prefix + name for name in own if _is_needed(module, name, first))
        on_meta.update(prefix + name for name in own if name in first and own[name].is_meta)
        yield from (prefix + shard for shard in missing_shards(module))
        if _lacks_experts(own, info):
            yield f"{prefix}w13_weight or w2_weight"
    # A layerwise reload replays what it has buffered, and loses what a loader writes by itself.
    lost = set() if direct.reloads_directly(model) else on_meta - buffered
    loaded = buffered | ((reported or set()) - lost)
    tied = {id(live[name]) for name in loaded if name in live}
    for name in needed if reported is not None else filter(lost.__contains__, needed):
        is_loaded = not loaded.isdisjoint((name, name.replace(".base_layer.", ".")))
        if not is_loaded and id(live.get(name)) not in tied:
            yield name


def _is_needed(module: nn.Module, name: str, first: Parameters) -> bool:
    """`first` are the parameters that it was built with. vLLM derives others from what it loads."""
    method = getattr(module, "quant_method", None)
    is_made_online = getattr(method, "uses_meta_device", False) and "scale" in name
    is_stored = name.endswith(_NEEDED) or (method is None and name in first)
    return is_stored and not is_made_online and getattr(module, name).numel() > 0


def _lacks_experts(own: Parameters, info: Any) -> bool:
    weights = [own[name] for name in ("w13_weight", "w2_weight") if name in own]
    if 0 < info.load_numel < sum(getattr(x, "weight_loader_numel", 0) for x in weights):
        return True
    # Quantized experts do not say how many elements they take, so count those loaded one by one.
    calls = (call.arguments for name, call in info.loaded_weights if name == "w2_weight")
    ids = {x["expert_id"] for x in calls if "expert_id" in x and x["loaded_weight"].dim() == 2}
    return bool(ids) and len(ids) < len(own["w2_weight"])
