"""Train with each setting and three seeds, and compare each run with the stock run of its seed.

    torchrun --nproc-per-node 2 launch/convergence.py --steps 300 --plot loss.png

Other flags go to train.py. Finished runs are kept in --results, so it can be stopped and resumed.
"""

import argparse
import json
import statistics
from pathlib import Path

import torch
import torch.distributed as dist
import train
from helpers import options

from fp8comm import _text

SEEDS = (0, 1, 2)
EIGHT_BITS = ("mxfp8", "fp8", "fp8_row", "fp8_block", "fp8_tile", "int8_block")
SETTINGS = {
    "stock": "--weights none --grads none",
    "nvfp4 gradients, error feedback": "--grads nvfp4 --error-feedback",
    **{name: f"--weights {name} --grads {name}" for name in EIGHT_BITS},
    "nvfp4 gradients": "--grads nvfp4",
}
PLOTTED = ("stock", "mxfp8", "nvfp4 gradients, error feedback", "nvfp4 gradients")
SMOOTHING = 20

Runs = dict[str, list[dict]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--results", type=Path, default=Path("convergence.json"))
    parser.add_argument("--plot", type=Path, help="an image file; needs matplotlib")
    args, common = parser.parse_known_args()
    device = train.connect()
    is_first = dist.get_rank() == 0

    saved = [json.loads(args.results.read_text()) if is_first and args.results.exists() else {}]
    dist.broadcast_object_list(saved)
    finished: dict[str, dict] = saved[0]
    runs: Runs = {name: [] for name in SETTINGS}
    for name, flags in SETTINGS.items():
        for seed in SEEDS:
            arguments = [*common, *flags.split(), "--seed", str(seed)]
            key = f"{dist.get_world_size()} ranks: {' '.join(arguments)}"
            if key not in finished:
                result = train.train(options.parse(arguments), device)
                finished[key] = {"losses": result.losses, "held_out": result.held_out_loss}
                if is_first:
                    draft = args.results.with_suffix(".draft")
                    draft.write_text(json.dumps(finished))
                    draft.replace(args.results)
            runs[name].append(finished[key])
    if is_first:
        print(table(runs))
        if args.plot:
            plot(runs, args.plot)
    dist.destroy_process_group()


def table(runs: Runs) -> str:
    rows = []
    for name, seeds in runs.items():
        pairs = zip(seeds, runs["stock"], strict=True)
        changes = [run["held_out"] / stock["held_out"] - 1 for run, stock in pairs]
        losses = [f"{run['held_out']:.4f}" for run in seeds]
        rows.append([name, *losses, f"{statistics.mean(changes):+.2%}", f"{max(changes):+.2%}"])
    return _text.table(["", *(f"seed {seed}" for seed in SEEDS), "mean", "worst"], rows)


def plot(runs: Runs, path: Path) -> None:
    from matplotlib.figure import Figure

    def curve(name: str) -> torch.Tensor:
        losses = torch.tensor([run["losses"] for run in runs[name]]).mean(0)
        return losses.unfold(0, min(SMOOTHING, len(losses)), 1).mean(1)

    figure = Figure(figsize=(9, 3.4), layout="constrained")
    absolute, relative = figure.subplots(1, 2)
    last = len(runs["stock"][0]["losses"])
    for name in PLOTTED:
        steps = range(last - len(curve(name)) + 1, last + 1)
        absolute.plot(steps, curve(name), label=name, linewidth=1)
        relative.plot(steps, 100 * (curve(name) / curve("stock") - 1), linewidth=1)
    absolute.set(xlabel="step", ylabel="training loss")
    relative.set(xlabel="step", ylabel="difference from stock, %")
    absolute.legend(frameon=False)
    figure.savefig(path, dpi=110)


if __name__ == "__main__":
    main()
