"""Time each format's kernels beside a plain copy and other implementations."""

import argparse
import functools
import importlib.util
import math
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from fp8comm import _C, _text, kernels, wire
from fp8comm.cli import options
from fp8comm.cli.bench import report, timing
from fp8comm.cli.bench.kernel_baselines import BASELINES, Implementation, reference, relative_error
from fp8comm.cli.bench.report import Result, WrongResult
from fp8comm.cli.world import choose_device
from fp8comm.formats import FORMAT_NAMES, Format, get_format
from fp8comm.storage import QuantizedTensorStorage, StochasticRounding, quantize

KERNELS = ("quantize", "dequantize", "reduce")
SHAPES = {"cpu": (8192, 4096), "cuda": (16384, 8192)}
MAX_ELEMENTS = 1 << 32
COLUMNS: report.Columns = (
    ("format", "format", str),
    ("kernel", "kernel", str),
    ("time", "seconds", report.duration),
    ("/ copy", "times_copy", report.ratio),
    ("GB/s", "bytes_per_second", lambda rate: f"{rate / 1e9:.1f}"),
    ("of copy's", "share_of_copy_bandwidth", "{:.0%}".format),
    ("narrow", "narrow_times_wide", report.ratio),
    ("both copies", "both_times_one", report.ratio),
    ("allocating", "allocating_seconds", report.duration),
    *((name, f"{name}_times_native", report.ratio) for name in BASELINES),
)
LEGEND = """\
time: into existing memory; `/ copy` divides it by the time of copying the input.
GB/s: the bytes that must be read and written; a tensor-wide amax reads the input once more.
reduce: the mean of one plain tensor and the other ranks' quantized ones.
narrow: the time for the same elements in rows of --narrow, as a multiple of `time`.
both copies: the time with columnwise=True, as a multiple of `time`.
Baselines allocate their output, so each is a multiple of our time when `allocating`."""


class KernelCalls(NamedTuple):
    """Two ways to call one kernel, and the bytes that it must read and write."""

    in_place: Callable[[], object]
    allocating: Callable[[], object]
    nbytes: int


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    names = functools.partial(add, metavar="NAME", help="any of %(choices)s")
    names("--formats", nargs="+", choices=FORMAT_NAMES, default=FORMAT_NAMES)
    names("--kernels", nargs="+", choices=KERNELS, default=KERNELS)
    installed = [name for name in BASELINES if name != "torchao" or importlib.util.find_spec(name)]
    names("--baselines", nargs="*", choices=BASELINES, default=installed)
    add("--dtype", choices=options.DTYPE_NAMES, default="bfloat16", help="of the input")
    add("--shape", type=int, nargs=2, metavar=("ROWS", "COLS"), help=f"None is {SHAPES}")
    add("--narrow", type=options.between(1, 127), metavar="COLS", help="also time such short rows")
    add("--columnwise", action="store_true", help="also time quantizing both copies")
    add("--stochastic", action="store_true", help="quantize with stochastic rounding")
    add("--ranks", type=options.between(2, 64), default=2, help="terms that reduce adds")
    add("--threads", type=options.between(1, 1024), default=1, help="on the CPU")
    options.add_shared(parser, seconds=0.5, plots=True)


