"""Tensor-parallel plans in torch's own styles, as a user would already have them."""

from collections.abc import Mapping

from torch import nn
from torch.distributed.tensor import Replicate, Shard, parallel

from fp8comm.cli.bench.model import HEAD_WIDTH, Transformer


def plan_for(model: nn.Module, ranks: int) -> Mapping[str, parallel.ParallelStyle | str]:
    if isinstance(model, Transformer):
        check_heads(model.head.in_features // HEAD_WIDTH, ranks)
        return sequence_parallel()
    config = model.config
    if not config.base_model_tp_plan:
        raise ValueError(
            f"--tp needs a model with a tensor-parallel plan; {config.model_type} has none"
        )
    check_heads(getattr(config, "num_key_value_heads", config.num_attention_heads), ranks)
    prefix = model.base_model_prefix
    return {f"{prefix}.{path}": style for path, style in config.base_model_tp_plan.items()}


def sequence_parallel() -> dict[str, parallel.ParallelStyle]:
    """Between the blocks each rank holds a part of every sequence, as a DTensor."""
    tokens, whole = Shard(1), Replicate()
    row = parallel.RowwiseParallel(output_layouts=tokens, use_local_output=False)
    return {
        "blocks.0": parallel.PrepareModuleInput(input_layouts=whole, desired_input_layouts=tokens),
        "blocks.*.norm[12]": parallel.SequenceParallel(),
        "blocks.*.attention": parallel.PrepareModuleInput(
            input_layouts=tokens, desired_input_layouts=whole
        ),
        "blocks.*.attention.[qkv]": parallel.ColwiseParallel(),
        "blocks.*.attention.proj": row,
        "blocks.*.mlp.fc1": parallel.ColwiseParallel(input_layouts=tokens),
        "blocks.*.mlp.fc2": row,
        "norm": parallel.SequenceParallel(),
        "head": parallel.ColwiseParallel(input_layouts=tokens, output_layouts=whole),
    }


def check_heads(heads: int, ranks: int) -> None:
    if heads % ranks:
        raise ValueError(f"--tp {ranks} does not divide the model's {heads} key and value heads")
