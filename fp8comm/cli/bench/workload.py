"""One collective on one size of bfloat16 tensor: the ways to run it, and a check of its output."""

import argparse
import contextlib
import functools
import math
import re
from collections.abc import Callable, Iterator, Sequence

import torch
import torch.distributed as dist

from fp8comm import _text, collectives, kernels
from fp8comm.cli import job as jobs
from fp8comm.cli.bench import timing
from fp8comm.cli.job import Job
from fp8comm.formats import ceil_div, get_format
from fp8comm.storage import quantize

STOCK = "stock"
"""In place of a format: torch.distributed's own collective."""

PLANS = {
    "all_gather": collectives.AllGatherPlan,
    "reduce_scatter": collectives.ReduceScatterPlan,
    "all_reduce": collectives.AllReducePlan,
}
MIN_BYTES, MAX_BYTES = 256, 64 << 30

# Inputs repeat after a prime number of rows, so the right output is known at little cost.
_PERIOD = 251
_WIDE, _NARROW = 1024, 128
_UNITS = {"": 1, "k": 1 << 10, "m": 1 << 20, "g": 1 << 30}


class WrongOutput(Exception):
    """Raised on every rank."""


class Workload:
    """`size` is the bytes of each rank's input, rounded up to rows that the ranks can share."""

    def __init__(self, job: Job, collective: str, size: int) -> None:
        self.job, self.collective = job, collective
        width = _WIDE if size % (2 * _WIDE * job.size) == 0 or size > 1 << 20 else _NARROW
        rows = job.size * ceil_div(size, 2 * width * job.size)
        self._patterns = _patterns(job, width)
        self.x = self._patterns[job.rank][torch.arange(rows, device=job.device) % _PERIOD]
        self.size = self.x.nbytes
        out_rows = {"all_gather": rows * job.size, "reduce_scatter": rows // job.size}
        self.out = self.x.new_zeros(out_rows.get(collective, rows), width)

    @property
    def total_bytes(self) -> int:
        """The size of the whole tensor, which is what nccl-tests' algorithm bandwidth counts."""
        return max(self.x.nbytes, self.out.nbytes)

    @property
    def ring_bytes(self) -> float:
        """What each link of a bfloat16 ring carries, which is what bus bandwidth counts."""
        trips = 2 if self.collective == "all_reduce" else 1
        return trips * self.total_bytes * (self.job.size - 1) / self.job.size

    def call(
        self, fmt: str, *, planned: bool = True, group: dist.ProcessGroup | None = None
    ) -> Callable[[], object]:
        """A function that runs the collective into `out`."""
        name, x, out = self.collective, self.x, self.out
        if name == "all_reduce":
            # It works in place, and only an average stays finite when repeated.
            out.copy_(x)
            if fmt == STOCK:
                return functools.partial(dist.all_reduce, out, dist.ReduceOp.AVG, group=group)
            if planned:
                return functools.partial(
                    collectives.AllReducePlan(out, fmt, op="avg", group=group), out
                )
            return functools.partial(collectives.all_reduce, out, fmt, op="avg", group=group)
        if fmt == STOCK:
            return functools.partial(_stock(name), out, x, group=group)
        if planned:
            return functools.partial(PLANS[name](x, fmt, group=group), x, out=out)
        return functools.partial(getattr(collectives, name), x, fmt, out=out, group=group)

    def check(self, fmt: str, call: Callable[[], object]) -> float:
        """Run `call` once more, compare every row, and return the worst rank's relative error."""
        if self.collective == "all_reduce":
            self.out.copy_(self.x)
        else:
            self.out.fill_(torch.nan)
        call()
        errors, norms = self._row_errors()
        worst = self.job.largest((errors / norms).nan_to_num(math.inf, math.inf).max().item())
        allowed = self.job.largest(self._tolerance(fmt))
        if worst > allowed:
            raise WrongOutput(
                f"{self.collective} of {_text.size(self.size)} in {fmt} gave a wrong output: a row "
                f"is off by {worst:.2%}, where rounding explains {allowed:.2%}; run fp8comm doctor"
            )
        return self.job.largest((errors.norm() / norms.norm()).item())

    def _row_errors(self) -> tuple[torch.Tensor, torch.Tensor]:
        """For each row of `out`, the norms of its error and of its true value."""
        if self.collective == "all_gather":
            parts = list(zip(self.out.split(len(self.x)), self._patterns, strict=True))
        else:
            total = self._patterns.sum(0, dtype=torch.float32)
            if self.collective == "all_reduce":
                parts = [(self.out, total / self.job.size)]
            else:
                parts = [(self.out, total.roll(-self.job.rank * len(self.out), 0))]
        errors, norms = [], []
        for found, pattern in parts:
            truth = pattern.float()
            for rows in found.split(_PERIOD):
                errors.append((rows - truth[: len(rows)]).norm(dim=1))
                norms.append(truth[: len(rows)].norm(dim=1))
        return torch.cat(errors), torch.cat(norms)

    def _tolerance(self, fmt: str) -> float:
        # A stock ring rounds to bfloat16 at every step.
        rounding = 0.0 if self.collective == "all_gather" else 2**-8 * math.sqrt(self.job.size)
        if fmt == STOCK:
            return rounding
        sample = self._patterns[self.job.rank].float()
        with kernels.use_backend("reference"):
            error = quantize(sample, fmt).dequantize() - sample
        return rounding + 2 * (error.norm(dim=1) / sample.norm(dim=1)).max().item()


def add_arguments(parser: argparse.ArgumentParser, sizes: Sequence[str]) -> None:
    """The options of every benchmark that runs workloads."""
    defaults = "(default: %(default)s)"
    parser.add_argument(
        "--collectives",
        nargs="+",
        choices=PLANS,
        default=["all_gather", "reduce_scatter"],
        metavar="NAME",
        help=f"of {', '.join(PLANS)} {defaults}",
    )
    parser.add_argument(
        "--formats", nargs="+", default=["mxfp8", "nvfp4"], metavar="NAME", help=defaults
    )
    parser.add_argument(
        "--sizes",
        nargs="+",
        type=_size,
        default=list(map(_size, sizes)),
        metavar="BYTES",
        help=f"of each rank's bfloat16 input (default: {' '.join(sizes)})",
    )
    jobs.add_arguments(parser)


def add_seconds(parser: argparse.ArgumentParser) -> None:
    def seconds(text: str) -> float:
        if not 0 <= float(text) <= 3600:
            raise argparse.ArgumentTypeError(f"{text!r} is outside 0 to 3600")
        return float(text)

    explained = f"to time each case, in {timing.MIN_ROUNDS} rounds at least (default: %(default)s)"
    parser.add_argument("--seconds", type=seconds, default=2.0, help=explained)


def cases(args: argparse.Namespace) -> tuple[list[tuple[str, int]], list[str]]:
    """Pairs of a collective and a size, and the formats; each once."""
    formats = list(dict.fromkeys(get_format(name).name for name in args.formats))
    sizes = sorted(set(args.sizes))
    return [(name, size) for name in dict.fromkeys(args.collectives) for size in sizes], formats


@contextlib.contextmanager
def join(args: argparse.Namespace) -> Iterator[Job]:
    with jobs.join(args.device) as job:
        if job.size < 2:
            raise ValueError("one rank sends nothing; start torchrun with 2 ranks or more")
        yield job


def _size(text: str) -> int:
    match = re.fullmatch(r"([0-9]{1,12}(?:\.[0-9]{1,6})?) ?(?:([kmg])i?)?b?", text.lower())
    if not match:
        raise argparse.ArgumentTypeError(f"{text!r} is not a size such as 4096, 64KiB or 1.5G")
    size = round(float(match[1]) * _UNITS[match[2] or ""])
    if not MIN_BYTES <= size <= MAX_BYTES:
        limits = f"{_text.size(MIN_BYTES)} to {_text.size(MAX_BYTES)}"
        raise argparse.ArgumentTypeError(f"{text!r} is outside {limits}")
    return size


def _stock(collective: str) -> Callable[..., object]:
    # torch 2.13 renamed both, and warns about the old names.
    old = "all_gather_into_tensor" if collective == "all_gather" else "reduce_scatter_tensor"
    return getattr(dist, f"{collective}_single", None) or getattr(dist, old)


@functools.lru_cache(maxsize=2)
def _patterns(job: Job, width: int) -> torch.Tensor:
    """One period of every rank's input."""
    generator = torch.Generator().manual_seed(0)
    periods = [torch.randn(_PERIOD, width, generator=generator).bfloat16() for _ in range(job.size)]
    return torch.stack(periods).to(job.device)
