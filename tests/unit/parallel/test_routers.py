import pytest
import torch
import transformers
from torch import nn

from fp8comm.parallel.routers import routers

SIZES = {"vocab_size": 50, "hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
LAYER = "model.layers.0"


def block(**parts):
    made = nn.Module()
    for name, part in parts.items():
        setattr(made, name, part or nn.Linear(8, 8, bias=False))
    return made


@pytest.mark.parametrize(
    ("kind", "expected"),
    [
        ("llama", []),
        ("mixtral", ["mlp.gate.weight"]),
        ("qwen2_moe", ["mlp.gate.weight", "mlp.shared_expert_gate.weight"]),
        ("gpt_oss", ["mlp.router.bias", "mlp.router.weight"]),
    ],
)
def test_the_routers_of_hugging_faces_models_are_found(kind, expected):
    config = transformers.AutoConfig.for_model(kind, **SIZES, num_key_value_heads=2)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    assert sorted(routers(model)) == [f"{LAYER}.{name}" for name in expected]


def test_a_gate_is_a_router_only_beside_experts():
    model = block(mlp=block(gate=None, up=None), moe=block(gate=None, experts=block(gate=None)))
    assert routers(model) == {"moe.gate.weight"}


def test_a_layer_that_is_called_a_router_keeps_its_experts_quantized():
    model = block(router=block(gate=None, experts=None))
    assert routers(model) == {"router.gate.weight"}
