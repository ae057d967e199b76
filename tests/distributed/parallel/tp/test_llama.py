"""A Hugging Face Llama under `register_tp`."""

import statistics

import pytest
import torch

import fp8comm
from tests.distributed.parallel.tp import models
from tests.distributed.parallel.tp.emulation import Emulation
from tests.distributed.parallel.tp.hugging_face import backward, build, llama_plan


def emulated(model, emulation):
    (layer,) = model.model.layers
    attention, mlp = layer.self_attn, layer.mlp
    emulation.columns(attention.q_proj, attention.k_proj, attention.v_proj)
    emulation.row(attention.o_proj)
    emulation.columns(mlp.gate_proj, mlp.up_proj)
    emulation.row(mlp.down_proj)
    emulation.columns(model.lm_head)
    return model


def train(fmt, sequence_parallel, world, device, *others):
    """Yields each step's loss and gradients, then those of `others` at the same weights."""
    model = build(device)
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
@pytest.mark.unchecked
def test_a_llama_with_exact_trains_as_one_process(sequence_parallel, world, device):
    for found, truth in train("exact", sequence_parallel, world, device, build(device)):
        models.assert_close(found, truth, 1e-5)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("sequence_parallel", [False, True])
@pytest.mark.unchecked
def test_a_quantized_llama_trains_as_its_emulation(sequence_parallel, world, device):
    """The format's error is no bound: the loss's curvature magnifies it as the model learns."""
    emulation = emulated(build("cpu"), Emulation("mxfp8", world.size(), sequence_parallel))
    steps = train("mxfp8", sequence_parallel, world, device, build(device), emulation)
    unexplained = []
    for found, truth, expected in steps:
        unexplained.append(max(models.errors(found, expected).values()))
        assert unexplained[-1] < max(models.errors(expected, truth).values())
    # Now and then, a matmul's last bit may send some value to the neighbouring code.
    assert statistics.median(unexplained) < 1e-5


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("sequence_parallel", "agree", "agreements"),
    [(False, True, 0), (True, True, 2 * 2 + 1), (True, False, 0)],  # The 1 is the head's.
)
def test_later_calls_agree_only_on_the_lengths_of_a_sharded_input(
    sequence_parallel, agree, agreements, world, device
):
    """The host waits for each agreement."""
    model = build(device, num_hidden_layers=2)
    fp8comm.register_tp(model, world, llama_plan(model.config, sequence_parallel), agree=agree)
    backward(model, 1)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        backward(model, 0)
    assert [each.name for each in profile.events()].count("fp8comm::agree") == agreements
