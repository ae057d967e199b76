import gc
import importlib
import shutil

import pytest
import torch
import torch.distributed as dist

import fp8comm
from fp8comm.integrations._adapter import Adapter
from tests.distributed import oracle
from tests.distributed.parallel.fsdp import models
from tests.distributed.parallel.fsdp.models import assert_same

pytestmark = pytest.mark.ranks(2)
OPTIONS = {"grads": "int4_hadamard", "error_feedback": True, "measure_every": 4}
names = pytest.mark.parametrize("name", ["transformers", "accelerate", "lightning"])
wraps = pytest.mark.parametrize("wrap", ["ddp", "fsdp"])


@pytest.fixture
def run(name, wrap, device, shared_path):
    # Other world sizes should not pay for importing the frameworks.
    import tests.distributed.integrations.frameworks as frameworks

    def run(folder, **options):
        differences = {"weights": "int4_hadamard", "weight_differences": True}
        options = OPTIONS | (differences if wrap == "fsdp" else {}) | options
        outcome = frameworks.RUNS[name](wrap, device, shared_path / folder, **options)
        dist.barrier()
        return outcome

    return run


def on_rank_0(action):
    if dist.get_rank() == 0:
        action()
    dist.barrier()


@names
@wraps
def test_a_resumed_run_ends_on_the_same_bits_only_with_the_state(run):
    whole = run("whole")
    assert sorted(each.name for each in whole.state.iterdir()) == [
        "rank_0_of_2.pt",
        "rank_1_of_2.pt",
    ]
    assert_same(run("resumed", resume=whole.checkpoint).weights, whole.weights)

    on_rank_0(lambda: shutil.rmtree(whole.state))
    with pytest.warns(UserWarning, match="the checkpoint has no state"):
        without = run("without", resume=whole.checkpoint)
    assert not all(map(torch.equal, without.weights.values(), whole.weights.values()))


@names
@wraps
def test_bytes_are_logged_at_each_step_and_errors_now_and_then(run, wrap, rank):
    outcome = run("whole")
    sent = outcome.hooks.counters
    assert sent.bytes_sent < 0.5 * sent.plain_bytes
    if rank == 0:
        logs = [each for each in outcome.logs if "fp8comm/bytes_saved" in each]
        assert logs[-1]["fp8comm/bytes_saved"] == sent.plain_bytes - sent.bytes_sent
        errors = [each.get("fp8comm/worst_grads_error") for each in logs]
        assert [each is not None for each in errors] == [True, False, False, False, True, False]
        assert 0.08 < errors[4] < 0.16
        # The first gather of weight differences is exact, so the second is measured.
        weights = [step for step, log in enumerate(logs) if log.get("fp8comm/worst_weights_error")]
        assert weights == ([1, 4] if wrap == "fsdp" else [])
        assert "fp8comm/worst_weights_error" not in logs[0]


@pytest.mark.parametrize(("name", "wrap"), [("accelerate", "fsdp")])
@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (
            lambda state: [p.rename(str(p).replace("of_2", "of_4")) for p in [*state.iterdir()]],
            "ranks 0.* another world size",
        ),
        (lambda state: (state / "rank_1_of_2.pt").write_bytes(b"cut"), "rank 1.* cannot be loaded"),
    ],
    ids=["another world size", "one damaged file"],
)
def test_a_state_that_does_not_fit_is_a_warning_on_all_ranks(damage, cause, run):
    whole = run("whole")
    on_rank_0(lambda: damage(whole.state))
    with pytest.warns(UserWarning, match=cause):
        resumed = run("resumed", resume=whole.checkpoint)
    torch.testing.assert_close(resumed.weights, whole.weights, rtol=0, atol=0.005)


@pytest.mark.parametrize("name", ["transformers", "lightning"])
@wraps
def test_training_a_second_time_is_quantized_too(run):
    once, twice = run("once"), run("twice", twice=True)
    assert twice.hooks.counters.bytes_sent == once.hooks.counters.bytes_sent > 0
    assert not all(map(torch.equal, once.weights.values(), twice.weights.values()))
    gc.collect()  # Ranks would resume at different times if that depended on the callback's life.
    assert not twice.hooks.active


@pytest.mark.parametrize("name", ["lightning"])
@wraps
def test_a_new_trainer_takes_over_a_trained_model(run):
    from tests.distributed.integrations.frameworks import Module

    module = Module()
    first, second = (run(folder, module=module).hooks.counters for folder in ("first", "second"))
    assert first.bytes_sent == second.bytes_sent > 0


@pytest.mark.parametrize("name", ["lightning"])
@wraps
def test_lightning_removes_the_state_with_its_checkpoint(run, shared_path):
    run("whole", keep=1)
    left = [each.name for each in (shared_path / "whole").rglob("step=*")]
    assert {each.partition(".")[0] for each in left} == {"step=6"}


@pytest.mark.parametrize("name", ["transformers", "lightning"])
def test_a_bad_option_is_refused_before_training(name):
    callback = importlib.import_module(f"fp8comm.integrations.{name}").QuantizedCommCallback
    with pytest.raises(TypeError, match="gradients"):
        callback(gradients="mxfp8")
    with pytest.raises(ValueError, match="measure_every"):
        callback(measure_every=0)


def test_error_feedback_follows_the_frameworks_loss_scale(rank, size, device):
    options = {"grads": "mxfp4", "error_feedback": True}
    scaled, plain = (models.replicate(models.Probe(w=(8, 64)), device) for _ in range(2))
    scaler = torch.amp.GradScaler(device.type)
    scaler.scale(torch.ones((), device=device))
    Adapter(None, options, "").attach(scaled, size, scaler)
    fp8comm.register(plain, **options)
    for step, scale in enumerate((1024.0, 4.0, 64.0)):
        scaler.update(scale)
        gradient = oracle.values(rank, (8, 64), torch.float32, step)
        found = models.probe(scaled, {"w": gradient * scale}, device)["w"] / scale
        assert_same(found, models.probe(plain, {"w": gradient}, device)["w"])
