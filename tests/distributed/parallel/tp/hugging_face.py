"""Tiny Hugging Face models, their plans, and one pass through them."""

import torch
import transformers
from torch.distributed.tensor import Replicate, Shard, parallel

from tests.distributed.parallel.tp import models

SIZES = {
    "vocab_size": 50,
    "hidden_size": 64,
    "intermediate_size": 88,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}


def build(device, kind="llama", **config):
    config = transformers.AutoConfig.for_model(kind, **SIZES | config)
    torch.manual_seed(0)
    return transformers.AutoModelForCausalLM.from_config(config).to(device)


def llama_plan(config, sequence_parallel):
    plan = {f"model.{path}": style for path, style in config.base_model_tp_plan.items()}
    plan["lm_head"] = "colwise_gather_output"
    if not sequence_parallel:
        return plan
    sharded = {"output_layouts": Shard(1), "use_local_output": False}
    return plan | {
        "model.embed_tokens": parallel.RowwiseParallel(input_layouts=Replicate(), **sharded),
        "model.norm": parallel.SequenceParallel(),
        "model.layers.*.*_layernorm": parallel.SequenceParallel(),
        "model.layers.*.self_attn": parallel.PrepareModuleInput(
            input_kwarg_layouts={"hidden_states": Shard(1)},
            desired_input_kwarg_layouts={"hidden_states": Replicate()},
        ),
        "model.layers.*.mlp": parallel.PrepareModuleInput(
            input_layouts=Shard(1), desired_input_layouts=Replicate()
        ),
        "model.layers.*.self_attn.o_proj": parallel.RowwiseParallel(**sharded),
        "model.layers.*.mlp.down_proj": parallel.RowwiseParallel(**sharded),
        "lm_head": parallel.ColwiseParallel(input_layouts=Shard(1), output_layouts=Replicate()),
    }


def tokens(length, device):
    return (torch.arange(2 * length, device=device).view(2, -1) * 7) % 23


def backward(model, index):
    text = tokens(15 + index, model.device)
    model.zero_grad()
    loss = model(text, labels=text, use_cache=False).loss
    loss.backward()
    found = {"loss": loss} | {name: p.grad for name, p in model.named_parameters()}
    return {name: models.whole(each) for name, each in found.items()}
