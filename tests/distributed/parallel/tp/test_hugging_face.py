"""The plans that come with Hugging Face models."""

import pytest
import torch
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel
from transformers.distributed.tensor_parallel import ALL_PARALLEL_STYLES

import fp8comm
from tests.distributed.parallel.tp import models
from tests.distributed.parallel.tp.hugging_face import backward, build

pytestmark = pytest.mark.ranks(2)
EXACT = {"activations": "exact", "grads": "exact"}
LATENT = {"num_key_value_heads": 4, "q_lora_rank": 24, "kv_lora_rank": 20, "qk_rope_head_dim": 8}


@pytest.mark.filterwarnings("ignore:Parallelize plan key 'q_proj'")
@pytest.mark.parametrize(
    ("kind", "config", "style"),
    [
        ("qwen3", {"head_dim": 16, "tie_word_embeddings": True}, "replicated_with_grad_allreduce"),
        ("gemma3_text", {"head_dim": 16}, "embedding_rowwise"),
        ("phi3", {"pad_token_id": 0}, "rowwise_split_input"),
        ("minicpm3", LATENT, "mla_kv_a_proj"),
        ("granite_swa", {}, "local_params"),
    ],
)
def test_a_models_own_plan_trains_as_one_process(kind, config, style, world, device):
    model, alone = build(device, kind, **config), build(device, kind, **config)
    for each in (model, alone):
        for name, parameter in each.named_parameters():
            if name.endswith("sinks"):  # They start equal for all heads.
                parameter.detach().copy_(torch.arange(4))
    assert style in model.tp_plan.values()
    fp8comm.register_tp(model, world, model.tp_plan, **EXACT)
    optimizers = [torch.optim.SGD(m.parameters(), 0.1, foreach=False) for m in (model, alone)]
    for index in range(2):
        models.assert_close(backward(model, index), backward(alone, index), 2e-5)
        for optimizer in optimizers:
            optimizer.step()


def test_a_frozen_norm_stays_frozen(world, device):
    model = build(device, "qwen3")
    attention = model.model.layers[0].self_attn
    attention.q_norm.requires_grad_(False)
    fp8comm.register_tp(model, world, model.tp_plan)
    assert not attention.q_norm.weight.requires_grad and attention.k_norm.weight.requires_grad


@pytest.mark.parametrize("embedding", [{}, {"model.embed_tokens": "embedding_colwise"}], ids=str)
def test_a_plan_that_would_untie_a_trainable_weight_changes_nothing(embedding, world, device):
    model = build(device, tie_word_embeddings=True)
    plan, weight = embedding | {"lm_head": "colwise_gather_output"}, model.lm_head.weight
    with pytest.raises(fp8comm.MismatchError, match=r"untie lm_head\.weight from model\.embed_"):
        fp8comm.register_tp(model, world, plan)
    assert model.lm_head.weight is model.model.embed_tokens.weight is weight
    weight.requires_grad_(False)
    fp8comm.register_tp(model, world, plan)
    assert model.lm_head.weight.full_tensor().equal(weight)


def test_torchs_styles_keep_a_tied_weight_tied(world, device):
    model, alone = (build(device, tie_word_embeddings=True) for _ in range(2))
    plan = {
        "model.embed_tokens": RowwiseParallel(input_layouts=Replicate()),
        "lm_head": ColwiseParallel(output_layouts=Replicate()),
    }
    fp8comm.register_tp(model, world, plan, **EXACT)
    assert model.lm_head.weight is model.model.embed_tokens.weight
    models.assert_close(backward(model, 0), backward(alone, 0), 2e-5)


@pytest.mark.parametrize("name", list(ALL_PARALLEL_STYLES))
def test_no_name_of_hugging_face_is_taken_for_a_misspelling(name, world, device):
    model = models.build(device)
    model.config = type("Config", (), {"qk_rope_head_dim": 8})
    try:
        hooks = fp8comm.register_tp(model, world, {"mlp.fc1": "colwise", "mlp.fc2": name})
    except fp8comm.MismatchError as error:
        assert f"style {name!r} " in str(error) and "does not support" in str(error)
        assert any(word in name for word in ("moe", "ep_", "gemm", "packed", "unit", "all_reduce"))
    else:
        assert "mlp.fc1" in hooks.layers
