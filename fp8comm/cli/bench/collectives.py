"""Time the collectives over a range of sizes, against two bfloat16 baselines. Needs torchrun.

The baselines are stock torch.distributed, and `exact`, which is this library's transport without
quantization. A gather's time includes decoding.
"""

import argparse
import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path

from fp8comm import _text
from fp8comm.cli.bench import report, timing, workload
from fp8comm.cli.bench.report import Column, Result
from fp8comm.cli.bench.workload import STOCK, Workload

BASELINES = (STOCK, "exact")
COLUMNS = (
    Column("collective", "collective"),
    Column("size", "size", _text.size),
    Column("format", "format"),
    Column("time", "seconds", report.duration),
    Column("algbw GB/s", "algorithm_bandwidth", lambda rate: f"{rate / 1e9:.3f}"),
    Column("busbw GB/s", "bus_bandwidth", lambda rate: f"{rate / 1e9:.3f}"),
    Column("error", "error", "{:.2%}".format),
    Column("vs stock", "speedup_over_stock", report.ratio),
    Column("vs exact", "speedup_over_exact", report.ratio),
    Column("vs faster", "speedup", report.ratio),
)
LEGEND = """\
size: each rank's input. Bandwidths count bfloat16 bytes, as nccl-tests would.
vs: how many times as fast as that baseline, or as the faster of the two."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    workload.add_arguments(parser, sizes=("4KiB", "32KiB", "256KiB", "2MiB", "8MiB", "32MiB"))
    parser.add_argument(
        "--unplanned", action="store_true", help="time plain calls, which agree first, not plans"
    )
    workload.add_seconds(parser)
    report.add_arguments(parser)
    parser.add_argument("--title", help="of the plot (default: the settings)")


def run(args: argparse.Namespace) -> int:
    cases, formats = workload.cases(args)
    with workload.join(args) as job:
        results: list[Result] = []
        for name, size in report.progress(cases, "collectives", show=job.rank == 0):
            results += _compare(Workload(job, name, size), formats, args)
        calls = "plain" if args.unplanned else "planned"
        settings = {**job.settings, "calls": calls, **report.environment(job.device)}
        if job.rank == 0:
            report.publish(args, settings, COLUMNS, results, [LEGEND, "", *verdicts(results)])
            if args.plot:
                _plot(args.plot, args.title or report.describe(settings), results)
    return 0


def winning(sweep: Sequence[Result]) -> list[Result]:
    """A format wins from a size if it beats both baselines there and at every larger size."""
    return list(itertools.takewhile(lambda row: row["speedup"] > 1, reversed(sweep)))[::-1]


def verdicts(results: Sequence[Result]) -> Iterator[str]:
    for collective, rows in report.grouped(results, "collective").items():
        wins, losers = [], []
        for fmt, sweep in report.grouped(rows, "format").items():
            if fmt in BASELINES:
                continue
            if won := winning(sweep):
                largest = f"{report.ratio(won[-1]['speedup'])} at {_text.size(won[-1]['size'])}"
                wins.append(f"{fmt} wins from {_text.size(won[0]['size'])} ({largest})")
            else:
                losers.append(f"{fmt} does not win")
        verdict = "; ".join(wins + losers) if wins else "no format wins"
        yield f"{collective} on this link, against the faster bfloat16 baseline: {verdict}."


def _compare(work: Workload, formats: Sequence[str], args: argparse.Namespace) -> Iterator[Result]:
    names = dict.fromkeys((*BASELINES, *formats))
    calls = {fmt: work.call(fmt, planned=not args.unplanned) for fmt in names}
    timings = timing.interleave(
        calls, work.job.device, seconds=args.seconds, slowest=work.job.largest
    )
    for fmt, taken in timings.items():
        speedups = {f"speedup_over_{base}": timings[base].times(taken) for base in BASELINES}
        faster = min(BASELINES, key=lambda base: timings[base].median)
        yield {
            "collective": work.collective,
            "size": work.size,
            "format": fmt,
            "seconds": taken.median,
            "rounds": len(taken.samples),
            "algorithm_bandwidth": work.total_bytes / taken.median,
            "bus_bandwidth": work.ring_bytes / taken.median,
            "error": work.check(fmt, calls[fmt]),
            **speedups,
            "speedup": speedups[f"speedup_over_{faster}"],
        }


def _plot(path: Path, title: str, results: Sequence[Result]) -> None:
    collectives = report.grouped(results, "collective")
    with report.plot(path, title, list(collectives)) as panels:
        for collective, axes in panels.items():
            for fmt, sweep in report.grouped(collectives[collective], "format").items():
                sizes, speedups = ([row[key] for row in sweep] for key in ("size", "speedup"))
                if fmt in BASELINES:
                    style = "--" if fmt == STOCK else ":"
                    axes.plot(sizes, speedups, style, color="gray", label=f"bfloat16, {fmt}")
                else:
                    axes.plot(sizes, speedups, "o-", label=fmt)
            axes.set(xscale="log", xlabel="each rank's input")
            axes.set_xticks(sizes, [_text.size(size).replace(".00", "") for size in sizes])
            axes.minorticks_off()
        first = next(iter(panels.values()))
        first.set(ylabel="times as fast as the faster bfloat16 baseline", ylim=(0, None))
