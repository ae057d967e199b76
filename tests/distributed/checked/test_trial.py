import pytest
import torch

import fp8comm
from tests.cuda import checker
from tests.distributed.parallel.fsdp import models

pytestmark = pytest.mark.ranks(2)


@pytest.fixture
def job(device):
    model = models.seeded(models.Stack, (2, 64), torch.nn.Linear(64, 64))
    model, hooks = models.hooked("fsdp", model, device)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)

    def step():
        model(torch.ones(2, 64)).sum().backward()
        optimizer.step()

    step()
    return hooks, optimizer, step


def test_the_host_waits_only_after_a_trials_last_step(job):
    hooks, optimizer, step = job
    trial = hooks.trial(optimizer, steps=24)
    with checker.host_syncs() as within:
        for _ in range(23):
            step()
    with checker.host_syncs() as at_the_end:
        step()
    assert not within and at_the_end and trial.speedup


def test_a_trial_stops_where_a_graph_captures_the_step(job, rank, capsys):
    hooks, optimizer, _ = job
    trial = fp8comm.Trial([hooks], optimizer, 40, prints=True)
    with checker.capture():
        optimizer.step()
    assert not trial.is_running and "CUDA graph" in str(trial)
    assert ("CUDA graph" in capsys.readouterr().out) == (rank == 0)
