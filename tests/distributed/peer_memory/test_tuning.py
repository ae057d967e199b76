"""The keys of a configuration that say how an entry uses the GPU."""

import copy

import pytest
import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Shard
from torch.distributed.tensor.parallel import parallelize_module

import fp8comm
from fp8comm import _streams
from fp8comm.kernels import native
from tests.distributed import oracle

pytestmark = pytest.mark.ranks(2, 3)

ENTRIES = {
    "fc1_fprop": ["ring_exchange", "bulk"],
    "fc1_dgrad": ["bulk", "pipeline", "ring_exchange"],
    "fc2_fprop": ["pipeline", "ring_exchange", "bulk"],
    "fc2_dgrad": ["ring_exchange", "bulk"],
}
CASES = [(name, method) for name, methods in ENTRIES.items() for method in methods]


@pytest.fixture
def step(new_group, device, rank, size):
    """Runs an MLP forward and backward under a configuration. Gives its output and gradients."""
    torch.manual_seed(0)
    model = torch.nn.Sequential(*(torch.nn.Linear(96, 96, bias=False) for _ in range(2)))
    for each in model.parameters():  # One value in each row and column makes every matmul exact.
        each.data = torch.eye(96)[torch.randperm(96)]

    def run(layers, setting="1"):
        group, options = new_group(setting), {"overlap": fp8comm.OverlapConfig(layers)}
        mesh = DeviceMesh.from_group(group, device.type, mesh_dim_names=(group.group_name,))
        options |= {"activations": "mxfp8", "grads": "mxfp8"}
        styles = {
            "0": fp8comm.ColwiseParallel(input_layouts=Shard(0), layer="fc1", **options),
            "1": fp8comm.RowwiseParallel(output_layouts=Shard(0), layer="fc2", **options),
        }
        split = parallelize_module(copy.deepcopy(model).to(device), mesh, styles)
        x = oracle.values(rank, (8, 96), torch.float32).to(device).requires_grad_()
        (y := split(x)).backward(x.detach())
        return [y.detach(), x.grad, *(each.grad.to_local() for each in split.parameters())]

    return run


@pytest.fixture
def limits(monkeypatch):
    """The SM limits of the kernels that decode or sum."""
    seen = set()
    for name in ("unpack", "reduce"):
        kernel = getattr(native, name)
        monkeypatch.setattr(
            native, name, lambda table, *rest, f=kernel: (seen.add(table.max_sms), f(table, *rest))
        )
    return seen


@pytest.fixture
def matmuls(monkeypatch, device):
    """The rows, stream priority and SM margin of each matmul."""
    seen, stock = [], torch.mm

    def mm(x, weight, out):
        priority = torch.cuda.current_stream().priority if _streams.has_streams(device) else 0
        seen.append((len(x), priority, torch._C._get_sm_carveout_experimental()))
        return stock(x, weight, out=out)

    monkeypatch.setattr(torch, "mm", mm)
    return seen


@pytest.mark.filterwarnings("ignore:.*no effect here")
@pytest.mark.parametrize(("name", "method"), CASES)
def test_use_ce_chooses_kernels_that_num_sm_limits(name, method, step, limits):
    expected = step({name: {"method": method}}, "0")
    for use_ce, wanted in ((True, {0}), (False, {0, 5})):
        limits.clear()
        keys = {"method": method, "use_ce": use_ce, "num_sm": 5, "comm_priority": -2}
        for actual, each in zip(step({name: keys | {"gemm_priority": -1}}), expected, strict=True):
            oracle.assert_same(actual, each)
        assert limits == wanted


def test_aggregate_multiplies_two_shards_at_a_time(step, matmuls, rank, size):
    expected = step({})
    matmuls.clear()
    for actual, each in zip(step({"fc1_fprop": {"aggregate": 1}}), expected, strict=True):
        oracle.assert_same(actual, each)
    # The ring goes down from this rank, and the first and last shard are not adjacent.
    rows = {(2, 0): [8, 8], (2, 1): [16], (3, 0): [8, 16], (3, 1): [16, 8], (3, 2): [16, 8]}
    assert [each[0] for each in matmuls[: len(rows[size, rank])]] == rows[size, rank]


def test_priorities_and_the_margin_reach_their_entry_alone(
    step, matmuls, device, size, monkeypatch
):
    priorities, pack = [], native.pack

    def spy(*arguments):
        priorities.append(torch.cuda.current_stream().priority if on_gpu else 0)
        pack(*arguments)

    on_gpu = _streams.has_streams(device)
    monkeypatch.setattr(native, "pack", spy)
    keys = {"num_splits": 2, "num_sm": 6, "set_sm_margin": 1}
    step({"fc2_fprop": keys | {"comm_priority": -2, "gemm_priority": -1}})
    tuned = [index for index, (_, *how) in enumerate(matmuls) if how != [0, None]]
    assert tuned == [size, size + 1] * on_gpu
    assert all(matmuls[index][1:] == (-1, 6) for index in tuned)
    assert priorities.count(-2) == 2 * on_gpu


def test_a_gpu_without_peer_memory_says_that_use_ce_does_nothing(step, device, recwarn):
    step({"fc1_fprop": {"use_ce": 0}}, "0")
    warned = ["use_ce and num_sm have no effect" in str(each.message) for each in recwarn]
    assert sum(warned) == _streams.has_streams(device)
