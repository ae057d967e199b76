"""A Hugging Face Llama under `register_tp`."""

import statistics

import pytest
import torch
import transformers
from torch.distributed.tensor import Replicate, Shard, parallel

import fp8comm
from tests.distributed.parallel.tp import models
from tests.distributed.parallel.tp.emulation import Emulation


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


def emulated(model, emulation):
    (layer,) = model.model.layers
    attention, mlp = layer.self_attn, layer.mlp
    emulation.columns(attention.q_proj, attention.k_proj, attention.v_proj)
    emulation.row(attention.o_proj)
    emulation.columns(mlp.gate_proj, mlp.up_proj)
    emulation.row(mlp.down_proj)
    emulation.columns(model.lm_head)
    return model


def backward(model, index):
    text = (torch.arange(2 * (15 + index), device=model.device).view(2, -1) * 7) % 23
    model.zero_grad()
    loss = model(text, labels=text, use_cache=False).loss
    loss.backward()
    found = {"loss": loss} | {name: p.grad for name, p in model.named_parameters()}
    return {name: models.whole(each) for name, each in found.items()}


def train(fmt, sequence_parallel, world, device, *others):
    """Yields each step's loss and gradients, then those of `others` at the same weights."""
    model = llama(device)
    plan = llama_plan(model.config, sequence_parallel)
    hooks = fp8comm.register_tp(model, world, plan, activations=fmt, grads=fmt, overlap={})
    assert hooks.layers["model.layers.0.self_attn.o_proj"] == "proj"
    assert hooks.layers["model.layers.0.mlp.gate_proj"] == "fc1"
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2, foreach=False)
    losses = []
    for index in range(12):
        # Left to themselves, Adam would turn any difference into another trajectory.
        weights = {name: models.whole(p) for name, p in model.named_parameters()}
        for other in others:
            other.load_state_dict(weights)
        results = [backward(each, index) for each in (model, *others)]
        yield results
        optimizer.step()
        losses.append(results[0]["loss"])
    assert losses[-1] < losses[0] / 5


@pytest.mark.ranks(2)
@pytest.mark.parametrize("sequence_parallel", [False, True])
def test_a_llama_with_exact_trains_as_one_process(sequence_parallel, world, device):
    for found, truth in train("exact", sequence_parallel, world, device, llama(device)):
        models.assert_close(found, truth, 1e-5)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("sequence_parallel", [False, True])
def test_a_quantized_llama_trains_as_its_emulation(sequence_parallel, world, device):
    """The format's error is no bound: the loss's curvature magnifies it as the model learns."""
    emulation = emulated(llama("cpu"), Emulation("mxfp8", world.size(), sequence_parallel))
    steps = train("mxfp8", sequence_parallel, world, device, llama(device), emulation)
    unexplained = []
    for found, truth, expected in steps:
        unexplained.append(max(models.errors(found, expected).values()))
        assert unexplained[-1] < max(models.errors(expected, truth).values())
    # Now and then, a matmul's last bit may send some value to the neighbouring code.
    assert statistics.median(unexplained) < 1e-5
