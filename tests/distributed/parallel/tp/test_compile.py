"""`torch.compile(fullgraph=True)`, against eager."""

import inspect

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.tensor import Replicate, Shard, parallel

import fp8comm
from tests.distributed.parallel.tp import models
from tests.distributed.parallel.tp.hugging_face import backward, build, llama_plan
from tests.distributed.parallel.tp.models import assert_close, expected, step

pytestmark = pytest.mark.ranks(2)
EXACT = {"activations": "exact", "grads": "exact"}


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def compiled(module, backend="aot_eager", **options):
    counter = CompileCounterWithBackend(backend)
    module.compile(backend=counter, fullgraph=True, **options)
    return counter


@pytest.mark.parametrize("sequence_parallel", [False, True])
@pytest.mark.unchecked
def test_checkpointed_llama_blocks_are_one_graph_with_eagers_gradients(
    sequence_parallel, world, monkeypatch
):
    # torch 2.13 cannot compile a checkpoint that holds both DTensors and the CPU's fused attention.
    model = build(world.device_type, num_hidden_layers=2, attn_implementation="eager")
    # Hugging Face wraps this in code that sets a global, which no compiled checkpoint allows.
    attention = type(model.model.layers[0].self_attn)
    monkeypatch.setattr(attention, "forward", inspect.unwrap(attention.forward))
    plan = llama_plan(model.config, sequence_parallel)
    hooks = fp8comm.register_tp(model, world, plan, overlap={})
    # The first block would otherwise get another type of input: torch's pending collective.
    model.model.embed_tokens.register_forward_hook(lambda module, args, y: y.clone())
    layers, counter = model.model.layers, CompileCounterWithBackend("aot_eager")
    layers[0], layers[1] = map(checkpoint_wrapper, layers)
    eager, once = backward(model, 0), hooks.counters.bytes_sent
    for layer in layers:
        layer.compile(backend=counter, fullgraph=True)
    assert_close(backward(model, 0), eager)
    assert counter.frame_count == 1
    # The blocks share the graph, but each counts its own bytes.
    first, second = ([r.bytes_sent for r in hooks.rows() if f".{i}." in r.name] for i in (0, 1))
    assert first == second and hooks.counters.bytes_sent > 1.5 * once


def test_a_block_compiles_under_qwen3s_own_plan(world, device):
    model = build(device, "qwen3", head_dim=16)
    fp8comm.register_tp(model, world, model.tp_plan, **EXACT)
    compiled(model.model.layers[0])
    assert_close(backward(model, 0), backward(build(device, "qwen3", head_dim=16), 0), 1e-5)


@pytest.mark.parametrize("layout", [Shard(1), None], ids=str)
@pytest.mark.unchecked
def test_one_dynamic_graph_serves_changing_lengths(layout, world, device):
    model, plan = models.build(device), models.sequence_plan() if layout else models.plain_plan()
    fp8comm.register_tp(model, world, plan, **EXACT, overlap={})
    counter = compiled(model)
    for tokens in (12, 16, 22):
        assert_close(step(model, world, tokens, layout), expected(tokens))
    assert counter.frame_count == 2  # The first is static.


@pytest.mark.parametrize("fmt", ["mxfp8", "nvfp4"])
@pytest.mark.unchecked
def test_inductor_sends_what_eager_does(fmt, world, device):
    model = torch.nn.Sequential(*models.build(device).mlp.children())
    plan = {
        "0": parallel.ColwiseParallel(input_layouts=Shard(1), output_layouts=Replicate()),
        "1": parallel.RowwiseParallel(
            input_layouts=Replicate(), output_layouts=Shard(1), use_local_output=False
        ),
    }
    fp8comm.register_tp(model, world, plan, activations=fmt, grads=fmt)
    eager = step(model, world, 13, Shard(1))
    compiled(model, "inductor")
    assert_close(step(model, world, 13, Shard(1)), eager)


def test_compiled_code_follows_suspension_and_removal(world, device):
    model = models.build(device).mlp
    hooks = fp8comm.register_tp(model, world, {"fc1": "colwise", "fc2": "rowwise"})
    truth, quantized = step(models.build(device).mlp, world, 6, None), step(model, world, 6, None)
    compiled(model)
    assert_close(step(model, world, 6, None), quantized)
    with hooks.suspended():
        assert_close(step(model, world, 6, None), truth)
    assert_close(step(model, world, 6, None), quantized)
    hooks.remove()
    assert_close(step(model, world, 6, None), truth)


def test_a_graph_break_inside_a_block_changes_nothing(world, device):
    model = models.build(device)
    fp8comm.register_tp(model, world, models.sequence_plan(), **EXACT)
    model.attention.k.register_forward_pre_hook(torch.compiler.disable(lambda *_: None))
    model.attention.compile(backend="aot_eager")
    assert_close(step(model, world, 12, Shard(1)), expected(12))


def test_uneven_local_tensors_are_refused_on_all_ranks(world, device, rank):
    layer = torch.nn.Linear(8, 6).to(device)
    fp8comm.register_tp(layer, world, parallel.ColwiseParallel(input_layouts=Shard(0)))
    compiled(layer)
    with pytest.raises(fp8comm.MismatchError, match=r"to be even.* has \[4, 8\] .* has \[6, 8\]"):
        layer(torch.ones(2 + rank, 8, device=device))
