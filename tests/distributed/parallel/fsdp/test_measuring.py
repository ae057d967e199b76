"""`hooks.measuring()` gives each parameter's error."""

import math

import pytest
import torch
import torch.distributed as dist

from tests.distributed import oracle
from tests.distributed.parallel.fsdp import models

pytestmark = pytest.mark.ranks(2, 3)
SHAPES = {"smooth": (12, 128), "bias": (6,), "spiky": (18, 64)}


def gradients(rank):
    made = {name: oracle.values(rank, shape, torch.float32) for name, shape in SHAPES.items()}
    return made | {"spiky": made["spiky"] ** 5}


def probe(wrap, device, **options):
    return models.hooked(wrap, models.seeded(models.Probe, **SHAPES), device, **options)


def measure(model, hooks, device):
    with hooks.measuring():
        models.probe(model, gradients(dist.get_rank()), device)
    return hooks.errors()


def error(pieces, fmt):
    return oracle.relative_error(oracle.gathered(pieces, fmt), torch.cat(pieces))


def others(x, rank, size):
    return [piece for peer, piece in enumerate(oracle.pieces(x, size)) if peer != rank]


def test_weights_and_gradients_are_measured_apart(rank, size, device):
    model, hooks = probe("fsdp", device, weights="mxfp8", grads="nvfp4")
    expected = {("bias", "weights"): 0, ("bias", "grads"): 0}
    for name in ("smooth", "spiky"):
        expected[name, "weights"] = error([getattr(model, name).to_local().detach().cpu()], "mxfp8")
        expected[name, "grads"] = error(others(gradients(rank)[name], rank, size), "nvfp4")
    assert hooks.errors() == {}
    assert measure(model, hooks, device) == pytest.approx(expected, rel=1e-5)
    (line,) = (each for each in str(hooks).splitlines() if each.startswith("spiky"))
    shown = [word for word in line.split() if word.endswith("%")]
    assert shown == [f"{expected['spiky', side]:.2%}" for side in ("weights", "grads")]


def test_ddp_counts_both_of_its_quantizations(rank, size, device):
    errors = measure(*probe("ddp", device, grads="mxfp4"), device)
    for name in ("smooth", "spiky"):
        flat = [gradients(peer)[name].flatten() for peer in range(size)]
        first = error(others(flat[rank], rank, size), "mxfp4")
        second = error([oracle.scattered(flat, "mxfp4", rank, op="avg")], "mxfp4")
        assert errors[name, "grads"] == pytest.approx(math.hypot(first, second), rel=1e-5)


@pytest.mark.parametrize("wrap", ["fsdp", "ddp"])
def test_error_feedback_does_not_inflate_it_and_no_value_changes(wrap, rank, device):
    options = {"grads": "int4_hadamard", "error_feedback": True}
    (model, hooks), (unmeasured, _) = (probe(wrap, device, **options) for _ in range(2))
    errors = []
    for _ in range(3):
        errors.append(measure(model, hooks, device)["smooth", "grads"])
        models.probe(unmeasured, gradients(rank), device)
    # Measured against the gradient alone, later errors would be √2 times the first.
    assert errors[0] != errors[1] == pytest.approx(errors[0], rel=0.15)
    models.assert_same(*(models.probe(m, gradients(rank), device) for m in (model, unmeasured)))
    assert hooks.errors()["smooth", "grads"] == errors[-1]


def test_with_differences_it_is_how_far_the_copy_is_from_the_weights(rank, size, device):
    model, hooks = probe("fsdp", device, weights="int4_hadamard", weight_differences=True)
    assert measure(model, hooks, device).get(("smooth", "weights"), 0) == 0
    with torch.no_grad():
        model.smooth.to_local().add_(oracle.values(rank, (12 // size, 128)).to(device) / 100)
    found = measure(model, hooks, device)["smooth", "weights"]
    seen = oracle.pieces(model.seen["smooth"], size)[rank]
    assert found == pytest.approx(oracle.relative_error(seen, model.smooth.to_local().cpu()), 1e-4)
    assert 0 < found < 0.01


@pytest.mark.ranks(4)
def test_replicas_have_their_own_error(device):
    formats = {"weights": None, "grads": "int8_hadamard", "replicas": "mxfp4"}
    errors = measure(*probe("fsdp", device, wrapping={"replicas": 2}, **formats), device)
    assert errors["smooth", "weights"] == 0
    assert 0.004 < errors["smooth", "grads"] < 0.008
    assert 0.14 < errors["smooth", "replicas"] < 0.19
