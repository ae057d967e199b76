"""Reads a PEFT model as its base model with the adapters merged, and never writes to it.

The arithmetic rounds as PEFT's own `merge` does. It takes a weight in *bands*: fixed ranges of its
first dimension. So little memory is needed, and the result does not depend on the sharding.
"""

import math
import sys
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal, NamedTuple

import torch
from torch import nn

from fp8comm import _streams
from fp8comm.formats import DTYPES, ceil_div
from fp8comm.parallel import selection
from fp8comm.weight_sync.layout import Box, Shape

_BAND_ELEMENTS = 1 << 23
_WAY_OUT = "send a merged copy of the model, without merge_lora"


class Adapter(NamedTuple):
    """What one adapter adds to one tensor: `scaling * b @ a`, from row `first` of the tensor on."""

    layout: Literal["rows", "columns", "experts", "transposed experts", "bias"]
    """Which side of the tensor `b` spans. Experts' factors have one matrix for each expert."""
    a: torch.Tensor
    b: torch.Tensor
    scaling: float
    is_rounded: bool
    """Whether the product is rounded to the weight's dtype before it is added."""
    magnitude: torch.Tensor | None = None
    """DoRA's norm for each row."""
    first: int = 0

    @property
    def tensors(self) -> list[torch.Tensor]:
        return [x for x in (self.a, self.b, self.magnitude) if x is not None]

    def map(self, change: Callable[[torch.Tensor], torch.Tensor]) -> "Adapter":
        magnitude = None if self.magnitude is None else change(self.magnitude)
        return self._replace(a=change(self.a), b=change(self.b), magnitude=magnitude)

    def by_expert(self, experts: int) -> "Adapter":
        """With a first dimension for the experts, which PEFT folds into the rank."""
        b = self.b.unflatten(1, (-1, experts)).permute(2, 0, 1)
        return self._replace(a=self.a.unflatten(0, (experts, -1)), b=b)

    def narrow(self, start: int, stop: int) -> "Adapter":
        """What these rows of the tensor need."""
        rows, moved = slice(start - self.first, stop - self.first), self._replace(first=start)
        if self.layout == "columns":
            return moved._replace(a=self.a[:, rows])
        narrowed = moved.map(lambda x: x[rows])
        return narrowed._replace(a=self.a) if self.layout == "rows" else narrowed

    def product(self) -> torch.Tensor:
        if self.layout == "bias":
            return self.b * self.scaling
        a, b = self.a.contiguous(), self.b.contiguous()
        if self.layout in ("rows", "columns"):
            a, b = a.flatten(1), b.flatten(1)  # A convolution's kernel.
            if a.is_cpu and a.itemsize == 2:
                a, b = a.float(), b.float()
        product = (b @ a).mul_(self.scaling).to(self.b.dtype)
        return product.mT if self.layout in ("columns", "transposed experts") else product


