"""Time matmuls overlapped with their collective, against one after the other."""

import argparse
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

import fp8comm
from fp8comm.cli import options
from fp8comm.cli.bench import report, timing
from fp8comm.cli.bench.report import Result
from fp8comm.cli.world import join
from fp8comm.overlap import BULK, MAX_SPLITS, PIPELINE, RING

Calls = dict[str, Callable[[], object]]

WIDTH_STEP = 16
MAX_WIDTH = 1 << 16
MAX_ELEMENTS = 1 << 30
COLUMNS: report.Columns = (
    ("operation", "operation", str),
    ("method", "method", str),
    ("inner", "inner", str),
    ("matmul", "matmul_seconds", report.duration),
    ("transfer", "transfer_seconds", report.duration),
    ("in turn", "in_turn_seconds", report.duration),
    ("overlapped", "overlapped_seconds", report.duration),
    ("ratio", "ratio", report.ratio),
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add, width = parser.add_argument, options.between(1, MAX_WIDTH)
    add("--tokens", type=options.between(1, 1 << 20), default=4096, help="on all ranks together")
    add("--hidden", type=width, default=2048, help="features that travel")
    add("--inner", type=width, help="the matmul's other size; None matches the transfer's time")
    add("--format", type=options.format_name, default="mxfp8", help="on the wire")
    add("--dtype", choices=options.DTYPE_NAMES, help="None is bfloat16 on a GPU, else float32")
    add("--num-splits", type=options.between(1, MAX_SPLITS), default=8, help="for pipeline")
    options.add_shared(parser, seconds=8.0, plots=True)


def run(args: argparse.Namespace) -> None:
    if args.tokens * args.hidden > MAX_ELEMENTS:
        raise ValueError(f"--tokens times --hidden may be at most {MAX_ELEMENTS}")
    with join(args.device) as world, fp8comm.Userbuffers(args.tokens) as buffers:
        if world.size < 2 or args.tokens % world.size:
            raise ValueError(
                f"this needs two or more ranks that divide --tokens {args.tokens}, not {world.size}"
            )
        device = world.device
        args.dtype = args.dtype or ("bfloat16" if device.type == "cuda" else "float32")
        random = functools.partial(torch.randn, dtype=getattr(torch, args.dtype), device=device)
        shared = {"fmt": args.format, "buffers": buffers, "agree": False}
        results: list[Result] = []
        for name, calls in ("all_gather_matmul", _gathers), ("matmul_reduce_scatter", _scatters):
            results += _measure(name, functools.partial(calls, args, random, shared), args, device)
        sizes = {key: getattr(args, key) for key in ("tokens", "hidden", "format", "dtype")}
        settings = world.settings | sizes
        report.publish(args, device, settings, COLUMNS, results, (), _draw, "operation")


# `_gathers` and `_scatters` return the calls to time: the matmul alone, the transfer alone, and
# each method. `bulk` hides the transfer behind an independent matmul of the same size.


def _gathers(args: argparse.Namespace, random: Callable, shared: dict, inner: int) -> Calls:
    whole, weight = random(args.tokens, args.hidden), random(args.hidden, inner)
    x = random(args.tokens // torch.distributed.get_world_size(), args.hidden)
    gather: Any = functools.partial(fp8comm.all_gather_matmul, x, **shared)
    return {
        "matmul": lambda: whole @ weight,
        "transfer": lambda: gather([], method=BULK),
        "in_turn": lambda: gather(weight, method=BULK),
        RING: lambda: gather(weight, method=RING),
        BULK: lambda: gather([], method=BULK, beside=lambda: whole @ weight),
    }


def _scatters(args: argparse.Namespace, random: Callable, shared: dict, inner: int) -> Calls:
    x, weight = random(args.tokens, inner), random(inner, args.hidden)
    whole = random(args.tokens, args.hidden)
    scatter = functools.partial(fp8comm.matmul_reduce_scatter, x, weight, **shared)
    transfer: Any = functools.partial(fp8comm.reduce_scatter, whole, args.format, agree=False)

    def bulk() -> None:
        handle = transfer(async_op=True)
        torch.mm(x, weight)
        handle.wait()

    return {
        "matmul": lambda: x @ weight,
        "transfer": transfer,
        "in_turn": lambda: scatter(method=BULK),
        RING: lambda: scatter(method=RING),
        PIPELINE: lambda: scatter(method=PIPELINE, num_splits=args.num_splits),
        BULK: bulk,
    }


def _measure(
    name: str, calls_for: Callable[[int], Calls], args: argparse.Namespace, device: torch.device
) -> Iterator[Result]:
    inner = args.inner or _matching_width(calls_for, device)
    times = timing.interleave(calls_for(inner), device, args.seconds)
    parts = {part: times.pop(part) for part in ("matmul", "transfer", "in_turn")}
    for method, overlapped in times.items():
        yield {
            "operation": name,
            "method": method,
            "inner": inner,
            **{f"{part}_seconds": taken.median for part, taken in parts.items()},
            "overlapped_seconds": overlapped.median,
            "ratio": overlapped.times(parts["in_turn"]),
        }


def _matching_width(calls_for: Callable[[int], Calls], device: torch.device) -> int:
    """The inner size at which the matmul takes as long as the transfer."""

    def seconds(name: str, inner: int) -> float:
        calls = {name: calls_for(inner)[name]}
        return timing.interleave(calls, device, seconds=0, min_rounds=3)[name].median

    inner = 8 * WIDTH_STEP
    transfer = seconds("transfer", inner)
    for _ in range(4):
        shortfall = transfer / seconds("matmul", inner)
        if abs(shortfall - 1) < 0.05:
            break
        inner = min(MAX_WIDTH, max(1, round(inner * shortfall / WIDTH_STEP)) * WIDTH_STEP)
    return inner


def _draw(axes: Any, results: Sequence[Result]) -> None:
    axes.bar([row["method"] for row in results], [row["ratio"] for row in results])
    axes.axhline(1, color="black", label="one after the other")
    axes.set_ylabel("time, relative")
