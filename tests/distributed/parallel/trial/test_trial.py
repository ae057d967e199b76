"""The trial's switching. Where times matter, they come from a clock that the test moves."""

import contextlib
import types

import pytest
import torch
import torch.distributed as dist
from torch.distributed.algorithms import Join

import fp8comm
from fp8comm import _streams
from tests.distributed import races
from tests.distributed.parallel.fsdp import models
from tests.distributed.parallel.fsdp.models import assert_same

pytestmark = pytest.mark.ranks(2)
STEPS = 24
QUANTIZED = [step // 4 % 2 == 0 for step in range(STEPS)]
wraps = pytest.mark.parametrize("wrap", ["ddp", "fsdp"])


class Layer(torch.nn.Linear):
    def forward(self, x):  # Dynamo starts no graph in torch's own modules.
        return super().forward(x).tanh()


class Job:
    def __init__(self, wrap, device, kind=torch.optim.SGD, **options):
        torch.manual_seed(0)
        model = models.Stack((2, 64), Layer(64, 64))
        self.model, self.hooks = models.hooked(wrap, model, device, **options)
        self.optimizer, self.device = kind(self.model.parameters(), 0.01), device
        self.quantized = []

    def backward(self, step=0):
        calls = self.hooks.counters.calls
        models.loss_of(self.model, self.device, step).backward()
        self.quantized.append(self.hooks.counters.calls > calls)

    def train(self, steps):
        for step in range(steps):
            self.backward(step)
            self.optimizer.step()
            self.optimizer.zero_grad()


@pytest.fixture
def clock(monkeypatch):
    clock = types.SimpleNamespace(now=0.0)

    class Moment:
        def __init__(self, device):
            self.now = clock.now

        def seconds_since(self, earlier):
            return self.now - earlier.now

    monkeypatch.setattr(_streams, "Moment", Moment)
    return clock


@wraps
def test_it_trains_as_if_those_steps_were_suspended_and_keeps_the_state(wrap, device):
    options = {"grads": "nvfp4", "error_feedback": True}
    options |= {"weights": "nvfp4", "weight_differences": True} if wrap == "fsdp" else {}
    tried, by_hand = Job(wrap, device, **options), Job(wrap, device, **options)
    trial = tried.hooks.trial(tried.optimizer, steps=STEPS)
    tried.train(STEPS + 1)
    for step, is_quantized in enumerate([*QUANTIZED, True]):
        with contextlib.nullcontext() if is_quantized else by_hand.hooks.suspended():
            by_hand.backward(step)
        by_hand.optimizer.step()
        by_hand.optimizer.zero_grad()

    assert tried.quantized == [*QUANTIZED, True] and tried.hooks.active
    for found, expected in zip(tried.model.parameters(), by_hand.model.parameters(), strict=True):
        assert_same(models.whole(found), models.whole(expected))
    (found,), (expected,) = (job.hooks.state_dict().values() for job in (tried, by_hand))
    assert_same(found["residuals"], expected["residuals"])
    results = [None, None]
    dist.all_gather_object(results, (trial.speedup, trial.interval, trial.peak_memory))
    assert results[0] == results[1] and trial.interval[0] < trial.speedup < trial.interval[1]
    assert sorted(trial.peak_memory) == ["quantized", "stock"]


def test_the_slowest_rank_counts_and_first_steps_and_evaluations_do_not(clock, rank, device):
    job = Job("ddp", device)
    trial = job.hooks.trial(job.optimizer, steps=STEPS + 1)
    for step in range(-1, STEPS):
        assert trial.speedup is None
        clock.now += (0.2 if rank else 0.1) if job.hooks.active else (0.3 if rank else 0.5)
        clock.now += 9 * (step % 4 == 0) + 70 * (step % 5 == 0)
        job.train(1)
    assert trial.speedup == pytest.approx(2.5) and trial.interval == pytest.approx((2.5, 2.5))
    assert "500.0 ms" in str(trial) and "Faster: fp8comm takes 60% off" in str(trial)
    for caveat in ("NCCL's buffers", "Not counted: symmetric memory"):
        trial._device = torch.device("cpu")
        assert caveat not in str(trial)
        trial._device = torch.device("cuda")
        assert caveat in str(trial)


@wraps
@pytest.mark.parametrize("eager_steps", [0, 3])
def test_steps_that_bypass_the_hooks_as_a_graphs_replays_do_get_no_verdict(
    wrap, eager_steps, device
):
    job = Job(wrap, device)
    job.train(1)
    trial = job.hooks.trial(job.optimizer, STEPS)
    job.train(eager_steps)
    for _ in range(STEPS - eager_steps):
        job.optimizer.step()
    assert not trial.is_running and job.hooks.active and trial.speedup is None
    assert "no verdict" in str(trial) and "Speed-up" not in str(trial)


@wraps
@pytest.mark.parametrize(
    ("times", "words"),
    [(races.WINS, "but they were hidden"), (races.LOSES, "compared stock with stock")],
    ids=["quantized", "stock"],
)
def test_no_difference_is_explained_by_what_auto_measured(
    wrap, times, words, clock, device, monkeypatch
):
    races.script(monkeypatch, times)
    job = Job(wrap, device)
    job.hooks.remove()
    trial = fp8comm.register(job.model).trial(job.optimizer, STEPS)
    for _ in range(STEPS):
        clock.now += 5
        job.train(1)
    assert trial.speedup == 1 and "No difference" in str(trial) and words in str(trial)


def test_a_job_that_ends_early_has_its_hooks_back_and_what_is_known(clock, device):
    job = Job("ddp", device)
    trial = job.hooks.trial(job.optimizer)
    for step in range(21):
        clock.now += 1 if job.hooks.active else 2
        job.train(1)
        assert ("too few for a verdict" in str(trial)) == (step < 19)
    assert not job.hooks.active
    trial.stop()
    assert job.hooks.active and trial.speedup is None
    assert "stopped, after 21 of 40 steps. On this rank alone" in str(trial)
    assert "Faster: fp8comm takes 50% off" in str(trial)
    job.train(8)
    assert all(job.quantized[21:])

    again = job.hooks.trial(job.optimizer)
    job.hooks.remove()
    assert not again.is_running


def test_a_bad_call_raises_on_all_ranks_and_starts_nothing(rank, device):
    job = Job("ddp", device)
    with pytest.raises(fp8comm.MismatchError, match="24 to 10000 steps, but got 5"):
        job.hooks.trial(job.optimizer, steps=5 if rank else 40)
    with pytest.raises(fp8comm.MismatchError, match="steps"):
        job.hooks.trial(job.optimizer, steps=40 + rank)
    with pytest.raises(fp8comm.MismatchError, match="but got DistributedDataParallel"):
        job.hooks.trial(job.model)
    with job.hooks.suspended(), pytest.raises(fp8comm.MismatchError, match="suspended"):
        job.hooks.trial(job.optimizer)
    trial = job.hooks.trial(job.optimizer)
    with pytest.raises(fp8comm.MismatchError, match="in a trial already"):
        job.hooks.trial(job.optimizer)
    trial.stop()


def test_it_stops_before_ranks_with_uneven_inputs_would_switch(rank, device):
    job = Job("ddp", device)
    trial = job.hooks.trial(job.optimizer)
    with Join([job.model]):
        job.train(3 + 3 * rank)
    assert all(job.quantized) and "under `Join`" in str(trial)


@pytest.mark.slow
@wraps
@pytest.mark.parametrize("fused", [False, True])
def test_a_step_may_have_several_batches_or_be_skipped_by_a_scaler(wrap, fused, rank, device):
    job = Job(wrap, device, lambda *args: torch.optim.AdamW(*args, fused=fused))
    scaler, trial = torch.amp.GradScaler(device.type), job.hooks.trial(job.optimizer, STEPS)
    active = []
    while trial.is_running:
        overflows = len(active) in (3, 9) and rank == 1
        active.append(job.hooks.active)
        for batch in range(2):
            if wrap == "fsdp":
                job.model.set_requires_gradient_sync(batch == 1)
            with job.model.no_sync() if wrap == "ddp" and not batch else contextlib.nullcontext():
                loss = models.loss_of(job.model, device, batch)
                scaler.scale(loss * (torch.inf if overflows else 1)).backward()
        scaler.step(job.optimizer)
        scaler.update()
        job.optimizer.zero_grad()
    if not fused:  # A fused optimizer is called, and skips the update by itself.
        del active[9], active[3]
    assert active == QUANTIZED and scaler.get_scale() == 2**14
    assert all(models.whole(each).isfinite().all() for each in job.model.parameters())


@pytest.mark.slow
def test_a_gather_that_was_prefetched_before_a_switch_is_not_used_after_it(device):
    model, hooks = models.hooked("fsdp", models.seeded(models.Probe, w=(8, 64)), device)
    optimizer, true = torch.optim.SGD(model.parameters(), 0.0), models.whole(model.w)
    hooks.trial(optimizer, STEPS)
    for is_quantized in QUANTIZED:
        model({"w": torch.ones(8, 64, device=device)}).backward()
        assert model.seen["w"].cpu().equal(true) != is_quantized
        model.unshard(async_op=True)
        optimizer.step()


@pytest.mark.slow
def test_an_optimizer_that_calls_its_parents_step_counts_once(device):
    class Clipping(torch.optim.SGD):
        def step(self):
            super().step()

    torch.optim.SGD([torch.zeros(1)])  # From now on the parent's `step` calls the hooks too.
    job = Job("ddp", device, Clipping)
    job.hooks.trial(job.optimizer, STEPS)
    job.train(STEPS)
    assert job.quantized == QUANTIZED


@pytest.mark.slow
@pytest.mark.unchecked
@wraps
def test_a_compiled_model_and_optimizer_are_not_compiled_again(wrap, device):
    torch.compiler.reset()
    job, graphs = Job(wrap, device, torch.optim.AdamW), []

    def backend(graph, _):
        graphs.append(graph)
        return graph

    job.model.compile(backend=backend)
    job.optimizer.step = torch.compile(job.optimizer.step, backend=backend)
    trial = job.hooks.trial(job.optimizer, STEPS)
    job.train(2)
    compiled = len(graphs)
    job.train(STEPS - 2)
    assert len(graphs) == compiled > 1 and job.quantized == QUANTIZED and trial.speedup
