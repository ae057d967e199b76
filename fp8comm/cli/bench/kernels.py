"""`fp8comm bench kernels`: each format's kernels beside a plain copy and other implementations."""

import argparse
import functools
import importlib.util
import math
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from fp8comm import _C, _text, kernels
from fp8comm.cli.bench import report, timing
from fp8comm.cli.bench.kernel_baselines import BASELINES, Codec, reference, relative_error
from fp8comm.cli.bench.report import Column
from fp8comm.formats import DTYPES, FORMAT_NAMES, Format, get_format
from fp8comm.storage import QuantizedTensorStorage, quantize

KERNELS = ("quantize", "dequantize", "reduce")
SHAPES = {"cpu": (8192, 4096), "cuda": (16384, 8192)}
MAX_ELEMENTS = 1 << 32
MAX_RANKS = 64

_DTYPES = {str(dtype).removeprefix("torch."): dtype for dtype in DTYPES}
_COLUMNS = (
    Column("format", "format"),
    Column("kernel", "kernel"),
    Column("time", "seconds", report.duration),
    Column("/ copy", "times_copy", report.ratio),
    Column("GB/s", "bytes_per_second", lambda rate: f"{rate / 1e9:.1f}"),
    Column("of copy's", "share_of_copy_bandwidth", "{:.0%}".format),
    Column("allocating", "allocating_seconds", report.duration),
    *(Column(name, f"{name}_times_native", report.ratio) for name in BASELINES),
)
_LEGEND = """\
time: into existing memory; `/ copy` divides it by the time of copying the input.
GB/s: the bytes that must be read and written; a tensor-wide amax reads the input once more.
reduce: the mean of one plain tensor and the other ranks' quantized ones.
Baselines allocate their output, so each is a multiple of our time when `allocating`."""


class WrongResult(Exception):
    pass


class Kernel(NamedTuple):
    in_place: Callable[[], object]
    allocating: Callable[[], object]
    nbytes: int


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    any_of = "any of %(choices)s (default: all)"
    for option, names in {"--formats": FORMAT_NAMES, "--kernels": KERNELS}.items():
        add(option, nargs="+", choices=names, default=names, metavar="NAME", help=any_of)
    add(
        "--baselines",
        nargs="*",
        choices=list(BASELINES),
        metavar="NAME",
        help="any of %(choices)s, or nothing for a quick run (default: all that are installed)",
    )
    add("--device", choices=list(SHAPES), help="default: cuda if there is a GPU")
    add("--dtype", choices=list(_DTYPES), default="bfloat16", help="default: %(default)s")
    add(
        "--shape",
        type=int,
        nargs=2,
        metavar=("ROWS", "COLS"),
        help="default: 8192 4096 on the CPU, 16384 8192 on a GPU",
    )
    add("--ranks", type=int, default=2, help="terms that reduce adds (default: %(default)s)")
    add("--threads", type=int, default=1, help="CPU threads (default: %(default)s)")
    add("--seconds", type=float, default=0.5, help="to time each kernel (default: %(default)s)")
    report.add_arguments(parser)


def run(args: argparse.Namespace) -> int:
    """Returns 1 if a kernel's output was wrong. Raises ValueError for bad settings."""
    device = torch.device(args.device or ("cuda" if torch.cuda.is_available() else "cpu"))
    shape = tuple(args.shape or SHAPES[device.type])
    _check_settings(args, device, shape)
    torch.set_num_threads(args.threads)
    settings = {
        **report.environment(device),
        "shape": "×".join(map(str, shape)),
        "dtype": args.dtype,
        "ranks": args.ranks,
    }
    print(report.describe(settings), flush=True)

    generator = torch.Generator(device).manual_seed(0)
    x = torch.randn(shape, generator=generator, device=device).to(_DTYPES[args.dtype])
    results: list[dict[str, Any]] = []
    notes: list[str] = []
    status = 0
    for name in report.progress(list(dict.fromkeys(args.formats)), "formats"):
        try:
            results += _measure(get_format(name), x, args, notes)
        except WrongResult as error:
            print(f"error: {error}", file=sys.stderr)
            status = 1
    if results:
        copy = report.duration(min(result["copy_seconds"] for result in results))
        notes.insert(0, f"Copying the input, {_text.size(x.nbytes)}, takes {copy}.")
        print("", report.table(_COLUMNS, results), "", _LEGEND, *notes, sep="\n")
    if args.json:
        report.write_json(args.json, settings, results)
    if args.plot and results:
        _plot(args.plot, report.describe(settings), results)
    return status


