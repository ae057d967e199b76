"""Quantized gradients for a DeepSpeed engine, and under ZeRO-3 quantized gathers of weights."""

import collections
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import deepspeed
import torch
import torch.distributed as dist
from deepspeed.runtime.zero import partition_parameters, stage3
from deepspeed.utils.bwc import bwc_tensor_model_parallel_world_size

from fp8comm.formats import FormatLike, ceil_div
from fp8comm.integrations._adapter import require
from fp8comm.parallel import (
    DEFAULT_STEPS,
    MIN_BYTES,
    Channel,
    GroupHooks,
    Hooks,
    QuantizedGroup,
    Trial,
    buckets,
    router_names,
    selection,
)

__all__ = ["register"]

_DEPTH = "DS_Z3_GATHERED_PARAM_CONTEXT_DEPTH_ATTR"
_ENGINE_SEAMS = ("allreduce_bucket", "expert_data_parallel_group", "seq_data_parallel_group")
_PARAMETER_SEAMS = ("all_gather", "all_gather_coalesced", "ds_persist", "ds_process_group")
Groups = Mapping[dist.ProcessGroup, dist.ProcessGroup]
"""For each of DeepSpeed's groups, the one to use in its place."""


def register(
    engine: Any,
    *,
    weights: FormatLike | None = "auto",
    grads: FormatLike | None = "auto",
    within_nodes: FormatLike | None = "auto",
) -> Hooks:
    """Quantize what a DeepSpeed engine sends, at any stage of ZeRO. All its ranks call this.

    The hooks keep no state. Whatever is gathered to be kept is exact: updated weights, checkpoints,
    `GatheredParameters` and persistent parameters. So are vectors, embeddings and routers in the
    gathers of a pass; their gradients are quantized with the rest of their bucket.

    Args:
        engine: What `deepspeed.initialize` returned.
        weights: The format of ZeRO-3's gathers in the forward and backward passes, or None for
            DeepSpeed's own. "auto" times both now, as `fp8comm.register` does.
        grads: The same for the gradients, those of experts too.
        within_nodes: In a group that spans nodes, a format for the hop of each sum within a node.

    Raises:
        ValueError: If the engine has tensor parallelism, weights tied across pipeline stages,
            DeepCompile, or a setting under which a side cannot be quantized.
        RuntimeError: If it is registered already, or this DeepSpeed lacks what it needs.
    """
    if not isinstance(engine, deepspeed.DeepSpeedEngine):
        raise TypeError(
            f"register takes the engine that deepspeed.initialize returns, not a "
            f"{type(engine).__name__}; in a transformers Trainer that is trainer.model_wrapped"
        )
    if "_fp8comm_hooks" in vars(engine):
        raise RuntimeError(
            "fp8comm is registered on this engine already; remove() those hooks first"
        )
    require("deepspeed", "0.20.4", _seams(engine))
    _check_settings(engine, weights, grads)
    for parameter in engine.module.parameters():
        if of_earlier_engine := vars(parameter).get("_fp8comm_hooks"):
            of_earlier_engine.remove()
    return _DeepSpeedHooks(
        engine, {"weights": weights, "grads": grads, "within_nodes": within_nodes}
    )


def _seams(engine: Any) -> dict[str, bool]:
    wanted: list[tuple[str, Any, Sequence[str]]] = [("engine", engine, _ENGINE_SEAMS)]
    if engine.zero_optimization_partition_weights():
        wanted += [
            ("stage3", stage3, ["reduce_scatter_coalesced"]),
            ("Stage3", stage3.DeepSpeedZeroOptimizer_Stage3, ["_get_param_partition_group"]),
            ("partition_parameters", partition_parameters, ["MultipleAllGatherHandles", _DEPTH]),
            ("coordinator", _coordinator(engine), ["_clean_inflight_param_registry"]),
            ("parameter", next(engine.module.parameters()), _PARAMETER_SEAMS),
        ]
    elif _reduces_by_itself(engine.optimizer):
        wanted += [("optimizer", engine.optimizer, ["dp_process_group", "expert_dp_process_group"])]
    return {f"{label}.{name}": hasattr(x, name) for label, x, names in wanted for name in names}


