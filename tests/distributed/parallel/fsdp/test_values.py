"""Exactly which values arrive, against a single process."""

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy

import fp8comm
from tests.distributed import oracle
from tests.distributed.parallel.fsdp import models

pytestmark = pytest.mark.ranks(3)

# No size is a multiple of a block, so a block that ran on would reach into the next parameter.
SHAPES = {"huge": (24, 50), "tiny": (36, 5, 9), "vector": (7,), "last": (12, 130)}
SCALES = {"huge": 1e15, "tiny": 1e-15, "vector": 1, "last": 1}
TWO_NODES = [[0, 1], [2, 3]]


def gradients_of(rank):
    return {
        name: oracle.values(rank, shape, torch.float32, seed) * SCALES[name]
        for seed, (name, shape) in enumerate(SHAPES.items())
    }


def matrices(name, size):
    return [gradients_of(rank)[name].view(SHAPES[name][0], -1) for rank in range(size)]


def average(name, fmt, size, nodes=None):
    inputs, fmt = matrices(name, size), "exact" if name == "vector" else fmt
    return [oracle.scattered(inputs, fmt, rank, op="avg", nodes=nodes) for rank in range(size)]


def check_fsdp(fmt, rank, size, device, group, nodes=None):
    model = models.seeded(models.Probe, **SHAPES)
    weights = {name: p.detach().clone() for name, p in model.named_parameters()}
    models.shard(model, device, group)
    fp8comm.register_fsdp(model, weights=fmt, grads=fmt, ranks_per_node=nodes and len(nodes[0]))
    gradients = models.probe(model, gradients_of(rank), device)
    for name, shape in SHAPES.items():
        shards = weights[name].view(shape[0], -1).chunk(size)
        expected = oracle.gathered(shards, "exact" if name == "vector" else fmt)
        oracle.assert_same(model.seen[name], expected.view(shape))
        oracle.assert_same(gradients[name], torch.cat(average(name, fmt, size, nodes)).view(shape))
        oracle.assert_same(models.whole(getattr(model, name)), weights[name])


def check_ddp(fmt, rank, size, device, group, nodes=None):
    model = models.replicate(models.Probe(**SHAPES), device, group)
    fp8comm.register_ddp(model, grads=fmt, ranks_per_node=nodes and len(nodes[0]))
    for _ in range(2):  # DDP sorts its buckets anew after the first step.
        gradients = models.probe(model, gradients_of(rank), device)
        for name, shape in SHAPES.items():
            sums = average(name, fmt, size, nodes)
            expected = oracle.gathered(sums, "exact" if name == "vector" else fmt)
            oracle.assert_same(gradients[name], expected.view(shape))


@pytest.mark.parametrize("check", [check_fsdp, check_ddp])
@pytest.mark.parametrize("fmt", oracle.FORMATS)
def test_each_shard_is_quantized_by_itself(check, fmt, rank, size, device, group):
    check(fmt, rank, size, device, group)


@pytest.mark.ranks(4)
@pytest.mark.parametrize("check", [check_fsdp, check_ddp])
@pytest.mark.parametrize("fmt", ["mxfp8", "nvfp4"])
def test_across_nodes_only_node_sums_are_quantized(check, fmt, rank, size, device, group):
    check(fmt, rank, size, device, group, TWO_NODES)


@pytest.mark.ranks(4)
def test_nodes_are_detected_at_registration(rank, size, device, monkeypatch):
    monkeypatch.setenv("FP8COMM_NODE", f"node {rank % 2}")
    model = models.shard(models.Probe(**SHAPES), device)
    fp8comm.register_fsdp(model)
    expected = torch.cat(average("last", "mxfp8", size, [[0, 2], [1, 3]]))
    oracle.assert_same(models.probe(model, gradients_of(rank), device)["last"], expected)


@pytest.mark.parametrize(("fmt", "error"), [("fp8", 0.03), ("mxfp8", 0.03), ("nvfp4", 0.11)])
def test_tiny_gradients_beside_huge_ones_keep_their_relative_error(fmt, error, rank, size, device):
    model = models.shard(models.Probe(**SHAPES), device)
    fp8comm.register_fsdp(model, grads=fmt)
    gradients = models.probe(model, gradients_of(rank), device)
    for name in ("huge", "tiny"):
        truth = sum(gradients_of(peer)[name].double() for peer in range(size)) / size
        assert oracle.relative_error(gradients[name], truth) < error


class Witness(nn.Module):
    """Its input's gradient is the weight, as the backward pass has it."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(70, 256) * torch.rand(70, 256) ** 8)

    def forward(self, x):
        self.seen = self.weight.detach().clone()
        return (x * self.weight).sum()


@pytest.mark.ranks(4)
@pytest.mark.parametrize(
    ("fmt", "quantized_again"),
    [
        ("mxfp8", True),
        ("mxfp4", True),
        ("fp8_block", True),
        ("fp8", False),
        ("fp8_tile", False),
        ("nvfp4", False),
        ("int8_hadamard", False),
        ("int8_cubic", True),
    ],
)
def test_after_a_partial_reshard_backward_sees_the_forward_weights(fmt, quantized_again, device):
    model = models.shard(
        models.seeded(Witness),
        device,
        reshard_after_forward=2,
        mp_policy=MixedPrecisionPolicy(torch.bfloat16),
    )
    fp8comm.register_fsdp(model, weights=fmt, grads=None)
    x = torch.ones(70, 256, dtype=torch.bfloat16, device=device, requires_grad=True)
    loss = model(x)
    with fp8comm.count() as again:
        loss.backward()
    oracle.assert_same(x.grad, model.seen)
    assert again.calls == 1
    assert (again.bytes_sent < again.plain_bytes) == quantized_again


@pytest.mark.parametrize("wrap", ["fsdp", "ddp"])
@pytest.mark.parametrize("fmt", ["mxfp8", "nvfp4", "int8_cubic", "int8_block", "int4_hadamard"])
def test_inf_in_one_loss_makes_the_scaler_skip_the_step_on_all_ranks(wrap, fmt, rank, device):
    scaler = torch.amp.GradScaler(device.type, init_scale=256.0)
    options = {"grads": fmt, "error_feedback": fp8comm.ErrorFeedback(loss_scale=scaler)}
    # No vectors: they travel exactly, and would carry the Inf whatever the format does.
    model = models.seeded(models.Stack, (8, 128), nn.Linear(128, 48, bias=False))
    if wrap == "fsdp":
        models.shard(model, device, mp_policy=MixedPrecisionPolicy(torch.float16))
        fp8comm.register_fsdp(model, **options)
    else:
        model = models.replicate(model, device)
        fp8comm.register_ddp(model, **options)
    (weight,) = model.parameters()
    optimizer = torch.optim.SGD([weight], lr=1.0)
    for step, overflows in enumerate([False, True, False]):
        before, scale = models.whole(weight), scaler.get_scale()
        factor = torch.inf if overflows and rank == 1 else 1.0
        scaler.scale(models.loss_of(model, device, step) * factor).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        assert torch.equal(models.whole(weight), before) == overflows
        assert scaler.get_scale() == (scale / 2 if overflows else scale)
        assert models.whole(weight).isfinite().all()
