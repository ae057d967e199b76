"""A Hugging Face Llama under `register_tp`."""

import pytest
import torch
import transformers
from torch.distributed.tensor import Replicate, Shard, parallel

import fp8comm
from tests.distributed.tp import models

# Up to 7 exchanges each way lie behind a gradient, and independent errors add as squares.
MXFP8_CHAIN = 0.03 * 14**0.5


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


def backward(model, index):
    text = (torch.arange(2 * (15 + index), device=model.device).view(2, -1) * 7) % 23
    model.zero_grad()
    loss = model(text, labels=text, use_cache=False).loss
    loss.backward()
    return loss.item(), {name: models.whole(p.grad) for name, p in model.named_parameters()}


@pytest.mark.ranks(2)
@pytest.mark.parametrize("sequence_parallel", [False, True])
@pytest.mark.parametrize(
    ("fmt", "loss_error", "grad_error"), [("exact", 1e-5, 1e-5), ("mxfp8", 0.01, MXFP8_CHAIN)]
)
def test_a_hugging_face_llama_trains_with_its_usual_plan(
    fmt, loss_error, grad_error, sequence_parallel, world, device
):
    model, alone = llama(device), llama(device)
    plan = llama_plan(model.config, sequence_parallel)
    hooks = fp8comm.register_tp(model, world, plan, activations=fmt, grads=fmt, overlap={})
    assert hooks.layers["model.layers.0.self_attn.o_proj"] == "proj"
    assert hooks.layers["model.layers.0.mlp.gate_proj"] == "fc1"
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2, foreach=False)
    losses = []
    for index in range(12):
        # The same weights at every step: Adam would turn any difference into another trajectory.
        alone.load_state_dict({name: models.whole(p) for name, p in model.named_parameters()})
        (loss, grads), (true_loss, true_grads) = backward(model, index), backward(alone, index)
        assert loss == pytest.approx(true_loss, rel=loss_error)
        models.assert_close(grads, true_grads, grad_error)
        assert fmt == "exact" or loss != true_loss
        optimizer.step()
        losses.append(loss)
    assert losses[-1] < losses[0] / 5
