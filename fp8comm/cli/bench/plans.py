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
from fp8comm.cli.bench import report, timing
from fp8comm.cli.bench.report import Column, Result
from fp8comm.cli.bench.workload import PLANS
from fp8comm.formats import FORMAT_NAMES
from fp8comm.kernels import native

MAX_RANKS = 16384
PIECE = (4, 1024)
COLUMNS = (
    Column("collective", "collective"),
    Column("ranks", "ranks"),
    Column("nodes", "nodes"),
    Column("time to build", "seconds", report.duration),
    Column("launches", "launches"),
)
LEGEND = "time: the median of builds on new groups. launches: of kernels, in one call of the plan."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    default = "(default: %(default)s)"
    parser.add_argument("--ranks", type=int, nargs="+", default=[16, 128, 1024], help=default)
    parser.add_argument("--ranks-per-node", type=int, default=8, help=default)
    parser.add_argument("--format", choices=FORMAT_NAMES, default="mxfp8", help=default)
    report.add_arguments(parser, plots=False)


def run(args: argparse.Namespace) -> int:
    if not 1 <= min(args.ranks) <= max(args.ranks) <= MAX_RANKS:
        raise ValueError(f"--ranks goes from 1 to {MAX_RANKS}, but got {args.ranks}")
    if args.ranks_per_node < 1:
        raise ValueError(f"--ranks-per-node must be positive, but is {args.ranks_per_node}")
    if dist.is_initialized():
        raise ValueError("this makes its own process groups, but there already is one")
    results: list[Result] = []
    for size in report.progress(sorted(set(args.ranks)), "plans"):
        results += _measure(size, args.ranks_per_node, args.format)
    settings = {"format": args.format, **report.environment(torch.device("cpu"))}
    report.publish(args, settings, COLUMNS, results, [LEGEND])
    return 0


def _measure(size: int, ranks_per_node: int, fmt: str) -> Iterator[Result]:
    for name, make_plan in PLANS.items():
        x = torch.zeros(PIECE, dtype=torch.bfloat16).repeat(1 if name == "all_gather" else size, 1)
        options = {"out": x.repeat(size, 1)} if name == "all_gather" else {}
        seconds = []
        for _ in range(timing.MIN_ROUNDS):
            # Layouts are cached by group, so every build gets a new one.
            _torch_private.init_fake_process_group(rank=size // 2, world_size=size)
            try:
                start = time.perf_counter()
                plan = make_plan(x, fmt, ranks_per_node=ranks_per_node)
                seconds.append(time.perf_counter() - start)
                with mock.patch.object(native, "_run", wraps=native._run) as launch:
                    plan(x, **options)
            finally:
                dist.destroy_process_group()
        yield {
            "collective": name,
            "ranks": size,
            "nodes": -(-size // ranks_per_node),
            "seconds": statistics.median(seconds),
            "launches": launch.call_count,
        }
