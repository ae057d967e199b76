"""The handle of `register_fsdp`: it installs the units' collectives, and reports on them."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch.distributed as dist

from fp8comm._torch_private import FSDPUnit
from fp8comm.exchange import Topology
from fp8comm.formats import Format
from fp8comm.parallel.fsdp.comms import AllGather, ReduceScatter
from fp8comm.parallel.gradients import Gradients, Lossy
from fp8comm.parallel.handle import Hooks, Row


class Choice(NamedTuple):
    """One unit's formats, by position. A side that stays stock has none."""

    unit: FSDPUnit
    names: list[str]
    weights: list[Format]
    grads: list[Format]
    caveat: str | None = None
    """Why a side that the user asked for stays stock."""


class _Hooked(NamedTuple):
    unit: FSDPUnit
    names: list[str]
    gather: AllGather | None
    scatter: ReduceScatter | None

    def trainable(self) -> Iterator[tuple[int, str]]:
        for position, name in enumerate(self.names):
            if self.unit.parameters[position].parameter.requires_grad:
                yield position, name


class FSDPHooks(Hooks):
    def __init__(
        self,
        choices: Sequence[Choice],
        topologies: Mapping[dist.ProcessGroup, Topology],
        gradients: Gradients,
    ) -> None:
        super().__init__()
        self._gradients = gradients
        self._units: list[_Hooked] = []
        for unit, names, weights, grads, _ in choices:
            gather = scatter = None
            if weights and unit.shard_group:
                gather = AllGather(self, unit, unit.gather, weights, topologies[unit.shard_group])
                unit.module.set_custom_all_gather(gather)
            if grads and unit.shard_group:
                nodes = topologies[unit.shard_group]
                scatter = ReduceScatter(self, unit, unit.scatter, grads, nodes, names, gradients)
                scatter.listen()
                unit.module.set_custom_reduce_scatter(scatter)
            unit.hooks = self
            self._units.append(_Hooked(unit, names, gather, scatter))
        fingerprints = {each.scatter.nodes.fingerprint for each in self._units if each.scatter}
        self._nodes = " ".join(sorted(fingerprints))
        self._switched()

    def rows(self) -> list[Row]:
        return [
            row for each in self._units for row in (*_weight_rows(each), *self._grad_rows(each))
        ]

    def _grad_rows(self, hooked: _Hooked) -> Iterator[Row]:
        if hooked.scatter is None:
            yield from (Row(name, "grads", None) for _, name in hooked.trainable())
            return
        parts = {name: hooked.scatter.alone(position) for position, name in hooked.trainable()}
        # The residual mirrors the whole buffer, so exact gradients take up room in it too.
        has_residual = any(each.loses(0) for each in parts.values())
        for name, alone in parts.items():
            (sent, plain, *_), fmt = alone.traffic, alone.stages[0].format
            residual = self._gradients.residual_bytes(alone) * has_residual
            yield Row(name, "grads", fmt, plain, sent, residual)

    def _switched(self) -> None:
        # A unit that is still unsharded, as the root is after an evaluation, would keep the
        # weights that it gathered the other way.
        for each in self._units:
            if each.gather and each.unit.is_idle:
                each.unit.module.reshard()

    def _uninstall(self) -> None:
        for unit, _, gather, scatter in self._units:
            unit.hooks = None
            if gather:
                unit.module.set_custom_all_gather(gather.stock)
            if scatter:
                unit.module.set_custom_reduce_scatter(scatter.stock)
                scatter.stop_listening()
        self._gradients.clear()

    def _state(self) -> dict[str, Any]:
        return self._gradients.state(self._lossy(only_trainable=True), self._nodes)

    def _load(self, state: Mapping[str, Any]) -> None:
        self._gradients.load(state, self._lossy(only_trainable=False), self._nodes)

    def _lossy(self, only_trainable: bool) -> dict[str, Lossy]:
        lossy = {}
        for each in self._units if self._gradients.residuals else ():
            for position, name in each.trainable() if only_trainable else enumerate(each.names):
                if each.scatter and (alone := each.scatter.alone(position)).loses(0):
                    held = each.unit.parameters[position]
                    shape = f"{tuple(held.parameter.shape)}, split along dim {held.shard_dim},"
                    lossy[name] = Lossy(alone, shape)
        return lossy


def _weight_rows(hooked: _Hooked) -> Iterator[Row]:
    gather = hooked.gather
    for position, name in enumerate(hooked.names):
        if gather is None:
            yield Row(name, "weights", None)
        else:
            descriptor = gather.descriptor(position)
            sent, plain, *_ = gather.gathering(gather.shard_comm, [descriptor]).traffic
            yield Row(name, "weights", descriptor.format, plain, sent)
