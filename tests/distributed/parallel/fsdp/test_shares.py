"""DDP on matrices with too few rows for the ranks, and on a bucket that holds the whole model.

`samples/by_rows` was written by release b79f0fc, running this file under torchrun with three ranks.
"""

import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

import fp8comm
from tests.distributed import oracle
from tests.distributed.parallel.fsdp import models

SAMPLES = Path(__file__).parent / "samples/by_rows"
SHAPES = {"cut": (2, 256), "ragged": (2, 70), "bias": (5,), "turned": (2, 70), "tall": (3, 64)}
CPU = torch.device("cpu")
NODES = pytest.mark.parametrize("ranks_per_node", [1, 2])
pytestmark = pytest.mark.ranks(3)


def hooked(ranks_per_node, device, shapes=SHAPES, wrapping=None, loss_scale=1.0):
    feedback = fp8comm.ErrorFeedback(loss_scale=loss_scale)
    options = {"grads": "mxfp4", "error_feedback": feedback, "ranks_per_node": ranks_per_node}
    return models.hooked("ddp", models.Probe(**shapes), device, wrapping, **options)


def gradients_of(rank):
    return {
        name: oracle.values(rank, shape, torch.float32, seed)
        for seed, (name, shape) in enumerate(SHAPES.items())
    }


def train(model, device):
    """Takes two steps. Returns what quantization has held back of their averages."""
    steps = [models.probe(model, gradients_of(dist.get_rank()), device) for _ in range(2)]
    truth = {name: sum(gradients_of(rank)[name] for rank in range(3)) / 3 for name in SHAPES}
    return {name: sum(truth[name] - step[name] for step in steps) for name in SHAPES}


def assert_delivers(model, device, owed, loss_scale=1.0):
    zeros = {name: torch.zeros(shape) for name, shape in SHAPES.items()}
    steps = [models.probe(model, zeros, device) for _ in range(6)]
    for name in SHAPES.keys() - {"bias"}:
        assert owed[name].abs().max() > 0.05
        delivered = sum(step[name] for step in steps) / loss_scale
        torch.testing.assert_close(delivered, owed[name], rtol=0, atol=1e-3)


@NODES
@pytest.mark.parametrize("is_saved_again", [False, True])
def test_residuals_that_were_saved_by_rows_reach_their_elements(
    ranks_per_node, is_saved_again, device, shared_path
):
    model, hooks = hooked(ranks_per_node, device, loss_scale=4.0)
    owed = {name: torch.zeros(shape) for name, shape in SHAPES.items()}
    dcp.load({"hooks": hooks, "owed": owed}, checkpoint_id=SAMPLES / str(ranks_per_node))
    if is_saved_again:
        dcp.save({"hooks": hooks}, checkpoint_id=shared_path)
        model, hooks = hooked(ranks_per_node, device, loss_scale=4.0)
        dcp.load({"hooks": hooks}, checkpoint_id=shared_path)
    assert_delivers(model, device, owed, loss_scale=4.0)


@NODES
def test_balanced_residuals_resume_bit_for_bit_in_other_buckets(
    ranks_per_node, rank, device, shared_path
):
    model, hooks = hooked(ranks_per_node, device)
    owed = train(model, device)
    dcp.save({"hooks": hooks}, checkpoint_id=shared_path)
    resumed, loading = hooked(ranks_per_node, device, wrapping={"bucket_cap_mb": 0.001})
    dcp.load({"hooks": loading}, checkpoint_id=shared_path)
    assert_delivers(resumed, device, owed)
    dcp.load({"hooks": loading}, checkpoint_id=shared_path)
    found, expected = (models.probe(each, gradients_of(rank), device) for each in (resumed, model))
    models.assert_same(found, expected)


def test_a_state_of_another_division_is_refused(device):
    _, saved = hooked(2, device)
    _, hooks = hooked(2, device, dict(reversed(SHAPES.items())))
    with pytest.raises(ValueError, match=r"'turned' was saved for .* from rank 2, but here .* 0"):
        hooks.load_state_dict(saved.state_dict())


@pytest.mark.parametrize("wrap", ["ddp", "replicas"])
def test_all_ranks_send_the_same_for_a_short_matrix(wrap, rank, device):
    model, gradient = models.Probe(a=(2, 384)), oracle.values(rank, (2, 384), torch.float32)
    if wrap == "ddp":
        model, hooks = models.hooked("ddp", model, device, grads="mxfp8")
    else:
        model = models.replicate_units(model, device)
        hooks = fp8comm.register_fsdp(model, grads=None, replicas="mxfp8")
    found = models.probe(model, {"a": gradient}, device)["a"]
    inputs = oracle.everyone(3, (2, 384), torch.float32)
    oracle.assert_same(found, oracle.reduced(inputs, "mxfp8", op="avg"))
    assert hooks.counters.bytes_sent == 2 * 2 * (256 + 16)


def test_the_first_steps_bucket_is_averaged_in_parts_of_the_cap(rank, device):
    shapes = {f"w{index}": (6, 64) for index in range(6)}
    gradients = {
        name: oracle.values(rank, (6, 64), torch.float32, seed) for seed, name in enumerate(shapes)
    }
    cap = {"bucket_cap_mb": 2 * 6 * 64 * 4 / 2**20}
    model, hooks = models.hooked("ddp", models.Probe(**shapes), device, cap, grads="mxfp8")
    for step in (1, 2):
        found = models.probe(model, gradients, device)
        assert hooks.counters.calls == 3 * step
        for seed, name in enumerate(shapes):
            inputs = oracle.everyone(3, (6, 64), torch.float32, seed)
            oracle.assert_same(found[name], oracle.reduced(inputs, "mxfp8", op="avg"))


if __name__ == "__main__":
    dist.init_process_group("gloo")
    for per_node in (1, 2):
        model, hooks = hooked(per_node, CPU)
        state = {"owed": train(model, CPU), "hooks": hooks}
        dcp.save(state, checkpoint_id=Path(sys.argv[1], str(per_node)))
    dist.destroy_process_group()
