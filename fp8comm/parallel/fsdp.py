"""`register_fsdp`: quantized weight gathers and gradient reductions under FSDP2."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch.distributed as dist
from torch import nn

from fp8comm import _text, _torch_private
from fp8comm._torch_private import FSDPUnit
from fp8comm.collectives import topology
from fp8comm.collectives.communicator import communicator
from fp8comm.collectives.feedback import ErrorFeedback
from fp8comm.collectives.topology import Topology
from fp8comm.formats import DTYPES, Format, FormatLike
from fp8comm.parallel import registration
from fp8comm.parallel.fsdp_comms import AllGather, ReduceScatter, Scattering, changed_internals
from fp8comm.parallel.gradients import Gradients
from fp8comm.parallel.handle import Hooks, Row
from fp8comm.parallel.selection import Named, Names, Overrides, select, spelled
from fp8comm.storage import StochasticRounding

_OPERATION = "register_fsdp"


def register_fsdp(
    model: nn.Module,
    *,
    weights: FormatLike | None = "mxfp8",
    grads: FormatLike | None = "mxfp8",
    weight_overrides: Overrides | None = None,
    grad_overrides: Overrides | None = None,
    error_feedback: bool | ErrorFeedback = False,
    rounding: StochasticRounding | None = None,
    ranks_per_node: int | None = None,
) -> Hooks:
    """Quantize what every `fully_shard` unit beneath `model` sends. All its ranks call this.

    `None` leaves a side stock. Vectors, and the weights of embeddings, travel exactly. An override
    beats both: a dict from name patterns to formats, in which the first match wins, or a function
    of a name and a parameter that returns a format or None.

    `error_feedback` and `rounding` apply to gradients. An `ErrorFeedback` given here only supplies
    its dtype and loss scale; the handle keeps the residuals.
    """
    units = _units(model)
    groups = list(dict.fromkeys(group for unit in units for group in unit.groups))
    comms = [communicator(group) for group in groups]
    try:
        topology.check_ranks_per_node(ranks_per_node)
        gradients = Gradients(grads, error_feedback, rounding)
        names = Names(model)
        members = [_members(unit, names) for unit in units]
        everyone = [each for unit_members in members for each in unit_members]
        gathered = select(everyone, "weights", weights, weight_overrides)
        reduced = select(everyone, "grads", grads, grad_overrides)
        choices = [
            _choose(unit, unit_members, gathered, reduced)
            for unit, unit_members in zip(units, members, strict=True)
        ]
    except Exception as error:
        raise registration.refuse(_OPERATION, comms, error) from error

    settings = {"weights": spelled(weights), **gradients.settings, "ranks_per_node": ranks_per_node}
    details = [_details(choices, group) for group in groups]
    found = registration.agree(_OPERATION, comms, settings, details)
    if ranks_per_node:
        found = [topology.consecutive(comm.size, ranks_per_node) for comm in comms]
    _warn(choices, names)
    return FSDPHooks(choices, dict(zip(groups, found, strict=True)), gradients)


class _Choice(NamedTuple):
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

    def alone(self, position: int) -> Scattering:
        """One parameter's share of the unit's reduction."""
        assert self.scatter is not None
        return self.scatter.scattering(self.scatter.shard_comm, [self.scatter.descriptor(position)])


class FSDPHooks(Hooks):
    def __init__(
        self,
        choices: Sequence[_Choice],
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
        parts = {name: hooked.alone(position) for position, name in hooked.trainable()}
        # The residual mirrors the whole buffer, so exact gradients take up room in it too.
        has_residual = any(packing.loses(0) for _, packing in parts.values())
        itemsize = self._gradients.residual_itemsize * has_residual
        for name, (reduction, packing) in parts.items():
            sent, plain, *_ = reduction.traffic
            yield Row(name, "grads", packing.format, plain, sent, sum(packing.sizes) * itemsize)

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
        return self._gradients.state(self._residual_sizes(only_trainable=True), self._nodes)

    def _load(self, state: Mapping[str, Any]) -> None:
        self._gradients.load(state, self._residual_sizes(only_trainable=False), self._nodes)

    def _residual_sizes(self, only_trainable: bool) -> dict[str, int]:
        sizes = {}
        for each in self._units:
            if each.scatter and self._gradients.residual_itemsize:
                for position, name in each.trainable() if only_trainable else enumerate(each.names):
                    if not each.scatter.descriptor(position).format.is_exact:
                        sizes[name] = each.alone(position).packing.elements(0)
        return sizes


def _weight_rows(hooked: _Hooked) -> Iterator[Row]:
    gather = hooked.gather
    for position, name in enumerate(hooked.names):
        if gather is None:
            yield Row(name, "weights", None)
        else:
            descriptor = gather.descriptor(position)
            sent, plain, *_ = gather.gathering(gather.shard_comm, [descriptor]).delivery.traffic
            yield Row(name, "weights", descriptor.format, plain, sent)


def _units(model: nn.Module) -> list[FSDPUnit]:
    """These errors come before any exchange: without units there is no group to exchange on."""
    registration.check_model(model, _OPERATION)
    try:
        units = _torch_private.fsdp_units(model)
    except AttributeError as error:
        raise changed_internals(error) from error
    if not units:
        is_ddp = any(isinstance(m, nn.parallel.DistributedDataParallel) for m in model.modules())
        raise ValueError(
            f"this {type(model).__name__} has no sharded parameters; "
            + (
                "for DistributedDataParallel, call register_ddp"
                if is_ddp
                else "call torch.distributed.fsdp.fully_shard on it before register_fsdp"
            )
        )
    return units


def _members(unit: FSDPUnit, names: Names) -> list[Named]:
    try:
        unit.read()
    except AttributeError as error:
        raise changed_internals(error) from error
    if unit.hooks is not None:
        raise ValueError(
            f"{_unit_name(unit, names)} is already registered; call remove() on the first handle"
        )
    return [names.of(each.parameter, each.owners) for each in unit.parameters]


def _choose(
    unit: FSDPUnit,
    members: Sequence[Named],
    gathered: Mapping[Named, Format],
    reduced: Mapping[Named, Format],
) -> _Choice:
    weights, grads = ([side[each] for each in members if side] for side in (gathered, reduced))
    choice = _Choice(unit, [each.name for each in members], weights, grads)
    if not unit.is_only_mesh:
        return _Choice(unit, choice.names, [], [], "FSDP takes no hooks where meshes are mixed")
    if unit.shard_group is None or unit.shard_group.size() == 1:
        caveat = "the shard group has one rank, so nothing is sent within it"
        return _Choice(unit, choice.names, [], [], caveat)
    if weights and any(each.gathers_itself for each in unit.parameters):
        caveat = "weights stay stock, since a tensor subclass prepares its own all-gather"
        choice = choice._replace(weights=[], caveat=caveat)
    dtypes = {each.reduce_dtype for each in unit.parameters if each.parameter.requires_grad}
    if grads and not dtypes.issubset(DTYPES):
        caveat = "gradients stay stock, since they are not float32, float16 or bfloat16"
        choice = choice._replace(grads=[], caveat=caveat)
    for formats, comm, side in (
        (choice.weights, unit.gather, "weights"),
        (choice.grads, unit.scatter, "grads"),
    ):
        if formats and not type(comm).__module__.startswith("torch."):
            raise ValueError(
                f"the unit of {choice.names[0]} already sends its {side} through a custom "
                f"{type(comm).__name__}; pass {side}=None to keep that"
            )
    return choice


def _details(choices: Sequence[_Choice], group: dist.ProcessGroup) -> dict[str, str]:
    details = {}
    for unit, names, weights, grads, _ in choices:
        for position, name in enumerate(names if group in unit.groups else ()):
            each = unit.parameters[position]
            details[f"unit of {name}"] = f"the one that starts with {names[0]}"
            details[f"shard of {name}"] = f"{each.shard_shape} along dim {each.shard_dim}"
            details[f"weights of {name}"] = _travels_as(weights, position, each.gather_dtype)
            if each.parameter.requires_grad:
                details[f"grads of {name}"] = _travels_as(grads, position, each.reduce_dtype)
    return details


def _travels_as(formats: Sequence[Format], position: int, dtype: object) -> str:
    return f"{formats[position] if formats else 'stock'} from {dtype}"


def _warn(choices: Sequence[_Choice], names: Names) -> None:
    affected: dict[str, dict[str, None]] = {}
    for choice in choices:
        if choice.caveat:
            affected.setdefault(choice.caveat, {})[_unit_name(choice.unit, names)] = None
    for caveat, (first, *others) in affected.items():
        where = f"{first} and {len(others)} more" if others else first
        _text.warn(f"register_fsdp: in {where}, {caveat}")


def _unit_name(unit: FSDPUnit, names: Names) -> str:
    path = names.path(unit.module)
    return f"the unit {path!r}" if path else "the root unit"
