import pytest
import torch

from fp8comm.integrations._adapter import Adapter

pytestmark = [pytest.mark.ranks(2), pytest.mark.slow]


@pytest.mark.parametrize("name", ["transformers", "accelerate", "lightning"])
@pytest.mark.parametrize("wrap", ["ddp", "fsdp"])
def test_an_adapter_prints_its_trial_once_and_measures_errors_after_it(
    name, wrap, device, rank, shared_path, monkeypatch, capsys
):
    from tests.distributed.integrations import frameworks

    monkeypatch.setattr(frameworks, "STEPS", 26)
    monkeypatch.setattr(frameworks, "SAVED", 13)
    monkeypatch.setattr(frameworks.examples, "__defaults__", (26,))
    outcome = frameworks.RUNS[name](wrap, device, shared_path, trial=24, error_feedback=True)
    printed = capsys.readouterr().out
    assert printed.count("fp8comm's trial of 24 steps") == (rank == 0)
    assert "stock with stock" not in printed
    assert 0 < outcome.hooks.counters.stock_bytes < outcome.hooks.counters.plain_bytes
    if rank == 0:
        logs = [log for log in outcome.logs if "fp8comm/bytes_saved" in log]
        assert [at for at, log in enumerate(logs) if "fp8comm/worst_grads_error" in log] == [24]


def test_a_run_that_is_too_short_says_so_and_a_bad_length_is_refused(device, rank, size, capsys):
    with pytest.raises(ValueError, match="24 to 10000 steps"):
        Adapter(None, {}, "", trial=5)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 8).to(device))
    adapter = Adapter(None, {"grads": "mxfp8"}, "", trial=True)
    adapter.attach(model, size)
    adapter.begin_trial(optimizer := torch.optim.SGD(model.parameters()))
    for _ in range(5):
        optimizer.step()
    adapter.pause()
    assert ("ended with the training, after 5 of 40" in capsys.readouterr().out) == (rank == 0)
    assert not adapter.trial.is_running and adapter.hooks._suspensions == 1
