"""What `fp8comm run` decides. The tests call it where torch's global hooks would."""

import gc

import pytest
import torch

import fp8comm
from fp8comm.cli.run.models import _RANKS, Models
from tests.distributed import races
from tests.distributed.parallel.fsdp import models

pytestmark = pytest.mark.ranks(2)


@pytest.fixture
def model(device, rank, monkeypatch):
    for name in _RANKS:
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("RANK", str(rank))
    return models.shard(models.seeded(models.Stack, (2, 64), torch.nn.Linear(64, 64)), device)


def test_a_world_size_without_a_rank_is_no_launcher(model, monkeypatch):
    assert not Models({}, None)._obstacle(model)
    monkeypatch.delenv("RANK")
    assert "no launcher" in Models({}, None)._obstacle(model)


def test_the_script_may_register_a_model_that_auto_left_stock(model, monkeypatch):
    races.script(monkeypatch, races.LOSES)
    run = Models({}, None)
    run._found(model)
    assert "weights stock" in str(run._outcomes[0])
    gc.collect()
    run._yield_to_the_script(model, "register")
    assert fp8comm.register(model, weights="mxfp8", grads="mxfp8").active


def test_a_trial_stops_once_its_optimizer_is_replaced(model):
    run = Models({"weights": "mxfp8", "grads": "mxfp8"}, 24)
    run._found(model)
    hooks = run._outcomes[0].hooks()
    first, second = (torch.optim.SGD(model.parameters()) for _ in range(2))
    unrelated = torch.optim.SGD([torch.zeros(1)])

    def step(*optimizers):
        for optimizer in optimizers:
            run._before_step(optimizer)
            optimizer.step()

    step(*[first, second, unrelated, unrelated] * 5)
    assert run._trial.is_running and not hooks.active
    step(second)
    assert hooks.active and "another optimizer took over" in str(run._trial)
