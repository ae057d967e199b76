import copy
import weakref

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

from fp8comm import QuantizedTensor, get_format, quantize, quantize_linear_weights
from tests.unit.storage.helpers import assert_equal, assert_same_storage, reloaded, values


def mlp(fmt="nvfp4", seed=0, device="cpu"):
    torch.manual_seed(seed)
    with torch.device(device):
        model = nn.Sequential(nn.Linear(64, 48), nn.ReLU(), nn.Linear(48, 16, bias=False))
    if fmt:
        quantize_linear_weights(model, fmt)
    return model


def quantize_with_twin(model, fmt, **options):
    """Quantize `model`, and return a plain copy that holds the dequantized weights."""
    twin = copy.deepcopy(model)
    for name in quantize_linear_weights(model, fmt, **options):
        weight = twin.get_parameter(name).requires_grad_(False)
        quantize(weight.clone(), fmt).dequantize(out=weight)
    return twin


def output_and_gradient(model, device="cpu", dtype=torch.float32, rows=3):
    x = values(2, rows, 64, dtype=dtype, device=device).requires_grad_()
    y = model(x)
    return torch.cat([y, *torch.autograd.grad(y.square().sum(), x)], -1).detach()


@pytest.mark.parametrize("autocast", [False, True])
def test_forward_and_backward_use_the_dequantized_weights(autocast, device):
    model = mlp(None, device=device)
    twin = quantize_with_twin(model, "nvfp4")
    assert [p.requires_grad for p in model.parameters()] == [False, True, False]
    with torch.autocast(device.type, torch.bfloat16, enabled=autocast):
        assert_equal(output_and_gradient(model, device), output_and_gradient(twin, device))


def test_backward_keeps_no_dequantized_weight():
    model, kept = mlp(), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t) or t, lambda t: t):
        output_and_gradient(model)
    weights = [t for t in kept if t.numel() in (64 * 48, 48 * 16)]
    assert len(weights) == 2 and torch.Tensor not in map(type, weights)


def test_activation_checkpointing_gives_the_same_gradient():
    model = mlp()
    recomputed = output_and_gradient(lambda x: checkpoint(model, x, use_reentrant=False))
    assert_equal(recomputed, output_and_gradient(model))


