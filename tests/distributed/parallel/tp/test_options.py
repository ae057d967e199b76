"""`rounding` and `ranks_per_node`."""

import pytest
import torch
from torch import nn
from torch.distributed.tensor import Shard, parallel

import fp8comm
from tests.distributed import oracle
from tests.distributed.parallel.tp import models
from tests.distributed.parallel.tp.models import OVERLAPS, step


def identity(mesh, style, **options):
    """A layer for which each rank's term of the sum is its whole input or gradient."""
    size = mesh.size()
    weight = torch.eye(32).repeat(size, 1)
    weight = weight if isinstance(style, parallel.ColwiseParallel) else weight.t()
    layer = nn.Linear(*reversed(weight.shape), bias=False, device=mesh.device_type)
    layer.weight.detach().copy_(weight)
    return layer, fp8comm.register_tp(layer, mesh, style, **options)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("overlap", ["off", "rings", "pipelines"])
@pytest.mark.parametrize(
    ("style", "width"),
    [
        (parallel.ColwiseParallel(input_layouts=Shard(0)), 2),
        (parallel.ColwiseParallel(), 2),
        (parallel.RowwiseParallel(output_layouts=Shard(0)), 1),
    ],
    ids=["reduce-scatter", "all-reduce", "all-gather"],
)
def test_rounded_gradients_are_right_on_average(style, width, overlap, world, device):
    def mean_gradient(rounding):
        options = {"grads": "mxfp4", "overlap": OVERLAPS[overlap], "rounding": rounding}
        layer, _ = identity(world, style, **options)
        y = layer(x := torch.ones(2000, 32, device=device, requires_grad=True))
        grad = torch.full_like(y, 0.2)
        grad[:, 0] = 6  # So the step between codes is 0.5 or more.
        y.backward(grad)
        return x.grad[:, 1:].mean().item() / width

    assert mean_gradient(None) < 0.11
    assert mean_gradient(fp8comm.StochasticRounding()) == pytest.approx(0.2, abs=0.01)


@pytest.mark.ranks(2)
def test_rounding_spares_the_activations_and_resumes_from_its_state(world, device):
    def registered(rounding):
        model = models.build(device)
        return model, fp8comm.register_tp(model, world, models.sequence_plan(), rounding=rounding)

    nearest, plain_hooks = registered(None)
    model, hooks = registered(fp8comm.StochasticRounding(seed=3))
    first, state = step(model, world, 13, Shard(1)), hooks.state_dict()
    with hooks.suspended():
        step(model, world, 13, Shard(1))
    second = step(model, world, 13, Shard(1))
    assert not torch.equal(first["input.grad"], second["input.grad"])
    oracle.assert_same(second["output"], step(nearest, world, 13, Shard(1))["output"])

    model, hooks = registered(fp8comm.StochasticRounding())
    hooks.load_state_dict(state)
    torch.testing.assert_close(step(model, world, 13, Shard(1)), second, rtol=0, atol=0)
    with pytest.raises(ValueError, match="saved with stochastic rounding"):
        plain_hooks.load_state_dict(state)


@pytest.mark.ranks(2)
def test_rounding_goes_with_rotated_activations_but_not_gradients(world):
    style, rounding = parallel.ColwiseParallel(), fp8comm.StochasticRounding()
    identity(world, style, activations="int8_hadamard", grads="mxfp8", rounding=rounding)
    with pytest.raises(ValueError, match="int8_hadamard cannot round stochastically"):
        identity(world, style, grads="int8_hadamard", rounding=rounding)


@pytest.mark.ranks(4)
def test_ranks_per_node_gives_the_two_level_sum(world, device, rank):
    x, style = oracle.values(rank, (8, 32), torch.float32).to(device), parallel.RowwiseParallel
    sums = []
    for per_node in (None, 2):
        layer, _ = identity(world, style(output_layouts=Shard(0)), ranks_per_node=per_node)
        sums.append(layer(x).detach())
        oracle.assert_same(sums[-1], fp8comm.reduce_scatter(x, "mxfp8", ranks_per_node=per_node))
    assert not torch.equal(*sums)
