"""Error feedback, stochastic rounding, and carrying them through checkpoints."""

import copy

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

import fp8comm
from tests.distributed import oracle
from tests.distributed.parallel.fsdp import models
from tests.distributed.parallel.fsdp.models import Language

pytestmark = pytest.mark.ranks(2)
WRAPS = pytest.mark.parametrize("wrap", ["fsdp", "ddp"])
SHAPES = {"first": (11, 70), "vector": (5,), "second": (16, 64), "third": (9, 3, 16)}
STEPS = 24


def gradients_of(rank, names=SHAPES):
    return {name: oracle.values(rank, SHAPES[name], torch.float32, len(name)) for name in names}


def truth(name, size):
    return sum(gradients_of(rank)[name] for rank in range(size)) / size


@WRAPS
@pytest.mark.ranks(2, 4)
@pytest.mark.parametrize(
    ("recipe", "low", "high"), [("plain", 0.04, 1), ("feedback", 0, 0.012), ("dice", 0, 0.04)]
)
@pytest.mark.unchecked
def test_the_error_of_a_repeated_gradient_averages_out(wrap, recipe, low, high, rank, size, device):
    model, _ = models.hooked(
        wrap,
        models.Probe(**SHAPES),
        device,
        grads="nvfp4",
        error_feedback=recipe == "feedback",
        rounding=fp8comm.StochasticRounding(1) if recipe == "dice" else None,
        ranks_per_node=2,
    )
    steps = [models.probe(model, gradients_of(rank), device) for _ in range(STEPS)]
    for name in ("first", "second", "third"):
        mean = sum(step[name] for step in steps) / STEPS
        assert low < oracle.relative_error(mean, truth(name, size)) < high


@pytest.mark.ranks(2, 4)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_residual_follows_its_parameter_when_others_go_unused(dtype, rank, device):
    def run(schedule):
        feedback = fp8comm.ErrorFeedback(dtype=dtype)
        options = {"grads": "mxfp4", "error_feedback": feedback, "ranks_per_node": 2}
        model, _ = models.hooked("fsdp", models.Probe(**SHAPES), device, **options)
        return [models.probe(model, gradients_of(rank, names), device) for names in schedule]

    always = run([SHAPES] * 4)
    changing = run([SHAPES, ["second"], ["vector"], ["second", "third"], SHAPES])
    for name in ("first", "second", "third"):
        found = [step[name] for step in changing if name in step]
        assert not torch.equal(found[0], found[1])
        models.assert_same(found, [step[name] for step in always[: len(found)]])


@WRAPS
def test_residuals_follow_the_loss_scale(wrap, rank, device):
    def run(scales):
        feedback = fp8comm.ErrorFeedback()
        model, _ = models.hooked(
            wrap, models.Probe(**SHAPES), device, grads="mxfp4", error_feedback=feedback
        )
        for scale in scales:
            feedback.loss_scale = scale
            scaled = {name: value * scale for name, value in gradients_of(rank).items()}
            yield {
                name: value / scale for name, value in models.probe(model, scaled, device).items()
            }

    models.assert_same(list(run([1024.0, 4.0, 64.0, 2.0])), list(run([1.0] * 4)))


@WRAPS
@pytest.mark.ranks(2, 4)
def test_a_resumed_run_continues_bit_for_bit(wrap, device, shared_path):
    def start():
        model, hooks = models.hooked(
            wrap,
            models.seeded(Language),
            device,
            grads="nvfp4",
            error_feedback=True,
            rounding=fp8comm.StochasticRounding(5),
            ranks_per_node=2,
        )
        return model, torch.optim.AdamW(model.parameters()), hooks

    def train(model, optimizer, steps):
        for step in steps:
            models.loss_of(model, device, step).backward()
            optimizer.step()
            optimizer.zero_grad()
        return [models.whole(parameter) for parameter in model.parameters()]

    model, optimizer, hooks = start()
    train(model, optimizer, (0, 1))
    weights, moments = get_state_dict(model, optimizer)
    dcp.save({"model": weights, "optimizer": moments, "hooks": hooks}, checkpoint_id=shared_path)
    expected = train(model, optimizer, (2, 3))

    model, optimizer, hooks = start()
    if wrap == "ddp":
        models.backward(model, device)  # Random bits depend on the buckets, which this settles.
    weights, moments = get_state_dict(model, optimizer)
    dcp.load({"model": weights, "optimizer": moments, "hooks": hooks}, checkpoint_id=shared_path)
    set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=moments)
    models.assert_same(train(model, optimizer, (2, 3)), expected)


