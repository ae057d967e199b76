"""Reads the trainer's model as it is to be sent: renamed, and with its adapters."""

import itertools
from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple

import torch

from fp8comm import _torch_private
from fp8comm.weight_sync import lora
from fp8comm.weight_sync import model as models
from fp8comm.weight_sync.model import Model, ModelTensor

_CPU = torch.device("cpu")

Rename = Callable[[str], str | None] | Mapping[str, str | None]


class Reading(NamedTuple):
    """The model's tensors at one time."""

    tensors: list[ModelTensor]
    device: torch.device
    """Where messages are made: on a GPU, if any shard is on one."""

    def with_gathered_adapters(self, device: torch.device) -> "Reading":
        """All ranks call this. What is gathered is kept on `device`."""
        tensors = [
            x._replace(merge=x.merge.gathered(x.shards, device)) if x.merge else x
            for x in self.tensors
        ]
        return Reading(tensors, self.device)


class Source:
    """The trainer's model, under `WeightSender`'s `rename` and `merge_lora`."""

    def __init__(self, model: Model, rename: Rename | None, merge_lora: bool) -> None:
        if type(merge_lora) is not bool:
            raise TypeError(f"merge_lora is True or False, but got {merge_lora!r:.200}")
        self._model, self.merges_lora = model, merge_lora
        self._renamed: dict[str, str | None] = {}
        self._layout: list[Any] | None = None
        self.unused: list[str] = []
        """Why an option does nothing on this rank. It may still apply to another pipeline stage."""
        if rename is None and not merge_lora:
            return
        names, merges = self._unwrapped(models.state_dict(model))
        if merge_lora and not merges:
            self.unused.append("merge_lora=True, but the model has none of PEFT's LoRA layers")
        if rename is not None:
            self._rename(list(names.values()), rename)

    def read(self) -> Reading:
        """Raises if names, shapes, dtypes, boxes or formats have changed since the first call."""
        tensors = self._tensors()
        layout = [
            (x.names, x.shape, x.dtype, *x.shards, getattr(x.value, "format", "plain"))
            for x in tensors
        ]
        if self._layout is None:
            self._layout = layout
        for before, after in itertools.zip_longest(self._layout, layout):
            if before != after:
                raise ValueError(
                    f"the model had {before} and now has {after}; make a new WeightSender"
                )
        gpus = (held.device for x in tensors for held in x.shards.values() if held.device != _CPU)
        return Reading(tensors, next(gpus, _CPU))

    def _tensors(self) -> list[ModelTensor]:
        state = models.state_dict(self._model)
        names, merges = self._unwrapped(state)
        found: dict[Hashable, ModelTensor] = {}
        with torch.no_grad():
            for own_name, base_name in names.items():
                if (name := self._renamed.get(base_name, base_name)) is None:
                    continue
                value, merge = state[own_name], merges.get(own_name)
                key, shards = models.shards_of(own_name, value, takes_master_weight=True)
                if merge:  # An adapter unties a weight.
                    merge.check(own_name, value.dtype, shards)
                    key = key, merge.layer
                local = found.get(key) or ModelTensor(
                    (), tuple(value.shape), value.dtype, shards, value
                )
                found[key] = local._replace(
                    names=(*local.names, name),
                    own_names=(*local.own_names, own_name),
                    merge=merge if merge and merge.adapters else None,
                )
        return list(found.values())

    def _unwrapped(
        self, state: Mapping[str, object]
    ) -> tuple[dict[str, str], dict[str, lora.Merge]]:
        if not self.merges_lora:
            return {name: name for name in state}, {}
        if (module := models.module_of(self._model)) is None:
            raise TypeError("merge_lora needs the module, since a dict lacks the adapters' scaling")
        return lora.read(module, state)

    def _rename(self, names: list[str], rename: Rename) -> None:
        if isinstance(rename, Mapping):
            unknown = rename.keys() - set(names)
            self.unused += [f"rename has {key!r:.200}, which the model lacks" for key in unknown]
            self._renamed = {name: rename.get(name, name) for name in names}
        elif callable(rename):
            self._renamed = {name: rename(name) for name in names}
        else:
            raise TypeError(f"rename is a function of a name, or a dict, but got {rename!r:.200}")
        origins: dict[str, str] = {}
        for name, new in self._renamed.items():
            if new is not None and not (isinstance(new, str) and new):
                raise TypeError(
                    f"rename must give a name or None, but gave {new!r:.200} for {name}"
                )
            if new is not None and origins.setdefault(new, name) != name:
                raise ValueError(
                    f"rename maps both {origins[new]} and {name} to {new}; give one of them "
                    "another name, or None to drop it"
                )
        if not origins:
            self.unused.append("rename drops every tensor; it must return the names that stay")


def version(local: ModelTensor) -> list[int]:
    """torch's counts of writes in place, adapters' too. Inference tensors and storages lack one."""
    adapters = local.merge.adapters if local.merge else ()
    values = [local.value, *(x for adapter in adapters for x in adapter.tensors)]
    counted = (x for x in values if isinstance(x, torch.Tensor) and not x.is_inference())
    return list(map(_torch_private.version, counted))
