"""Measure the collectives' extra memory, and how it and their time grow with size. Needs torchrun.

Memory is the peak resident set that Linux reports, or torch's peak on a GPU.
"""

import argparse
import contextlib
import ctypes
import gc
import itertools
import re
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
import torch.distributed as dist

from fp8comm import _text, count
from fp8comm.cli import options
from fp8comm.cli.bench import report, timing, workload
from fp8comm.cli.bench.report import Result
from fp8comm.cli.bench.workload import Workload
from fp8comm.cli.world import barrier, join, largest

COLUMNS: report.Columns = (
    ("collective", "collective", str),
    ("format", "format", str),
    ("call", "call", str),
    ("size", "size", _text.size),
    ("packed", "packed_bytes", _text.size),
    ("extra memory", "extra_bytes", _text.size),
    ("/ packed", "times_packed", report.ratio),
    ("time", "seconds", report.duration),
    ("memory growth", "memory_growth", report.ratio),
    ("time growth", "time_growth", report.ratio),
)
LEGEND = """\
packed: the bytes that a rank sends and receives in one call.
extra memory: the worst rank's peak, beyond its input and output; a plan's own buffer included.
growth: per byte of input, relative to the smallest size. 1.00x is linear."""

_CALLS = 3
_CLEAR_REFS = Path("/proc/self/clear_refs")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    workload.add_arguments(parser, sizes=("32MiB", "320MiB"))
    options.add_shared(parser, seconds=2.0)


def run(args: argparse.Namespace) -> None:
    with join(args.device, needs_peers=True) as world:
        results: list[Result] = []
        for _, group in itertools.groupby(workload.selected(world, args), lambda w: w.collective):
            works = list(group)
            # Memory first: checking results leaves holes in malloc's heap, which would inflate it.
            extras = {
                case: {work: _extra_bytes(work, *case) for work in works}
                for case in itertools.product(dict.fromkeys(args.formats), (True, False))
            }
            for (fmt, planned), measured in extras.items():
                results += _compare(measured, fmt, planned, args.seconds)
        report.publish(args, world.device, world.settings, COLUMNS, results, [LEGEND])


def peak_bytes(device: torch.device, action: Callable[[], object]) -> int:
    """How far memory rises above its present level during `action`."""
    gc.collect()
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        action()
        return torch.cuda.max_memory_allocated(device) - before
    # Memory that malloc has kept would be used again without showing.
    with contextlib.suppress(AttributeError):
        ctypes.CDLL(None).malloc_trim(0)
    try:
        _CLEAR_REFS.write_text("5")  # Sets the peak to the present size.
    except OSError as error:
        raise ValueError(f"measuring CPU memory needs Linux's {_CLEAR_REFS}: {error}") from error
    before = _resident_peak()
    action()
    return _resident_peak() - before


def _resident_peak() -> int:
    return int(re.findall(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text())[0]) << 10


def _compare(
    extras: dict[Workload, int], fmt: str, planned: bool, seconds: float
) -> Iterator[Result]:
    smallest = next(iter(extras))
    world = smallest.world
    calls = {work: work.call(fmt, planned=planned) for work in extras}
    timings = timing.interleave(calls, world.device, seconds)
    for work, extra in extras.items():
        with count() as counted:
            work.check(fmt, calls[work])
        # Whatever one rank sends, another receives.
        packed = 2 * sum(world.gather(counted.bytes_sent)) // world.size
        factor, base = work.size / smallest.size, extras[smallest]
        yield {
            "collective": work.collective,
            "format": fmt,
            "call": "planned" if planned else "plain",
            "size": work.size,
            "packed_bytes": packed,
            "extra_bytes": extra,
            "times_packed": extra / packed,
            "seconds": timings[work].median,
            "memory_growth": extra / base / factor if base > 0 else None,
            "time_growth": timings[work].times(timings[smallest]) / factor,
        }


def _extra_bytes(work: Workload, fmt: str, planned: bool) -> int:
    world = work.world
    # A group keeps a scratch buffer for plain calls, so each measurement gets a new one.
    group = dist.new_group()
    Workload(world, work.collective, 1 << 16).call(fmt, planned=planned, group=group)()

    def action() -> None:
        call = work.call(fmt, planned=planned, group=group)
        for _ in range(_CALLS):
            call()

    extra = peak_bytes(world.device, action)
    barrier(world.device)
    dist.destroy_process_group(group)
    return int(largest(extra))