def run(args: argparse.Namespace) -> int:
    device = choose_device(args.device)
    shape = tuple(args.shape or SHAPES[device.type])
    if device.type == "cuda" and _C.cuda is None:
        raise ValueError("fp8comm was built without CUDA; reinstall it with FP8COMM_CUDA=1")
    if min(shape) < 1 or math.prod(shape) > MAX_ELEMENTS:
        raise ValueError(f"--shape must have 1 to {MAX_ELEMENTS} elements, but is {shape}")
    if args.narrow and args.narrow >= shape[1]:
        raise ValueError(f"--narrow must be below the {shape[1]} columns, but is {args.narrow}")
    if "torchao" in args.baselines and not importlib.util.find_spec("torchao"):
        raise ValueError("the baseline torchao is not installed: pip install torchao")
    if args.stochastic and args.baselines:
        raise ValueError("the baselines round to nearest; give --stochastic an empty --baselines")
    torch.set_num_threads(args.threads)
    generator = torch.Generator(device).manual_seed(0)
    x = torch.randn(shape, generator=generator, device=device).to(options.DTYPE_NAMES[args.dtype])
    results: list[Result] = []
    notes, status = [LEGEND], 0
    for name in report.progress(dict.fromkeys(args.formats), "formats"):
        if args.stochastic and get_format(name).is_rotated:
            notes.append(f"{name} has no stochastic rounding.")
            continue
        try:
            results += _measure(get_format(name), x, args, notes)
        except WrongResult as error:
            print(f"error: {error}", file=sys.stderr)
            status = 1
    if results:
        copy = report.duration(min(result["copy_seconds"] for result in results))
        notes.append(f"Copying the input, {_text.size(x.nbytes)}, takes {copy}.")
    settings = {key: getattr(args, key) for key in ("dtype", "ranks", "stochastic", "narrow")}
    settings["shape"] = "×".join(map(str, shape))
    report.publish(args, device, settings, COLUMNS, results, notes, _draw, "kernel")
    return status


def _measure(
    fmt: Format, x: torch.Tensor, args: argparse.Namespace, notes: list[str]
) -> Iterator[Result]:
    out = torch.empty_like(x)
    native, error = _checked_kernels(fmt, x, out, args)
    if args.narrow:
        rows, rows_out = (t.view(-1).unfold(0, args.narrow, args.narrow) for t in (x, out))
        narrow, _ = _checked_kernels(fmt, rows, rows_out, args)
    baselines = {}
    for name in args.baselines:
        try:
            if baseline := BASELINES[name](fmt, x):
                baselines[name] = _checked_calls(baseline, x, args, error)
        except Exception as failure:  # Other people's code: it may refuse this shape or machine.
            cause = str(failure).strip().partition("\n")[0]
            notes.append(f"No {name} baseline for {fmt}: {type(failure).__name__}: {cause}")

    def timed(*calls: Callable[[], object], **rounds: int) -> Iterable[timing.Timing]:
        return timing.interleave(dict(enumerate(calls)), x.device, args.seconds, **rounds).values()

    for name in dict.fromkeys(args.kernels):
        kernel = native[name]
        copy, ours = timed(functools.partial(out.copy_, x), kernel.in_place)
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
        if args.narrow:
            wide, short = timed(kernel.in_place, narrow[name].in_place)
            result["narrow_times_wide"] = short.times(wide)
        if args.columnwise and name == "quantize":
            one, both = timed(kernel.in_place, _checked_both(fmt, x, args.stochastic))
            result["both_times_one"] = both.times(one)
        if baselines:
            their_calls = (calls[name] for calls in baselines.values())
            ours, *theirs = timed(kernel.allocating, *their_calls, min_rounds=3)
            result["allocating_seconds"] = ours.median
            for owner, taken in zip(baselines, theirs, strict=True):
                result[f"{owner}_times_native"] = taken.times(ours)
        yield result


def _checked_kernels(
    fmt: Format, x: torch.Tensor, out: torch.Tensor, args: argparse.Namespace
) -> tuple[dict[str, KernelCalls], float]:
    """Check the native kernels against the reference. Returns them, and the format's error."""
    ours, twin = (StochasticRounding() if args.stochastic else None for _ in range(2))
    encode = functools.partial(quantize, x, fmt, rounding=ours)
    q, slow, ranks = encode(out=quantize(torch.zeros_like(x), fmt)), reference(fmt, x), args.ranks
    with kernels.use_backend("reference"):
        wanted = quantize(x, fmt, rounding=twin)
    for part, wanted_part in zip(q._parts(), wanted._parts(), strict=True):
        _require_equal(part, wanted_part, f"quantize of {fmt}")
    _require_equal(q.dequantize(out=out), slow.dequantize(wanted), f"dequantize of {fmt}")
    error = relative_error(out, x)
    average = _fused_average(q, x, ranks)
    _require_equal(average(out), slow.average(x, [wanted] * (ranks - 1)), f"reduce of {fmt}")

    reads = 2 if fmt.needs_amax else 1
    return {
        "quantize": KernelCalls(lambda: encode(out=q), encode, reads * x.nbytes + q.nbytes),
        "dequantize": KernelCalls(lambda: q.dequantize(out=out), q.dequantize, q.nbytes + x.nbytes),
        "reduce": KernelCalls(
            lambda: average(out),
            lambda: average(kernels.empty(x.shape, x.dtype, x.device)),
            (ranks - 1) * q.nbytes + 2 * x.nbytes,
        ),
    }, error