def _coordinator(engine: Any) -> Any:
    """What fetches and releases ZeRO-3's parameters, with or without an optimizer."""
    offload = getattr(engine.optimizer, "parameter_offload", engine.optimizer)
    return getattr(offload, "param_coordinator", None)


def _reduces_by_itself(optimizer: Any) -> bool:
    """Whether it is ZeRO-1's or ZeRO-2's. The engine reduces for the others below ZeRO-3."""
    return hasattr(optimizer, "reduce_ipg_grads")


def _check_settings(engine: Any, weights: FormatLike | None, grads: FormatLike | None) -> None:
    has_copies = bwc_tensor_model_parallel_world_size(engine.mpu) > 1
    # Ulysses reports its sequence ranks as model-parallel ones, but ZeRO spans them.
    has_copies &= not hasattr(engine.mpu, "initialize_sequence_parallel")
    if (weights or grads) and (has_copies or getattr(engine.module, "tied_comms", None)):
        raise ValueError(
            "fp8comm does not cover DeepSpeed with tensor parallelism, or with weights tied across "
            "pipeline stages: copies of a weight would share blocks with different neighbours, and "
            "drift apart. Train this model without register"
        )
    if (weights or grads) and getattr(engine, "is_deepcompile_enabled", bool)():
        raise ValueError("DeepCompile calls NCCL by itself; turn compile.deepcompile off")
    if weights not in ("auto", None) and not engine.zero_optimization_partition_weights():
        raise ValueError(
            f"weights={weights!r} needs ZeRO-3, but the stage is {engine.zero_optimization_stage()}"
            ", whose gathers overwrite the weights and must be exact; leave weights= out"
        )
    is_reduced_to_owners = _reduces_by_itself(engine.optimizer) and engine.zero_reduce_scatter()
    is_reduced_to_owners &= not engine.zero_multi_rank_bucket_allreduce()
    for side, fmt, is_set, setting in (
        ("weights", weights, engine.zero_quantized_weights(), "zero_quantized_weights"),
        ("grads", grads, engine.zero_quantized_gradients(), "zero_quantized_gradients"),
        ("grads", grads, is_reduced_to_owners, "use_multi_rank_bucket_allreduce: false"),
    ):
        if fmt and is_set:
            raise ValueError(
                f"{side}={fmt!r} cannot apply under zero_optimization's {setting}; take that out "
                f"of the configuration, or pass {side}=None"
            )


