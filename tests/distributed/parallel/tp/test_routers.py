"""`register_tp` leaves a mixture of experts its routing."""

import copy

import pytest
import torch
from torch import nn
from torch.distributed.tensor import Replicate, Shard, parallel

import fp8comm
from tests.distributed import oracle

pytestmark = pytest.mark.ranks(2)


class Mixture(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.experts = nn.Linear(64, 8, bias=False), nn.Linear(64, 64, bias=False)

    def forward(self, x):
        return self.gate(x), self.experts(x)


def by_layer():
    return {
        f"moe.{name}": parallel.ColwiseParallel(input_layouts=Shard(0))
        for name in ("gate", "experts")
    }


def by_block():
    gather = parallel.PrepareModuleInput(input_layouts=Shard(0), desired_input_layouts=Replicate())
    return {
        "moe": gather,
        "moe.gate": parallel.ColwiseParallel(),
        "moe.experts": parallel.ColwiseParallel(),
    }


@pytest.mark.parametrize("plan", [by_layer, by_block])
def test_a_router_gets_its_input_exactly(plan, world, rank, device):
    torch.manual_seed(0)
    model = nn.ModuleDict({"moe": Mixture()}).to(device)
    stock = parallel.parallelize_module(copy.deepcopy(model), world, plan())
    fp8comm.register_tp(model, world, plan())
    x = oracle.values(rank, (8, 64), torch.float32).to(device)
    (logits, hidden), (true_logits, true_hidden) = model.moe(x), stock.moe(x)
    torch.testing.assert_close(logits, true_logits)
    assert (oracle.relative_error(hidden, true_hidden) > 0.01) == (plan is by_layer)
