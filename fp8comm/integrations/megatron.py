"""Quantized gradients for Megatron Core's `DistributedDataParallel`."""

import copy
import functools
import inspect
import os
from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import process_groups_config
from megatron.core.distributed import DistributedDataParallel
from torch import nn

from fp8comm import _text
from fp8comm.formats import FormatLike, get_format
from fp8comm.integrations._adapter import require
from fp8comm.parallel import Channel, GroupHooks, Hooks, IdleWatch, buckets, router_names, selection

__all__ = ["register"]

_ARGUMENTS = ("config", "ddp_config", "module", "pg_collection")
_GROUPS = ("tp", "dp_cp", "expt_dp", "intra_dp_cp", "intra_expt_dp", "inter_dist_opt")
_DEFAULT_BUCKET = 40_000_000
_ONE_QUEUE = (
    "Under CUDA_DEVICE_MAX_CONNECTIONS=1, a decode that waits for its bytes can hold up the "
    "backward pass, and undo overlap_grad_reduce."
)


def register(
    *,
    grads: FormatLike | None = "auto",
    replicas: FormatLike | None = "grads",
    within_nodes: FormatLike | None = "auto",
) -> Hooks:
    """Quantize the gradients of each `DistributedDataParallel` that is built from now on.

    All ranks call it, before or after `initialize_model_parallel`. The gradients of vectors and of
    routers travel exactly, and so do the gathers of updated parameters. The hooks keep no state.

    Args:
        grads: The format of dense and expert gradients, or None for Megatron's own collectives.
            "auto" times both when the model is wrapped, as `fp8comm.register` does. It keeps
            Megatron's under `overlap_grad_reduce` with CUDA_DEVICE_MAX_CONNECTIONS=1.
        replicas: The same for the all-reduce between optimizer instances; by default as `grads`.
        within_nodes: In a group that spans nodes, a format for the hop of each sum within a node.

    Returns:
        The hooks. After `remove()`, all models send as Megatron does.

    Raises:
        RuntimeError: If it is registered already, or this Megatron Core lacks what it needs.
    """
    replicas = grads if replicas == "grads" else replicas
    asked = {"grads": grads, "replicas": replicas, "within_nodes": within_nodes}
    for fmt in asked.values():
        if fmt not in ("auto", None):
            get_format(fmt)  # A typo should not wait for the model.
    arguments = inspect.signature(DistributedDataParallel.__init__).parameters
    collection = getattr(process_groups_config, "ProcessGroupCollection", None)
    fields = getattr(collection, "__dataclass_fields__", ())
    seams = {f"DistributedDataParallel({name}=)": name in arguments for name in _ARGUMENTS}
    seams |= {f"ProcessGroupCollection.{name}": name in fields for name in _GROUPS}
    require("megatron-core", "0.16.1", seams)
    if hasattr(DistributedDataParallel.__init__, "fp8comm_hooks"):
        raise RuntimeError(
            "fp8comm is registered with Megatron already; remove() those hooks first"
        )
    return _MegatronHooks(asked)


