"""`launch/train.py --tp`."""

import importlib
from pathlib import Path

import pytest
import torch

LAUNCH = Path(__file__).parents[4] / "launch"
SMALL = ["--width", "64", "--depth", "1", "--context", "13", "--steps", "4", "--batch", "2"]
EXACT = ["--dtype", "float32", "--weights", "exact", "--activations", "exact", "--grads", "exact"]


@pytest.fixture
def script(monkeypatch, size):
    monkeypatch.syspath_prepend(LAUNCH)
    monkeypatch.setenv("WORLD_SIZE", str(size))
    module = importlib.import_module("train")
    monkeypatch.setattr(module, "HELD_OUT_BATCHES", 1)
    return module


def losses_in_one_process(script, args, data_ranks):
    model, corpus = script.build(args)
    optimizer, losses = torch.optim.AdamW(model.parameters(), args.lr, (0.9, 0.95)), []
    for step in range(args.steps):
        batches = []
        for rank in range(data_ranks):
            torch.manual_seed(hash((args.seed, step, rank)))
            batches.append(corpus.sample(args.batch))
        loss = script.loss_of(model, torch.cat(batches), args)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.param_groups[0]["lr"] = args.lr * script.schedule(step, args.steps)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


@pytest.mark.ranks(2, 4)
def test_tensor_parallel_training_follows_one_process(script, device, size):
    flags = ["--tp", "2", "--overlap-config", str(LAUNCH / "overlap.yaml")]
    args = script.options.parse([*SMALL, *EXACT, *flags])
    result = script.train(args, device)
    assert result.losses == pytest.approx(losses_in_one_process(script, args, size // 2), rel=1e-5)
    assert list(result.hooks) == (["tp", "fsdp"] if size == 4 else ["tp"])
    assert all(hooks.counters.calls for hooks in result.hooks.values())


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--tp", "3"], "--tp 3 does not divide the 2 ranks"),
        (["--tp", "2", "--parallel", "ddp"], "not with DDP"),
        (["--overlap-config", str(LAUNCH / "overlap.yaml")], "needs --tp 2 or more"),
        (["--tp", "2", "--overlap-config", "missing.yaml"], "No such file"),
    ],
)
def test_flags_that_do_not_fit_are_refused(flags, cause, script, capsys):
    with pytest.raises(SystemExit):
        script.options.parse(flags)
    assert cause in capsys.readouterr().err
