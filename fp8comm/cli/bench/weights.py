"""Time finding and applying the weights that changed, beside a copy. Needs no torchrun.

The weights have the shapes of a Llama's layers. Of those that change, nine in ten move by one unit
in bfloat16's last place, and the others by up to 127.
"""

import argparse
import itertools
import time

import torch

from fp8comm.cli import options
from fp8comm.cli.bench import report, timing
from fp8comm.cli.bench.report import Result, WrongResult
from fp8comm.cli.world import barrier, choose_device
from fp8comm.weight_sync import WeightReceiver, WeightSender

COLUMNS: report.Columns = (
    ("trainer", "dtype", str),
    ("changed", "share", "{:.1%}".format),
    ("bytes for each", "bytes_per_change", "{:.2f}".format),
    ("/ dense", "times_dense", "{:.4f}x".format),
    ("find", "find_seconds", report.duration),
    ("/ copy", "find_times_copy", report.ratio),
    ("apply", "apply_seconds", report.duration),
    ("/ its copy", "apply_times_copy", report.ratio),
    ("audit / step", "audit_share", "{:.0%}".format),
)
LEGEND = """\
find: making all of a step's bfloat16 messages; apply: checking and writing them.
copy: of the trainer's weights for `find`, and of the receiver's for `apply`.
audit: applying a step that changes nothing, which includes all the reading that looks for altered
weights. It is given as a share of `find` and `apply` together."""

State = dict[str, torch.Tensor]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add, share = parser.add_argument, options.between(0.0001, 1)
    add("--width", type=options.between(16, 16384), default=1024, help="of a layer")
    add("--layers", type=options.between(1, 1024), default=12, help="each of 11 × width² weights")
    add("--shares", type=share, nargs="+", default=[0.002, 0.02, 1], help="that change in a step")
    options.add_shared(parser, seconds=2.0)


def run(args: argparse.Namespace) -> None:
    device, width = choose_device(args.device), args.width
    shapes = [(width, width)] * 2 + [(3 * width, width)] * 3 + [(width,)] * 2
    torch.manual_seed(0)
    first = {
        f"layers.{layer}.{index}.weight": torch.randn(shape, device=device).bfloat16()
        for layer in range(args.layers)
        for index, shape in enumerate(shapes)
    }
    results = []
    for share in report.progress(args.shares, "shares"):
        second = {name: _nudged(x, share) for name, x in first.items()}
        for dtype in ("bfloat16", "float32"):
            measured = _measure([first, second], options.DTYPE_NAMES[dtype], device, args.seconds)
            results.append({"dtype": dtype, "share": share, **measured})
    settings = {"weights": sum(x.numel() for x in first.values()), "tensors": len(first)}
    report.publish(args, device, settings, COLUMNS, results, [LEGEND])


def _nudged(x: torch.Tensor, share: float) -> torch.Tensor:
    bits = x.clone().view(torch.int16)
    chosen = torch.rand(x.shape, device=x.device) < share
    steps = torch.randint_like(bits[chosen], 1, 1270)
    bits[chosen] += torch.where(steps > 127, 1, steps)
    return bits.view(x.dtype)


def _measure(
    steps: list[State], dtype: torch.dtype, device: torch.device, seconds: float
) -> Result:
    """Time a sender and a receiver, while the weights alternate between the two `steps`."""
    trainer = [{name: x.to(dtype) for name, x in weights.items()} for weights in steps]
    state, turns = dict(trainer[0]), itertools.cycle([1, 0])
    engine, spare = ({name: x * 0 for name, x in weights.items()} for weights in (steps[0], state))
    sender, receiver = WeightSender(state), WeightReceiver(engine)
    waiting = list(sender.update())

    def find(has_changes: bool = True) -> None:
        if has_changes:
            state.update(trainer[next(turns)])
        waiting.extend(sender.update())

    def apply(repeats: int, has_changes: bool = True) -> float:
        while waiting:
            receiver.apply(waiting.pop(0))
        for _ in range(repeats):
            find(has_changes)
        barrier(device)
        start = time.perf_counter()
        while waiting:
            receiver.apply(waiting.pop(0))
        barrier(device)
        return time.perf_counter() - start

    def copy(source: State, out: State) -> None:
        for name, x in source.items():
            out[name].copy_(x)

    apply(0)
    find()
    sent, plain = sum(map(len, waiting)), {name: x.clone() for name, x in engine.items()}
    calls = {"find": find, "copy": lambda: copy(state, spare), "apply": timing.SelfTimed(apply)}
    calls["audit"] = timing.SelfTimed(lambda repeats: apply(repeats, has_changes=False))
    times = timing.interleave(calls | {"plain": lambda: copy(engine, plain)}, device, seconds)  # type: ignore[arg-type]
    apply(0)
    if not all(torch.equal(x, state[name].bfloat16()) for name, x in engine.items()):
        raise WrongResult("the receiver's weights differ from the trainer's")
    changed = sum(int((x != steps[1][name]).sum()) for name, x in steps[0].items())
    return {
        "bytes_per_change": sent / changed if changed else None,
        "times_dense": sent / sum(x.nbytes for x in engine.values()),
        "find_seconds": times["find"].median,
        "find_times_copy": times["find"].times(times["copy"]),
        "apply_seconds": times["apply"].median,
        "apply_times_copy": times["apply"].times(times["plain"]),
        "audit_share": times["audit"].median / (times["find"].median + times["apply"].median),
    }
