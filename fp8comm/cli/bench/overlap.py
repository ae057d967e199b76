"""Time matmuls overlapped with their collective, against one after the other."""

import argparse
import functools
from collections.abc import Callable
from typing import Any

import torch

import fp8comm
from fp8comm.cli import job as jobs
from fp8comm.cli.bench import report, timing
from fp8comm.cli.bench.report import Column
from fp8comm.cli.job import Job
from fp8comm.formats import DTYPES, FORMAT_NAMES
from fp8comm.overlap import BULK, MAX_SPLITS, PIPELINE, RING

Calls = dict[str, Callable[[], object]]

WIDTH_STEP = 16
MAX_WIDTH = 1 << 16
MAX_ELEMENTS = 1 << 30
_DTYPES = {str(dtype).removeprefix("torch."): dtype for dtype in DTYPES}
_COLUMNS = [
    Column("operation", "operation"),
    Column("method", "method"),
    Column("inner", "inner"),
    Column("matmul", "matmul_seconds", report.duration),
    Column("transfer", "transfer_seconds", report.duration),
    Column("in turn", "in_turn_seconds", report.duration),
    Column("overlapped", "overlapped_seconds", report.duration),
    Column("ratio", "ratio", report.ratio),
]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--tokens", type=int, default=4096, help="on all ranks together (default: %(default)s)")
    add("--hidden", type=int, default=2048, help="features that travel (default: %(default)s)")
    add("--inner", type=int, help="the matmul's other size (default: as long as the transfer)")
    add("--format", choices=FORMAT_NAMES, default="mxfp8", help="default: %(default)s")
    add("--dtype", choices=_DTYPES, help="default: bfloat16 on a GPU, float32 on a CPU")
    add("--num-splits", type=int, default=8, help="for pipeline (default: %(default)s)")
    add("--seconds", type=float, default=8, help="for each operation (default: %(default)s)")
    jobs.add_arguments(parser)
    report.add_arguments(parser)


def run(args: argparse.Namespace) -> int:
    _check(args)
    with jobs.join(args.device) as job, fp8comm.Userbuffers(args.tokens) as buffers:
        if job.size < 2 or args.tokens % job.size:
            raise ValueError(
                f"this needs two or more ranks that divide --tokens {args.tokens}, not {job.size}"
            )
        dtype = args.dtype or ("bfloat16" if job.device.type == "cuda" else "float32")
        settings = report.environment(job.device) | job.settings
        settings |= {"tokens": args.tokens, "hidden": args.hidden}
        settings |= {"format": args.format, "dtype": dtype}
        job.say(report.describe(settings))
        problem = _Problem(job, args, _DTYPES[dtype], buffers)
        results = [
            *_measure(job, args, "all_gather_matmul", problem.gather_calls),
            *_measure(job, args, "matmul_reduce_scatter", problem.scatter_calls),
        ]
        job.say(report.table(_COLUMNS, results))
        if job.rank == 0 and args.json:
            report.write_json(args.json, settings, results)
        if job.rank == 0 and args.plot:
            _plot(args, settings, results)
    return 0


