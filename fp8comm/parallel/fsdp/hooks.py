"""The handle of `register_fsdp`: it installs the units' collectives, and reports on them."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from fp8comm._torch_private.fsdp import FSDPUnit
from fp8comm.exchange import Topology
from fp8comm.formats import Format
from fp8comm.parallel import old_defaults
from fp8comm.parallel.choosing import Choice
from fp8comm.parallel.fsdp import rehearsal
from fp8comm.parallel.fsdp.background import BackgroundSums
from fp8comm.parallel.fsdp.collective import UnitCollective
from fp8comm.parallel.fsdp.differences import DifferenceGather
from fp8comm.parallel.fsdp.gather import AllGather
from fp8comm.parallel.fsdp.jumps import JumpCheck
from fp8comm.parallel.fsdp.reduce import AllReduce, ReduceScatter
from fp8comm.parallel.gradients import Gradients, Lossy, saved_otherwise
from fp8comm.parallel.handle import Hooks, Row

_KINDS: Mapping[str, Any] = {kind.side: kind for kind in (AllGather, ReduceScatter, AllReduce)}
_ENTRIES = {"weights": ["weights"], "grads": ["residuals"], "replicas": ["replicas", "residuals"]}
"""For each side, the keys in a rank's state under which its parameters have their entries."""


class UnitFormats(NamedTuple):
    """One unit's formats, by side and position. A side that stays stock has none."""

    unit: FSDPUnit
    names: list[str]
    formats: dict[str, list[Format]]
    caveat: str | None
    """Why a side that the user asked for stays stock."""


class FSDPHooks(Hooks):
    def __init__(
        self,
        units: Sequence[UnitFormats],
        choice: Choice,
        topologies: Mapping[dist.ProcessGroup, Topology],
        gradients: Mapping[str, Gradients],
        weight_differences: bool,
    ) -> None:
        super().__init__()
        self._gradients, self._is_installed = gradients, False
        self._choice: Choice = choice
        self._groups = list(topologies)
        self._collectives: list[UnitCollective] = []
        self._differences: list[DifferenceGather] = []
        jump_check, background = functools.cache(JumpCheck), BackgroundSums()
        collective: UnitCollective
        for unit, names, formats, _ in units:
            for side, chosen in formats.items():
                group = unit.group_of(side)
                nodes = topologies[group] if group else Topology([0])
                options = gradients.get(side, gradients["grads"])
                arguments = (self, unit, names, chosen, nodes, options)
                if weight_differences and side == "weights" and chosen:
                    collective = DifferenceGather(jump_check(group), *arguments)
                    self._differences.append(collective)
                else:
                    collective = _KINDS[side](*arguments)
                if isinstance(collective, ReduceScatter):
                    collective.background = background
                self._collectives.append(collective)
        all_names = [name for entry in units for name in entry.names]
        choice.measure(rehearsal.links(self._collectives), all_names)
        self._follow_choice()
        for collective in self._collectives:
            collective.unit.mark_registered(self)
            if collective.formats and collective.side != "weights":
                collective.whole.connect(collective.unit.device, collective.nodes)
        self._watching = [watch for gather in self._differences for watch in gather.watch_loading()]

    def refresh(self) -> None:
        for gather in self._differences:
            gather.refresh()
        self._switched()

    def rows(self) -> list[Row]:
        return [row for collective in self._collectives for row in collective.rows()]

    def _hint(self) -> str:
        if "replicas" in self._gradients or not self._on("replicas"):
            return ""
        return 'To quantize what replicas send each other, pass replicas="auto" or a format.'

    def _on(self, side: str) -> list[UnitCollective]:
        return [collective for collective in self._collectives if collective.side == side]

    def _switched(self) -> None:
        # A unit that is still unsharded, as the root is after an evaluation, would keep the
        # weights that it gathered the other way.
        for gather in self._on("weights"):
            if gather.formats and gather.unit.is_idle:
                gather.unit.module.reshard()

    def _follow_choice(self) -> None:
        if self._removed:
            return
        formats = self._choice.formats
        self._switched()
        for gradients in self._gradients.values():
            gradients.within_nodes = formats["within_nodes"]
        for collective in self._collectives:
            collective.switch(formats[collective.side] is not None)
        self._install(self._choice.needs_hooks)
        self._switched()

    def _install(self, is_wanted: bool) -> None:
        """Put our collectives in FSDP's place, or its own back."""
        if is_wanted == self._is_installed:
            return
        self._is_installed = is_wanted
        for collective in self._collectives:
            unit, side = collective.unit, collective.side
            if is_wanted:
                collective.stock = unit.comm(side)
                unit.set_comm(side, collective)
            elif unit.comm(side) is collective:
                unit.set_comm(side, collective.stock)
            if isinstance(collective, AllGather):  # Each unit has one, even if it is stock.
                unit.listen(collective.before_unshard) if is_wanted else unit.stop_listening()

    def _uninstall(self) -> None:
        self._install(False)
        for collective in self._collectives:
            collective.unit.mark_registered(None)
        for gradients in self._gradients.values():
            gradients.clear()
        for watch in self._watching:
            watch.remove()
        for gather in self._differences:
            gather.clear()

    @property
    def _keeps_state(self) -> bool:
        keeps_weights = any(gather.lossy() for gather in self._differences)
        return keeps_weights or self._gradients["grads"].keeps_state

    def _trainable_weights(self) -> dict[str, torch.Tensor]:
        return {
            name: held.parameter.to_local()  # type: ignore[attr-defined]
            for gather in self._on("weights")
            for name, held in zip(gather.names, gather.unit.parameters, strict=True)
            if held.parameter.requires_grad
        }

    def _state(self) -> dict[str, Any]:
        state, *more = (
            gradients.state(*self._lossy(side, only_trainable=True))
            for side, gradients in self._gradients.items()
        )
        if any(more):
            state["replicas"] = more[0]
        if kept := dict(item for gather in self._differences for item in gather.state().items()):
            state["weights"] = kept
        return state

    def _entries_new_to_the_default(self) -> Iterator[old_defaults.Path]:
        for collective in self._collectives:
            for position in filter(collective.had_no_state, range(len(collective.formats))):
                yield *_ENTRIES[collective.side], collective.names[position]

    def _load(self, state: Mapping[str, Any]) -> None:
        parts = {"grads": {key: state[key] for key in state if key != "weights"}}
        parts["replicas"], kept = state.get("replicas", {}), state.get("weights", {})
        if parts["grads"] and bool(parts["replicas"]) != ("replicas" in self._gradients):
            raise saved_otherwise("a format for replicas", was_used=bool(parts["replicas"]))
        lacks_weights = not kept and any(
            not gather.had_no_state(position)
            for gather in self._differences
            for position in gather.lossy()
        )
        if lacks_weights or (kept and not self._differences):
            raise saved_otherwise("weight differences", was_used=bool(kept))
        loaders = [gather.loader(kept) for gather in self._differences]
        for side, gradients in self._gradients.items():
            loaders.append(gradients.loader(parts[side], *self._lossy(side, only_trainable=False)))
        for load in loaders:
            load()
        if kept:
            self._switched()

    def _lossy(self, side: str, only_trainable: bool) -> tuple[dict[str, Lossy], str]:
        """One side's gradients that have residuals, and a fingerprint of its groups' nodes."""
        quantized = [collective for collective in self._on(side) if collective.formats]
        lossy = dict(item for reduce in quantized for item in reduce.residuals(only_trainable))
        return lossy, " ".join(sorted({reduce.nodes.fingerprint for reduce in quantized}))
