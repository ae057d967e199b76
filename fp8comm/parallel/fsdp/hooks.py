"""The handle of `register_fsdp`: it installs the units' collectives, and reports on them."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from fp8comm._torch_private.fsdp import FSDPUnit
from fp8comm.exchange import Topology
from fp8comm.formats import Format
from fp8comm.parallel import old_defaults
from fp8comm.parallel.fsdp.comm import Comm
from fp8comm.parallel.fsdp.differences import DifferenceGather
from fp8comm.parallel.fsdp.gather import AllGather
from fp8comm.parallel.fsdp.jumps import JumpCheck
from fp8comm.parallel.fsdp.reduce import AllReduce, ReduceScatter
from fp8comm.parallel.gradients import Gradients, Lossy
from fp8comm.parallel.handle import Hooks, Row

SIDES: dict[str, type[Comm]] = {each.side: each for each in (AllGather, ReduceScatter, AllReduce)}
_ENTRIES = {"weights": ["weights"], "grads": ["residuals"], "replicas": ["replicas", "residuals"]}
"""For each side, the keys in a rank's state under which its parameters have their entries."""


class Choice(NamedTuple):
    """One unit's formats, by side and position. A side that stays stock has none."""

    unit: FSDPUnit
    names: list[str]
    formats: dict[str, list[Format]]
    caveat: str | None
    """Why a side that the user asked for stays stock."""


class FSDPHooks(Hooks):
    def __init__(
        self,
        choices: Sequence[Choice],
        topologies: Mapping[dist.ProcessGroup, Topology],
        gradients: Mapping[str, Gradients],
        weight_differences: bool,
    ) -> None:
        super().__init__()
        self._gradients, self._units = gradients, [choice.unit for choice in choices]
        self._comms: list[Comm] = []
        jump_check = functools.cache(JumpCheck)
        for unit, names, formats, _ in choices:
            for side, chosen in formats.items():
                group = SIDES[side].group_of(unit)
                nodes = topologies[group] if group else Topology([0])
                options = gradients.get(side, gradients["grads"])
                kind: Callable[..., Comm] = SIDES[side]
                if weight_differences and side == "weights" and chosen:
                    kind = functools.partial(DifferenceGather, jump_check(group))
                self._comms.append(kind(self, unit, names, chosen, nodes, options))
                unit.set_comm(side, self._comms[-1])
            unit.hooks = self
            unit.listen(unit.comm("weights").before_unshard)
        self._differences = [each for each in self._comms if isinstance(each, DifferenceGather)]
        self._watching = [watch for each in self._differences for watch in each.watch_loading()]
        self._switched()

    def refresh(self) -> None:
        for each in self._differences:
            each.refresh()
        self._switched()

    def rows(self) -> list[Row]:
        return [row for comm in self._comms for row in _rows(comm)]

    def __str__(self) -> str:
        if "replicas" in self._gradients or all(each.side != "replicas" for each in self._comms):
            return super().__str__()
        hint = 'To quantize what replicas send each other, pass replicas="mxfp8" to register_fsdp.'
        return f"{super().__str__()}\n{hint}"

    def _switched(self) -> None:
        # A unit that is still unsharded, as the root is after an evaluation, would keep the
        # weights that it gathered the other way.
        for each in self._comms:
            if each.side == "weights" and each.formats and each.unit.is_idle:
                each.unit.module.reshard()

    def _uninstall(self) -> None:
        for each in self._comms:
            if each.unit.comm(each.side) is each:
                each.unit.set_comm(each.side, each.stock)
        for unit in self._units:
            unit.hooks = None
            unit.stop_listening()
        for gradients in self._gradients.values():
            gradients.clear()
        for watch in self._watching:
            watch.remove()
        for each in self._differences:
            each.clear()

    @property
    def _keeps_state(self) -> bool:
        keeps_weights = any(gather.lossy() for gather in self._differences)
        return keeps_weights or self._gradients["grads"].keeps_state

    def _trainable_weights(self) -> dict[str, torch.Tensor]:
        return {
            name: comm.unit.parameters[position].parameter.to_local()  # type: ignore[attr-defined]
            for comm in self._comms
            if comm.side == "weights"
            for position, name in _trainable(comm)
        }

    def _state(self) -> dict[str, Any]:
        state, *more = (
            gradients.state(*self._lossy(side, only_trainable=True))
            for side, gradients in self._gradients.items()
        )
        if any(more):
            state["replicas"] = more[0]
        if kept := {name: it for each in self._differences for name, it in each.state().items()}:
            state["weights"] = kept
        return state

    def _entries_new_to_the_default(self) -> Iterator[old_defaults.Path]:
        for comm in self._comms:
            for position in filter(comm.had_no_state, range(len(comm.formats))):
                yield *_ENTRIES[comm.side], comm.names[position]

    def _load(self, state: Mapping[str, Any]) -> None:
        parts = {"grads": {key: state[key] for key in state if key != "weights"}}
        parts["replicas"], kept = state.get("replicas", {}), state.get("weights", {})
        if parts["grads"] and bool(parts["replicas"]) != ("replicas" in self._gradients):
            raise _saved_otherwise(parts["replicas"], "a format for replicas")
        lacks_weights = not kept and any(
            not gather.had_no_state(position)
            for gather in self._differences
            for position in gather.lossy()
        )
        if lacks_weights or (kept and not self._differences):
            raise _saved_otherwise(kept, "weight differences")
        loaders = [each.loader(kept) for each in self._differences]
        for side, gradients in self._gradients.items():
            loaders.append(gradients.loader(parts[side], *self._lossy(side, only_trainable=False)))
        for load in loaders:
            load()
        if kept:
            self._switched()

    def _lossy(self, side: str, only_trainable: bool) -> tuple[dict[str, Lossy], str]:
        """The gradients that have residuals on one side, and its division into nodes."""
        comms, lossy = [each for each in self._comms if each.side == side and each.formats], {}
        for comm in comms if self._gradients[side].residuals else ():
            for position, name in _trainable(comm) if only_trainable else enumerate(comm.names):
                if (alone := comm.alone(position)).loses(0):
                    held = comm.unit.parameters[position]
                    shape = f"{tuple(held.parameter.shape)}, split along dim {held.shard_dim},"
                    lossy[name] = Lossy(alone, shape)
        return lossy, " ".join(sorted({comm.nodes.fingerprint for comm in comms}))


def _saved_otherwise(saved: object, option: str) -> ValueError:
    return ValueError(
        f"the state was saved {'with' if saved else 'without'} {option}; "
        "register the hooks as they were"
    )


def _trainable(comm: Comm) -> list[tuple[int, str]]:
    held = comm.unit.parameters
    return [(at, name) for at, name in enumerate(comm.names) if held[at].parameter.requires_grad]


def _rows(comm: Comm) -> Iterator[Row]:
    members = enumerate(comm.names) if comm.side == "weights" else _trainable(comm)
    if not comm.formats:
        for position, name in members:
            yield Row(name, comm.side, None, *[comm.stock_bytes(position)] * 2)
        return
    parts = {position: comm.alone(position) for position, _ in members}
    # The residual mirrors the whole buffer, so exact gradients take up room in it too.
    has_residual = comm.side != "weights" and any(each.loses(0) for each in parts.values())
    for position, alone in parts.items():
        (sent, plain, *_), fmt = alone.traffic, alone.stages[0].format
        kept = comm.gradients.residual_bytes(alone) if has_residual else comm.kept_bytes(position)
        yield Row(comm.names[position], comm.side, fmt, plain, sent, kept)
