"""Train with each setting and three seeds, and compare each run with the stock run of its seed.

    torchrun --nproc-per-node 2 launch/convergence.py --steps 400 --check --plot loss.png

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

STOCK, TP_STOCK = "stock", "stock tensor parallelism"
CONTROL, DIFFERENCES = "4 bits directly", "4-bit differences"
EIGHT_BIT_WEIGHTS = "--weights int8_hadamard --grads"
REPLICAS = "--weights none --grads none --replicas 2 --replica-format"
SETTINGS = {
    STOCK: "--weights none --grads none",
    CONTROL: "--weights int4_hadamard --grads int4_hadamard",
    DIFFERENCES: "--weights int4_hadamard --grads int4_hadamard --weight-differences",
    "2-bit differences": "--weights int2_hadamard --grads int4_hadamard --weight-differences",
    **{
        name: f"--weights {name} --grads {name}"
        for name in ("int8_cubic", "mxfp8", "int8_hadamard", "int6_hadamard")
    },
    "both hops": "--weights int8_cubic --grads int8_cubic --within-nodes int8_cubic",
    "nvfp4 gradients, error feedback": f"{EIGHT_BIT_WEIGHTS} nvfp4 --error-feedback",
    "4-bit gradients": f"{EIGHT_BIT_WEIGHTS} int4_hadamard",
    "2-bit gradients": f"{EIGHT_BIT_WEIGHTS} int2_hadamard",
    **{f"{bits}-bit replicas": f"{REPLICAS} int{bits}_hadamard" for bits in (8, 4)},
    TP_STOCK: "--tp 2 --activations none --grads none",
    **{
        f"{bits}-bit activations": f"--tp 2 --activations {name} --grads {name}"
        for bits, name in ((8, "int8_hadamard"), (4, "int4_hadamard"))
    },
}
PLOTTED = (STOCK, "mxfp8", DIFFERENCES, CONTROL)
TOLERANCE = 0.003
SMOOTHING = 20

Runs = dict[str, list[dict]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--results", type=Path, default=Path("convergence.json"))
    parser.add_argument("--plot", type=Path, help="an image file; needs matplotlib")
    parser.add_argument("--seeds", type=int, nargs="+", default=(0, 1, 2))
    parser.add_argument("--settings", nargs="+", choices=SETTINGS, default=SETTINGS)
    parser.add_argument(
        "--check",
        action="store_true",
        help="fail if 4-bit differences miss stock, or the control does not",
    )
    args, common = parser.parse_known_args()
    wanted = {*args.settings, *map(baseline, args.settings), *(CONTROL, DIFFERENCES) * args.check}
    device = train.connect()
    is_first = dist.get_rank() == 0

    saved = [json.loads(args.results.read_text()) if is_first and args.results.exists() else {}]
    dist.broadcast_object_list(saved)
    finished: dict[str, dict] = saved[0]
    runs: Runs = {name: [] for name in SETTINGS if name in wanted or name == STOCK}
    for name in runs:
        for seed in args.seeds:
            arguments = [*common, *SETTINGS[name].split(), "--seed", str(seed)]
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
        print(table(runs, args.seeds))
        if args.plot:
            plot(runs, args.plot)
    dist.destroy_process_group()
    if args.check and is_first:
        verdict(runs)


def baseline(name: str) -> str:
    """Tensor parallelism has half as many batches, so it has a stock run of its own."""
    return TP_STOCK if "--tp" in SETTINGS[name] else STOCK


def changes(runs: Runs, name: str) -> list[float]:
    pairs = zip(runs[name], runs[baseline(name)], strict=True)
    return [run["held_out"] / stock["held_out"] - 1 for run, stock in pairs]


def verdict(runs: Runs) -> None:
    """4-bit differences must match stock, and the control must not."""
    differences, control = (statistics.mean(changes(runs, it)) for it in (DIFFERENCES, CONTROL))
    if not abs(differences) <= TOLERANCE:
        raise SystemExit(f"{DIFFERENCES} end {differences:+.2%} from stock, past {TOLERANCE:.1%}")
    if not control > TOLERANCE:
        raise SystemExit(f"the study is too blunt: {CONTROL} end only {control:+.2%} from stock")


def table(runs: Runs, seeds: list[int]) -> str:
    rows = []
    for name in runs:
        losses, gaps = [f"{run['held_out']:.4f}" for run in runs[name]], changes(runs, name)
        rows.append([name, *losses, f"{statistics.mean(gaps):+.2%}", f"{max(gaps):+.2%}"])
    return _text.table(["", *(f"seed {seed}" for seed in seeds), "mean", "worst"], rows)


def plot(runs: Runs, path: Path) -> None:
    from matplotlib.figure import Figure

    def curve(name: str) -> torch.Tensor:
        losses = torch.tensor([run["losses"] for run in runs[name]]).mean(0)
        return losses.unfold(0, min(SMOOTHING, len(losses)), 1).mean(1)

    figure = Figure(figsize=(9, 3.4), layout="constrained")
    absolute, relative = figure.subplots(1, 2)
    last = len(runs[STOCK][0]["losses"])
    for name in filter(runs.__contains__, PLOTTED):
        steps = range(last - len(curve(name)) + 1, last + 1)
        absolute.plot(steps, curve(name), label=name, linewidth=1)
        relative.plot(steps, 100 * (curve(name) / curve(STOCK) - 1), linewidth=1)
    absolute.set(xlabel="step", ylabel="training loss")
    relative.set(xlabel="step", ylabel="difference from stock, %")
    absolute.legend(frameon=False)
    figure.savefig(path, dpi=110)


if __name__ == "__main__":
    main()
