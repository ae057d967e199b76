import accelerate
import pytest
import torch

from fp8comm.integrations.accelerate import register


def test_a_script_that_is_tried_in_one_process_warns_and_runs(tmp_path):
    accelerator, model = accelerate.Accelerator(cpu=True), torch.nn.Linear(8, 8)
    model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters()))
    with pytest.warns(UserWarning, match="one process, so nothing is sent"):
        hooks = register(accelerator, model, error_feedback=True)
    accelerator.backward(model(torch.ones(8)).sum())
    optimizer.step()
    accelerator.log({"loss": 1.0})
    accelerator.load_state(accelerator.save_state(tmp_path))
    assert torch.equal(model.weight.grad, torch.ones(8, 8))
    assert (hooks.counters.calls, str(hooks)) == (0, "Nothing is sent.")
