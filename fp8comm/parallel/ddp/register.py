"""`register_ddp`: quantized gradient all-reduce under `DistributedDataParallel`."""

import dataclasses

from torch import nn
from torch.nn.parallel import DistributedDataParallel

from fp8comm import _text, _torch_private
from fp8comm.formats import DTYPES, FormatLike
from fp8comm.parallel import registration
from fp8comm.parallel.choosing import Choice
from fp8comm.parallel.ddp.hooks import DDPHooks, HookState
from fp8comm.parallel.gradients import Gradients
from fp8comm.parallel.handle import Hooks
from fp8comm.parallel.routers import routers
from fp8comm.parallel.selection import Named, Overrides, parameters_of, select, spelled
from fp8comm.runtime import ErrorFeedback, agreeing, check_ranks_per_node, communicator
from fp8comm.storage import StochasticRounding

_OPERATION = "register_ddp"


def register_ddp(
    model: nn.Module,
    *,
    grads: FormatLike | None = "mxfp8",
    within_nodes: FormatLike | None = None,
    grad_overrides: Overrides | None = None,
    error_feedback: bool | ErrorFeedback = False,
    rounding: StochasticRounding | None = None,
    ranks_per_node: int | None = None,
) -> Hooks:
    """Quantize the gradients that a `DistributedDataParallel` averages. All its ranks call this.

    Vectors and mixture-of-experts routers travel exactly unless an override names them.

    Args:
        model: A `DistributedDataParallel`, a module under the composable `replicate`, or one that
            holds either. Parameters are named as in the wrapped module, without "module.".
        grads, within_nodes, grad_overrides: As for `register_fsdp`.
        error_feedback, rounding, ranks_per_node: As for `register_fsdp`.

    Returns:
        The `Hooks`, which keep the residuals. Print them for a table of formats and bytes.

    Raises:
        MismatchError: On every rank, if options or models differ, or one rank has a bad argument.
    """
    ddp, module = _unwrap(model)
    comm = communicator(ddp.process_group)
    comm.adopt(ddp.device)
    with agreeing(comm, _OPERATION) as ranks:
        check_ranks_per_node(ranks_per_node)
        is_fixed = error_feedback or rounding or grad_overrides is not None
        asked = {"grads": grads, "within_nodes": within_nodes}
        choice = Choice(asked, ["grads"] if is_fixed else [], [comm], ddp.device)
        grads, within_nodes = (choice.formats[key] for key in asked)
        spared = routers(module)
        gradients = Gradients(grads, error_feedback, rounding, spared, within_nodes)
        state = HookState.of(ddp)
        bucketed, delayed = _torch_private.ddp_parameters(ddp)
        known, delayed = bucketed | delayed, delayed - bucketed
        parameters = [
            named
            for named in parameters_of(module)
            # One that is frozen now may have been given a bucket before.
            if named.parameter in known or not named.parameter.requires_grad
        ]
        formats = select(parameters, "grads", grads, grad_overrides, spared)
        gradients.check(formats.values())

        stock = {named for named in parameters if named.parameter in delayed or _stays_stock(named)}
        reduced = {named: None if named in stock else formats.get(named) for named in parameters}
        trainable = [named for named in parameters if named.parameter.requires_grad]
        settings = {**gradients.settings, "ranks_per_node": ranks_per_node, **choice.settings}
        details = {
            f"grads of {named.name}": f"{spelled(reduced[named])} from {named.parameter.dtype}"
            for named in trainable
        }
        (nodes,) = registration.agree(ranks, settings, [details])
    if comm.size == 1:
        _text.warn("register_ddp: the group has one rank, so nothing is sent")
        reduced = dict.fromkeys(reduced)
    elif formats and (left := [named.name for named in trainable if named in stock]):
        which = f"{left[0]} and {len(left) - 1} more" if left[1:] else left[0]
        _text.warn(
            f"register_ddp: the gradients of {which} stay stock, since they are sparse, or not "
            "float32, float16 or bfloat16, or their all-reduce is delayed"
        )
    # The collector cannot see through DDP's reducer, so the hooks must not lead back to a module.
    reduced = {dataclasses.replace(named, owners=()): fmt for named, fmt in reduced.items()}
    return DDPHooks(ddp, state, choice, nodes, reduced, gradients)


def _unwrap(model: nn.Module) -> tuple[DistributedDataParallel, nn.Module]:
    """The `DistributedDataParallel` in `model`, and the module whose gradients it averages."""
    registration.check_model(model, _OPERATION)
    is_ddp = isinstance(model, DistributedDataParallel)  # Then ignore any other that it wraps.
    found = [model] if is_ddp else _torch_private.ddp_modules(model)
    if len(found) > 1:
        raise ValueError(
            f"this {type(model).__name__} holds {len(found)} DistributedDataParallel modules; "
            "register each by itself"
        )
    if not found:
        raise ValueError(
            f"register_ddp needs a DistributedDataParallel, but got a {type(model).__name__}; "
            "wrap it first, or call register_fsdp on a model under fully_shard"
        )
    if isinstance(module := found[0], DistributedDataParallel):
        return module, module.module
    return _torch_private.ddp_under_replicate(module), module


def _stays_stock(named: Named) -> bool:
    """Whether its gradient is sparse, or of a dtype that the kernels cannot take."""
    is_sparse = named.is_embedding and any(getattr(owner, "sparse", 0) for owner in named.owners)
    return is_sparse or named.parameter.dtype not in DTYPES
