"""Time a bfloat16 training step under "auto", beside stock torch and a fixed `int8_cubic`.

Needs torchrun. It covers FSDP and DDP, and HSDP on an even number of ranks from 4.
"""

import argparse
import contextlib
import copy
import io
import time
from typing import Any

import torch
from torch import nn

import fp8comm
from fp8comm.cli import options
from fp8comm.cli.bench import report, timing
from fp8comm.cli.bench.fsdp import new_mesh
from fp8comm.cli.bench.model import VOCABULARY, Transformer, next_token_loss
from fp8comm.cli.world import World, barrier, join, largest

FORMATS = {"stock": None, "fixed": "int8_cubic", "auto": "auto"}
LARGE = 4096, 32  # Width and depth.
COLUMNS: report.Columns = (
    ("under", "under", str),
    ("quantized", "quantized", str),
    ("stock", "stock_seconds", report.duration),
    ("int8_cubic", "fixed_seconds", report.duration),
    ("auto", "auto_seconds", report.duration),
    ("/ the better", "times_better", "{:.3f}x".format),
    ("choosing", "choosing_seconds", report.duration),
    ("for 6B", "large_choosing_seconds", report.duration),
)
LEGEND = """\
quantized: what "auto" chose. A step includes AdamW, and is mostly communication.
choosing: all of register's time; for 6B, on a model of that size on the meta device."""


class Trained:
    """The built-in model under one kind of parallelism and one format, with a batch."""

    def __init__(self, layers: Transformer, under: str, world: World, fmt: str | None) -> None:
        from torch.distributed.fsdp import fully_shard  # A slow import.

        self.model: nn.Module = layers
        mesh = new_mesh(world, replicas=2 if under == "HSDP" else 1)
        if under == "DDP":
            group = mesh.get_group()
            self.model = nn.parallel.DistributedDataParallel(
                layers.to(world.device), process_group=group
            )
        for module in () if under == "DDP" else (*layers.blocks, layers):
            fully_shard(module, mesh=mesh)
        barrier(world.device)
        start = time.perf_counter()
        with contextlib.redirect_stderr(io.StringIO()):  # The table has the choice.
            hooks = fmt and fp8comm.register(self.model, weights=fmt, grads=fmt)
        self.choosing_seconds = largest(time.perf_counter() - start)
        self.choices = hooks.choices() if isinstance(hooks, fp8comm.Hooks) else {}
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=1e-4)
        torch.manual_seed(mesh.get_rank())
        self.tokens = torch.randint(VOCABULARY, (1, 2)).to(world.device)

    def step(self) -> float:
        loss = next_token_loss(self.model, self.tokens)
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        return loss.item()


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--width", type=options.positive, default=512, help="of the model")
    add("--depth", type=options.positive, default=2, help="of the model")
    add("--rounds", type=options.positive, default=9, help="timed steps")
    add("--kernels", choices=("native", "reference"), default="native", help="of fp8comm")
    add("--large", action="store_true", help="also time the choice for a large model")
    options.add_shared(parser)


def run(args: argparse.Namespace) -> None:
    with join(args.device) as world, fp8comm.use_backend(args.kernels):
        has_hsdp = world.size >= 4 and world.size % 2 == 0
        kinds = ["FSDP", *["HSDP"] * has_hsdp, "DDP"]
        results = [_compared(under, world, args) for under in report.progress(kinds, "auto")]
        settings = {**world.settings, "width": args.width, "kernels": args.kernels}
        report.publish(args, world.device, settings, COLUMNS, results, [LEGEND])


def _compared(under: str, world: World, args: argparse.Namespace) -> dict[str, Any]:
    torch.manual_seed(0)
    layers = Transformer(args.width, args.depth, 1).bfloat16()
    jobs = {key: Trained(copy.deepcopy(layers), under, world, fmt) for key, fmt in FORMATS.items()}
    steps = {key: job.step for key, job in jobs.items()}
    timings = timing.interleave(steps, world.device, seconds=0, min_rounds=args.rounds)
    quantized = [key for key, fmt in jobs["auto"].choices.items() if fmt]
    if not quantized:
        pairs = zip(jobs["auto"].model.parameters(), jobs["stock"].model.parameters(), strict=True)
        if largest(sum(not _local(ours).equal(_local(stock)) for ours, stock in pairs)):
            raise report.WrongResult(f'under {under}, "auto" chose stock, but has other weights')
    large = None
    if args.large and under != "DDP":  # DDP takes no meta tensors.
        with torch.device("meta"):
            layers = Transformer(*LARGE, 1).bfloat16()
        large = Trained(layers, under, world, "auto").choosing_seconds
    better = min(("stock", "fixed"), key=lambda key: timings[key].median)
    return {
        "under": under,
        "quantized": ", ".join(quantized) or "nothing",
        **{f"{key}_seconds": timings[key].median for key in FORMATS},
        "times_better": timings["auto"].times(timings[better]),
        "choosing_seconds": jobs["auto"].choosing_seconds,
        "large_choosing_seconds": large,
    }


def _local(weight: Any) -> torch.Tensor:
    return weight.to_local() if hasattr(weight, "to_local") else weight
