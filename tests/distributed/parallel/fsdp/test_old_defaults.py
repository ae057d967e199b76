"""States saved when `register` took `int8_hadamard`, and the other calls quantized routers.

`samples/old_defaults` was written by release b79f0fc, running this file under torchrun with two
ranks.
"""

import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.fsdp import fully_shard

import fp8comm

SAMPLES = Path(__file__).parent / "samples/old_defaults"
CASES = ("fsdp", "ddp", "replicas", "differences", "register_fsdp", "register_ddp")
pytestmark = pytest.mark.ranks(2)


class Model(nn.Module):
    """`narrow` was exact in the old default format, and is quantized in the new one."""

    def __init__(self):
        super().__init__()
        shapes = {"wide": (5, 96), "narrow": (32, 8), "router": (4, 64)}
        for name, shape in shapes.items():
            self.register_parameter(name, nn.Parameter(pattern(shape, 0)))

    def forward(self, step):
        seed = 0 if step is None else 1 + 2 * step + dist.get_rank()
        return sum((p * pattern(p.shape, seed) * bool(seed)).sum() for p in self.parameters())


def pattern(shape, seed):
    return (torch.arange(shape[0] * shape[1]) * (37 + seed) % 101 - 50).view(shape) / 7


def hooked(case):
    if case.endswith("ddp"):
        model = nn.parallel.DistributedDataParallel(Model())
    else:
        shape = (2, 1) if case == "replicas" else (1, 2)
        mesh = dist.init_device_mesh("cpu", shape, mesh_dim_names=("replicas", "shards"))
        model = fully_shard(Model(), mesh=mesh if case == "replicas" else mesh["shards"])
    register = getattr(fp8comm, case, fp8comm.register)
    options = {"weight_differences": True} if case == "differences" else {}
    return model, register(model, error_feedback=True, **options)


def train(model, steps):
    """Returns the last step's gradients by name. The step None has only zeros of its own."""
    for step in steps:
        model.zero_grad()
        model(step).backward()
    return {
        name.removeprefix("module."): getattr(p.grad, "full_tensor", p.grad.clone)()
        for name, p in model.named_parameters()
    }


def weights_kept(hooks):
    from fp8comm.parallel.old_defaults import unstowed  # The release that wrote them lacks it.

    (state,) = hooks.state_dict().values()
    return unstowed(state).get("weights", {})


def load(hooks, folder):
    state = hooks.state_dict()
    dcp.load(state, checkpoint_id=folder)
    hooks.load_state_dict(state)


@pytest.mark.parametrize("is_distributed", [False, True], ids=["torch.load", "dcp.load"])
@pytest.mark.parametrize("case", CASES)
def test_an_old_state_loads_with_its_residuals(case, is_distributed, rank):
    state, owed = torch.load(SAMPLES / f"rank-{rank}.pt")[case]
    model, hooks = hooked(case)
    load(hooks, SAMPLES / case) if is_distributed else hooks.load_state_dict(state)

    if case == "differences":
        (saved,), kept = state.values(), weights_kept(hooks)
        torch.testing.assert_close(kept["wide"], saved["weights"]["wide"], rtol=0, atol=0)
        assert not kept["narrow"]["is_kept"]
    # A step with no gradient of its own delivers what was owed, as it did in that release.
    delivered = train(model, [None])
    assert (delivered["wide"] - owed["wide"]).norm() < 0.02 * owed["wide"].norm()
    assert not delivered["router"].any()


@pytest.mark.parametrize("is_distributed", [False, True], ids=["torch.load", "dcp.load"])
@pytest.mark.parametrize("case", CASES[:4])
def test_a_new_state_also_resumes_what_the_old_default_left_exact(
    case, is_distributed, rank, shared_path
):
    (model, hooks), (resumed, resumed_hooks) = hooked(case), hooked(case)
    train(model, [0, 1])
    if is_distributed:
        dcp.save(hooks.state_dict(), checkpoint_id=shared_path)
        load(resumed_hooks, shared_path)
    else:
        torch.save(hooks.state_dict(), shared_path / f"{rank}.pt")
        resumed_hooks.load_state_dict(torch.load(shared_path / f"{rank}.pt"))
    torch.testing.assert_close(*(weights_kept(h) for h in (resumed_hooks, hooks)), rtol=0, atol=0)
    owed = train(model, [None])
    assert owed["narrow"].any()
    torch.testing.assert_close(train(resumed, [None]), owed, rtol=0, atol=0)


if __name__ == "__main__":
    dist.init_process_group("gloo")
    folder, saved = Path(sys.argv[1]), {}
    for case in CASES:
        model, hooks = hooked(case)
        train(model, [0, 1])
        dcp.save(hooks.state_dict(), checkpoint_id=folder / case)
        saved[case] = hooks.state_dict(), train(model, [None])
    torch.save(saved, folder / f"rank-{dist.get_rank()}.pt")
    dist.destroy_process_group()
