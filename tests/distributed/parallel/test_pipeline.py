import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed import pipelining

import fp8comm
from tests.distributed import oracle

pytestmark = pytest.mark.ranks(2, 3)
WIDTH, ROWS, CHUNKS = 64, 4, 6
TAKES_INTEGERS = torch.__version__ >= "2.13"  # Before, a stage required grad of all its inputs.
SCHEDULES = {
    "GPipe": (pipelining.ScheduleGPipe, 1),
    "1F1B": (pipelining.Schedule1F1B, 1),
    "interleaved": (pipelining.ScheduleInterleaved1F1B, 2),
    "zero bubble": (pipelining.ScheduleInterleavedZeroBubble, 2),
}
schedules = pytest.mark.parametrize("schedule", SCHEDULES)


class Layer(nn.Module):
    """Passes on integers too, as a stage does that forwards positions."""

    def __init__(self, index, is_last):
        super().__init__()
        torch.manual_seed(index)
        self.linear, self.is_last = nn.Linear(WIDTH, WIDTH), is_last

    def forward(self, x, *positions):
        y = self.linear(x).tanh() + sum(positions) % 7
        return y if self.is_last else (y, *(each + 1 for each in positions))


class Wire(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, activations, grads):
        ctx.grads = grads
        return oracle.decoded(x, activations or "exact")

    @staticmethod
    def backward(ctx, grad):
        return oracle.decoded(grad, ctx.grads or "exact"), None, None


def batch(step, device):
    x, target = (
        oracle.values(each, (CHUNKS * ROWS, WIDTH), torch.float32, step) for each in (0, 1)
    )
    positions = torch.arange(len(x))[:, None] + 2**40
    return x.to(device), *[positions.to(device)] * TAKES_INTEGERS, target.to(device)


def train(kind, schedule, rank, size, device, **formats):
    """Returns this rank's stages after two steps, and the last losses if it has them."""
    build, each_rank = SCHEDULES[schedule]
    count = each_rank * size
    stages = [
        kind(Layer(index, index == count - 1).to(device), index, count, device, **formats)
        for index in range(rank, count, size)
    ]
    runner = build(stages if stages[1:] else stages[0], CHUNKS, F.mse_loss, scale_grads=False)
    for step in range(2):
        *inputs, target = batch(step, device)
        losses = []
        runner.step(*inputs * (rank == 0), target=target, losses=losses)
    return stages, losses


def gradients(layers):
    return [parameter.grad for layer in layers for parameter in layer.parameters()]


@schedules
def test_exact_matches_stock(schedule, rank, size, device):
    def outcome(kind, **formats):
        stages, losses = train(kind, schedule, rank, size, device, **formats)
        return gradients(each.submod for each in stages), losses

    ours = outcome(fp8comm.PipelineStage, activations="exact", grads="exact")
    torch.testing.assert_close(ours, outcome(pipelining.PipelineStage), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("schedule", "activations", "grads"),
    [(name, "int8_cubic", "nvfp4") for name in SCHEDULES] + [("1F1B", None, "mxfp8")],
)
def test_values_are_those_of_one_process_that_quantizes_between_layers(
    schedule, activations, grads, rank, size, device
):
    formats = {"activations": activations, "grads": grads}
    stages, _ = train(fp8comm.PipelineStage, schedule, rank, size, device, **formats)
    count = stages[0].num_stages
    layers = [Layer(index, index == count - 1).to(device) for index in range(count)]
    for step in range(2):
        for x, *positions, target in zip(
            *(t.chunk(CHUNKS) for t in batch(step, device)), strict=True
        ):
            for layer in layers[:-1]:
                x, *positions = layer(x, *positions)
                x = Wire.apply(x, activations, grads)
            F.mse_loss(layers[-1](x, *positions), target).backward()
    ours = gradients(each.submod for each in stages)
    torch.testing.assert_close(ours, gradients(layers[rank::size]), rtol=0, atol=0)


def test_counters_hold_what_was_packed_and_what_was_not(rank, size, device):
    formats = {"activations": "mxfp8", "grads": "mxfp4"}
    (stage,), _ = train(fp8comm.PipelineStage, "GPipe", rank, size, device, **formats)
    forward, backward = 2 * CHUNKS * (rank < size - 1), 2 * CHUNKS * (rank > 0)
    sent, elements, scales = stage.counters, ROWS * WIDTH, 16
    assert sent.plain_bytes == (forward + backward) * 4 * elements
    assert sent.bytes_sent == forward * (elements + scales) + backward * (elements // 2 + scales)
    assert sent.stock_bytes == forward * 8 * ROWS * TAKES_INTEGERS


def test_stages_with_different_formats_are_refused_on_all_ranks(rank, size, device):
    def stage(layer, index, *args):
        fmt = "mxfp4" if index == size + 1 else "mxfp8"
        return fp8comm.PipelineStage(layer, index, *args, activations=fmt)

    with pytest.raises(fp8comm.MismatchError, match=f"stage {size + 1} has activations=mxfp4"):
        train(stage, "interleaved", rank, size, device)
    train(fp8comm.PipelineStage, "GPipe", rank, size, device)


def test_an_unknown_format_is_refused_at_once(rank, size, device):
    for formats in ("fp9", ["mxfp8", "fp9"]):
        with pytest.raises(ValueError, match="unknown format 'fp9'"):
            fp8comm.PipelineStage(nn.Identity(), rank, size, device, grads=formats)


@pytest.mark.ranks(2)
def test_ranks_may_hold_unequally_many_stages(rank, device, tmp_path):
    layers = [Layer(index, index == 2).to(device) for index in range(3)]
    formats = {"activations": "mxfp8", "grads": "mxfp4"}
    held = ([0, 2], [1])[rank]
    stages = [fp8comm.PipelineStage(layers[i], i, 3, device, **formats) for i in held]
    schedule = pipelining.schedules._PipelineScheduleRuntime(stages, 1, F.mse_loss)
    (order := tmp_path / "order.csv").write_text("0F0,2F0,2B0,0B0\n1F0,1B0\n")
    schedule._load_csv(order)
    x, *_, target = batch(0, device)
    schedule.step(*[x] * (rank == 0), target=target)
    found = gradients(layers[index] for index in held)
    for layer in layers:
        layer.zero_grad()
    for layer in layers[:-1]:
        x = Wire.apply(*layer(x), *formats.values())
    F.mse_loss(layers[-1](x), target).backward()
    torch.testing.assert_close(found, gradients(layers[index] for index in held), rtol=0, atol=0)
