"""Time the host's work in the DDP hook, for a 7B model in a large job. Needs no torchrun.

One rank runs NCCL's schedule on torch's fake backend, with buckets as DDP would form them. What a
GPU does by itself is left out: the kernels and the collectives return at once, and memory is at
hand, as in a caching allocator. So the model's memory is never touched.
"""

import argparse
import contextlib
import functools
import gc
import itertools
import statistics
import tempfile
import time
import types
from collections.abc import Iterator, Sequence
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch import nn

import fp8comm
from fp8comm import _C, kernels
from fp8comm.cli import options
from fp8comm.cli.bench import plans, report, timing
from fp8comm.cli.bench.report import Result
from fp8comm.cli.world import fake_job

WIDTH, HIDDEN, VOCABULARY = 4096, 11008, 32000
LAYER = [(WIDTH,), *[(WIDTH, WIDTH)] * 4, (WIDTH,), *[(HIDDEN, WIDTH)] * 2, (WIDTH, HIDDEN)]
_SCRATCH_BYTES = 1 << 30
PHASES = "registration", "first_step", "second_step", "table"
COLUMNS: report.Columns = (
    ("ranks", "ranks", str),
    ("nodes", "nodes", str),
    *((phase.replace("_", " "), phase, report.duration) for phase in PHASES),
    ("layout", "layout_seconds", report.duration),
    ("buckets", "buckets", str),
    ("a bucket", "bucket_seconds", report.duration),
)
LEGEND = """\
Medians of runs on new groups. The first step has one bucket, and the second the rebuilt ones.
table: print(hooks). layout: those four, less two later steps. a bucket: a later step's mean."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add, count = parser.add_argument, options.between(1, plans.MAX_RANKS)
    add("--ranks", type=options.between(2, plans.MAX_RANKS), default=512, help="the job's size")
    add("--ranks-per-node", type=count, nargs="+", default=[1, 8], help="1 sums in one level")
    add("--layers", type=options.between(1, 128), default=32, help="of Llama 2 7B, in bfloat16")
    add("--format", type=options.format_name, default="int8_cubic", help="on the wire")
    options.add_shared(parser, device=False)


def run(args: argparse.Namespace) -> None:
    shapes = [(VOCABULARY, WIDTH), *LAYER * args.layers, (WIDTH,), (VOCABULARY, WIDTH)]
    model = nn.ParameterList(torch.empty(shape, dtype=torch.bfloat16) for shape in shapes)
    results = []
    with _only_the_host(sum(weight.nbytes for weight in model)) as memory:
        for per_node in report.progress(args.ranks_per_node, "ddp"):
            runs = [_timed(model, memory, per_node, args) for _ in range(timing.MIN_ROUNDS)]
            results.append({key: statistics.median(row[key] for row in runs) for key in runs[0]})
    settings = {"format": args.format, "layers": args.layers}
    report.publish(args, torch.device("cpu"), settings, COLUMNS, results, [LEGEND])


@contextlib.contextmanager
def _only_the_host(nbytes: int) -> Iterator[torch.Tensor]:
    """Turns the kernels and the collectives off. Gives memory that takes no room until written."""

    def nothing(*args: object, **kwargs: object) -> None:
        pass

    def empty(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
        return scratch[: shape[0] * dtype.itemsize].view(dtype)

    scratch = torch.empty(_SCRATCH_BYTES, dtype=torch.uint8)
    with contextlib.ExitStack() as stack:
        file = stack.enter_context(tempfile.NamedTemporaryFile())
        memory = torch.from_file(file.name, shared=True, size=nbytes, dtype=torch.uint8)
        stack.enter_context(mock.patch.object(kernels, "empty", empty))
        stack.enter_context(mock.patch.object(_C.cpu, "run", nothing))
        for name in ("all_to_all_single", "all_gather_single", "all_gather_into_tensor"):
            stack.enter_context(mock.patch.object(dist, name, nothing, create=True))
        yield memory


def _timed(
    model: nn.ParameterList, memory: torch.Tensor, per_node: int, args: argparse.Namespace
) -> Result:
    with fake_job(args.ranks):
        # With this option, DDP allocates no bucket for the whole model.
        ddp = nn.parallel.DistributedDataParallel(
            model, init_sync=False, find_unused_parameters=True
        )
        first, rebuilt = _buckets([*model], memory, memory.nbytes), [*model][::-1]
        later = _buckets(rebuilt, memory, ddp.bucket_bytes_cap)
        gc.collect()  # Not the last run's garbage, in this one's time.
        times = [time.perf_counter()]
        hooks: Any = fp8comm.register_ddp(ddp, grads=args.format, ranks_per_node=per_node)
        times.append(time.perf_counter())

        def step(buckets: Sequence[object]) -> None:
            for bucket in buckets:
                hooks._start(bucket, args.ranks)

        steps = [functools.partial(step, buckets) for buckets in (first, later, later)]
        for phase in (*steps[:2], hooks.__str__, steps[2]):
            phase()
            times.append(time.perf_counter())
    *phases, steady = (end - start for start, end in itertools.pairwise(times))
    return {
        "ranks": args.ranks,
        "nodes": -(-args.ranks // per_node),
        **dict(zip(PHASES, phases, strict=True)),
        "layout_seconds": sum(phases) - 2 * steady,
        "buckets": len(later),
        "bucket_seconds": steady / len(later),
    }


def _buckets(weights: Sequence[torch.Tensor], memory: torch.Tensor, cap: int) -> list[object]:
    """Stand-ins for DDP's buckets, which cannot be built from Python."""
    groups, filled = list[list[torch.Tensor]](), cap
    for weight in weights:
        if filled >= cap:
            groups.append([])
            filled = 0
        groups[-1].append(weight)
        filled += weight.nbytes

    def bucket(index: int, members: list[torch.Tensor]) -> object:
        flat = memory[: sum(member.nbytes for member in members)].view(torch.bfloat16)
        return types.SimpleNamespace(
            index=lambda: index, parameters=lambda: members, buffer=lambda: flat
        )

    return [bucket(index, members) for index, members in enumerate(groups)]
