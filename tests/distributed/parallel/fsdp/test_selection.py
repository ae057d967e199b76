import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.fsdp import MixedPrecisionPolicy

import fp8comm
from tests.distributed import oracle
from tests.distributed.parallel.fsdp import models
from tests.distributed.parallel.fsdp.models import Language

pytestmark = pytest.mark.ranks(2)
MATRICES = {f"blocks.{block}.fc{layer}.weight" for block in (0, 1) for layer in (1, 2)}


def using(hooks, side, fmt):
    return {name for name, found in models.formats(hooks, side).items() if found == fmt}


@pytest.mark.parametrize("tied", [False, True])
def test_vectors_and_embeddings_are_gathered_exactly(tied, device):
    _, hooks = models.hooked("fsdp", Language(tied=tied), device)
    head = set() if tied else {"head.weight"}
    assert using(hooks, "weights", "mxfp8") == MATRICES | head
    assert using(hooks, "grads", "mxfp8") == MATRICES | head | {"embedding.weight"}
    assert not using(hooks, "weights", "stock") | using(hooks, "grads", "stock")


@pytest.mark.parametrize("wrap", ["fsdp", "ddp"])
def test_what_would_not_shrink_goes_exactly(wrap, device):
    model = models.Probe(narrow=(64, 2), wide=(64, 256), token=(1, 1, 512)).bfloat16()
    _, hooks = models.hooked(wrap, model, device, grads="fp8_row")
    assert models.formats(hooks, "grads") == {
        "narrow": "exact",
        "wide": "fp8_row",
        "token": "exact",
    }


@pytest.mark.parametrize("wrap", ["fsdp", "ddp"])
def test_the_first_matching_pattern_wins(wrap, device):
    overrides = {"blocks.0.fc1.weight": "exact", "blocks.*.fc?.weight": "nvfp4"}
    _, hooks = models.hooked(wrap, Language(), device, grad_overrides=overrides)
    assert using(hooks, "grads", "nvfp4") == MATRICES - {"blocks.0.fc1.weight"}
    assert using(hooks, "grads", "mxfp8") == {"embedding.weight", "head.weight"}


def test_an_override_beats_the_defaults_and_matches_any_name_of_a_tied_weight(device):
    overrides = {"head.weight": "fp8_row", "*.norm.weight": "int8_block"}
    _, hooks = models.hooked("fsdp", Language(tied=True), device, weight_overrides=overrides)
    assert using(hooks, "weights", "fp8_row") == {"embedding.weight"}
    assert using(hooks, "weights", "int8_block") == {"blocks.0.norm.weight", "blocks.1.norm.weight"}


def test_a_function_chooses_by_name_and_parameter(device):
    def choose(name, parameter):
        return "mxfp4" if parameter.shape == (96, 128) and "blocks.1" in name else None

    _, hooks = models.hooked("fsdp", Language(), device, weight_overrides=choose)
    assert using(hooks, "weights", "mxfp4") == {"blocks.1.fc1.weight"}
    assert using(hooks, "weights", "mxfp8") == MATRICES - {"blocks.1.fc1.weight"} | {"head.weight"}


def test_names_are_those_of_checkpoints(device):
    model = models.shard(Language(lambda: checkpoint_wrapper(models.Block())), device)
    hooks = fp8comm.register_fsdp(torch.compile(model, backend="eager"))
    assert models.formats(hooks, "weights").keys() == Language().state_dict().keys()


def test_several_formats_travel_in_one_exchange(size, device):
    chosen = {"a": "nvfp4", "b": "exact", "c": "fp8_tile", "d": "mxfp8"}
    model = models.seeded(models.Probe, **dict.fromkeys(chosen, (10, 70)))
    weights = {name: p.detach().bfloat16() for name, p in model.named_parameters()}
    policy = {"mp_policy": MixedPrecisionPolicy(torch.bfloat16)}
    _, hooks = models.hooked("fsdp", model, device, policy, weight_overrides=chosen)
    model({})
    assert hooks.counters.calls == 1
    for name, fmt in chosen.items():
        oracle.assert_same(model.seen[name], oracle.gathered(weights[name].chunk(size), fmt))


@pytest.mark.parametrize("stock", ["weights", "grads"])
def test_none_leaves_a_side_stock(stock, device):
    model, hooks = models.hooked("fsdp", models.Probe(a=(8, 64)), device, **{stock: None})
    models.probe(model, {"a": torch.ones(8, 64)}, device)
    assert hooks.counters.calls == 1
    assert models.formats(hooks, stock) == {"a": "stock"}


def test_spared_vectors_follow_the_policy_for_nan(device):
    fmt = fp8comm.get_format("mxfp8", nonfinite="zero")
    model, _ = models.hooked("fsdp", nn.Sequential(models.Probe(a=(8,))), device, grads=fmt)
    model({"a": torch.full((8,), torch.nan, device=device)}).backward()
    oracle.assert_same(models.take_gradients(model)["0.a"], torch.zeros(8))
