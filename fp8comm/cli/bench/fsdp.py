"""Time a bfloat16 FSDP training step that is mostly communication: stock, `exact` and quantized.

Needs torchrun. Where each node has one rank, or one replica, it also compares the bytes in the
hooks' table with those that the network interface counts.
"""

import argparse
import itertools
import math
import os
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

import fp8comm
from fp8comm import _text
from fp8comm.cli import options
from fp8comm.cli.bench import memory, report, timing, traffic
from fp8comm.cli.bench.model import VOCABULARY, Transformer, next_token_loss
from fp8comm.cli.world import World, join, largest

SIDES = ("weights", "grads", "replicas")
COLUMNS: report.Columns = (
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
    Setting("int8_cubic", "int8_cubic"),
    Setting("int8_cubic", "nvfp4"),
    Setting("exact", "exact", gathers="once"),
    Setting("int8_cubic", "int8_cubic", gathers="once"),
    Setting("int4_hadamard", "int4_hadamard", gathers="differences"),
)
REPLICATED = tuple(
    Setting("int8_cubic", "int8_cubic", replicas) for replicas in (None, "int8_cubic", "nvfp4")
)


class ShardedModel:
    """The built-in model under FSDP and one setting's hooks, with its optimizer and batch."""

    def __init__(self, args: argparse.Namespace, world: World, setting: Setting) -> None:
        from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard  # A slow import.

        torch.manual_seed(0)
        self.world, self.replicas, self.gathers = world, args.replicas, setting.gathers
        self.model = model = Transformer(args.width, args.depth, args.tokens)
        policy = MixedPrecisionPolicy(torch.bfloat16, getattr(torch, args.reduce_dtype))
        mesh = new_mesh(world, args.replicas)
        reshards = self.gathers != "once"
        for module in (*model.blocks, model):
            fully_shard(module, mesh=mesh, mp_policy=policy, reshard_after_forward=reshards)
        # On the CPU, only an explicit prefetch runs ahead in the forward pass.
        units: list[Any] = [model, *model.blocks]
        for unit, following in itertools.pairwise(units):
            unit.set_modules_to_forward_prefetch([following])
        sides = SIDES if args.replicas > 1 else SIDES[:2]
        self.formats: dict[str, Any] = dict(zip(sides, setting, strict=False))
        self.rows = []
        if setting != STOCK:
            differences = self.gathers == "differences"
            hooks = fp8comm.register_fsdp(model, **self.formats, weight_differences=differences)
            self.rows = hooks.rows()
        self.optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)
        torch.manual_seed(mesh.get_rank())
        self.tokens = torch.randint(VOCABULARY, (1, args.tokens + 1)).to(mesh.device_type)

    def backward(self) -> torch.Tensor:
        loss = next_token_loss(self.model, self.tokens)
        loss.backward()
        return loss

    def step(self) -> float:
        loss = self.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        return loss.item()

    def bytes_between_nodes(self) -> tuple[int | None, int | None]:
        """What a rank sends to other nodes in a step, by the hooks' table and as measured."""
        world, interface = self.world, os.environ.get("GLOO_SOCKET_IFNAME")
        nodes = len(world.topology.nodes)
        if (
            not interface
            or world.device.type != "cpu"
            or nodes not in {world.size, self.replicas} - {1}
        ):
            return None, None
        calls = {"replicas": 1}
        if nodes == world.size:
            calls |= {"weights": 2 if self.gathers == "twice" else 1, "grads": 1}
        table = sum(row.bytes_sent * calls.get(row.side, 0) for row in self.rows)
        return table or None, traffic.interface_bytes(world, interface, self.step) // world.size


def new_mesh(world: World, replicas: int) -> DeviceMesh:
    """A mesh on new CPU groups, so that each model's peak memory includes its group's buffer."""
    if replicas > 1:
        shape = (replicas, world.size // replicas)
        return init_device_mesh(world.device.type, shape, mesh_dim_names=("replica", "shard"))
    group = dist.new_group() if world.device.type == "cpu" else dist.group.WORLD
    assert isinstance(group, dist.ProcessGroup)
    return DeviceMesh.from_group(group, world.device.type)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--width", type=options.positive, default=768, help="of the model")
    add("--depth", type=options.positive, default=4, help="of the model")
    add("--tokens", type=options.positive, default=1, help="for each rank")
    add("--replicas", type=options.positive, default=1, help="for HSDP")
    add("--reduce-dtype", choices=("bfloat16", "float32"), default="bfloat16", help="of gradients")
    add("--rounds", type=options.positive, default=7, help="timed steps")
    add("--memory", action="store_true", help="also measure the peak")
    options.add_shared(parser)


def run(args: argparse.Namespace) -> None:
    with join(args.device) as world:
        if world.size % args.replicas:
            raise ValueError(f"--replicas {args.replicas} does not divide the {world.size} ranks")
        compared = (STOCK, EXACT, *(REPLICATED if args.replicas > 1 else SHARDED))
        models = {setting: ShardedModel(args, world, setting) for setting in compared}
        first_losses = {setting: model.step() for setting, model in models.items()}
        steps = {setting: model.step for setting, model in models.items()}
        timings = timing.interleave(steps, world.device, seconds=0, min_rounds=args.rounds)
        sent = {setting: model.bytes_between_nodes() for setting, model in models.items()}
        results = []
        for setting, model in models.items():
            first, last = first_losses[setting], model.step()
            is_close = math.isclose(first, first_losses[STOCK], rel_tol=LOSS_TOLERANCE)
            if not (is_close and last < first):
                raise report.WrongResult(
                    f"{setting} does not train: its loss went from {first} to {last}"
                )
            (table, interface), (_, exact), peak = sent[setting], sent[EXACT], None
            if args.memory:
                fresh = ShardedModel(args, world, setting)
                peak = int(largest(memory.peak_bytes(world.device, fresh.backward)))
            results.append(
                {
                    **dict.fromkeys(SIDES),
                    **{side: fmt or "stock" for side, fmt in model.formats.items()},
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
        parameters = sum(weight.numel() for weight in models[EXACT].model.parameters())
        settings = {**world.settings, "parameters": parameters, "tokens": args.tokens}
        report.publish(args, world.device, settings, COLUMNS, results, [LEGEND])
