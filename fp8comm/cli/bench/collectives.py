"""Time the collectives over a range of sizes, against two bfloat16 baselines. Needs torchrun.

The baselines are stock torch.distributed, and `exact`, which is this library's transport without
quantization. A gather's time includes decoding. On the CPUs of one host, MPI is timed too if mpi4py
is installed. Given the rates of both links, it also computes an ideal bfloat16 ring's time, and
what `fp8comm bench estimate` predicts.
"""

import argparse
import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from fp8comm import _text
from fp8comm.cli import options
from fp8comm.cli.bench import cost_model, estimate, mpi, report, timing, workload
from fp8comm.cli.bench.report import Result
from fp8comm.cli.bench.workload import BASELINES, STOCK, Workload
from fp8comm.cli.world import join
from fp8comm.formats import FORMAT_NAMES

COLUMNS: report.Columns = (
    ("collective", "collective", str),
    ("size", "size", _text.size),
    ("format", "format", str),
    ("time", "seconds", report.duration),
    ("algbw GB/s", "algorithm_bandwidth", lambda rate: f"{rate / 1e9:.3f}"),
    ("busbw GB/s", "bus_bandwidth", lambda rate: f"{rate / 1e9:.3f}"),
    ("error", "error", "{:.2%}".format),
    ("vs stock", "speedup_over_stock", report.ratio),
    ("vs exact", "speedup_over_exact", report.ratio),
    ("vs faster", "speedup", report.ratio),
    ("vs MPI", "speedup_over_mpi", report.ratio),
    ("ideal ring", "ring_seconds", report.duration),
    ("vs ring", "speedup_over_ring", report.ratio),
    ("model", "model_seconds", report.duration),
    ("time / model", "times_model", report.ratio),
)
LEGEND = """\
size: each rank's input. Bandwidths count bfloat16 bytes, as nccl-tests would.
vs: how many times as fast as that baseline, or as the faster of stock and exact."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    workload.add_arguments(parser, sizes=("4KiB", "32KiB", "256KiB", "2MiB", "8MiB", "32MiB"))
    parser.add_argument("--unplanned", action="store_true", help="time plain calls, not plans")
    parser.add_argument("--no-mpi", action="store_true", help="do not time MPI")
    parser.add_argument(
        "--within-nodes", type=options.format_name, metavar="NAME", help="a sum's first hop"
    )
    estimate.add_rates(parser)
    options.add_shared(parser, seconds=2.0, plots=True)
    parser.add_argument("--title", help="of the plot; None is the settings")


def run(args: argparse.Namespace) -> None:
    with join(args.device, needs_peers=True) as world, contextlib.ExitStack() as stack:
        mpi_ranks = None if args.no_mpi else stack.enter_context(mpi.started(world))
        settings = {**world.settings, "calls": "plain" if args.unplanned else "planned"}
        if args.within_nodes:
            settings["within nodes"] = args.within_nodes
        cluster, links = estimate.measure_cluster(world, args)
        settings |= links
        results: list[Result] = []
        for work in workload.selected(world, args, args.within_nodes):
            for row in compare(work, args.formats, args.seconds, not args.unplanned, mpi_ranks):
                results.append({**row, **_computed(cluster, work, row)} if cluster else row)
        notes = LEGEND, "", *verdicts(results)
        report.publish(args, world.device, settings, COLUMNS, results, notes, _draw, "collective")


def verdicts(results: Sequence[Result]) -> Iterator[str]:
    """A format wins from a size if it beats both baselines there and at every larger size."""
    for collective, rows in report.grouped(results, "collective").items():
        wins, losers = [], []
        for fmt, sweep in report.grouped(rows, "format").items():
            if fmt not in FORMAT_NAMES or fmt in BASELINES:
                continue
            if won := list(itertools.takewhile(lambda row: row["speedup"] > 1, sweep[::-1])):
                largest = f"{report.ratio(won[0]['speedup'])} at {_text.size(won[0]['size'])}"
                wins.append(f"{fmt} wins from {_text.size(won[-1]['size'])} ({largest})")
            else:
                losers.append(f"{fmt} does not win")
        verdict = "; ".join(wins + losers) if wins else "no format wins"
        yield f"{collective} on this link, against the faster bfloat16 baseline: {verdict}."


def compare(
    work: Workload,
    formats: list[str],
    seconds: float,
    planned: bool,
    mpi_ranks: mpi.Baseline | None,
) -> Iterator[Result]:
    calls = {fmt: work.call(fmt, planned=planned) for fmt in (*BASELINES, *formats)}
    timed: dict[str, Callable[[], object] | timing.SelfTimed] = {**calls}
    bases = {base: base for base in BASELINES}
    if mpi_ranks:
        bases["mpi"] = mpi_ranks.name
        timed[mpi_ranks.name] = timing.SelfTimed(
            functools.partial(mpi_ranks.seconds, work.collective, work.size)
        )
    timings = timing.interleave(timed, work.world.device, seconds)
    faster = min(BASELINES, key=lambda base: timings[base].median)
    for fmt, taken in timings.items():
        speedups = {
            f"speedup_over_{key}": timings[base].times(taken) for key, base in bases.items()
        }
        yield {
            "collective": work.collective,
            "size": work.size,
            "format": fmt,
            "seconds": taken.median,
            "rounds": len(taken),
            "algorithm_bandwidth": work.total_bytes / taken.median,
            "bus_bandwidth": work.ring_bytes / taken.median,
            "error": work.check(fmt, calls[fmt]) if fmt in calls else None,
            **speedups,
            "speedup": speedups[f"speedup_over_{faster}"],
        }


def _computed(cluster: cost_model.Cluster, work: Workload, row: Result) -> Result:
    """The ideal ring's time and the model's, beside a measured one."""
    fmt, seconds = row["format"], row["seconds"]
    ring = cost_model.ring(cluster, work.collective, work.total_bytes)
    computed = {"ring_seconds": ring, "speedup_over_ring": ring / seconds}
    if fmt in FORMAT_NAMES:
        case = work.collective, work.total_bytes, fmt, work.within_nodes(fmt)
        predicted = cost_model.quantized(cluster, *case)
        computed |= {"model_seconds": predicted, "times_model": seconds / predicted}
    return computed


def _draw(axes: Any, results: Sequence[Result]) -> None:
    for fmt, sweep in report.grouped(results, "format").items():
        sizes, speedups = ([row[key] for row in sweep] for key in ("size", "speedup"))
        if fmt in BASELINES:
            style = "--" if fmt == STOCK else ":"
            axes.plot(sizes, speedups, style, color="gray", label=f"bfloat16, {fmt}")
        else:
            axes.plot(sizes, speedups, "o-", label=fmt)
    axes.set(xscale="log", xlabel="each rank's input")
    axes.set_ylabel("times as fast as the faster bfloat16 baseline")
    axes.update_datalim([(sizes[0], 0)])
    axes.set_xticks(sizes, [_text.size(size).replace(".00", "") for size in sizes])
    axes.minorticks_off()
