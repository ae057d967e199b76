"""`register_fsdp`: quantized weight gathers and gradient reductions under FSDP2."""

from collections.abc import Mapping, Sequence

import torch.distributed as dist
from torch import nn

from fp8comm import _text
from fp8comm._torch_private.fsdp import FSDPUnit, fsdp_units
from fp8comm.exchange import consecutive
from fp8comm.formats import DTYPES, Format, FormatLike, get_format
from fp8comm.parallel import registration
from fp8comm.parallel.choosing import Choice
from fp8comm.parallel.fsdp.hooks import FSDPHooks, UnitFormats
from fp8comm.parallel.gradients import Gradients
from fp8comm.parallel.handle import Hooks
from fp8comm.parallel.routers import routers
from fp8comm.parallel.selection import Named, Names, Overrides, select, spelled
from fp8comm.runtime import ErrorFeedback, agreeing, check_ranks_per_node, communicator
from fp8comm.storage import StochasticRounding

_OPERATION = "register_fsdp"
_ONE_RANK = "the shard group has one rank, so nothing is sent within it"


def register_fsdp(
    model: nn.Module,
    *,
    weights: FormatLike | None = "mxfp8",
    grads: FormatLike | None = "mxfp8",
    replicas: FormatLike | None = None,
    within_nodes: FormatLike | None = None,
    weight_differences: bool = False,
    weight_overrides: Overrides | None = None,
    grad_overrides: Overrides | None = None,
    error_feedback: bool | ErrorFeedback = False,
    rounding: StochasticRounding | None = None,
    ranks_per_node: int | None = None,
) -> Hooks:
    """Quantize what every `fully_shard` unit beneath `model` sends. All its ranks call this.

    Vectors, the weights of embeddings, and mixture-of-experts routers travel exactly unless an
    override names them. Each of the four formats may be "auto", as for `register`.

    Args:
        model: A module on which, or on whose parts, `fully_shard` has been called.
        weights: The format of the all-gather, or None for torch's own.
        grads: The format of the reduce-scatter, or None for torch's own.
        replicas: The format of the all-reduce between the replicas of HSDP or of FSDP's
            `replicate`, or None for torch's own. The options for gradients apply to it too.
        within_nodes: Where nodes have several ranks, a format for the hop of the gradients' sums
            that stays within each. With None they travel there as they are.
        weight_differences: Send each weight's change in the format `weights`. Every rank then
            keeps an unsharded copy of the weights, and the backward pass's gathers send nothing.
        weight_overrides, grad_overrides: A dict from name patterns to formats, in which the first
            match wins, or a function of a name and a parameter that returns a format or None.
        error_feedback: True, or an `ErrorFeedback` that only supplies its dtype and loss scale.
        rounding: A `StochasticRounding` for the gradients.
        ranks_per_node: Overrides the division into nodes that the ranks find by themselves.

    Returns:
        The `Hooks`, which keep the residuals. Print them for a table of formats and bytes.

    Raises:
        MismatchError: On every rank, if options or models differ, or one rank has a bad argument.
    """
    units = _units(model)
    groups = list(dict.fromkeys(group for unit in units for group in unit.groups))
    comms = [communicator(group) for group in groups]
    for comm in comms:
        comm.adopt(units[0].device)
    with agreeing(comms, _OPERATION) as ranks:
        check_ranks_per_node(ranks_per_node)
        _check_differences(weight_differences, weights)
        asked = {"weights": weights, "grads": grads, "replicas": replicas}
        fixed = ["weights"] * (weight_differences or weight_overrides is not None)
        if error_feedback or rounding or grad_overrides is not None:
            fixed += ["grads", "replicas"]
        choice = Choice(asked | {"within_nodes": within_nodes}, fixed, comms, units[0].device)
        weights, grads, replicas, within_nodes = choice.formats.values()
        gradient_format = replicas if grads is None else grads
        names, spared = Names(model), routers(model)
        options = Gradients(gradient_format, error_feedback, rounding, spared, within_nodes)
        gradients = {"grads": options}
        members = [_members(unit, names) for unit in units]
        everyone = [named for unit_members in members for named in unit_members]
        selected = {"weights": select(everyone, "weights", weights, weight_overrides, spared)}
        if replicas is not None:
            gradients["replicas"] = options.sibling()
            selected["replicas"] = select(
                everyone, "grads", get_format(replicas), grad_overrides, spared
            )
        if grads is not None or replicas is None:
            selected["grads"] = select(everyone, "grads", grads, grad_overrides, spared)
        for side in gradients:
            options.check(selected.get(side, {}).values())
        by_unit = [_unit_formats(*pair, selected) for pair in zip(units, members, strict=True)]

        settings = {**options.settings, "weights": spelled(weights)}
        if weight_differences:
            settings["weights"] = f"differences in {spelled(weights)}"
        settings |= {"grads": spelled(grads), "replicas": spelled(replicas)}
        settings |= {"ranks_per_node": ranks_per_node, **choice.settings}
        details = [_details(by_unit, group) for group in groups]
        found = registration.agree(ranks, settings, details)
    topologies = dict(zip(groups, found, strict=True))
    for unit in units:
        if (group := unit.replica_group) and ranks_per_node:
            shards = unit.shard_group.size() if unit.shard_group else 1
            topologies[group] = consecutive(group.size(), max(ranks_per_node // shards, 1))
    _warn(by_unit, names)
    if replicas is not None and not any("replicas" in entry.formats for entry in by_unit):
        _text.warn("register_fsdp: no unit has several replicas, so replicas= does nothing")
    return FSDPHooks(by_unit, choice, topologies, gradients, weight_differences)


def _check_differences(wanted: object, weights: FormatLike | None) -> None:
    if not isinstance(wanted, bool):
        raise TypeError(
            f"weight_differences is True or False, but got {wanted!r}; weights= is their format"
        )
    if wanted and weights is None:
        raise ValueError("weight_differences needs a format for weights, but weights is None")


def _units(model: nn.Module) -> list[FSDPUnit]:
    """The model's FSDP units. Errors are local: without units there is no group to tell."""
    registration.check_model(model, _OPERATION)
    try:
        units = fsdp_units(model)
    except AttributeError as error:
        raise registration.changed_internals("FSDP", error) from error
    if not units:
        advice = "call torch.distributed.fsdp.fully_shard on it before register_fsdp"
        if any(isinstance(part, nn.parallel.DistributedDataParallel) for part in model.modules()):
            advice = "for DistributedDataParallel, call register_ddp"
        raise ValueError(f"this {type(model).__name__} has no sharded parameters; {advice}")
    return units


def _members(unit: FSDPUnit, names: Names) -> list[Named]:
    try:
        unit.read()
    except AttributeError as error:
        raise registration.changed_internals("FSDP", error) from error
    if unit.is_registered:
        raise ValueError(
            f"{_unit_name(unit, names)} is already registered; call remove() on the first handle"
        )
    return [names.of(held.parameter, held.owners) for held in unit.parameters]


def _unit_formats(
    unit: FSDPUnit, members: Sequence[Named], selected: Mapping[str, Mapping[Named, Format]]
) -> UnitFormats:
    formats: dict[str, list[Format]] = {"weights": [], "grads": []}
    for side in ("weights", "grads", "replicas"):
        if (group := unit.group_of(side)) and group.size() > 1:
            chosen = selected.get(side)
            formats[side] = [chosen[named] for named in members] if chosen else []
    caveat = None
    is_sharded = unit.shard_group and unit.shard_group.size() > 1
    if not is_sharded and not formats.get("replicas"):
        caveat = _ONE_RANK
        caveat += "; replicas= quantizes what its replicas send" * ("replicas" in formats)
    if formats["weights"] and any(held.gathers_itself for held in unit.parameters):
        caveat = "weights stay stock, since a tensor subclass prepares its own all-gather"
        formats["weights"] = []
    dtypes = {held.reduce_dtype for held in unit.parameters if held.parameter.requires_grad}
    for side in ("grads", "replicas"):
        if formats.get(side) and not dtypes.issubset(DTYPES):
            caveat = "gradients stay stock, since they are not float32, float16 or bfloat16"
            formats[side] = []
    for side in formats:
        if formats[side] and not unit.comm(side).__module__.startswith("torch."):
            raise ValueError(
                f"the unit of {members[0].name} already sends its {side} through a custom "
                f"{type(unit.comm(side)).__name__}; pass {side}=None to keep that"
            )
    return UnitFormats(unit, [named.name for named in members], formats, caveat)


def _details(by_unit: Sequence[UnitFormats], group: dist.ProcessGroup) -> dict[str, str]:
    """What the ranks of `group` must have in common for each parameter."""
    details = {}
    for unit, names, formats, _ in by_unit:
        for position, name in enumerate(names if group in unit.groups else ()):
            held = unit.parameters[position]
            details[f"unit of {name}"] = f"the one that starts with {names[0]}"
            details[f"shard of {name}"] = f"{held.shard_shape} along dim {held.shard_dim}"
            for side, chosen in formats.items():
                if side == "weights" or held.parameter.requires_grad:
                    dtype = held.gather_dtype if side == "weights" else held.reduce_dtype
                    fmt = chosen[position] if chosen else "stock"
                    details[f"{side} of {name}"] = f"{fmt} from {dtype}"
    return details


def _warn(by_unit: Sequence[UnitFormats], names: Names) -> None:
    affected: dict[str, dict[str, None]] = {}
    # Beside units that send, those that do not are no surprise: experts may each have one rank.
    expected = _ONE_RANK if any(any(entry.formats.values()) for entry in by_unit) else None
    for entry in by_unit:
        if entry.caveat and entry.caveat != expected:
            affected.setdefault(entry.caveat, {})[_unit_name(entry.unit, names)] = None
    for caveat, (first, *others) in affected.items():
        where = f"{first} and {len(others)} more" if others else first
        _text.warn(f"register_fsdp: in {where}, {caveat}")


def _unit_name(unit: FSDPUnit, names: Names) -> str:
    path = names.path(unit.module)
    return f"the unit {path!r}" if path else "the root unit"
