"""Time expert dispatch and a pipeline step that are mostly communication, beside stock torch.

    launch/nodes.sh --rate 1gbit launch/activations.py

It also measures what a `QuantizedGroup` adds to a call that it passes through.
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
from helpers import options
from torch import Tensor, nn
from torch.distributed import pipelining
from torch.distributed._functional_collectives import all_to_all_single_autograd

import fp8comm
from fp8comm.cli import job as jobs
from fp8comm.cli.bench import report, timing
from fp8comm.cli.options import add_device, add_files

COLUMNS = (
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
PASSED_CALLS = 2000

Step = Callable[[], Tensor]


def tokens(args: argparse.Namespace, job: jobs.Job) -> Tensor:
    torch.manual_seed(job.rank)
    return torch.randn(args.tokens, args.width).to(job.device, torch.bfloat16)


def dispatch(args: argparse.Namespace, job: jobs.Job, fmt: str, by_group: bool = False) -> Step:
    """Tokens go to randomly chosen ranks and come back."""
    x, seeded = tokens(args, job).requires_grad_(), torch.Generator().manual_seed(0)
    chosen = torch.randint(job.size, (job.size, args.tokens), generator=seeded)
    counts = F.one_hot(chosen, job.size).sum(1)
    received, sent = counts[:, job.rank].tolist(), counts[job.rank].tolist()
    swap: Callable[..., Tensor]
    if fmt == "stock" or by_group:
        group: Any = dist.group.WORLD if fmt == "stock" else fp8comm.QuantizedGroup(all_to_all=fmt)
        swap = functools.partial(all_to_all_single_autograd, group=group)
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


def pipeline(args: argparse.Namespace, job: jobs.Job, fmt: str) -> Step:
    """1F1B, with one stage on each rank that computes next to nothing."""
    x, layer = tokens(args, job), Gain(args.width).to(job.device)
    kind: Any = functools.partial(fp8comm.PipelineStage, activations=fmt, grads=fmt)
    kind = pipelining.PipelineStage if fmt == "stock" else kind
    stage = kind(layer, job.rank, job.size, job.device)
    schedule = pipelining.Schedule1F1B(stage, max(MICROBATCHES, job.size), F.mse_loss)

    def step() -> Tensor:
        layer.zero_grad()
        schedule.step(*[x] * (job.rank == 0), target=x, return_outputs=False)
        assert layer.weight.grad is not None
        return layer.weight.grad

    return step


def compare(work: str, steps: dict[str, Step], job: jobs.Job, rounds: int) -> list[report.Result]:
    true, errors = steps["stock"]().float(), {}
    for fmt, step in steps.items():
        errors[fmt] = jobs.largest(((step().float() - true).norm() / true.norm()).item())
        if not errors[fmt] <= ERROR_LIMITS[fmt]:
            raise SystemExit(f"{work} in {fmt} is off by {errors[fmt]:.1%}")
    timings = timing.interleave(steps, job.device, seconds=0, min_rounds=rounds)
    baseline = min(timings["stock"], timings["exact"], key=lambda each: each.median)
    return [
        {
            "work": work,
            "format": fmt,
            "seconds": each.median,
            "speed_up": baseline.times(each),
            "speed_up_over_stock": timings["stock"].times(each),
            "error": errors[fmt],
        }
        for fmt, each in timings.items()
    ]


def added_to_a_passed_call(job: jobs.Job) -> float:
    """The time to start a loss's all-reduce. Waiting for it would bury the difference in noise."""
    loss = torch.zeros((), device=job.device)
    groups = fp8comm.QuantizedGroup(all_reduce="mxfp8"), dist.group.WORLD
    samples: tuple[list[float], ...] = [], []
    for _ in range(PASSED_CALLS):
        for group, seconds in zip(groups, samples, strict=True):
            start = time.perf_counter()
            work = dist.all_reduce(loss, group=group, async_op=True)
            seconds.append(time.perf_counter() - start)
            work.wait()
    return jobs.largest(statistics.median(samples[0]) - statistics.median(samples[1]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=options.positive, default=8192, help="for each rank")
    parser.add_argument("--width", type=options.positive, default=2048)
    parser.add_argument("--rounds", type=options.positive, default=7)
    add_device(parser)
    add_files(parser, plots=False)
    args = parser.parse_args()
    works: dict[str, Callable[..., Step]] = {
        "functional.all_to_all": dispatch,
        "QuantizedGroup": functools.partial(dispatch, by_group=True),
        "PipelineStage": pipeline,
    }
    with jobs.join(args.device) as job:
        if job.size < 2:
            parser.error("this needs two ranks or more")
        results = []
        for work in report.progress(works, "works"):
            steps = {fmt: works[work](args, job, fmt) for fmt in ERROR_LIMITS}
            results += compare(work, steps, job, args.rounds)
        added = added_to_a_passed_call(job)
        results.append({"work": "added to a call that passes through", "seconds": added})
        settings = {**job.settings, "tokens": args.tokens, "width": args.width}
        report.publish(args, job.device, settings, COLUMNS, results, [LEGEND])


if __name__ == "__main__":
    main()
