"""Time building plans for large jobs, and count their kernel launches. Needs no other rank.

It runs one rank on torch's fake backend, which moves no data, with the schedule that NCCL gets.
"""

import argparse
import statistics
import time
from collections.abc import Iterator
from unittest import mock

import torch
import torch.distributed as dist

from fp8comm import _torch_private
from fp8comm.cli import options
from fp8comm.cli.bench import report, timing
from fp8comm.cli.bench.report import Result
from fp8comm.cli.bench.workload import PLANS
from fp8comm.kernels import native

MAX_RANKS = 16384
PIECE = (4, 1024)
COLUMNS: report.Columns = (
    ("collective", "collective", str),
    ("ranks", "ranks", str),
    ("nodes", "nodes", str),
    ("time to build", "seconds", report.duration),
    ("launches", "launches", str),
)
LEGEND = "time: the median of builds on new groups. launches: of kernels, in one call of the plan."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add, count = parser.add_argument, options.between(1, MAX_RANKS)
    add("--ranks", type=count, nargs="+", default=[16, 128, 1024], help="the sizes of the jobs")
    add("--ranks-per-node", type=count, default=8, help="in each of them")
    add("--format", type=options.format_name, default="mxfp8", help="on the wire")
    options.add_files(parser, plots=False)


def run(args: argparse.Namespace) -> int:
    if dist.is_initialized():
        raise ValueError("this makes its own process groups, but there already is one")
    results: list[Result] = []
    for size in report.progress(sorted(set(args.ranks)), "plans"):
        results += _measure(size, args.ranks_per_node, args.format)
    report.publish(args, torch.device("cpu"), {"format": args.format}, COLUMNS, results, [LEGEND])
    return 0


def _measure(size: int, ranks_per_node: int, fmt: str) -> Iterator[Result]:
    for name, make_plan in PLANS.items():
        x = torch.zeros(PIECE, dtype=torch.bfloat16).repeat(1 if name == "all_gather" else size, 1)
        target = {"out": x.repeat(size, 1)} if name == "all_gather" else {}
        seconds = []
        for _ in range(timing.MIN_ROUNDS):
            # Layouts are cached by group, so every build gets a new one.
            _torch_private.init_fake_process_group(rank=size // 2, world_size=size)
            try:
                start = time.perf_counter()
                plan = make_plan(x, fmt, ranks_per_node=ranks_per_node)
                seconds.append(time.perf_counter() - start)
                with mock.patch.object(native, "_run", wraps=native._run) as launch:
                    plan(x, **target)
            finally:
                dist.destroy_process_group()
        yield {
            "collective": name,
            "ranks": size,
            "nodes": -(-size // ranks_per_node),
            "seconds": statistics.median(seconds),
            "launches": launch.call_count,
        }