def _check_settings(args: argparse.Namespace, device: torch.device, shape: Sequence[int]) -> None:
    if device.type == "cuda" and not torch.cuda.is_available():
        raise ValueError("torch finds no GPU; use --device cpu")
    if device.type == "cuda" and _C.cuda is None:
        raise ValueError("fp8comm was built without CUDA; reinstall it with FP8COMM_CUDA=1")
    if min(shape) < 1 or math.prod(shape) > MAX_ELEMENTS:
        raise ValueError(f"--shape must have 1 to {MAX_ELEMENTS} elements, but is {shape}")
    limits = {"ranks": (2, MAX_RANKS), "threads": (1, 1024), "seconds": (0, 3600)}
    for name, (low, high) in limits.items():
        if not low <= getattr(args, name) <= high:
            raise ValueError(f"--{name} is from {low} to {high}, but got {getattr(args, name)}")
    if "torchao" in (args.baselines or ()) and not _has_torchao():
        raise ValueError("the baseline torchao is not installed: pip install torchao")


def _has_torchao() -> bool:
    return importlib.util.find_spec("torchao") is not None


def _measure(
    fmt: Format, x: torch.Tensor, args: argparse.Namespace, notes: list[str]
) -> list[dict[str, Any]]:
    chosen = [kernel for kernel in KERNELS if kernel in args.kernels]
    out = torch.empty_like(x)
    native, error = _checked_kernels(fmt, x, out, args.ranks)
    baselines = dict(_checked_baselines(fmt, x, args, error, notes))
    results = []
    calls: dict[str, Callable[[], object]]
    for name in chosen:
        kernel = native[name]
        calls = {"copy": functools.partial(out.copy_, x), "native": kernel.in_place}
        copy, ours = timing.interleave(calls, x.device, seconds=args.seconds).values()
        result = {
            "format": fmt.name,
            "kernel": name,
            "seconds": ours.median,
            "copy_seconds": copy.median,
            "times_copy": ours.times(copy),
            "bytes_per_second": kernel.nbytes / ours.median,
            "share_of_copy_bandwidth": kernel.nbytes / (2 * x.nbytes) * copy.times(ours),
            "relative_error": error,
        }
        if baselines:
            calls = {"native": kernel.allocating, **{b: baselines[b][name] for b in baselines}}
            timings = timing.interleave(calls, x.device, seconds=args.seconds, min_rounds=3)
            ours = timings.pop("native")
            result["allocating_seconds"] = ours.median
            result.update({f"{b}_times_native": each.times(ours) for b, each in timings.items()})
        results.append(result)
    return results


def _checked_kernels(
    fmt: Format, x: torch.Tensor, out: torch.Tensor, ranks: int
) -> tuple[dict[str, Kernel], float]:
    """The native kernels, once they have given the reference's bytes; and the format's error."""
    q = quantize(torch.zeros_like(x), fmt)
    fill = functools.partial(quantize, x, fmt, out=q)
    slow = reference(fmt, x)
    wanted = slow.quantize(x)
    fill()
    for part, wanted_part in zip(q._parts(), wanted._parts(), strict=True):
        _require_equal(part, wanted_part, f"quantize of {fmt}")
    _require_equal(q.dequantize(out=out), slow.dequantize(wanted), f"dequantize of {fmt}")
    error = relative_error(out, x)
    average = _fused_average(q, x, ranks)
    _require_equal(average(out), slow.average(x, [wanted] * (ranks - 1)), f"reduce of {fmt}")

    reads = 2 if fmt.needs_amax else 1
    return {
        "quantize": Kernel(fill, lambda: quantize(x, fmt), reads * x.nbytes + q.nbytes),
        "dequantize": Kernel(lambda: q.dequantize(out=out), q.dequantize, q.nbytes + x.nbytes),
        "reduce": Kernel(
            lambda: average(out),
            lambda: average(kernels.empty(x.shape, x.dtype, x.device)),
            (ranks - 1) * q.nbytes + 2 * x.nbytes,
        ),
    }, error