class _DeepSpeedHooks(GroupHooks):
    def __init__(self, engine: Any, asked: Mapping[str, FormatLike | None]) -> None:
        is_sharded, optimizer = engine.zero_optimization_partition_weights(), engine.optimizer
        asked = {**asked, "weights": asked["weights"] if is_sharded else None}
        super().__init__(asked, "fp8comm.integrations.deepspeed.register(engine, {})")
        self._optimizer = optimizer
        self._decoded: dict[Any, None] = {}
        """Parameters whose last gather may have been lossy, in an order that all ranks share."""
        self._quantized: list[Any] = []
        parameters = selection.parameters_of(engine.module)
        lossy = _lossy_weights(engine.module, parameters) if is_sharded else []
        channels = _channels(engine, lossy)
        names = [named.name for named in parameters]
        ours = self._groups_for(channels, [engine.seq_data_parallel_group], engine.device, names)
        by_side = collections.defaultdict[str, dict[dist.ProcessGroup, dist.ProcessGroup]](dict)
        for channel, group in zip(channels, ours, strict=True):
            if group is not channel.group:
                by_side[channel.side][channel.group] = group
        self._replace(engine, "_fp8comm_hooks", self)
        self._replace(engine, "destroy", functools.partial(self._destroy, engine, engine.destroy))
        if by_side["weights"]:
            self._quantize_gathers(
                [named.parameter for named in parameters], lossy, by_side["weights"]
            )
            release = torch.compiler.disable(lambda *_: self._release_after_evaluation(engine))
            self._undo.callback(engine.module.register_forward_hook(release).remove)
        if by_side["grads"] and is_sharded:
            self._quantize_scatters(optimizer, by_side["grads"])
        elif by_side["grads"]:
            self._quantize_all_reduces(engine, by_side["grads"])

    def trial(self, optimizer: Any, steps: int = DEFAULT_STEPS) -> Trial:
        return super().trial(self._optimizer, steps)

    def _quantize_all_reduces(self, engine: Any, groups: Groups) -> None:
        optimizer, stock = engine.optimizer, engine.allreduce_bucket

        def allreduce_bucket(bucket: Any, dp_group: Any, *args: Any, **kwargs: Any) -> Any:
            return stock(bucket, groups.get(dp_group, dp_group), *args, **kwargs)

        self._replace(engine, "allreduce_bucket", allreduce_bucket)
        if _reduces_by_itself(optimizer):
            # Not `real_dp_process_group`: `safe_get_full_fp32_param` joins shards by a sum on it.
            dense, experts = optimizer.dp_process_group, optimizer.expert_dp_process_group or {}
            self._replace(optimizer, "dp_process_group", groups.get(dense, dense))
            experts = {name: groups.get(group, group) for name, group in experts.items()}
            self._replace(optimizer, "expert_dp_process_group", experts)

    def _quantize_scatters(self, optimizer: Any, groups: Groups) -> None:
        stock = optimizer._get_param_partition_group

        def partition_group(parameter: Any) -> dist.ProcessGroup:
            return groups.get(group := stock(parameter), group)

        self._replace(optimizer, "_get_param_partition_group", partition_group)
        _pad_with_zeros()

    def _quantize_gathers(self, parameters: list[Any], lossy: list[Any], groups: Groups) -> None:
        """Only the passes call `all_gather_coalesced`; all other gathers call `all_gather`."""
        ours = {p: groups[p.ds_process_group] for p in lossy if p.ds_process_group in groups}
        self._quantized = list(ours)
        for parameter in parameters:
            self._replace(parameter, "_fp8comm_hooks", self)
            fetch = functools.partial(self._fetch, parameter.all_gather_coalesced, ours)
            self._replace(parameter, "all_gather_coalesced", fetch)
            gather = functools.partial(self._gather, parameter.all_gather, parameter)
            self._replace(parameter, "all_gather", gather)

    def _fetch(
        self, stock: Callable[..., Any], ours: Mapping[Any, Any], params: Any, **options: Any
    ) -> Any:
        # What a `GatheredParameters` block holds, it may write back.
        depth, params = getattr(partition_parameters, _DEPTH), sorted(params, key=_id)
        lossy = {p: p.ds_process_group for p in params if p in ours and not getattr(p, depth, 0)}
        if not lossy or options.get("quantize"):
            return stock(params, **options)
        self._decoded |= dict.fromkeys(lossy)
        if not self.active:
            return stock(params, **options)
        exact = [parameter for parameter in params if parameter not in lossy]
        handles = [stock(exact, **options)] if exact else []
        try:
            for parameter in lossy:
                parameter.ds_process_group = ours[parameter]
            # Singly: each pass groups them differently, and a recomputation needs the same values.
            handles += [stock([parameter], **options) for parameter in lossy]
        finally:
            for parameter, group in lossy.items():
                parameter.ds_process_group = group
        return partition_parameters.MultipleAllGatherHandles(handles)

    def _release_after_evaluation(self, engine: Any) -> None:
        """ZeRO keeps weights for a backward pass, and exporters take what it keeps for exact."""
        if not torch.is_grad_enabled():
            self._release(engine)

    def _destroy(self, engine: Any, stock: Callable[[], None]) -> None:
        """The model outlives its engine. This sends nothing, since one rank may be alone here."""
        if self._decoded:
            self._release(engine)
            self._decoded.clear()
        self.remove()
        stock()

    def _release(self, engine: Any) -> None:
        _coordinator(engine)._clean_inflight_param_registry()
        available = partition_parameters.ZeroParamStatus.AVAILABLE
        for parameter in self._decoded:
            if parameter.ds_status == available and not parameter.ds_active_sub_modules:
                parameter.partition()

    def _gather(
        self, stock: Callable[..., Any], own: Any, param_list: Any = None, *args: Any, **kwargs: Any
    ) -> Any:
        """ZeRO skips what it still holds from a forward pass. Gather that anew."""
        status = partition_parameters.ZeroParamStatus
        for parameter in [own] if param_list is None else param_list:
            if parameter in self._decoded and parameter.ds_status != status.INFLIGHT:
                del self._decoded[parameter]
                parameter.ds_status = status.NOT_AVAILABLE
        return stock(param_list, *args, **kwargs)

    def _switched(self) -> None:
        super()._switched()
        if not self.active and not self._removed:
            self._make_exact()

    def _uninstall(self) -> None:
        self._make_exact()
        super()._uninstall()

    def _make_exact(self) -> None:
        available = partition_parameters.ZeroParamStatus.AVAILABLE
        for parameter in [p for p in self._decoded if p.ds_status == available]:
            parameter.all_gather()
        for parameter in self._quantized:  # hpZ has cut its second shard from the decoded weight.
            parameter.ds_secondary_tensor = None


