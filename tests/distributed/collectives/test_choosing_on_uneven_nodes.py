"""`register`'s measuring on more ranks than the tests of FSDP get."""

import pytest
import torch.distributed as dist
from torch import nn

import fp8comm
from fp8comm.runtime import RANKS_PER_NODE
from tests.distributed import races


@pytest.mark.ranks(6)
def test_groups_of_one_mesh_may_lie_differently_on_the_nodes(device, monkeypatch):
    """Ranks 0 to 2 share a node, and 3 to 5 span two, so only they have a hop within nodes."""
    from torch.distributed.fsdp import fully_shard  # A slow import, and this folder's only one.

    monkeypatch.setenv(RANKS_PER_NODE, "4")
    raced = races.script(monkeypatch, (2.0, 1.0, 0.5), really_runs=True)
    mesh = dist.init_device_mesh(device.type, (2, 3), mesh_dim_names=("replica", "shard"))
    model = fully_shard(nn.Linear(128, 48, bias=False), mesh=mesh)
    hooks = fp8comm.register(model, weights=None, replicas=None)
    assert [link.topology.has_two_levels for link in raced] == [dist.get_rank() >= 3]
    assert str(hooks.choices()["within_nodes"]) == "int8_cubic"