def test_ddp_residuals_do_not_depend_on_the_buckets(device):
    def start(megabytes):
        wrapping = {"bucket_cap_mb": megabytes}
        return models.hooked("ddp", models.seeded(Language), device, wrapping, error_feedback=True)

    (model, hooks), (other, other_hooks) = start(0.05), start(25)
    for step in range(2):
        models.backward(model, device, step)
    other_hooks.load_state_dict(hooks.state_dict())
    models.assert_same(models.backward(other, device, 2), models.backward(model, device, 2))


@WRAPS
def test_hooks_leave_no_trace_in_the_model(wrap, device):
    stock = (models.shard if wrap == "fsdp" else models.replicate)(models.seeded(Language), device)
    model, _ = models.hooked(wrap, models.seeded(Language), device, error_feedback=True)
    models.backward(model, device)
    found, expected = model.state_dict(), stock.state_dict()
    assert list(found) == list(expected)
    for name, value in expected.items():
        assert type(found[name]) is type(value)
        models.assert_same(models.whole(found[name]), models.whole(value))


def damage_shape(mine):
    mine["residuals"]["second"]["values"] = torch.zeros(3)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda mine: mine.update(version=2), "the state has version 2"),
        (lambda mine: mine.pop("residuals"), "saved without error feedback"),
        (lambda mine: mine.update(rounding={}), "saved with stochastic rounding"),
        (lambda mine: mine.update(nodes="other"), "another division of the ranks"),
        (lambda mine: mine["residuals"].update(gone={}), "'gone', which is not quantized here"),
        (damage_shape, r"'second' needs values of shape \(1024,\), but has \(3,\)"),
    ],
)
def test_a_state_that_does_not_fit_is_refused_and_changes_nothing(damage, message, rank, device):
    model, hooks = models.hooked("fsdp", models.Probe(**SHAPES), device, error_feedback=True)
    key, damaged = f"rank_{rank}_of_2", hooks.state_dict()
    models.probe(model, gradients_of(rank), device)
    before = copy.deepcopy(hooks.state_dict()[key]["residuals"])
    assert before["first"]["values"].any()
    damage(damaged[key])
    with pytest.raises(ValueError, match=message):
        hooks.load_state_dict(damaged)
    with pytest.raises(ValueError, match=f"no entry '{key}', only \\['rank_0_of_8'\\]"):
        hooks.load_state_dict({"rank_0_of_8": damaged[key]})
    models.assert_same(hooks.state_dict()[key]["residuals"], before)


@WRAPS
@pytest.mark.parametrize(
    ("shape", "fmt", "message"),
    [
        ((64, 128), "mxfp8", r"of shape \(128, 64\).* but here that has shape \(64, 128\)"),
        ((128, 64), "mxfp4", "in mxfp8, but here that has .* in mxfp4"),
    ],
)
def test_a_residual_of_another_shape_or_format_is_refused(wrap, shape, fmt, message, device):
    _, saved = models.hooked(wrap, models.Probe(a=(128, 64)), device, error_feedback=True)
    _, hooks = models.hooked(wrap, models.Probe(a=shape), device, error_feedback=True, grads=fmt)
    with pytest.raises(ValueError, match=message):
        hooks.load_state_dict(saved.state_dict())


def test_a_state_saved_by_one_rank_alone_is_named_as_such(rank, device):
    _, hooks = models.hooked("fsdp", models.Probe(a=(8, 64)), device, error_feedback=True)
    (entry,) = hooks.state_dict().values()
    with pytest.raises(ValueError, match="every rank must save and load its own") as raised:
        hooks.load_state_dict({f"rank_{1 - rank}_of_2": entry})
    assert "world size" not in str(raised.value)
