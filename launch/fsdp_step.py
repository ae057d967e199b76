"""Time a bfloat16 FSDP training step that is mostly communication, for each format and `exact`.

    launch/nodes.sh --rate 1gbit launch/fsdp_step.py

With one rank on each node, it also compares the hooks' table with the interface's own count.
"""

import argparse
import math
import os

import torch
import torch.nn.functional as F
from helpers import options
from helpers.model import VOCABULARY, Transformer
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

import fp8comm
from fp8comm import _text
from fp8comm.cli import job as jobs
from fp8comm.cli.bench import report, timing, traffic
from fp8comm.cli.options import add_device, add_files

COLUMNS = (
    ("weights", "weights", str),
    ("grads", "grads", str),
    ("step", "seconds", report.duration),
    ("speed-up", "speed_up", report.ratio),
    ("first loss", "first_loss", "{:.4f}".format),
    ("table", "table_bytes", _text.size),
    ("interface", "interface_bytes", _text.size),
    ("overhead", "overhead", "{:+.2%}".format),
)
LEGEND = """\
speed-up: over `exact`, which is bfloat16 on the same transport. A step includes AdamW.
table: what a rank sends in a step, by the hooks' table. interface: what a node really sent."""
SETTINGS = (("exact", "exact"), ("mxfp8", "mxfp8"), ("mxfp8", "nvfp4"))
LOSS_TOLERANCE = 0.02


class Trainer:
    def __init__(
        self, args: argparse.Namespace, mesh: DeviceMesh, weights: str, grads: str
    ) -> None:
        torch.manual_seed(0)
        self.model = model = Transformer(args.width, args.depth, args.tokens)
        policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16)
        for unit in (*model.blocks, model):
            fully_shard(unit, mesh=mesh, mp_policy=policy, reshard_after_forward=True)
        # On the CPU, only an explicit prefetch runs ahead in the forward pass.
        for unit, following in zip((model, *model.blocks), model.blocks, strict=False):
            unit.set_modules_to_forward_prefetch([following])
        self.hooks = fp8comm.register_fsdp(model, weights=weights, grads=grads)
        self.optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)
        torch.manual_seed(mesh.get_rank())
        self.tokens = torch.randint(VOCABULARY, (1, args.tokens + 1)).to(mesh.device_type)
        self.first_loss = self.step()

    def step(self) -> float:
        loss = F.cross_entropy(self.model(self.tokens[:, :-1])[0].float(), self.tokens[0, 1:])
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        return loss.item()

    def table_bytes(self) -> int:
        """Weights are gathered twice: for the forward pass, and again for the backward pass."""
        return sum(row.bytes_sent * (1 + (row.side == "weights")) for row in self.hooks.rows())

    def interface_bytes(self, job: jobs.Job) -> int | None:
        interface = os.environ.get("GLOO_SOCKET_IFNAME")
        if not interface or job.device.type != "cpu" or len(job.topology.nodes) < job.size:
            return None
        return traffic.interface_bytes(job, interface, self.step) // job.size


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--width", type=options.positive, default=768)
    parser.add_argument("--depth", type=options.positive, default=4)
    parser.add_argument("--tokens", type=options.positive, default=1, help="for each rank")
    parser.add_argument("--rounds", type=options.positive, default=7)
    add_device(parser)
    add_files(parser, plots=False)
    args = parser.parse_args()
    with jobs.join(args.device) as job:
        mesh = init_device_mesh(job.device.type, (job.size,))
        trainers = {formats: Trainer(args, mesh, *formats) for formats in SETTINGS}
        steps = {formats: trainer.step for formats, trainer in trainers.items()}
        timings = timing.interleave(steps, job.device, seconds=0, min_rounds=args.rounds)
        results, exact = [], SETTINGS[0]
        for formats, trainer in trainers.items():
            first, last = trainer.first_loss, trainer.step()
            is_close = math.isclose(first, trainers[exact].first_loss, rel_tol=LOSS_TOLERANCE)
            if not (is_close and last < first):
                raise SystemExit(f"{formats} does not train: its loss went from {first} to {last}")
            table, interface = trainer.table_bytes(), trainer.interface_bytes(job)
            results.append(
                {
                    **dict(zip(("weights", "grads"), formats, strict=True)),
                    "seconds": timings[formats].median,
                    "speed_up": timings[exact].times(timings[formats]),
                    "first_loss": first,
                    "table_bytes": table,
                    "interface_bytes": interface,
                    "overhead": interface and interface / table - 1,
                }
            )
        parameters = sum(each.numel() for each in trainers[exact].model.parameters())
        settings = {**job.settings, "parameters": parameters, "tokens": args.tokens}
        report.publish(args, job.device, settings, COLUMNS, results, [LEGEND])


if __name__ == "__main__":
    main()
