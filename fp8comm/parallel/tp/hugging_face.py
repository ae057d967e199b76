"""The style names in the plans of Hugging Face models, as torch's styles."""

import fnmatch
import functools
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor, parallel

from fp8comm.overlap import check_spelling

_GATHERS = parallel.ColwiseParallel(output_layouts=Replicate())
_SPLITS = parallel.RowwiseParallel(input_layouts=Replicate())
# For a norm over this rank's heads. With any leading dim called sharded, its gradient is Partial.
_BY_HEAD = parallel.SequenceParallel(sequence_dim=0, use_local_output=True)
_STYLES = {
    "colwise": parallel.ColwiseParallel(),
    "rowwise": parallel.RowwiseParallel(),
    **dict.fromkeys(("colwise_gather_output", "colwise_rep", "embedding_colwise"), _GATHERS),
    **dict.fromkeys(("rowwise_split_input", "rowwise_rep", "embedding_rowwise"), _SPLITS),
    "sequence_parallel": parallel.SequenceParallel(use_local_output=True),
    "replicated_with_grad_allreduce": _BY_HEAD,
}
_UNSUPPORTED = {
    r"moe|^ep_|grouped_gemm": "is for a mixture of experts",
    r"^local|^(gather|all_reduce)$": "is for a block that sums its own partial results",
    r"packed": "shards each part of a fused weight by itself",
    r"^unit_": "gives several ranks the same heads",
}


class FunctionStyle(parallel.ParallelStyle):
    """Calls `function(argument, module, mesh, src_data_rank)` on the modules that it matches."""

    def __init__(self, function: Callable[..., object], argument: object) -> None:
        self._function, self.argument = function, argument

    def _apply(self, module: nn.Module, device_mesh: Any) -> nn.Module:
        self._function(self.argument, module, device_mesh, self.src_data_rank)
        return module


def resolve(plan: Mapping[str, Any], model: Any) -> Iterator[tuple[str, parallel.ParallelStyle]]:
    """The plan's entries, with a style in place of each name."""
    parameters, parents = dict(model.named_parameters()), {p: p.rpartition(".")[0] for p in plan}
    bare = [p for p in plan if plan.get(parents[p]) == "local_params" and plan[p] == "colwise"]
    bare = [path for path in bare if fnmatch.filter(parameters, path)]
    for path, given in plan.items():
        if isinstance(given, parallel.ParallelStyle):
            yield path, given
        elif not isinstance(given, str):
            raise TypeError(f"a plan holds ParallelStyle objects or their names, not {given!r:.80}")
        elif given == "local_params":
            names = [child.rpartition(".")[2] for child in bare if parents[child] == path]
            yield path, FunctionStyle(_shard_bare_parameters, names)
        elif given == "mla_kv_a_proj":
            yield path, FunctionStyle(_sum_rotary_gradient, model.config.qk_rope_head_dim)
        elif given != "replicate" and path not in bare:
            _check_supported(given)
            check_spelling("style", given, _STYLES)
            style = _STYLES[given]
            yield path, FunctionStyle(_shard_embedding, style) if "embedding" in given else style


def _check_supported(style: str) -> None:
    for pattern, purpose in _UNSUPPORTED.items():
        if re.search(pattern, style):
            raise ValueError(
                f"Hugging Face's style {style!r} {purpose}, which register_tp does not support; "
                "leave that whole block out of the plan, or give it a ParallelStyle"
            )


def _shard_embedding(style: Any, module: nn.Module, mesh: Any, src_rank: int | None) -> None:
    parallel.parallelize_module(module, mesh, style, src_data_rank=src_rank)
    # In torch 2.13 the backward pass fails if a compiled block takes a collective's pending result.
    module.register_forward_hook(lambda module, args, y: y.clone())


def _sum_rotary_gradient(features: int, module: nn.Module, mesh: Any, _: object) -> None:
    """Sum the gradient of the output's last `features`, which each rank feeds to its own heads."""

    @module.register_forward_hook
    def mark_partial(module: nn.Module, args: Any, y: torch.Tensor) -> torch.Tensor:
        key = DTensor.from_local(y[..., -features:], mesh).to_local(grad_placements=[Partial()])
        return torch.cat([y[..., :-features], key], -1)


def _shard_bare_parameters(names: list[str], module: Any, mesh: Any, src_rank: int | None) -> None:
    """Shard parameters such as attention sinks. In `forward` they are plain local tensors."""
    for name in names:
        shard = distribute_tensor(getattr(module, name), mesh, [Shard(0)], src_data_rank=src_rank)
        module.register_parameter(name, nn.Parameter(shard))

    @module.register_forward_pre_hook
    def show_parts(module: nn.Module, args: Any) -> None:
        vars(module).update({name: getattr(module, name).to_local() for name in names})

    @functools.partial(module.register_forward_hook, always_call=True)
    def hide_parts(module: nn.Module, args: Any, y: Any) -> None:
        for name in names:
            vars(module).pop(name, None)
