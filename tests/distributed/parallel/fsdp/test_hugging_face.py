"""Unmodified Hugging Face models."""

import pydoc_data.topics

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard

import fp8comm
from tests.distributed import oracle
from tests.distributed.parallel.fsdp import models

pytestmark = pytest.mark.ranks(2)
SIZES = {"vocab_size": 99, "hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}


def sharded(model, device):
    (blocks,) = (each for each in model.modules() if isinstance(each, torch.nn.ModuleList))
    for unit in (*blocks, model):
        fully_shard(unit, mesh=models.mesh_of(device))
    for child in model.train().children():
        child.eval()  # No dropout.
    return model


def loss_and_gradients(model, tokens):
    loss = model(tokens, labels=tokens).loss
    loss.backward()
    return loss.item(), models.take_gradients(model)


@pytest.mark.parametrize(
    ("kind", "options", "matrix", "embedding"),
    [
        ("gpt2", {}, "transformer.h.0.attn.c_attn.weight", "transformer.wte.weight"),
        (
            "llama",
            {"intermediate_size": 96},
            "model.layers.1.mlp.up_proj.weight",
            "model.embed_tokens.weight",
        ),
    ],
    ids=["gpt2", "llama"],
)
def test_a_small_model_stays_close_to_stock(kind, options, matrix, embedding, rank, device):
    import transformers

    config = transformers.AutoConfig.for_model(kind, **SIZES, **options)
    model = sharded(models.seeded(transformers.AutoModelForCausalLM.from_config, config), device)
    tokens = torch.randint(99, (2, 16), generator=torch.Generator().manual_seed(rank)).to(device)
    stock_loss, stock = loss_and_gradients(model, tokens)
    hooks = fp8comm.register_fsdp(model)
    loss, gradients = loss_and_gradients(model, tokens)

    chosen = models.formats(hooks, "weights")
    assert (chosen[matrix], chosen[embedding]) == ("mxfp8", "exact")
    assert loss != stock_loss
    assert loss == pytest.approx(stock_loss, rel=0.005)
    for name, expected in stock.items():
        assert oracle.relative_error(gradients[name], expected) < 0.1, name


@pytest.fixture(scope="module")
def distilgpt2(device):
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    text = "".join(pydoc_data.topics.topics.values())[:40000]
    tokens = torch.tensor(tokenizer.encode(text, verbose=False)[:4096]).view(2, 4, 4, 128)
    # In training mode, since an evaluation would gather the root's weights exactly.
    dropouts = dict.fromkeys(("attn_pdrop", "embd_pdrop", "resid_pdrop"), 0.0)
    model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2", **dropouts)
    return sharded(model.train(), device), tokens[dist.get_rank()].to(device)


@pytest.mark.slow
def test_distilgpt2s_loss_stays_within_half_a_percent(distilgpt2, size):
    model, batches = distilgpt2

    def evaluate(**options):
        hooks = fp8comm.register_fsdp(model, **options)
        total = sum(model(batch, labels=batch).loss.detach() for batch in batches)
        hooks.remove()
        dist.all_reduce(total)
        return total.item() / len(batches) / size

    stock, default = evaluate(weights=None, grads=None), evaluate()
    everything = evaluate(weight_overrides={"*": "mxfp8"})
    print(f"stock {stock:.4f}, defaults {default:.4f}, nothing spared {everything:.4f}")
    assert 0 < abs(default / stock - 1) < 0.005 < abs(everything / stock - 1)


@pytest.mark.slow
@pytest.mark.parametrize("fmt", ["mxfp8", "fp8"])
def test_distilgpt2s_small_gradients_keep_their_relative_error(fmt, distilgpt2):
    model, (batch, *_) = distilgpt2
    parameters = dict(model.named_parameters())
    # Within each unit, make one gradient a million times smaller than its neighbours.
    shrunk = [each.mlp.c_fc for each in model.transformer.h]

    def shrink(layer, inputs):
        handles.append(layer.weight.register_hook(lambda gradient: gradient * 1e-6))

    def run():
        handles[:] = [layer.register_forward_pre_hook(shrink) for layer in shrunk]
        gradients = loss_and_gradients(model, batch)[1]
        for handle in handles:
            handle.remove()
        return gradients

    handles = []
    stock, hooks = run(), fp8comm.register_fsdp(model, weights=None, grads=fmt)
    gradients = run()
    hooks.remove()
    errors = {name: oracle.relative_error(gradients[name], stock[name]) for name in parameters}
    sizes = [gradient.square().mean().sqrt() for gradient in stock.values()]
    print(f"{fmt}: sizes {max(sizes) / min(sizes):.1e} apart, worst {max(errors.values()):.2%}")
    assert max(sizes) / min(sizes) > 1e6
    assert max(errors.values()) < 0.04
