"""`register`: finds out how a model is parallelized, and quantizes all that it sends."""

from typing import Any

from torch import nn

from fp8comm import _text
from fp8comm._torch_private import ddp_modules
from fp8comm._torch_private.fsdp import fsdp_units
from fp8comm.formats import FormatLike
from fp8comm.parallel import registration
from fp8comm.parallel.ddp import register_ddp
from fp8comm.parallel.fsdp import register_fsdp
from fp8comm.parallel.handle import Hooks
from fp8comm.parallel.selection import Overrides
from fp8comm.runtime import ErrorFeedback
from fp8comm.storage import StochasticRounding


def register(
    model: nn.Module,
    *,
    weights: FormatLike | None = "auto",
    grads: FormatLike | None = "auto",
    replicas: FormatLike | None = "grads",
    within_nodes: FormatLike | None = "auto",
    weight_differences: bool = False,
    weight_overrides: Overrides | None = None,
    grad_overrides: Overrides | None = None,
    error_feedback: bool | ErrorFeedback = False,
    rounding: StochasticRounding | None = None,
    ranks_per_node: int | None = None,
) -> Hooks:
    """Quantize what FSDP2, HSDP, `replicate` or DDP sends for `model`. All its ranks call this.

    "auto" times `int8_cubic` against torch's collective on these ranks, and takes it where it is a
    tenth faster. It means `int8_cubic`, unmeasured, on a side that has overrides or keeps state.
    Vectors, the weights of embeddings, and mixture-of-experts routers travel exactly unless an
    override names them.

    Args:
        model: The parallel model, or a module that holds it, such as `torch.compile` returns.
        weights: The format of FSDP's all-gather, or None for torch's own.
        grads: The format of FSDP's reduce-scatter or DDP's all-reduce, or None for torch's own.
        replicas: The format between the replicas of HSDP or of FSDP's `replicate`, or None for
            torch's own. By default that of `grads`.
        within_nodes: As for `register_fsdp`. "auto" is None unless the gradients' formats are
            measured too.
        weight_differences, weight_overrides, grad_overrides: As for `register_fsdp`.
        error_feedback, rounding, ranks_per_node: As for `register_fsdp`.

    Returns:
        The `Hooks`, which keep the residuals. Print them for formats, bytes and the choice.

    Raises:
        ValueError: If the model is under neither FSDP2 nor DDP, or under both.
        MismatchError: On every rank, if options or models differ, or one rank has a bad argument.
        RuntimeError: On every rank, if measuring finds that our results differ from torch's.
    """
    registration.check_model(model, "register")
    units, replicated = fsdp_units(model), ddp_modules(model)
    if units and replicated:
        raise ValueError(
            f"this {type(model).__name__} has parts under both fully_shard and DDP; "
            "register each by itself"
        )
    if not (units or replicated):
        raise ValueError(
            f"this {type(model).__name__} is under neither fully_shard nor DDP; call register "
            "after those, on the module that they return"
        )
    options: dict[str, Any] = {"grads": grads, "grad_overrides": grad_overrides}
    options |= {"error_feedback": error_feedback, "rounding": rounding}
    options |= {"within_nodes": within_nodes, "ranks_per_node": ranks_per_node}
    if replicated:
        hooks = register_ddp(model, **options)
        idle = {
            "weights": weights not in ("auto", "int8_cubic", None),
            "replicas": replicas not in ("auto", "grads", None),
            "weight_differences": weight_differences,
            "weight_overrides": weight_overrides is not None,
        }
        if given := ", ".join(f"{name}=" for name in idle if idle[name]):
            _text.warn(f"register: DDP sends only gradients, in grads=, so it ignores {given}")
        return hooks
    if replicas in ("auto", "grads"):
        has_replicas = any(unit.replica_group and unit.replica_group.size() > 1 for unit in units)
        replicas = (grads if replicas == "grads" else replicas) if has_replicas else None
    options |= {"weights": weights, "weight_overrides": weight_overrides}
    return register_fsdp(model, replicas=replicas, weight_differences=weight_differences, **options)


def is_data_parallel(model: nn.Module) -> bool:
    """Whether any part of it is under FSDP, in either version, or DDP."""
    from torch.distributed.fsdp import FSDPModule

    is_sharded = any(isinstance(module, FSDPModule) for module in model.modules())
    return is_sharded or registration.has_fsdp1(model) or bool(ddp_modules(model))
