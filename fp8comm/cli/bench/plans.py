"""Time building plans for large jobs, and calling a small one. Needs no torchrun.

Plans are built by one rank on torch's fake backend, which moves no data, with the schedule that
NCCL gets. The small one runs on two processes over loopback, beside stock gloo.
"""

import argparse
import gc
import os
import statistics
import sys
import tempfile
import time
from multiprocessing.queues import SimpleQueue

import torch
import torch.distributed as dist

from fp8comm.cli import options
from fp8comm.cli.bench import collectives, report, timing
from fp8comm.cli.bench.report import Result
from fp8comm.cli.bench.workload import PLANS, Workload
from fp8comm.cli.world import World, fake_job

SMALL_BYTES = 4096
MAX_RANKS = 16384
PIECE = (4, 1024)
COLUMNS: report.Columns = (
    ("collective", "collective", str),
    ("ranks", "ranks", str),
    ("nodes", "nodes", str),
    ("time to build", "seconds", report.duration),
    ("launches", "launches", str),
    ("4 KiB call", "call_seconds", report.duration),
    ("/ stock", "times_stock", report.ratio),
)
LEGEND = """\
time: the median of builds on new groups. launches: of kernels, in one call of the plan.
4 KiB call: with a gather's decoding; `/ stock` divides it by the time of stock gloo in bfloat16."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add, count = parser.add_argument, options.between(1, MAX_RANKS)
    add("--ranks", type=count, nargs="+", default=[16, 128, 1024], help="the sizes of the jobs")
    add("--ranks-per-node", type=count, default=8, help="in each of them")
    add("--format", type=options.format_name, default="mxfp8", help="on the wire")
    options.add_shared(parser, seconds=2.0, device=False)


def run(args: argparse.Namespace) -> None:
    sizes = report.progress(sorted({2, *args.ranks}), "plans")
    results = [_built(name, size, args) for size in sizes for name in PLANS]
    calls = torch.multiprocessing.get_context("spawn").SimpleQueue()
    with tempfile.TemporaryDirectory() as folder:
        setup = f"file://{folder}/store", args.format, args.seconds, calls
        torch.multiprocessing.spawn(_call_small_plans, setup, nprocs=2)
    results = [{**row, **calls.get()} if row["ranks"] == 2 else row for row in results]
    report.publish(args, torch.device("cpu"), {"format": args.format}, COLUMNS, results, [LEGEND])


def _built(name: str, size: int, args: argparse.Namespace) -> Result:
    x = torch.zeros(PIECE, dtype=torch.bfloat16).repeat(1 if name == "all_gather" else size, 1)
    seconds = []
    for _ in range(timing.MIN_ROUNDS):
        with fake_job(size):
            gc.collect()  # A full collection takes longer than a build, and would fall on some.
            start = time.perf_counter()
            plan = PLANS[name](x, args.format, ranks_per_node=args.ranks_per_node)
            seconds.append(time.perf_counter() - start)
    row = {"collective": name, "ranks": size, "nodes": -(-size // args.ranks_per_node)}
    return row | {"seconds": statistics.median(seconds), "launches": len(plan._exchange.tables)}


def _call_small_plans(rank: int, store: str, fmt: str, seconds: float, calls: SimpleQueue) -> None:
    if sys.platform == "linux":
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", store, rank=rank, world_size=2)
    for name in PLANS:
        work = Workload(World(torch.device("cpu")), name, SMALL_BYTES)
        *_, row = collectives.compare(work, [fmt], seconds, True, None)
        if rank == 0:
            calls.put(
                {"call_seconds": row["seconds"], "times_stock": 1 / row["speedup_over_stock"]}
            )
    dist.destroy_process_group()
