"""A Hugging Face Llama under `register_tp`."""

import pytest
import torch
import transformers
from torch.distributed.tensor import Replicate, Shard, parallel

import fp8comm


def llama(device):
    config = transformers.LlamaConfig(
        vocab_size=50,
        hidden_size=64,
        intermediate_size=88,
        num_hidden_layers=1,
        num_attention_heads=4,
        num_key_value_heads=2,
    )
    torch.manual_seed(0)
    return transformers.LlamaForCausalLM(config).to(device)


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


@pytest.mark.ranks(2)
@pytest.mark.parametrize("sequence_parallel", [False, True])
def test_a_hugging_face_llama_trains_with_its_usual_plan(sequence_parallel, world, device):
    def train(fmt):
        model = llama(device)
        if fmt:
            plan = llama_plan(model.config, sequence_parallel)
            hooks = fp8comm.register_tp(model, world, plan, activations=fmt, grads=fmt, overlap={})
            assert hooks.layers["model.layers.0.self_attn.o_proj"] == "proj"
            assert hooks.layers["model.layers.0.mlp.gate_proj"] == "fc1"
        optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2, foreach=False)
        losses = []
        for index in range(12):
            text = (torch.arange(2 * (15 + index), device=device).view(2, -1) * 7) % 23
            loss = model(text, labels=text, use_cache=False).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.item())
        return torch.tensor(losses)

    alone, exact, quantized = map(train, (None, "exact", "mxfp8"))
    assert alone[-1] < alone[0] / 5
    torch.testing.assert_close(exact, alone, rtol=1e-4, atol=0)
    torch.testing.assert_close(quantized, alone, rtol=0, atol=alone[0].item() / 100)
    assert not torch.equal(quantized, exact)
