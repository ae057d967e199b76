"""Time expert dispatch and a pipeline step that are mostly communication, beside stock torch.

Needs torchrun. It also measures what a `QuantizedGroup` adds to a call that it passes through.
"""

import argparse
import functools
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

import fp8comm
from fp8comm import _torch_private
from fp8comm.cli import options
from fp8comm.cli.bench import report, timing
from fp8comm.cli.world import World, join, largest

COLUMNS: report.Columns = (
    ("work", "work", str),
    ("format", "format", str),
    ("time", "seconds", report.duration),
    ("speed-up", "speed_up", report.ratio),
    ("over stock", "speed_up_over_stock", report.ratio),
    ("error", "error", "{:.2%}".format),
)
LEGEND = """time: a forward and a backward pass in bfloat16.
speed-up: over the faster of stock and `exact`.
error: of a gradient that has made every trip, against stock's."""
ERROR_LIMITS = {"stock": 0, "exact": 0, "int8_cubic": 0.02, "mxfp8": 0.08, "int4_hadamard": 0.25}
MICROBATCHES = 4

Step = Callable[[], Tensor]


def tokens(args: argparse.Namespace, world: World) -> Tensor:
    torch.manual_seed(world.rank)
    return torch.randn(args.tokens, args.width).to(world.device, torch.bfloat16)


def dispatch(args: argparse.Namespace, world: World, fmt: str, by_group: bool = False) -> Step:
    """Tokens go to randomly chosen ranks and come back."""
    x, seeded = tokens(args, world).requires_grad_(), torch.Generator().manual_seed(0)
    chosen = torch.randint(world.size, (world.size, args.tokens), generator=seeded)
    counts = F.one_hot(chosen, world.size).sum(1)
    received, sent = counts[:, world.rank].tolist(), counts[world.rank].tolist()
    swap: Callable[..., Tensor]
    if fmt == "stock" or by_group:
        group: Any = dist.group.WORLD if fmt == "stock" else fp8comm.QuantizedGroup(all_to_all=fmt)
        swap = functools.partial(_torch_private.all_to_all_with_autograd, group=group)
    else:
        swap = lambda x, *splits: fp8comm.functional.all_to_all(x, fmt, *splits)  # noqa: E731

    def step() -> Tensor:
        y = swap(swap(x, received, sent) * 0.7, sent, received)
        return torch.autograd.grad(y, x, y.detach() + 0)[0] + 0

    return step


class Gain(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.linspace(0.5, 1, width, dtype=torch.bfloat16))

    def forward(self, x: Tensor) -> Tensor:
        return x * self.weight


def pipeline(args: argparse.Namespace, world: World, fmt: str) -> Step:
    """1F1B, with one stage on each rank that computes next to nothing."""
    from torch.distributed import pipelining  # A slow import.

    x, layer = tokens(args, world), Gain(args.width).to(world.device)
    kind: Any = functools.partial(fp8comm.PipelineStage, activations=fmt, grads=fmt)
    kind = pipelining.PipelineStage if fmt == "stock" else kind
    stage = kind(layer, world.rank, world.size, world.device)
    schedule = pipelining.Schedule1F1B(stage, max(MICROBATCHES, world.size), F.mse_loss)

    def step() -> Tensor:
        layer.zero_grad()
        schedule.step(*[x] * (world.rank == 0), target=x, return_outputs=False)
        assert layer.weight.grad is not None
        return layer.weight.grad

    return step


def compare(work: str, steps: dict[str, Step], world: World, rounds: int) -> list[report.Result]:
    true, errors = steps["stock"]().float(), {}
    for fmt, step in steps.items():
        errors[fmt] = largest(((step().float() - true).norm() / true.norm()).item())
        if not errors[fmt] <= ERROR_LIMITS[fmt]:
            raise report.WrongResult(f"{work} in {fmt} is off by {errors[fmt]:.1%}")
    timings = timing.interleave(steps, world.device, seconds=0, min_rounds=rounds)
    baseline = min(timings["stock"], timings["exact"], key=lambda taken: taken.median)
    return [
        {
            "work": work,
            "format": fmt,
            "seconds": taken.median,
            "speed_up": baseline.times(taken),
            "speed_up_over_stock": timings["stock"].times(taken),
            "error": errors[fmt],
        }
        for fmt, taken in timings.items()
    ]


def added_to_a_passed_call(world: World, rounds: int) -> float:
    """How much longer it takes to start a scalar's all-reduce on a `QuantizedGroup`, in seconds."""
    loss = torch.zeros((), device=world.device)

    def time_to_start(group: Any, repeats: int) -> float:
        seconds = []
        for _ in range(repeats):
            start = time.perf_counter()
            work = dist.all_reduce(loss, group=group, async_op=True)
            seconds.append(time.perf_counter() - start)
            work.wait()  # Not timed: the network's noise would bury the difference.
        return repeats * statistics.median(seconds)

    groups = fp8comm.QuantizedGroup(all_reduce="mxfp8"), dist.group.WORLD
    calls = {group: timing.SelfTimed(functools.partial(time_to_start, group)) for group in groups}
    quantized, stock = timing.interleave(calls, world.device, seconds=0, min_rounds=rounds).values()
    return quantized.median - stock.median


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--tokens", type=options.positive, default=8192, help="for each rank")
    parser.add_argument("--width", type=options.positive, default=2048, help="of a token")
    parser.add_argument("--rounds", type=options.positive, default=7, help="timed steps")
    options.add_shared(parser)


def run(args: argparse.Namespace) -> None:
    works: dict[str, Callable[..., Step]] = {
        "functional.all_to_all": dispatch,
        "QuantizedGroup": functools.partial(dispatch, by_group=True),
        "PipelineStage": pipeline,
    }
    with join(args.device, needs_peers=True) as world:
        results = []
        for work in report.progress(works, "works"):
            steps = {fmt: works[work](args, world, fmt) for fmt in ERROR_LIMITS}
            results += compare(work, steps, world, args.rounds)
        added = added_to_a_passed_call(world, args.rounds)
        results.append({"work": "added to a call that passes through", "seconds": added})
        settings = {**world.settings, "tokens": args.tokens, "width": args.width}
        report.publish(args, world.device, settings, COLUMNS, results, [LEGEND])
