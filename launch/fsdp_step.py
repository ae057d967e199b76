"""Time a bfloat16 FSDP training step that is mostly communication: stock, `exact` and quantized.

    launch/nodes.sh --rate 1gbit launch/fsdp_step.py
    launch/nodes.sh --rate 1gbit --ranks-per-node 2 launch/fsdp_step.py --replicas 2

Where each node has one rank, or one replica, it also compares the hooks' table with the
interface's own count.
"""

import argparse
import math
import os
from typing import NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from helpers import options
from helpers.model import VOCABULARY, Transformer
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

import fp8comm
from fp8comm import _text
from fp8comm.cli import job as jobs
from fp8comm.cli.bench import memory, report, timing, traffic
from fp8comm.cli.options import add_device, add_files

SIDES = ("weights", "grads", "replicas")
COLUMNS = (
    *((side, side, str) for side in SIDES),
    ("gathers", "gathers", str),
    ("step", "seconds", report.duration),
    ("speed-up", "speed_up", report.ratio),
    ("over stock", "speed_up_over_stock", report.ratio),
    ("first loss", "first_loss", "{:.4f}".format),
    ("table", "table_bytes", _text.size),
    ("interface", "interface_bytes", _text.size),
    ("overhead", "overhead", "{:+.2%}".format),
    ("/ exact", "times_exact", "{:.3f}x".format),
    ("peak", "peak_bytes", _text.size),
)
LEGEND = """\
gathers: weights travel twice in a step, once (reshard_after_forward=False), or as differences.
speed-up: over `exact`, which is bfloat16 on the same transport. A step includes AdamW.
table: what a rank sends to other nodes in a step, by the hooks' table.
interface: its share of what its node really sent; / exact compares that with `exact`'s.
peak: how far memory rises in a first forward and backward pass, on the worst rank."""
LOSS_TOLERANCE = 0.02


class Setting(NamedTuple):
    weights: str | None = None
    grads: str | None = None
    replicas: str | None = None
    gathers: str = "twice"


STOCK, EXACT = Setting(), Setting("exact", "exact", "exact")
SHARDED = (
    Setting("mxfp8", "mxfp8"),
    Setting("mxfp8", "nvfp4"),
    Setting("exact", "exact", gathers="once"),
    Setting("mxfp8", "mxfp8", gathers="once"),
    Setting("int4_hadamard", "int4_hadamard", gathers="differences"),
)
REPLICATED = tuple(Setting("mxfp8", "mxfp8", replicas) for replicas in (None, "mxfp8", "nvfp4"))


class Trainer:
    def __init__(self, args: argparse.Namespace, job: jobs.Job, setting: Setting) -> None:
        torch.manual_seed(0)
        self.job, self.replicas, self.gathers = job, args.replicas, setting.gathers
        self.model = model = Transformer(args.width, args.depth, args.tokens)
        policy = MixedPrecisionPolicy(torch.bfloat16, getattr(torch, args.reduce_dtype))
        mesh = new_mesh(job, args.replicas)
        reshards = self.gathers != "once"
        for unit in (*model.blocks, model):
            fully_shard(unit, mesh=mesh, mp_policy=policy, reshard_after_forward=reshards)
        # On the CPU, only an explicit prefetch runs ahead in the forward pass.
        for unit, following in zip((model, *model.blocks), model.blocks, strict=False):
            unit.set_modules_to_forward_prefetch([following])
        self.formats = dict(zip(SIDES[: 2 + (args.replicas > 1)], setting, strict=False))
        self.rows = []
        if setting != STOCK:
            differences = self.gathers == "differences"
            hooks = fp8comm.register_fsdp(model, **self.formats, weight_differences=differences)
            self.rows = hooks.rows()
        self.optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)
        torch.manual_seed(mesh.get_rank())
        self.tokens = torch.randint(VOCABULARY, (1, args.tokens + 1)).to(mesh.device_type)

    def backward(self) -> torch.Tensor:
        loss = F.cross_entropy(self.model(self.tokens[:, :-1])[0].float(), self.tokens[0, 1:])
        loss.backward()
        return loss

    def step(self) -> float:
        loss = self.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        return loss.item()

    def bytes_between_nodes(self) -> tuple[int | None, int | None]:
        """For each rank, by the table and by the interface."""
        job, interface = self.job, os.environ.get("GLOO_SOCKET_IFNAME")
        nodes = len(job.topology.nodes)
        if (
            not interface
            or job.device.type != "cpu"
            or nodes not in {job.size, self.replicas} - {1}
        ):
            return None, None
        calls = {"replicas": 1}
        if nodes == job.size:
            calls |= {"weights": 2 if self.gathers == "twice" else 1, "grads": 1}
        table = sum(row.bytes_sent * calls.get(row.side, 0) for row in self.rows)
        return table or None, traffic.interface_bytes(job, interface, self.step) // job.size


