"""What the default dtype and `fmt=` leave alone."""

import copy

import pytest
import torch
from torch import nn

import fp8comm
from tests.unit.weight_sync.helpers import assert_same, normal, sync

BIAS = torch.linspace(6.8, 7.05, 256)


def mixture(dtype):
    torch.manual_seed(0)
    model = nn.ModuleDict({"embed_tokens": nn.Embedding(40, 64), "mlp": nn.Module()})
    model.mlp.gate, model.mlp.experts = nn.Linear(64, 256, bias=False), nn.Linear(64, 64)
    model.to(dtype)
    model.mlp.gate.register_buffer("e_score_correction_bias", BIAS.clone())
    model.mlp.register_buffer("expert_bias", BIAS.clone())
    return model


def received(model, *arguments, **options):
    sync(fp8comm.WeightSender(model, *arguments, **options), receiver := fp8comm.WeightReceiver())
    return dict(receiver.changed())


def quantized_names(state):
    return {name for name, x in state.items() if isinstance(x, fp8comm.QuantizedTensor)}


as_module_or_dict = pytest.mark.parametrize(
    "given", [lambda model: model, nn.Module.state_dict], ids=["module", "dict"]
)


@as_module_or_dict
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_a_routers_bias_keeps_its_bits(dtype, given):
    assert_same(received(given(mixture(dtype))), mixture(torch.bfloat16).state_dict())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("fmt", ["exact", "mxfp8"])
def test_a_16_bit_model_keeps_whatever_it_has_in_float32(dtype, fmt):
    kept = {"A_log": normal(8, 16, dtype=torch.float32), "D": BIAS}
    found = received(kept | {"w": normal(64, 64, dtype=dtype)}, fmt=fmt)
    assert found.pop("w").dtype == dtype
    assert_same(found, kept)


@pytest.mark.parametrize("rest", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("fmt", ["exact", "mxfp8"])
def test_the_block_scales_of_fp8_weights_keep_their_bits(rest, fmt):
    kept = {"weight": normal(8, 8).to(torch.float8_e4m3fn), "weight_scale_inv": BIAS.view(4, 64)}
    found = received(kept | {"head": normal(64, 64, dtype=rest)}, fmt=fmt)
    assert found.pop("head").dtype == torch.bfloat16
    assert_same(found, kept)


def test_a_float32_model_is_cast_but_for_its_buffers_though_a_small_part_is_narrow():
    model = nn.Sequential(nn.Linear(64, 64), nn.Linear(8, 8, dtype=torch.bfloat16))
    wanted = copy.deepcopy(model).bfloat16().state_dict() | {"table": BIAS.view(16, 16)}
    model.register_buffer("table", wanted["table"])
    assert_same(received(model), wanted)


def test_a_named_dtype_is_obeyed():
    model = mixture(torch.bfloat16)
    assert_same(received(model, torch.bfloat16), model.bfloat16().state_dict())


def test_each_engine_gets_a_float32_bias_in_its_own_dtype(device):
    model = mixture(torch.bfloat16).to(device)
    engines = mixture(torch.bfloat16).to(device), mixture(torch.bfloat16).to(device, torch.bfloat16)
    sender, receivers = fp8comm.WeightSender(model), list(map(fp8comm.WeightReceiver, engines))
    for _ in range(3):
        model.mlp.expert_bias[::3] += 0.01
        sync(sender, *receivers)
        assert_same(engines[0].state_dict(), model.state_dict())
        assert_same(engines[1].state_dict(), copy.deepcopy(model).bfloat16().state_dict())


@as_module_or_dict
@pytest.mark.parametrize("dtype", ["auto", torch.bfloat16])
def test_a_format_spares_routers_and_embeddings_unless_an_override_names_them(dtype, given):
    model = mixture(torch.float32)
    model.head = nn.Linear(64, 40, bias=False)
    model.head.weight = model.embed_tokens.weight
    assert quantized_names(received(given(model), dtype, "mxfp8")) == {"mlp.experts.weight"}
    found = received(given(model), dtype, "mxfp8", weight_overrides={"*.gate.weight": "fp8"})
    assert quantized_names(found) == {"mlp.experts.weight", "mlp.gate.weight"}


def test_a_module_shows_its_embeddings_by_type_and_an_mlps_gate_is_no_router():
    model = nn.ModuleDict({"table": nn.Embedding(40, 64), "gate": nn.Linear(64, 64)})
    assert quantized_names(received(model, fmt="mxfp8")) == {"gate.weight"}
