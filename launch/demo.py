"""What demo.sh runs: every format on real weights and gradients, then two training runs.

Its flags are those of train.py, and describe the quantized run.
"""

import copy
import functools
import statistics
import sys
from argparse import Namespace
from collections.abc import Callable

import torch
import torch.distributed as dist
import train
from helpers import options
from tqdm import trange

import fp8comm
from fp8comm import _text, kernels
from fp8comm.cli.bench import report, timing
from fp8comm.cli.world import World, join, say
from fp8comm.formats import FORMAT_NAMES

WARM_UP_STEPS = 20
TRAINING_STEPS = 60


def main() -> None:
    args = options.parse(["--steps", str(TRAINING_STEPS), *sys.argv[1:]])
    if args.checkpoint:
        raise SystemExit("the demo keeps no checkpoints; use train.py for that")
    with join(None) as world:
        ranks = f"{world.size} {world.device.type.upper()} ranks ({world.settings['backend']})"
        kind = kernels.backend(torch.empty(0, device=world.device)).__name__.rpartition(".")[2]
        say(f"fp8comm on {ranks}, with the {kind} kernels")
        compare_formats(args, world)
        compare_training(args, world)


def compare_formats(args: Namespace, world: World) -> None:
    weights, gradients = real_tensors(args, world.device)
    shards = [weight.tensor_split(world.size)[world.rank] for weight in weights]
    sums = fp8comm.reduce_scatter([gradient.float() for gradient in gradients], "exact")

    def gather(fmt: str) -> Callable[[], list[torch.Tensor]]:
        plan = fp8comm.AllGatherPlan(shards, fmt)
        return lambda: [gathered.dequantize() for gathered in plan(shards)]

    def scatter(fmt: str) -> Callable[[], list[torch.Tensor]]:
        return functools.partial(fp8comm.ReduceScatterPlan(gradients, fmt), gradients)

    names = sorted(FORMAT_NAMES, key=lambda name: name != "exact")
    rows = [[name] for name in names]
    for make, truth in ((gather, weights), (scatter, sums)):
        calls = {name: make(name) for name in names}
        timings = timing.interleave(calls, world.device, seconds=1)
        for row, (name, call) in zip(rows, calls.items(), strict=True):
            with fp8comm.count() as counted:
                results = call()
            assert all(result.dtype == torch.bfloat16 for result in results)
            share = counted.bytes_sent / counted.plain_bytes
            sent = f"{_text.size(counted.bytes_sent)} ({share:.2f}×)"
            row += [sent, f"{error(results, truth):.2%}", report.duration(timings[name].median)]

    say(
        f"\nGathering the model's {len(weights)} weight matrices, and reduce-scattering their "
        "gradients.\nBoth go in and come out as bfloat16, whose rounding is all the error of "
        "`exact`.\n"
    )
    header = ["format", "weights sent", "error", "time", "gradients sent", "error", "time"]
    say(_text.table(header, rows))


def compare_training(args: Namespace, world: World) -> None:
    # `exact` changes no value, and lets the same counters see the plain run's bytes.
    exact, plain = fp8comm.get_format("exact"), copy.copy(args)
    for side in ("weights", "grads", "activations"):
        setattr(args, side, getattr(args, side) or exact)
        setattr(plain, side, exact)
    plain.replica_format = args.replica_format and exact
    plain.error_feedback = plain.stochastic_rounding = False
    say(f"\nTraining twice with one seed: {args.parallel.upper()}, {args.dtype}")
    results = [train.train(flags, world.device) for flags in (plain, args)]

    def row(title: str, measure: Callable[[train.TrainingRun], float], show: Callable) -> list[str]:
        before, after = map(measure, results)
        return [title, show(before), show(after), f"{after / before - 1:+.1%}"]

    def loss_at(step: int) -> list[str]:
        return row(f"loss at step {step}", lambda run: run.losses[step - 1], "{:.4f}".format)

    def bytes_sent(run: train.TrainingRun) -> float:
        counters = [hooks.counters for hooks in run.hooks.values()]
        return sum(counted.bytes_sent + counted.stock_bytes for counted in counters) / args.steps

    rows = [
        *map(loss_at, sorted({max(1, args.steps * quarter // 4) for quarter in range(5)})),
        row("held-out loss", lambda run: run.held_out_loss, "{:.4f}".format),
        row("sent in a step", bytes_sent, _text.size),
        row("time of a step", lambda run: statistics.median(run.seconds), report.duration),
    ]
    sides = ("weights", "grads") if args.parallel == "fsdp" else ("grads",)
    formats = ", ".join(f"{getattr(args, side)} {side}" for side in sides)
    say("\n" + _text.table(["", "plain (exact)", formats, "change"], rows))
    say(
        "\nBytes are one rank's. They turn into time where the link is the limit, which between "
        "the ranks\nof one machine it rarely is: `fp8comm bench collectives` measures yours."
    )


def real_tensors(
    args: Namespace, device: torch.device
) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
    """After a few steps: the weights, equal on all ranks, and this rank's own gradients."""
    model, corpus = train.build(args)
    optimizer = torch.optim.AdamW(model.to(device).parameters(), lr=args.lr / 3)
    for step in trange(WARM_UP_STEPS, disable=dist.get_rank() != 0, leave=False):
        torch.manual_seed(hash((args.seed, step, dist.get_rank())))
        optimizer.step()
        optimizer.zero_grad()
        train.loss_of(model, corpus.sample(args.batch).to(device), args).backward()
        if step < WARM_UP_STEPS - 1:
            fp8comm.all_reduce([weight.grad for weight in model.parameters()], "exact", op="avg")
    matrices = [parameter for parameter in model.parameters() if parameter.dim() == 2]
    return [weight.detach().bfloat16() for weight in matrices], [
        weight.grad.bfloat16() for weight in matrices
    ]


def error(results: list[torch.Tensor], truth: list[torch.Tensor]) -> float:
    """‖result − truth‖ / ‖truth‖ over all tensors and ranks."""
    found, exact = (
        torch.cat([x.flatten().float() for x in tensors]) for tensors in (results, truth)
    )
    squares = torch.stack([(found - exact).square().sum(), exact.square().sum()])
    dist.all_reduce(squares)
    return (squares[0] / squares[1]).sqrt().item()


if __name__ == "__main__":
    main()