def _fused_average(
    q: QuantizedTensorStorage, own: torch.Tensor, ranks: int
) -> Callable[[torch.Tensor], torch.Tensor]:
    """A reduce-scatter's last step, over a buffer with a copy of `q` from each other rank."""
    parts = [part.flatten().view(torch.uint8) for part in q._parts()]
    sections = [torch.nn.functional.pad(part, (0, -len(part) % 16)) for part in parts]
    message = torch.cat(sections)
    data, scales = len(sections[0]), len(sections[1])
    rows, cols = own.shape
    segment = kernels.Segment(rows, cols, rows, scale_offset=data, amax_offset=data + scales)
    others = (kernels.Peer(0, rank * len(message)) for rank in range(ranks - 1))
    peers = (kernels.Peer(0, kernels.OWN), *others)
    table = kernels.Table(q.format, own.dtype, own.dtype, (segment,), peers)
    received = message.repeat(ranks - 1)
    packed = kernels.Packed(received, received, received)

    def average(out: torch.Tensor) -> torch.Tensor:
        kernels.reduce(table, packed, own, out, divisor=ranks)
        return out

    return average


def _checked_baselines(
    fmt: Format, x: torch.Tensor, args: argparse.Namespace, error: float, notes: list[str]
) -> Iterator[tuple[str, dict[str, Callable[[], object]]]]:
    installed = [name for name in BASELINES if name != "torchao" or _has_torchao()]
    for name in installed if args.baselines is None else args.baselines:
        try:
            if codec := BASELINES[name](fmt, x):
                yield name, _checked_calls(codec, x, args, error)
        except Exception as failure:  # Other people's code: it may refuse this shape or machine.
            cause = next(iter(str(failure).strip().splitlines()), "")
            notes.append(f"No {name} baseline for {fmt}: {type(failure).__name__}: {cause}")


def _checked_calls(
    codec: Codec, x: torch.Tensor, args: argparse.Namespace, error: float
) -> dict[str, Callable[[], object]]:
    """Others choose scales and round in their own ways, so they need only come as close to `x`."""
    others = [codec.quantize(x) for _ in range(args.ranks - 1)]
    calls: dict[str, Callable[[], Any]] = {
        "quantize": lambda: codec.quantize(x),
        "dequantize": lambda: codec.dequantize(others[0]),
        "reduce": lambda: codec.average(x, others),
    }
    for name in ("dequantize", "reduce") if "reduce" in args.kernels else ("dequantize",):
        theirs = relative_error(calls[name](), x)
        if not theirs <= 1.5 * error + torch.finfo(x.dtype).eps:
            raise WrongResult(f"its {name} is off by {theirs:.2%}, ours by {error:.2%}")
    return calls


def _require_equal(actual: torch.Tensor, wanted: torch.Tensor, what: str) -> None:
    if not torch.equal(actual.view(torch.uint8), wanted.view(torch.uint8)):
        raise WrongResult(f"{what} does not give the reference's bytes")


def _plot(path: Path, title: str, results: Sequence[dict[str, Any]]) -> None:
    formats = list(dict.fromkeys(result["format"] for result in results))
    with report.plot(path, title, list(dict.fromkeys(r["kernel"] for r in results))) as panels:
        for kernel, axes in panels.items():
            rows = [result for result in results if result["kernel"] == kernel]
            for label, marker, multiples in _series(rows):
                axes.plot(multiples, formats, marker, label=label)
            axes.axvline(1, color="gray", linestyle="--", label="copy")
            axes.set(xscale="log", xlabel="time / time of a copy", ylim=(len(formats) - 0.5, -0.5))


def _series(rows: Sequence[dict[str, Any]]) -> Iterator[tuple[str, str, list[float]]]:
    yield "fp8comm", "o", [row["times_copy"] for row in rows]
    allocating = [row.get("allocating_seconds", math.nan) / row["copy_seconds"] for row in rows]
    others = {"fp8comm, allocating": [1.0] * len(rows)}
    others |= {b: [row.get(f"{b}_times_native", math.nan) for row in rows] for b in BASELINES}
    for label, ratios in others.items():
        multiples = [a * b for a, b in zip(allocating, ratios, strict=True)]
        if not all(map(math.isnan, multiples)):
            yield label, "D", multiples
