"""A run that version 1 saved goes on bit for bit.

`samples/v1` was written by release 3507cd7, running this file under torchrun with two ranks.
"""

import pickle
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Shard

import fp8comm

SAMPLES = Path(__file__).parent / "samples/v1"
POLICIES = {
    "widened": MixedPrecisionPolicy(torch.bfloat16, torch.float32),
    "divided": MixedPrecisionPolicy(torch.float16, torch.float16),
}
pytestmark = pytest.mark.ranks(2)


def gradient(step):
    return ((torch.arange(5 * 64) * (37 + step) + 11 * dist.get_rank()) % 101 - 50).view(5, 64) / 7


def hooked(wrap):
    model = nn.Linear(64, 5, bias=False)
    options = {"grads": "mxfp4", "error_feedback": True, "rounding": fp8comm.StochasticRounding(3)}
    if wrap == "fsdp":
        fully_shard(model, mesh=dist.init_device_mesh("cpu", (2,)))
        return model, fp8comm.register_fsdp(model, **options)
    model = nn.parallel.DistributedDataParallel(model)
    return model, fp8comm.register_ddp(model, **options)


def train(model, steps):
    for step in steps:
        model.zero_grad()
        (model(torch.eye(64)) * gradient(step).t()).sum().backward()
    (grad,) = (each.grad for each in model.parameters())
    return grad.to_local() if hasattr(grad, "to_local") else grad


class Unit(nn.Module):
    """Uneven shards, a vector and a `Shard(1)`, whose offsets in FSDP's buffer index the state."""

    def __init__(self):
        super().__init__()
        shapes = [(3, 64), (7,), (2, 128), (1, 96), (4, 32)]
        self.each = nn.ParameterList(torch.zeros(shape) for shape in shapes)

    def forward(self, step):
        # Rounded here, since torch 2.16 would keep a float32 gradient of a bfloat16 parameter.
        values = gradient(step).flatten().to(self.each[0].dtype)
        return sum((p.flatten() * values[at:][: p.numel()]).sum() for at, p in enumerate(self.each))


def train_unit(name, steps, state=None):
    model = fully_shard(
        Unit(),
        mesh=dist.init_device_mesh("cpu", (2,)),
        mp_policy=POLICIES[name],
        shard_placement_fn=lambda p: Shard(1) if p.shape == (2, 128) else None,
    )
    options = {"error_feedback": True, "rounding": fp8comm.StochasticRounding(3)}
    hooks = fp8comm.register_fsdp(model, grads="nvfp4", **options)
    if state:
        hooks.load_state_dict(state)
    for step in steps:
        model(step).backward()
    return hooks.state_dict(), torch.cat([p.grad.to_local().flatten() for p in model.parameters()])


def reduce(feedback, step):
    return fp8comm.all_reduce(gradient(step), "nvfp4", error_feedback=feedback)


@pytest.mark.parametrize("wrap", ["fsdp", "ddp"])
def test_a_distributed_checkpoint_of_hooks(wrap, rank):
    model, hooks = hooked(wrap)
    state = hooks.state_dict()
    dcp.load(state, checkpoint_id=SAMPLES / wrap)
    hooks.load_state_dict(state)
    assert torch.equal(train(model, [2, 3]), torch.load(SAMPLES / f"expected-{rank}.pt")[wrap])


@pytest.mark.parametrize("name", POLICIES)
def test_a_unit_of_several_parameters(name, rank):
    state, expected = torch.load(SAMPLES / f"units-{rank}.pt")[name]
    _, found = train_unit(name, [2, 3], state)
    assert torch.equal(found, expected)


@pytest.mark.unchecked
def test_pickled_objects(rank):
    feedback, counted, topology, row = pickle.loads((SAMPLES / f"objects-{rank}.pkl").read_bytes())
    assert torch.equal(reduce(feedback, 1), torch.load(SAMPLES / f"expected-{rank}.pt")["calls"])
    assert (type(counted), counted.calls) == (fp8comm.Counters, 1)
    assert topology == fp8comm.detect_topology(dist.new_group())
    assert row == hooked("ddp")[1].rows()[0]


def write(folder):
    expected, feedback = {}, fp8comm.ErrorFeedback()
    for wrap in ("fsdp", "ddp"):
        model, hooks = hooked(wrap)
        train(model, [0, 1])
        dcp.save(hooks.state_dict(), checkpoint_id=folder / wrap)
        expected[wrap] = train(model, [2, 3]).clone()
    with fp8comm.count() as counted:
        reduce(feedback, 0)
    objects = (feedback, counted, fp8comm.detect_topology(), hooks.rows()[0])
    (folder / f"objects-{dist.get_rank()}.pkl").write_bytes(pickle.dumps(objects))
    torch.save(
        {**expected, "calls": reduce(feedback, 1)}, folder / f"expected-{dist.get_rank()}.pt"
    )


def write_units(folder):
    saved = {}
    for name in POLICIES:
        state, _ = train_unit(name, [0, 1])
        saved[name] = state, train_unit(name, [2, 3], state)[1]
    torch.save(saved, folder / f"units-{dist.get_rank()}.pt")


if __name__ == "__main__":
    dist.init_process_group("gloo")
    write(Path(sys.argv[1]))
    write_units(Path(sys.argv[1]))
    dist.destroy_process_group()
