"""`register` finds out how a model is parallelized."""

import pytest
import torch
from torch import nn
from torch.distributed._composable.replicate import replicate

import fp8comm
from tests.distributed import oracle
from tests.distributed.parallel.fsdp import models
from tests.distributed.parallel.fsdp.models import assert_same, seeded

pytestmark = pytest.mark.ranks(2)
BEST = "int8_cubic"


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


@pytest.mark.parametrize(
    ("wrap", "register"),
    [(models.shard, fp8comm.register_fsdp), (models.replicate, fp8comm.register_ddp)],
    ids=["fsdp", "ddp"],
)
def test_the_other_registrations_take_mxfp8_and_spare_routers_too(wrap, register, device):
    rows = register(wrap(seeded(models.Language, Experts), device)).rows()
    for name, expected in (("gate", "exact"), ("experts.fc1", "mxfp8")):
        assert {str(row.format) for row in rows if row.name == f"blocks.0.{name}.weight"} == {
            expected
        }


@pytest.mark.parametrize("wrap", [models.shard, models.replicate], ids=["fsdp", "ddp"])
def test_by_default_adam_moves_no_weight_whose_gradient_is_zero(wrap, rank, device):
    layer = seeded(nn.Linear, 128, 16)
    before, model = layer.weight.detach().clone(), wrap(layer, device)
    hooks, optimizer = fp8comm.register(model), torch.optim.Adam(model.parameters())
    is_live = torch.arange(128) % 4 > 0
    for step in range(3):
        x = oracle.values(rank + 2 * step, (8, 128), torch.float32) * is_live
        model(x.to(device)).square().mean().backward()
        optimizer.step()
    after = layer.weight.full_tensor() if wrap is models.shard else layer.weight
    assert torch.equal(after.cpu() != before, is_live.expand(16, 128))
    assert hooks.counters.bytes_sent < hooks.counters.plain_bytes / 2


@pytest.mark.parametrize("wrap", [models.shard, models.replicate], ids=["fsdp", "ddp"])
def test_by_default_a_large_input_leaves_its_neighbours_gradients(wrap, rank, device):
    found, true = (wrap(seeded(nn.Linear, 64, 16, False), device) for _ in range(2))
    fp8comm.register(found)
    generator = torch.Generator().manual_seed(rank)
    x, weights = (torch.randn(32, size, generator=generator).to(device) for size in (64, 16))
    x[:, 0] *= 1000
    grads = []
    for model in (found, true):
        (model(x) * weights).sum().backward()
        (grad,) = (parameter.grad for parameter in model.parameters())
        grads.append((grad.full_tensor() if wrap is models.shard else grad)[:, 1:].cpu())
    assert 0 < oracle.relative_error(*grads) < 0.1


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
