"""The hop within a node, in the hooks: its format, its dtype, its state and its communicator."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy
from torch.distributed.tensor import Shard, parallel

import fp8comm
from fp8comm.exchange import rounds
from fp8comm.runtime import communicator
from fp8comm.runtime.cache import Cache
from tests.distributed import groups, oracle
from tests.distributed.parallel.fsdp import models

pytestmark = pytest.mark.ranks(4)

SHAPES = {"matrix": (62, 128), "vector": (8,)}
PAIRS = [[0, 1], [2, 3]]
WRAPS = pytest.mark.parametrize("wrap", ["fsdp", "ddp"])


def gradients_of(rank, dtype=torch.float32):
    return {name: oracle.values(rank, shape, dtype) for name, shape in SHAPES.items()}


def average(name, fmt, near=None, dtype=torch.float32):
    inputs = [gradients_of(rank, dtype)[name].float() for rank in range(4)]
    return [oracle.scattered(inputs, fmt, r, op="avg", nodes=PAIRS, near=near) for r in range(4)]


def hooked(wrap, device, wrapping=None, **options):
    model = models.seeded(models.Probe, **SHAPES)
    return models.hooked(wrap, model, device, wrapping, ranks_per_node=2, **options)


def test_fsdp_quantizes_both_hops_in_rounds(rank, device, group, monkeypatch):
    monkeypatch.setattr(rounds, "MAX_SCRATCH_BYTES", 1 << 14)
    monkeypatch.setattr(communicator(group), "cache", Cache())
    model, _ = hooked("fsdp", device, {"group": group}, grads="mxfp8", within_nodes="mxfp4")
    found = models.probe(model, gradients_of(rank), device)
    oracle.assert_same(found["matrix"], torch.cat(average("matrix", "mxfp8", "mxfp4")))
    oracle.assert_same(found["vector"], torch.cat(average("vector", "exact")))


@WRAPS
def test_measuring_adds_the_first_hops_error(wrap, rank, device):
    errors = []
    for near in (None, "mxfp4"):
        model, hooks = hooked(wrap, device, grads="int8_cubic", within_nodes=near)
        with hooks.measuring():
            models.probe(model, gradients_of(rank), device)
        errors.append(hooks.errors()["matrix", "grads"])
    assert errors[0] < 0.02 and 0.1 < errors[1] < 0.14  # mxfp4 loses 11.5% of Gaussian values.


@WRAPS
def test_a_run_resumes_with_the_residuals_of_both_hops(wrap, rank, device):
    options = {"grads": "mxfp4", "error_feedback": True}
    (model, hooks), (resumed, later) = (
        hooked(wrap, device, within_nodes="mxfp4", **options) for _ in range(2)
    )
    models.probe(model, gradients_of(rank), device)
    later.load_state_dict(state := hooks.state_dict())
    models.assert_same(*(models.probe(m, gradients_of(rank), device) for m in (resumed, model)))
    with pytest.raises(ValueError, match="after mxfp4 within nodes"):
        hooked(wrap, device, **options)[1].load_state_dict(state)


def test_bfloat16_gradients_are_not_widened_within_a_node(rank, device):
    policy = {"mp_policy": MixedPrecisionPolicy(torch.bfloat16, torch.float32)}
    model, hooks = hooked("fsdp", device, policy, weights=None, grads="mxfp8")
    found = models.probe(model, gradients_of(rank, torch.bfloat16), device)
    expected = average("matrix", "mxfp8", dtype=torch.bfloat16)
    oracle.assert_same(found["matrix"], torch.cat(expected))
    within_node = hooks.counters.bytes_sent - hooks.counters.bytes_between_nodes
    assert within_node == 2 * (2 * 16 * 128 + 16)
    assert hooks.counters.bytes_sent == sum(
        row.bytes_sent for row in hooks.rows() if row.side == "grads"
    )


def test_ranks_may_differ_in_what_they_have_accumulated(rank, device):
    policy = {"mp_policy": MixedPrecisionPolicy(torch.bfloat16, torch.float32)}
    model, _ = hooked("fsdp", device, policy, weights=None, grads="exact")
    ones = {name: torch.ones(shape, device=device) for name, shape in SHAPES.items()}
    unrelated = torch.ones(1, device=device, requires_grad=True)
    model.set_requires_gradient_sync(False)
    if rank:
        model(ones).backward()
    else:  # Its gradients stay bfloat16, while the others' are accumulated in float32.
        model.forward = lambda gradients: 2 * unrelated.sum()
        model(ones).backward()
        del model.forward
    model.set_requires_gradient_sync(True)
    oracle.assert_same(models.probe(model, ones, device)["matrix"], 1.75 * ones["matrix"])


@WRAPS
def test_registration_connects_the_subgroups(wrap, rank, device):
    group = dist.new_group(backend="nccl" if device.type == "cuda" else "gloo")
    groups.set_up(group, device, "0", prefers_collectives=True)
    communicator(group).queue(device).peer_memory = None  # As on a GPU, where it is off.
    hooked(wrap, device, {"group": group})
    assert list(groups.subgroups(group)) == [(rank & 2, rank | 1), (rank & 1, rank | 2)]


def test_a_quantized_group(rank, device, monkeypatch):
    monkeypatch.setenv("FP8COMM_NODE", str(rank // 2))
    group = fp8comm.QuantizedGroup(all_reduce="mxfp8", within_nodes="mxfp4", min_bytes=0)
    inputs = oracle.everyone(4, (1024,))
    dist.all_reduce(x := inputs[rank].to(device, copy=True), group=group)
    oracle.assert_same(x, oracle.reduced(inputs, "mxfp8", nodes=PAIRS, near="mxfp4"))


def test_tensor_parallelism(rank, device):
    model = nn.Sequential(nn.Linear(4 * 64, 64, bias=False, device=device))
    model[0].weight.data = torch.eye(64, device=device).repeat(1, 4)
    plan = {"0": parallel.RowwiseParallel(output_layouts=Shard(0))}
    mesh = DeviceMesh.from_group(dist.group.WORLD, device.type)
    fp8comm.register_tp(
        model, mesh, plan, activations="mxfp8", within_nodes="mxfp4", ranks_per_node=2
    )
    inputs = oracle.everyone(4, (16, 64), torch.float32)
    expected = oracle.scattered(inputs, "mxfp8", rank, nodes=PAIRS, near="mxfp4")
    oracle.assert_same(model(inputs[rank].to(device)), expected)