def new_mesh(job: jobs.Job, replicas: int) -> DeviceMesh:
    """On the CPU a group keeps a buffer, which each model's peak should include."""
    if replicas > 1:
        shape = (replicas, job.size // replicas)
        return init_device_mesh(job.device.type, shape, mesh_dim_names=("replica", "shard"))
    group = dist.new_group() if job.device.type == "cpu" else dist.group.WORLD
    assert isinstance(group, dist.ProcessGroup)
    return DeviceMesh.from_group(group, job.device.type)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--width", type=options.positive, default=768)
    parser.add_argument("--depth", type=options.positive, default=4)
    parser.add_argument("--tokens", type=options.positive, default=1, help="for each rank")
    parser.add_argument("--replicas", type=options.positive, default=1, help="for HSDP")
    parser.add_argument("--reduce-dtype", choices=("bfloat16", "float32"), default="bfloat16")
    parser.add_argument("--rounds", type=options.positive, default=7)
    parser.add_argument("--memory", action="store_true", help="also measure the peak")
    add_device(parser)
    add_files(parser, plots=False)
    args = parser.parse_args()
    with jobs.join(args.device) as job:
        if job.size % args.replicas:
            parser.error(f"--replicas {args.replicas} does not divide the {job.size} ranks")
        compared = (STOCK, EXACT, *(REPLICATED if args.replicas > 1 else SHARDED))
        trainers = {setting: Trainer(args, job, setting) for setting in compared}
        first_losses = {setting: trainer.step() for setting, trainer in trainers.items()}
        steps = {setting: trainer.step for setting, trainer in trainers.items()}
        timings = timing.interleave(steps, job.device, seconds=0, min_rounds=args.rounds)
        sent = {setting: trainer.bytes_between_nodes() for setting, trainer in trainers.items()}
        results = []
        for setting, trainer in trainers.items():
            first, last = first_losses[setting], trainer.step()
            is_close = math.isclose(first, first_losses[STOCK], rel_tol=LOSS_TOLERANCE)
            if not (is_close and last < first):
                raise SystemExit(f"{setting} does not train: its loss went from {first} to {last}")
            (table, interface), (_, exact), peak = sent[setting], sent[EXACT], None
            if args.memory:
                fresh = Trainer(args, job, setting)
                peak = int(jobs.largest(memory.peak_bytes(job.device, fresh.backward)))
            results.append(
                {
                    **dict.fromkeys(SIDES),
                    **{side: fmt or "stock" for side, fmt in trainer.formats.items()},
                    "gathers": setting.gathers,
                    "seconds": timings[setting].median,
                    "speed_up": timings[EXACT].times(timings[setting]),
                    "speed_up_over_stock": timings[STOCK].times(timings[setting]),
                    "first_loss": first,
                    "table_bytes": table,
                    "interface_bytes": interface,
                    "overhead": interface and table and interface / table - 1,
                    "times_exact": interface and exact and interface / exact,
                    "peak_bytes": peak,
                }
            )
        parameters = sum(each.numel() for each in trainers[EXACT].model.parameters())
        settings = {**job.settings, "parameters": parameters, "tokens": args.tokens}
        report.publish(args, job.device, settings, COLUMNS, results, [LEGEND])


if __name__ == "__main__":
    main()
