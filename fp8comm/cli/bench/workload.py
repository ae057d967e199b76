"""One collective on one size of bfloat16 tensor: the ways to run it, and a check of its output."""

import argparse
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist

from fp8comm import _text, collectives, kernels
from fp8comm.cli import options
from fp8comm.cli.bench import report
from fp8comm.cli.world import World, largest
from fp8comm.formats import ceil_div
from fp8comm.storage import quantize

STOCK = "stock"
"""In place of a format: torch.distributed's own collective."""
BASELINES = (STOCK, "exact")

PLANS = {
    "all_gather": collectives.AllGatherPlan,
    "reduce_scatter": collectives.ReduceScatterPlan,
    "all_reduce": collectives.AllReducePlan,
}

# Inputs repeat after a prime number of rows, so the right output is known at little cost.
_PERIOD = 251
_WIDE, _NARROW = 1024, 128


class Workload:
    """A collective's input and output. `size` is each rank's input bytes, rounded up to rows.

    `within_nodes` is the format of a sum's first hop. The baselines do not take it.
    """

    def __init__(
        self, world: World, collective: str, size: int, within_nodes: str | None = None
    ) -> None:
        self.world, self.collective = world, collective
        self._within_nodes = None if collective == "all_gather" else within_nodes
        width = _WIDE if size % (2 * _WIDE * world.size) == 0 or size > 1 << 20 else _NARROW
        rows = world.size * ceil_div(size, 2 * width * world.size)
        self._patterns = _patterns(world, width)
        self.x = self._patterns[world.rank][torch.arange(rows, device=world.device) % _PERIOD]
        self.size = self.x.nbytes
        out_rows = {"all_gather": rows * world.size, "reduce_scatter": rows // world.size}
        self.out = self.x.new_zeros(out_rows.get(collective, rows), width)
        # As in nccl-tests: algorithm bandwidth counts the whole tensor, and bus bandwidth what
        # each link of a ring carries.
        self.total_bytes = max(self.x.nbytes, self.out.nbytes)
        trips = 2 if collective == "all_reduce" else 1
        self.ring_bytes = trips * self.total_bytes * (world.size - 1) / world.size

    def within_nodes(self, fmt: str) -> str | None:
        return None if fmt in BASELINES else self._within_nodes

    def call(
        self, fmt: str, *, planned: bool = True, group: dist.ProcessGroup | None = None
    ) -> Callable[[], object]:
        """A function that runs the collective into `out`."""
        name, x, out = self.collective, self.x, self.out
        setup: dict[str, Any] = {"group": group}
        target = {"out": out}
        if name == "all_reduce":
            # It works in place, and only an average stays finite when repeated.
            x, target, setup["op"] = out.copy_(x), {}, "avg"
        if fmt == STOCK:
            return functools.partial(_stock(name), *target.values(), x, group=group)
        if within_nodes := self.within_nodes(fmt):
            setup["within_nodes"] = within_nodes
        if planned:
            return functools.partial(PLANS[name](x, fmt, **setup), x, **target)
        return functools.partial(getattr(collectives, name), x, fmt, **setup, **target)

    def check(self, fmt: str, call: Callable[[], object]) -> float:
        """Run `call` once more, compare every row, and return the worst rank's relative error."""
        if self.collective == "all_reduce":
            self.out.copy_(self.x)
        else:
            self.out.fill_(torch.nan)
        call()
        errors, norms = self._row_errors()
        worst = largest((errors / norms).nan_to_num(math.inf, math.inf).max().item())
        allowed = largest(self._tolerance(fmt))
        if worst > allowed:
            raise report.WrongResult(
                f"{self.collective} of {_text.size(self.size)} in {fmt} gave a wrong output: a row "
                f"is off by {worst:.2%}, where rounding explains {allowed:.2%}; run fp8comm doctor"
            )
        return largest((errors.norm() / norms.norm()).item())

    def _row_errors(self) -> tuple[torch.Tensor, torch.Tensor]:
        """For each row of `out`, the norms of its error and of its true value."""
        if self.collective == "all_gather":
            parts = list(zip(self.out.split(len(self.x)), self._patterns, strict=True))
        else:
            total = self._patterns.sum(0, dtype=torch.float32)
            if self.collective == "all_reduce":
                parts = [(self.out, total / self.world.size)]
            else:
                parts = [(self.out, total.roll(-self.world.rank * len(self.out), 0))]
        errors, norms = [], []
        for found, pattern in parts:
            truth = pattern.float()
            for rows in found.split(_PERIOD):
                errors.append((rows - truth[: len(rows)]).norm(dim=1))
                norms.append(truth[: len(rows)].norm(dim=1))
        return torch.cat(errors), torch.cat(norms)

    def _tolerance(self, fmt: str) -> float:
        # A stock ring rounds to bfloat16 at every step.
        rounding = 0.0 if self.collective == "all_gather" else 2**-8 * math.sqrt(self.world.size)
        if fmt == STOCK:
            return rounding
        sample = self._patterns[self.world.rank].float()
        with kernels.use_backend("reference"):
            hops = filter(None, (self.within_nodes(fmt), fmt))
            errors = [(quantize(sample, hop).dequantize() - sample).norm(dim=1) for hop in hops]
        return rounding + 2 * sum((error / sample.norm(dim=1)).max().item() for error in errors)


def add_arguments(parser: argparse.ArgumentParser, sizes: Sequence[str]) -> None:
    """The options of every benchmark that runs workloads."""
    add = functools.partial(parser.add_argument, nargs="+", metavar="NAME")
    add("--collectives", choices=PLANS, default=list(PLANS)[:2], help="of %(choices)s")
    add("--formats", type=options.format_name, default=["int8_cubic", "nvfp4"], help="to measure")
    defaults = [options.size(size) for size in sizes]
    add("--sizes", type=options.size, default=defaults, metavar="BYTES", help="of a rank's input")


def selected(
    world: World, args: argparse.Namespace, within_nodes: str | None = None
) -> Iterator[Workload]:
    """Each chosen collective at each chosen size, the smallest first."""
    cases = itertools.product(dict.fromkeys(args.collectives), sorted(set(args.sizes)))
    for name, size in report.progress(cases, "collectives"):
        yield Workload(world, name, size, within_nodes)


def _stock(collective: str) -> Callable[..., object]:
    if collective == "all_reduce":
        return functools.partial(dist.all_reduce, op=dist.ReduceOp.AVG)
    # torch 2.13 renamed both, and warns about the old names.
    old = "all_gather_into_tensor" if collective == "all_gather" else "reduce_scatter_tensor"
    return getattr(dist, f"{collective}_single", None) or getattr(dist, old)


@functools.lru_cache(maxsize=2)
def _patterns(world: World, width: int) -> torch.Tensor:
    """For each rank, the rows that its input repeats."""
    generator = torch.Generator().manual_seed(0)
    periods = [
        torch.randn(_PERIOD, width, generator=generator).bfloat16() for _ in range(world.size)
    ]
    return torch.stack(periods).to(world.device)
