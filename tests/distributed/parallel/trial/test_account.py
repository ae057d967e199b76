import pytest
import torch
import torch.distributed as dist
from torch.distributed import _functional_collectives as functional
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial

import fp8comm
from fp8comm.parallel.trial.account import Account
from tests.distributed.parallel.fsdp import models

pytestmark = pytest.mark.ranks(2)
WORLD = "world (2 ranks)"


def layer():
    return models.seeded(models.Stack, (2, 64), torch.nn.Linear(64, 64, bias=False))


def test_it_sees_callers_in_cpp_and_python_and_changes_no_result(rank, device):
    ddp, fsdp = models.replicate(layer(), device), models.shard(layer(), device)
    expected = [models.backward(ddp, device) for _ in range(2)][1]  # It rebuilds its buckets.
    mesh = DeviceMesh.from_group(dist.new_group(group_desc="mesh_tp"), device.type)
    x, account = torch.full((1 << 14,), rank + 1.0, device=device), Account()
    with account.recording():
        found = models.backward(ddp, device)
        models.loss_of(fsdp, device).backward()
        total = DTensor.from_local(x, mesh, [Partial()]).full_tensor()
        swapped = functional.all_to_all_single(x[:512], None, None, dist.group.WORLD).wait()
        fp8comm.all_reduce(x.clone(), "mxfp8")
    dist.all_reduce(x)

    models.assert_same(found, expected)
    assert total.equal(x) and swapped.tolist() == [1] * 256 + [2] * 256
    others = [entry[:2] + entry[3:] for entry in account.others()]
    assert others == [
        ("tp (2 ranks)", "all_reduce", 1, 65536),
        (WORLD, "all_reduce", 1, 16384),
        (WORLD, "all_gather", 2, 16384),
        (WORLD, "reduce_scatter", 1, 8192),
        (WORLD, "all_to_all", 1, 1024),
    ]
    assert [entry.caller for entry in account.others()][:4] == ["DTensor", "DDP", "FSDP", "FSDP"]
    assert "In all: 121.50 KiB in place of 169.00 KiB (0.72×)" in str(account)
    assert str(account).endswith("`fp8comm.register_tp`.")
    assert "BackendSelect" not in torch._C._dispatch_dump("c10d::allreduce_")


def test_a_trial_reports_what_its_hooks_leave_to_torch(device):
    model, hooks = models.hooked("fsdp", layer(), device, weights=None)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    trial = hooks.trial(optimizer)
    for step in range(4):
        models.loss_of(model, device, step).backward()
        optimizer.step()
    trial.stop()
    assert "In all: 18.06 KiB in place of 24.00 KiB (0.75×)" in str(trial)
    assert f"FSDP's all_gather on {WORLD}" in str(trial) and 'weights="int8_cubic"' in str(trial)