class Merge(NamedTuple):
    """The active adapters of one tensor."""

    layer: nn.Module
    shape: Shape
    adapters: list[Adapter]

    def check(self, name: str, dtype: torch.dtype, shards: Mapping[Box, Any]) -> None:
        is_plain = all(isinstance(held, torch.Tensor) for held in shards.values())
        if not is_plain or dtype not in (*DTYPES, torch.float64):
            raise ValueError(f"adapters cannot be merged into the quantized {name}; {_WAY_OUT}")
        has_dora = any(adapter.magnitude is not None for adapter in self.adapters)
        if has_dora and any(box.size[1:] != self.shape[1:] for box in shards):
            raise ValueError(f"DoRA needs whole rows, but {name} is sharded by columns; {_WAY_OUT}")

    def gathered(self, boxes: Iterable[Box], device: torch.device) -> "Merge":
        """With plain factors for these shards. If they are DTensors, all their ranks must call it.

        What is gathered is kept on `device`.
        """
        bands = [band for box in boxes for band in self._bands(box)] or [(0, 0)]
        adapters = []
        for adapter in self.adapters:
            is_sharded = any(hasattr(x, "full_tensor") for x in adapter.tensors)
            adapter = adapter.map(lambda x: getattr(x.detach(), "full_tensor", x.detach)())
            if "experts" in adapter.layout:
                adapter = adapter.by_expert(self.shape[0])
            if is_sharded:
                adapter = adapter.narrow(min(bands)[0], max(bands)[1])
                adapter = adapter.map(lambda x: x.to(device=device, copy=True))
            adapters.append(adapter)
        return self._replace(adapters=adapters)

    def apply(self, shard: torch.Tensor, box: Box, dtype: torch.dtype) -> torch.Tensor:
        """A new tensor of `dtype`, with the shard's merged values. Call `gathered` first."""
        out, (top, *offset), (height, *size) = shard.new_empty(box.size, dtype=dtype), *box
        with torch.autocast(shard.device.type, enabled=False):
            for start, stop in self._bands(box):
                begin, end = max(start, top), min(stop, top + height)
                inside = Box((begin - start, *offset), (end - begin, *size))
                rows = shard.detach()[begin - top : end - top]
                for whole in self.adapters:
                    adapter = whole.narrow(start, stop).map(lambda x: _streams.move(x, out.device))
                    delta = inside.of(adapter.product().reshape(stop - start, *self.shape[1:]))
                    rows = rows + (delta.to(shard.dtype) if adapter.is_rounded else delta)
                    if adapter.magnitude is not None:
                        magnitude = adapter.magnitude[begin - start : end - start]
                        rows *= (magnitude / torch.linalg.norm(rows, dim=1))[:, None]
                    rows = rows.to(shard.dtype)
                out[begin - top : end - top] = rows
        return out

    def _bands(self, box: Box) -> list[tuple[int, int]]:
        height = max(_BAND_ELEMENTS // max(math.prod(self.shape[1:]), 1), 1)
        touched = range(box.offset[0] // height, ceil_div(box.offset[0] + box.size[0], height))
        return [(band * height, min((band + 1) * height, self.shape[0])) for band in touched]


def read(module: nn.Module, state: Mapping[str, Any]) -> tuple[dict[str, str], dict[str, Merge]]:
    """The base model's name for each key of `state` that it has, and the merges by such keys."""
    peft: Any = sys.modules.get("peft")
    kept, merges = dict[str, str](), dict[str, Merge]()
    for path, layer in module.named_modules(remove_duplicate=False) if peft else ():
        prefix = selection.unwrapped(path) + "."
        prefix = prefix.removeprefix(".")
        if child := _kept_child(peft, prefix, layer):
            kept[prefix] = child + "."
        if isinstance(layer, peft.tuners.lora.LoraLayer):
            for key, adapters in _adapters(prefix, layer, state).items():
                merge = merges.setdefault(key, Merge(layer, tuple(state[key].shape), []))
                merge.adapters.extend(adapters)
    names = {key: _base_name(key, kept) for key in state}
    return {key: name for key, name in names.items() if name is not None}, merges


def _kept_child(peft: Any, prefix: str, layer: Any) -> str | None:
    """If `layer` is one of PEFT's wrappers, the path of the child that takes its place."""
    tuners, lora = peft.tuners.tuners_utils, peft.tuners.lora.layer
    known = "Linear", "Embedding", "Conv1d", "Conv2d", "Conv3d", "ParamWrapper"
    if isinstance(layer, peft.PeftModel | peft.PeftMixedModel):
        if any(config.is_prompt_learning for config in layer.peft_config.values()):
            raise ValueError("a learned prompt cannot be merged into weights")
        return "base_model"
    if isinstance(layer, tuners.BaseTuner):
        return "model"
    if isinstance(layer, peft.utils.ModulesToSaveWrapper):
        active = [name for name in layer.active_adapters if name in layer.modules_to_save]
        is_replaced = active and not layer.disable_adapters
        return f"modules_to_save.{active[0]}" if is_replaced else "original_module"
    if isinstance(layer, tuple(getattr(lora, kind) for kind in known if hasattr(lora, kind))):
        return "base_layer"
    if isinstance(layer, tuners.BaseTunerLayer):
        kind = f"{type(layer).__module__}.{type(layer).__name__}"
        raise ValueError(f"merge_lora cannot merge {prefix[:-1]}, a {kind}; {_WAY_OUT}")
    return None


def _base_name(key: str, kept: Mapping[str, str]) -> str | None:
    passed, name = "", ""
    while "." in (rest := key[len(passed) :]) or passed in kept:
        if passed not in kept:
            part = rest[: rest.index(".") + 1]
            passed, name = passed + part, name + part
        elif rest.startswith(kept[passed]):
            passed += kept[passed]
        else:
            return None
    return name + rest


def _adapters(prefix: str, layer: Any, state: Mapping[str, Any]) -> dict[str, list[Adapter]]:
    """What the layer's forward pass adds to its base, by the key of the weight or the bias."""
    base, of_base = layer, prefix
    while hasattr(base, "base_layer"):
        base, of_base = base.base_layer, of_base + "base_layer."
    key = of_base + getattr(layer, "parameter_name", "weight")
    is_rounded = bool(layer.lora_embedding_A) or hasattr(layer, "parameter_name")
    if key not in state or getattr(base, "groups", 1) > 1:
        raise ValueError(f"merge_lora cannot merge into {key}, of {base!r:.200}; {_WAY_OUT}")
    if layer.merged and layer.disable_adapters:
        raise ValueError(f"the adapters of {prefix[:-1]} are merged but disabled; unmerge them")
    found: dict[str, list[Adapter]] = {key: []}
    active = [] if layer.merged or layer.disable_adapters else layer.active_adapters
    for name in (active := [name for name in active if name in layer.scaling]):
        layout: Any = "columns" if getattr(layer, "fan_in_fan_out", False) else "rows"
        factors = f"{prefix}lora_{{}}.{name}.weight"
        if name in layer.lora_embedding_A:
            layout, factors = "columns", f"{prefix}lora_embedding_{{}}.{name}"
        elif hasattr(layer, "parameter_name") and state[key].dim() == 3:
            is_swapped = getattr(layer, "_did_swap_in_out_features", False)
            layout = "experts" if is_swapped else "transposed experts"
        a, b = (state[side.join(factors.rsplit("{}", 1))] for side in "AB")
        magnitude = None
        if variant := layer.lora_variant.get(name):
            kind = type(variant).__name__
            if (kind, layout, len(active)) != ("DoraLinearVariant", "rows", 1):
                raise ValueError(
                    f"merge_lora takes plain LoRA, or one DoRA adapter on nn.Linear, but {key} has "
                    f"{kind} among {active}; {_WAY_OUT}"
                )
            magnitude = state[f"{prefix}lora_magnitude_vector.{name}.weight"]
        found[key].append(Adapter(layout, a, b, layer.scaling[name], is_rounded, magnitude))
        if (bias := state.get(f"{prefix}lora_B.{name}.bias")) is not None:
            if of_base + "bias" not in state:
                raise ValueError(f"{prefix[:-1]} has lora_bias, but no bias to merge it into")
            adapter = Adapter("bias", bias, bias, layer.scaling[name], False)
            found.setdefault(of_base + "bias", []).append(adapter)
    return found