def _checked_both(fmt: Format, x: torch.Tensor, is_stochastic: bool) -> Callable[[], object]:
    q, wanted = quantize(x, fmt, columnwise=True), quantize(x.t(), fmt)
    for part, wanted_part in zip(q._parts()[::-1], wanted._parts()[::-1], strict=False):
        _require_equal(part, wanted_part, f"the column-wise copy of {fmt}")
    rounding = StochasticRounding() if is_stochastic else None
    return functools.partial(quantize, x, fmt, out=q, rounding=rounding)


def _fused_average(
    q: QuantizedTensorStorage, own: torch.Tensor, ranks: int
) -> Callable[[torch.Tensor], torch.Tensor]:
    """A reduce-scatter's last step, over a buffer with a copy of `q` from each other rank."""
    descriptor, (rows, cols) = wire.Descriptor(q.format, q.shape, q.dtype), own.shape
    _, scales, _, amax, nbytes = descriptor.sections
    message = q.data.new_zeros(nbytes)
    descriptor.write(q, message, 0)
    segment = kernels.Segment(rows, cols, rows, scale_offset=scales, amax_offset=amax)
    peers = tuple(
        kernels.Peer(0, at) for at in (kernels.OWN, *range(0, (ranks - 1) * nbytes, nbytes))
    )
    table = kernels.Table(q.format, own.dtype, own.dtype, (segment,), peers)
    received = message.repeat(ranks - 1)
    packed = kernels.Packed(received, received, received)

    def average(out: torch.Tensor) -> torch.Tensor:
        kernels.reduce(table, packed, own, out, divisor=ranks)
        return out

    return average


def _checked_calls(
    baseline: Implementation, x: torch.Tensor, args: argparse.Namespace, error: float
) -> dict[str, Callable[[], object]]:
    """A baseline's calls. It rounds in its own way, so only its error is compared with ours."""
    others = [baseline.quantize(x) for _ in range(args.ranks - 1)]
    calls: dict[str, Callable[[], Any]] = {
        "quantize": lambda: baseline.quantize(x),
        "dequantize": lambda: baseline.dequantize(others[0]),
        "reduce": lambda: baseline.average(x, others),
    }
    for name in ("dequantize", "reduce") if "reduce" in args.kernels else ("dequantize",):
        theirs = relative_error(calls[name](), x)
        if not theirs <= 1.5 * error + torch.finfo(x.dtype).eps:
            raise WrongResult(f"its {name} is off by {theirs:.2%}, ours by {error:.2%}")
    return calls


def _require_equal(actual: torch.Tensor, wanted: torch.Tensor, what: str) -> None:
    if not torch.equal(actual.view(torch.uint8), wanted.view(torch.uint8)):
        raise WrongResult(f"{what} does not give the reference's bytes")


def _draw(axes: Any, results: Sequence[Result]) -> None:
    formats = [row["format"] for row in results]
    axes.plot([row["times_copy"] for row in results], formats, "o", label="fp8comm")
    allocating = [row.get("allocating_seconds", math.nan) / row["copy_seconds"] for row in results]
    series = {"fp8comm, allocating": allocating}
    for name in BASELINES:
        pairs = zip(results, allocating, strict=True)
        series[name] = [row.get(f"{name}_times_native", math.nan) * ours for row, ours in pairs]
    for label, multiples in series.items():
        if not all(map(math.isnan, multiples)):
            axes.plot(multiples, formats, "D", label=label)
    axes.axvline(1, color="gray", linestyle="--", label="copy")
    axes.set(xscale="log", xlabel="time / time of a copy", ylim=(len(formats) - 0.5, -0.5))