def _id(parameter: Any) -> int:
    return parameter.ds_id


def _lossy_weights(module: Any, parameters: Sequence[selection.Named]) -> list[Any]:
    """The sharded parameters whose gathers may be quantized. Their `shape` is empty."""
    spared, kept = router_names(module), list[Any]()
    for named in parameters:
        parameter: Any = named.parameter
        is_matrix = sum(size > 1 for size in parameter.ds_shape) > 1
        is_large = parameter.ds_numel * parameter.dtype.itemsize >= MIN_BYTES
        is_spared = parameter.ds_persist or named.is_embedding or named.name in spared
        if is_matrix and is_large and not is_spared:
            kept.append(parameter)
    return kept


def _channels(engine: Any, lossy: Sequence[Any]) -> list[Channel]:
    dense, is_sharded = engine.seq_data_parallel_group, engine.zero_optimization_partition_weights()

    def by_group(parameters: Any) -> dict[tuple[str, dist.ProcessGroup], list[Any]]:
        found: dict[tuple[str, dist.ProcessGroup], list[Any]] = {}
        for parameter in parameters:
            group = parameter.ds_process_group if is_sharded else dense
            if not is_sharded and not getattr(parameter, "allreduce", True):
                group = engine.expert_data_parallel_group[parameter.group_name]
            name = "dense" if group.size() == dense.size() else f"experts on {group.size()} ranks"
            found.setdefault((name, group), []).append(parameter)
        return found

    channels = []
    for (name, group), members in by_group(lossy).items():
        sizes = [p.ds_numel for p in members]
        channels.append(Channel(name, "weights", group, ("all_gather",), sizes, members[0].dtype))
    operations = ("all_reduce", "reduce_scatter")
    operations = operations[::-1] if is_sharded and engine.zero_reduce_scatter() else operations
    # Without an optimizer, as for a reference model, ZeRO-3 has a stand-in that takes no steps.
    trains = hasattr(engine.optimizer, "step")
    trained = [p for p in engine.module.parameters() if p.requires_grad and trains]
    for (name, group), members in by_group(trained).items():
        elements = sum(p.ds_numel if is_sharded else p.numel() for p in members)
        sizes = buckets(elements, int(engine.zero_reduce_bucket_size()))
        dtype = engine.communication_data_type
        channels.append(Channel(name, "grads", group, operations, sizes, dtype))
    return channels


@functools.cache
def _pad_with_zeros() -> None:
    """ZeRO-3 pads gradients with uninitialized memory, which would spoil their blocks' scales."""
    stock = stage3.reduce_scatter_coalesced

    def reduce_scatter_coalesced(tensors: list[torch.Tensor], group: Any = None) -> Any:
        if not isinstance(group, QuantizedGroup):
            return stock(tensors, group)
        rank, size = group.rank(), group.size()
        padded = [
            torch.constant_pad_nd(x.reshape(-1), (0, short)) if (short := -x.numel() % size) else x
            for x in tensors
        ]
        ends = (max(x.numel() - rank * ceil_div(x.numel(), size), 0) for x in tensors)
        return [shard[:end] for shard, end in zip(stock(padded, group), ends, strict=True)]

    stage3.reduce_scatter_coalesced = reduce_scatter_coalesced