class _MegatronHooks(GroupHooks):
    def __init__(self, asked: Mapping[str, FormatLike | None]) -> None:
        super().__init__(asked, "fp8comm.integrations.megatron.register({})")
        self._given = asked
        self._chosen: dict[tuple[Any, ...], list[dist.ProcessGroup]] = {}
        """The chunks of an interleaved pipeline share their groups, and one measurement."""
        self._unused = IdleWatch(
            "register() for Megatron",
            "Call it before Megatron's DistributedDataParallel is built. Megatron's FSDP is not "
            "covered; for torch's, call fp8comm.register(model).",
        )
        self._undo.callback(self._unused.stop)
        stock = DistributedDataParallel.__init__

        @functools.wraps(stock)
        def build(*args: Any, **kwargs: Any) -> None:
            self._build(stock, inspect.signature(stock).bind(*args, **kwargs))

        build.fp8comm_hooks = self  # type: ignore[attr-defined]
        self._replace(DistributedDataParallel, "__init__", build)

    def _build(self, stock: Callable[..., None], call: inspect.BoundArguments) -> None:
        """Build a `DistributedDataParallel` on a copy of its groups, in which ours stand."""
        self._unused.stop()
        given: list[Any] = [call.arguments.get(name) for name in _ARGUMENTS]
        config, ddp_config, module, groups = given
        collection = process_groups_config.ProcessGroupCollection
        groups = copy.copy(groups) if groups else collection.use_mpu_process_groups()
        if not getattr(groups, "dp_cp", None) and getattr(config, "context_parallel_size", 1) == 1:
            groups.dp_cp = getattr(groups, "dp", None)  # As Megatron would take it.
        parameters = selection.parameters_of(module)
        trained = [named for named in parameters if named.parameter.requires_grad]
        mesh: list[Any] = [getattr(groups, name, None) for name in ("tp", "dp_cp")]
        if trained and all(mesh):  # Megatron itself reports a collection that lacks those.
            channels = _channels(groups, ddp_config, [named.parameter for named in trained])
            has_one_queue = os.environ.get("CUDA_DEVICE_MAX_CONNECTIONS") == "1"
            loses_overlap = has_one_queue and ddp_config.overlap_grad_reduce
            key = loses_overlap, *((f, c.group, c.operations, c.dtype) for f, c in channels.items())
            if key not in self._chosen:
                self._asked = _sparing_overlap(self._given) if loses_overlap else self._given
                device, names = trained[0].parameter.device, [named.name for named in trained]
                self._chosen[key] = self._groups_for([*channels.values()], mesh, device, names)
                # A needless wait behind a gather of parameters could block kernels.
                for ours in self._quantized_groups():
                    ours._callers_wait = True
            for field, group in zip(channels, self._chosen[key], strict=True):
                setattr(groups, field, group)
            call.arguments["pg_collection"] = groups
        stock(*call.args, **call.kwargs)

        # Tensor-parallel peers hold copies of some parameters, which stay equal only if their
        # gradients share no block with those of their neighbours.
        formats = selection.select(trained, "grads", "int8_cubic", None, router_names(module))
        views = [(_in_buffer(named.parameter), fmt.is_exact) for named, fmt in formats.items()]
        for ours in self._quantized_groups():
            ours._cut_at(views)

    def _hint(self) -> str:
        reason = f'{_ONE_QUEUE} So "auto" is stock.' if self._asked != self._given else ""
        return f"{super()._hint()}\n{reason}".strip()


def _sparing_overlap(asked: Mapping[str, FormatLike | None]) -> Mapping[str, FormatLike | None]:
    """Make "auto" stock: it times collectives alone, and would not see the lost overlap."""
    if any(fmt not in ("auto", None) for fmt in asked.values()):
        _text.warn(f"{_ONE_QUEUE} Compare the time of a step with and without register")
    if asked["within_nodes"] not in ("auto", None):  # That asks for quantized sums.
        return asked
    return {side: None if fmt == "auto" else fmt for side, fmt in asked.items()}


def _channels(groups: Any, ddp_config: Any, trained: list[nn.Parameter]) -> dict[str, Channel]:
    """The groups that will reduce gradients, by their fields in the collection."""
    has_instances = ddp_config.num_distributed_optimizer_instances > 1
    operations: tuple[str, ...] = ("all_reduce", "reduce_scatter")
    if ddp_config.use_distributed_optimizer:
        is_all_to_all = getattr(ddp_config, "reduce_scatter_with_fp32_accumulation", False)
        operations = ("all_to_all" if is_all_to_all else "reduce_scatter", "all_reduce")
    largest = max(trained, key=torch.numel)
    dtype = torch.float32 if ddp_config.grad_reduce_in_fp32 else largest.dtype
    channels, shards = {}, []
    for name, field, is_dense in ("dense", "dp_cp", True), ("experts", "expt_dp", False):
        elements = sum(p.numel() for p in trained if getattr(p, "allreduce", True) == is_dense)
        limit = ddp_config.bucket_size or _DEFAULT_BUCKET
        sizes = buckets(elements, limit if ddp_config.overlap_grad_reduce else elements)
        field = f"intra_{field}" if has_instances else field
        if sizes and (group := getattr(groups, field, None)):
            channels[field] = Channel(name, "grads", group, operations, sizes, dtype)
            shards += [size // group.size() for size in sizes]
    if has_instances and (group := getattr(groups, "inter_dist_opt", None)):
        channel = Channel("optimizer instances", "replicas", group, ("all_reduce",), shards, dtype)
        channels["inter_dist_opt"] = channel
    return channels


def _in_buffer(parameter: Any) -> torch.Tensor:
    """The parameter's part of the buffer that is reduced."""
    copied = getattr(parameter, "main_grad_copy_in_grad_buffer", None)
    return parameter.main_grad if copied is None else copied
