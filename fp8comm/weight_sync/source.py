"""Reads the trainer's model as it is to be sent: renamed, and with its adapters."""

from collections.abc import Callable, Hashable, Mapping

import torch

from fp8comm.weight_sync import lora
from fp8comm.weight_sync import model as models
from fp8comm.weight_sync.model import Model, ModelTensor

Rename = Callable[[str], str | None] | Mapping[str, str | None]


class Source:
    """The trainer's model, under `WeightSender`'s `rename` and `merge_lora`."""

    def __init__(self, model: Model, rename: Rename | None, merge_lora: bool) -> None:
        if type(merge_lora) is not bool:
            raise TypeError(f"merge_lora is True or False, but got {merge_lora!r:.200}")
        self._model, self.merges_lora = model, merge_lora
        self._renamed: dict[str, str | None] = {}
        self.unused: list[str] = []
        """Why an option does nothing on this rank. It may still apply to another pipeline stage."""
        if rename is None and not merge_lora:
            return
        names, merges = self._unwrapped(models.state_dict(model))
        if merge_lora and not merges:
            self.unused.append("merge_lora=True, but the model has none of PEFT's LoRA layers")
        if rename is not None:
            self._rename(list(names.values()), rename)

    def read(self) -> list[ModelTensor]:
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
