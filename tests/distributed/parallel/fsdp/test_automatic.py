"""`register` finds out how a model is parallelized."""

import pytest
import torch
from torch import nn
from torch.distributed._composable.replicate import replicate

import fp8comm
from tests.distributed.parallel.fsdp import models
from tests.distributed.parallel.fsdp.models import assert_same, seeded

pytestmark = pytest.mark.ranks(2)
BEST = "int8_hadamard"


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.experts = nn.Linear(models.WIDTH, 8, bias=False), models.Block()

    def forward(self, x):
        return self.experts(x) * self.gate(x).softmax(-1)[..., :1]


def composable(model, device):
    return replicate(model.to(device))


def two_by_two(model, device):
    return models.shard(model, device, replicas=2)


@pytest.mark.parametrize(
    "outer", [lambda m: m, torch.compile, nn.Sequential], ids=["bare", "compiled", "wrapped"]
)
@pytest.mark.parametrize(
    ("wrap", "sides"),
    [
        (models.shard, ["weights", "grads"]),
        (models.replicate, ["grads"]),
        (composable, ["grads"]),
        (models.replicate_units, ["replicas"]),
        pytest.param(two_by_two, ["weights", "grads", "replicas"], marks=pytest.mark.ranks(4)),
    ],
    ids=["fsdp", "ddp", "composable", "fsdp replicate", "hsdp"],
)
def test_every_link_is_quantized_as_if_named(wrap, sides, outer, device):
    found, named = (wrap(seeded(models.Language), device) for _ in range(2))
    hooks = fp8comm.register(outer(found))
    if sides == ["grads"]:
        fp8comm.register_ddp(named, grads=BEST)
    else:
        fp8comm.register_fsdp(named, **dict.fromkeys(sides, BEST))
    assert_same(models.backward(found, device), models.backward(named, device))
    assert hooks.counters.stock_bytes == 0 < hooks.counters.bytes_sent
    assert {row.side for row in hooks.rows() if str(row.format) == BEST} >= {*sides}


@pytest.mark.parametrize("wrap", [models.shard, models.replicate], ids=["fsdp", "ddp"])
def test_routers_are_spared_unless_overridden(wrap, device):
    model = wrap(seeded(models.Language, Experts), device)
    hooks = fp8comm.register(model, grad_overrides={"blocks.1.gate.*": "mxfp8"})
    grads, weights = (models.formats(hooks, side) for side in ("grads", "weights"))
    assert [grads[f"blocks.{i}.gate.weight"] for i in (0, 1)] == ["exact", "mxfp8"]
    assert grads["blocks.0.experts.fc1.weight"] == BEST
    assert weights.get("blocks.1.gate.weight", "exact") == "exact"


def test_register_fsdp_keeps_its_defaults(device):
    hooks = fp8comm.register_fsdp(models.shard(seeded(models.Language, Experts), device))
    assert models.formats(hooks, "weights")["blocks.0.gate.weight"] == "mxfp8"


@pytest.mark.parametrize("side", ["weights", "grads"])
def test_a_side_can_stay_stock(side, device):
    hooks = fp8comm.register(models.shard(seeded(models.Language, Experts), device), **{side: None})
    assert {*models.formats(hooks, side).values()} == {"stock"}


def test_ddp_warns_of_options_that_it_cannot_use(device):
    with pytest.warns(UserWarning, match="ignores weights=, weight_differences="):
        fp8comm.register(
            models.replicate(models.Block(), device), weights="mxfp4", weight_differences=True
        )


def test_a_model_that_is_not_parallel_or_is_both_is_refused(device):
    with pytest.raises(ValueError, match="neither fully_shard nor DDP"):
        fp8comm.register(models.Block())
    both = models.shard(models.Block(), device), models.replicate(models.Block(), device)
    with pytest.raises(ValueError, match="register each by itself"):
        fp8comm.register(nn.Sequential(*both))
    for model in both:
        with pytest.raises(ValueError, match="before fully_shard or DDP"):
            fp8comm.compare_formats(model, sum)
