"""Torch's own users of a process group, unchanged, over a `QuantizedGroup`."""

import functools

import pytest
import torch
import torch.distributed._functional_collectives as funcol
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

import fp8comm
from tests.distributed import oracle
from tests.distributed.oracle import assert_same
from tests.distributed.parallel.fsdp import models

pytestmark = pytest.mark.ranks(2)
OPERATIONS = ("all_reduce", "reduce_scatter", "all_gather", "all_to_all")
SHAPE = (256, 256)


@pytest.fixture
def ours():
    return fp8comm.QuantizedGroup(**dict.fromkeys(OPERATIONS, "mxfp8"), during="always")


def assert_sent(group, elements):
    """In float32, of which MXFP8 sends a byte and a 32nd."""
    counters = group.counters
    assert (counters.plain_bytes, counters.bytes_sent) == (4 * elements, elements * 33 // 32)


@pytest.mark.unchecked  # DDP waits for the work in C++.
def test_ddp(ours, rank, size, device):
    model = models.replicate(models.Probe(weight=SHAPE), device, ours)
    for step in (1, 2, 3):
        inputs = oracle.everyone(size, SHAPE, torch.float32, step)
        found = models.probe(model, {"weight": inputs[rank]}, device)
        assert_same(found["weight"], oracle.reduced([each / size for each in inputs], "mxfp8"))
        assert_sent(ours, step * 256 * 256)


@pytest.mark.unchecked
def test_compiled_ddp_is_like_eager(ours, device):
    def gradients(prepare):
        # Its buffers are broadcast from within the compiled call.
        layers = (nn.Linear(256, 256), nn.BatchNorm1d(256))
        model = models.replicate(models.Stack((4, 256), *layers), device, ours)
        run = prepare(model)
        for step in range(3):
            model.zero_grad()
            run(
                oracle.values(ours.rank(), (4, 256), torch.float32, step).to(device)
            ).std().backward()
        return [parameter.grad for parameter in model.parameters()]

    compiled = models.seeded(gradients, functools.partial(torch.compile, backend="eager"))
    models.assert_same(compiled, models.seeded(gradients, lambda model: model))
    assert ours.counters.calls == 6


@pytest.mark.unchecked
@pytest.mark.parametrize("by_initial_size", [False, True])
def test_ddp_joins_ranks_with_uneven_inputs(by_initial_size, rank, size, device):
    ours = fp8comm.QuantizedGroup(all_reduce="exact", min_bytes=0)
    model = models.replicate(models.Probe(weight=SHAPE), device, ours)
    inputs, found = oracle.everyone(size, SHAPE, torch.float32), []
    with model.join(divide_by_initial_world_size=by_initial_size):
        for _ in range(1 + 2 * rank):
            found.append(models.probe(model, {"weight": inputs[rank]}, device)["weight"])
    alone = inputs[1] / (size if by_initial_size else 1)
    models.assert_same(found, [sum(inputs) / size, *[alone] * 2 * rank])
    assert ours.counters.calls == 3


def test_fsdp(ours, rank, size, device):
    model, inputs = models.Probe(weight=SHAPE), oracle.everyone(size, SHAPE, torch.float32)
    weight = model.weight.detach().copy_(oracle.values(9, SHAPE)).clone()
    models.shard(model, device, ours)({"weight": inputs[rank].to(device)}).backward()
    assert_same(model.seen["weight"], oracle.decoded(weight, "mxfp8"))
    assert_same(model.weight.grad.to_local(), oracle.scattered(inputs, "mxfp8", rank, op="avg"))
    assert_sent(ours, 256 * 256)


@pytest.mark.parametrize("is_compiled", [False, True])
def test_all_to_all_single_autograd(is_compiled, ours, rank, device):
    def dispatch(x):
        return 2 * funcol.all_to_all_single_autograd(x, [(100, 156)[rank]] * 2, [100, 156], ours)

    if is_compiled:
        dispatch = torch.compile(dispatch, fullgraph=True, backend="aot_eager")
    inputs = oracle.everyone(2, SHAPE, torch.float32)
    grads = [oracle.values(r, (2 * n, 256), torch.float32, 1) for r, n in enumerate((100, 156))]
    y = dispatch(x := inputs[rank].to(device, copy=True).requires_grad_())
    y.backward(grads[rank].to(device))
    assert_same(y, 2 * oracle.gathered([each.split([100, 156])[rank] for each in inputs], "mxfp8"))
    assert_same(x.grad, 2 * oracle.gathered([each.chunk(2)[rank] for each in grads], "mxfp8"))
    assert_sent(ours, 256 * 256)


@pytest.mark.parametrize(
    ("source", "target", "expected", "elements"),
    [
        (Shard(0), Replicate(), lambda xs, rank: oracle.gathered(xs, "mxfp8"), 256 * 256),
        (Partial(), Shard(0), lambda xs, rank: oracle.scattered(xs, "mxfp8", rank), 128 * 256),
        (Partial(), Replicate(), lambda xs, rank: oracle.reduced(xs, "mxfp8"), 256 * 256),
    ],
    ids=["all_gather", "reduce_scatter", "all_reduce"],
)
def test_dtensor_redistribution(source, target, expected, elements, ours, rank, size, device):
    inputs, mesh = (
        oracle.everyone(size, SHAPE, torch.float32),
        DeviceMesh.from_group(ours, device.type),
    )
    x = DTensor.from_local(inputs[rank].to(device), mesh, [source])
    assert_same(x.redistribute(placements=[target]).to_local() + 0, expected(inputs, rank))
    assert_sent(ours, elements)