@pytest.fixture
def lone_rank(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


def test_stock_collectives_refuse_and_ddp_works_without_its_initial_sync(lone_rank):
    model = mlp()
    with pytest.raises(RuntimeError, match=r"cannot move a quantized tensor.*init_sync=False"):
        dist.broadcast(model[0].weight, 0)
    wrapped = nn.parallel.DistributedDataParallel(model, init_sync=False)
    assert_equal(output_and_gradient(wrapped), output_and_gradient(mlp()))


def test_ddps_initial_sync_keeps_the_values_or_refuses(lone_rank):
    sync = nn.parallel.DistributedDataParallel
    sync(kept := mlp("mxfp4"))
    assert_equal(kept[0].weight.dequantize(), mlp("mxfp4")[0].weight.dequantize())
    with pytest.raises(
        RuntimeError, match=r"would change a weight in int4_hadamard.*init_sync=False"
    ):
        sync(refused := mlp("int4_hadamard"))
    for layer, fresh in zip(refused[::2], mlp("int4_hadamard")[::2], strict=True):
        assert_equal(layer.weight.dequantize(), fresh.weight.dequantize())


def test_inference_mode_gives_the_same_output(device):
    x, model = values(3, 64, dtype=torch.float32, device=device), mlp(device=device)
    expected = model(x)
    with torch.inference_mode():
        assert_equal(model(x), expected)
        assert_equal(mlp(device=device)(x), expected)


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_print_shows_the_format(device):
    model = mlp("mxfp4", device=device)
    line = "Linear(in_features=48, out_features=16, bias=False, weight=QuantizedTensor(mxfp4, "
    assert repr(model[2]) == f"{line}block=32, dtype=torch.float32))"
    assert repr(copy.deepcopy(model).bfloat16()[2]) == f"{line}block=32, dtype=torch.bfloat16))"
    model[2].weight = nn.Parameter(torch.ones(16, 48))
    assert repr(model[2]) == "Linear(in_features=48, out_features=16, bias=False)"


def test_to_converts_the_same_parameter_without_requantizing(device):
    model = mlp()
    weight, before = model[0].weight, model[0].weight.quantized_storage
    model.to(device, torch.bfloat16)
    assert model[0].weight is weight
    assert_same_storage(weight.quantized_storage, before.to(device, torch.bfloat16))
    assert output_and_gradient(model, device, torch.bfloat16).dtype == torch.bfloat16
    with pytest.raises(TypeError, match="only to float32, float16 or bfloat16"):
        model.double()


@pytest.mark.parametrize(
    ("make", "assign"),
    [
        (lambda: mlp(seed=1), False),
        (lambda: mlp(device="meta").to_empty(device="cpu"), False),
        (lambda: mlp(device="meta"), True),
    ],
    ids=["copied", "to_empty", "assigned"],
)
def test_a_saved_state_dict_restores_the_bytes(make, assign):
    source, model = mlp(), make()
    model.load_state_dict(reloaded(source.state_dict()), assign=assign)
    assert_same_storage(model[0].weight.quantized_storage, source[0].weight.quantized_storage)
    assert_equal(output_and_gradient(model), output_and_gradient(source))


def test_plain_and_quantized_models_load_each_others_state():
    model, plain = mlp(seed=1), mlp(None)
    model.load_state_dict(plain.state_dict())
    assert_same_storage(model[0].weight.quantized_storage, quantize(plain[0].weight, "nvfp4"))
    plain.load_state_dict(model.state_dict())
    assert_equal(plain[0].weight.data, model[0].weight.dequantize())


def test_copies_of_a_model_are_independent():
    model = mlp()
    copies, expected = [copy.deepcopy(model), reloaded(model, False)], output_and_gradient(model)
    model.load_state_dict(mlp(seed=1).state_dict())
    for other in copies:
        assert repr(other) == repr(model)
        assert_equal(output_and_gradient(other), expected)


def test_originals_and_deleted_models_are_freed_at_once():
    model = mlp(None)
    original = weakref.ref(model[0].weight)
    quantize_linear_weights(model, "fp8")
    payload = weakref.ref(model[0].weight.quantized_storage.data)
    assert original() is None and payload() is not None
    del model
    assert payload() is None


def test_tied_weights_stay_tied():
    def tied():
        model = nn.Sequential(nn.Embedding(8, 32), nn.Linear(32, 8), nn.Linear(8, 8))
        model[1].weight = model[0].weight
        return model

    assert quantize_linear_weights(tied(), "mxfp8") == ["2.weight"]
    model = tied()
    names = quantize_linear_weights(model, "mxfp8", select=lambda name, _: name in ("0", "1"))
    assert names == ["0.weight", "1.weight"]
    for each in (model, copy.deepcopy(model).half()):
        assert each[0].weight is each[1].weight and type(each[0].weight) is QuantizedTensor


@pytest.mark.parametrize(
    ("spoil", "error", "message"),
    [
        (nn.Module.double, TypeError, "2.weight must be float32"),
        (nn.utils.parametrizations.weight_norm, ValueError, "2.weight is not a plain parameter"),
        (lambda m: quantize_linear_weights(m, "fp8"), TypeError, "2.weight is a QuantizedTensor"),
    ],
)
def test_one_bad_weight_leaves_all_unchanged(spoil, error, message):
    model = mlp(None)
    spoil(model[2])
    with pytest.raises(error, match=message):
        quantize_linear_weights(model, "mxfp8")
    assert type(model[0].weight) is nn.Parameter


@pytest.mark.parametrize("grad", [False, True], ids=["fused", "unfused"])
def test_torchs_transformer_layer(grad):
    layer = nn.TransformerEncoderLayer(64, 4, 32, batch_first=True).eval()
    twin, x = quantize_with_twin(layer, "mxfp8"), values(2, 5, 64, dtype=torch.float32)
    with torch.set_grad_enabled(grad):
        torch.testing.assert_close(layer(x), twin(x))


def test_a_hugging_face_model_generates_and_trains_its_other_parameters():
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4}
    config = LlamaConfig(vocab_size=50, num_hidden_layers=1, tie_word_embeddings=True, **sizes)
    model = LlamaForCausalLM(config)
    twin, tokens = quantize_with_twin(model, "mxfp4"), torch.arange(3, 11)[None]
    assert repr(model).count("QuantizedTensor(mxfp4") == 7
    results = []
    for each in (model, twin):
        each(tokens, labels=tokens).loss.backward()
        text = each.eval().generate(tokens, max_new_tokens=4, do_sample=False)
        results.append((text, each.lm_head.weight.grad))
    torch.testing.assert_close(*results, rtol=0, atol=0)


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_a_compiled_model_matches_eager_and_sees_new_weights(backend, device):
    model = mlp(None, device=device)
    quantize_linear_weights(model[0], "nvfp4")
    quantize_linear_weights(model[2], get_format("mxfp8", element="e5m2"))
    compiled = torch.compile(model, backend=backend, fullgraph=True, dynamic=True)
    for rows in (3, 5):
        results = (output_and_gradient(each, device, rows=rows) for each in (compiled, model))
        torch.testing.assert_close(*results)
        model.load_state_dict(mlp(None, seed=rows).state_dict())


def test_the_compilers_cache_tells_formats_and_views_apart():
    x, formats = values(32, 32), ["mxfp8", get_format("mxfp8", element="e5m2"), "fp8", "fp8_tile"]
    t, *others = (QuantizedTensor(quantize(x, fmt)) for fmt in formats)
    tensors = [t, *others, t.float(), t.t(), t[:1], t[1:2], t.detach().requires_grad_()]
    assert len({each._stable_hash_for_caching() for each in [*tensors, t.clone()]}) == len(tensors)


def test_a_compiled_function_takes_quantized_tensors_of_changing_shape():
    def read(t):
        return t.view(-1, 32).float()[1:3] * 2

    compiled = torch.compile(read, backend="aot_eager")
    for shape in [(8, 64), (16, 128)]:
        t = QuantizedTensor(quantize(values(*shape), "mxfp4"))
        assert_equal(compiled(t), read(t))


@pytest.mark.filterwarnings("error::UserWarning")
def test_quantize_runs_inside_a_compiled_function():
    def round_trip(x):
        return quantize(x * 2, "mxfp8").dequantize() + 1

    x = values(4, 64)
    assert_equal(torch.compile(round_trip, backend="eager")(x), round_trip(x))