class _Problem:
    """For each operation: its matmul alone, its transfer alone, and each method.

    `bulk` hides the transfer behind a matmul of the same size that does not depend on it.
    """

    def __init__(
        self, job: Job, args: argparse.Namespace, dtype: torch.dtype, buffers: fp8comm.Userbuffers
    ) -> None:
        self._job, self._args = job, args
        self._random = functools.partial(torch.randn, dtype=dtype, device=job.device)
        self._options: dict[str, Any] = {"fmt": args.format, "buffers": buffers, "agree": False}

    def gather_calls(self, inner: int) -> Calls:
        tokens, hidden = self._args.tokens, self._args.hidden
        x, whole = self._random(tokens // self._job.size, hidden), self._random(tokens, hidden)
        weight = self._random(hidden, inner)
        gather: Any = functools.partial(fp8comm.all_gather_matmul, x, **self._options)
        return {
            "matmul": lambda: whole @ weight,
            "transfer": lambda: gather([], method=BULK),
            "in turn": lambda: gather(weight, method=BULK),
            RING: lambda: gather(weight, method=RING),
            BULK: lambda: gather([], method=BULK, beside=lambda: whole @ weight),
        }

    def scatter_calls(self, inner: int) -> Calls:
        tokens, hidden = self._args.tokens, self._args.hidden
        x, weight = self._random(tokens, inner), self._random(inner, hidden)
        whole = self._random(tokens, hidden)
        scatter = functools.partial(fp8comm.matmul_reduce_scatter, x, weight, **self._options)

        def transfer(async_op: bool = False) -> Any:
            return fp8comm.reduce_scatter(whole, self._args.format, agree=False, async_op=async_op)

        def bulk() -> None:
            handle = transfer(async_op=True)
            torch.mm(x, weight)
            handle.wait()

        return {
            "matmul": lambda: x @ weight,
            "transfer": transfer,
            "in turn": lambda: scatter(method=BULK),
            RING: lambda: scatter(method=RING),
            PIPELINE: lambda: scatter(method=PIPELINE, num_splits=self._args.num_splits),
            BULK: bulk,
        }


def _measure(
    job: Job, args: argparse.Namespace, operation: str, calls_for: Callable[[int], Calls]
) -> list[dict[str, Any]]:
    inner = args.inner or _matching_width(job, calls_for)
    times = timing.interleave(
        calls_for(inner), job.device, seconds=args.seconds, slowest=job.largest
    )
    matmul, transfer, in_turn = (times.pop(name) for name in ("matmul", "transfer", "in turn"))
    return [
        {
            "operation": operation,
            "method": method,
            "inner": inner,
            "matmul_seconds": matmul.median,
            "transfer_seconds": transfer.median,
            "in_turn_seconds": in_turn.median,
            "overlapped_seconds": overlapped.median,
            "ratio": overlapped.times(in_turn),
        }
        for method, overlapped in times.items()
    ]


def _matching_width(job: Job, calls_for: Callable[[int], Calls]) -> int:
    """The inner size at which the matmul takes as long as the transfer."""

    def seconds(name: str, inner: int) -> float:
        calls = {name: calls_for(inner)[name]}
        times = timing.interleave(calls, job.device, seconds=0, min_rounds=3, slowest=job.largest)
        return times[name].median

    inner = 8 * WIDTH_STEP
    transfer = seconds("transfer", inner)
    for _ in range(4):
        shortfall = transfer / seconds("matmul", inner)
        if abs(shortfall - 1) < 0.05:
            break
        inner = min(MAX_WIDTH, max(1, round(inner * shortfall / WIDTH_STEP)) * WIDTH_STEP)
    return inner


def _check(args: argparse.Namespace) -> None:
    limits = {"tokens": 1 << 20, "hidden": MAX_WIDTH, "inner": MAX_WIDTH, "num_splits": MAX_SPLITS}
    for name, limit in limits.items():
        value = getattr(args, name)
        if value is not None and not 1 <= value <= limit:
            raise ValueError(f"--{name.replace('_', '-')} must be 1 to {limit}, but is {value}")
    if args.tokens * args.hidden > MAX_ELEMENTS:
        raise ValueError(f"--tokens times --hidden may be at most {MAX_ELEMENTS}")
    if not 0 <= args.seconds <= 3600:
        raise ValueError(f"--seconds must be 0 to 3600, but is {args.seconds}")


def _plot(
    args: argparse.Namespace, settings: dict[str, Any], results: list[dict[str, Any]]
) -> None:
    operations = list(dict.fromkeys(result["operation"] for result in results))
    with report.plot(args.plot, report.describe(settings), operations) as panels:
        for operation, axes in panels.items():
            rows = [result for result in results if result["operation"] == operation]
            axes.bar([row["method"] for row in rows], [row["ratio"] for row in rows])
            axes.axhline(1, color="black", label="one after the other")
            axes.set_ylabel("time, relative")
