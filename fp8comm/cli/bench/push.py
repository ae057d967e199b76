"""Train with FSDP, and push the weights to an inference process after every step.

Needs torchrun. The last rank is the inference process. Each push is timed beside a broadcast of the
same weights in bfloat16, and must leave the same bits as that. "find" is the slowest trainer's time
and "apply" the receiver's; a push overlaps them with each other and with the transfer.
"""

import argparse
import statistics
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.nn.utils import parameters_to_vector

import fp8comm
from fp8comm import _text
from fp8comm.cli import options
from fp8comm.cli.bench import report, timing
from fp8comm.cli.bench.model import build, next_token_loss
from fp8comm.cli.world import World, join, largest

COLUMNS: report.Columns = (
    ("step", "step", str),
    ("changed", "share", "{:.2%}".format),
    ("sent", "bytes", _text.size),
    ("for each", "bytes_per_change", "{:.2f} B".format),
    ("find", "find_seconds", report.duration),
    ("apply", "apply_seconds", report.duration),
    ("push", "seconds", report.duration),
    ("broadcast", "broadcast_seconds", report.duration),
    ("speed-up", "speed_up", report.ratio),
)


class Trainer:
    def __init__(self, args: argparse.Namespace, world: World, mesh: DeviceMesh) -> None:
        from torch.distributed.fsdp import fully_shard  # A slow import.

        self._args, self._world = args, world
        self._model, self._corpus = build(args)
        for layers in self._model.to(world.device).modules():
            for layer in layers if isinstance(layers, nn.ModuleList) else ():
                fully_shard(layer, mesh=mesh)
        fully_shard(self._model, mesh=mesh)
        self._optimizer = torch.optim.AdamW(self._model.parameters(), args.lr)
        self._sender = fp8comm.WeightSender(self._model)
        torch.manual_seed(world.rank)

    def step(self) -> None:
        batch = self._corpus.sample(self._args.batch).to(self._world.device)
        next_token_loss(self._model, batch).backward()
        self._optimizer.step()
        self._optimizer.zero_grad()

    def sync(self) -> None:
        self._sender.push(dst=self._world.size - 1)

    def busy_seconds(self) -> float:
        return sum(self._sender.counters.seconds[phase] for phase in ("prepare", "find"))

    def flat_weights(self) -> torch.Tensor:
        shards = (weight.detach().bfloat16() for weight in self._model.parameters())
        return parameters_to_vector([shard.full_tensor() for shard in shards])  # type: ignore[attr-defined]


class Inference:
    def __init__(self, args: argparse.Namespace, world: World) -> None:
        self._model = build(args)[0].to(world.device, torch.bfloat16).requires_grad_(False)
        for parameter in self._model.parameters():
            parameter.zero_()
        self._receiver, self._trainers = fp8comm.WeightReceiver(self._model), range(world.size - 1)

    def step(self) -> None:
        """Here it would generate text."""

    def sync(self) -> None:
        self._receiver.pull(src=self._trainers)

    def busy_seconds(self) -> float:
        return sum(self._receiver.counters.seconds[phase] for phase in ("check", "write"))

    def flat_weights(self) -> torch.Tensor:
        return parameters_to_vector(self._model.parameters())


def measure(args: argparse.Namespace, world: World) -> list[report.Result]:
    last, results = world.size - 1, list[report.Result]()
    mesh, ends = DeviceMesh(world.device.type, list(range(last))), dist.new_group([0, last])
    side = Inference(args, world) if world.rank == last else Trainer(args, world, mesh)
    before = side.flat_weights()

    def broadcast() -> None:
        if world.rank in (0, last):
            dist.broadcast(truth, 0, ends)

    for step in report.progress(range(args.steps + 1), "steps"):
        if step:
            side.step()
        with fp8comm.count() as counted:
            seconds = timing.sample(side.sync, world.device)
        own = side.flat_weights()
        truth = torch.zeros_like(own) if world.rank == last else own
        broadcast_seconds = timing.sample(broadcast, world.device)
        if largest(not torch.equal(own.view(torch.int16), truth.view(torch.int16))):
            raise report.WrongResult(f"after step {step} the two sides' weights differ")
        changed = int((own != before).sum()) if step else len(own)
        sent, before = sum(world.gather(counted.bytes_sent)), own
        *find_seconds, apply_seconds = world.gather(side.busy_seconds())
        results.append(
            {
                "step": step,
                "share": changed / len(own),
                "bytes": sent,
                "bytes_per_change": sent / changed if changed else None,
                "find_seconds": max(find_seconds),
                "apply_seconds": apply_seconds,
                "seconds": seconds,
                "broadcast_seconds": broadcast_seconds,
                "speed_up": broadcast_seconds / seconds,
            }
        )
    return results


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--model", help="a Hugging Face causal model's name or folder, in place of the built-in")
    add("--text", type=Path, help="a UTF-8 file, in place of the Python reference")
    add("--steps", type=options.positive, default=20, help="after the first push")
    add("--lr", type=float, default=1e-6, help="of AdamW, on float32 weights")
    add("--batch", type=options.positive, default=1, help="sequences for each training rank")
    add("--context", type=options.positive, default=64, help="tokens in a sequence")
    parser.set_defaults(width=256, depth=2, seed=0)
    options.add_shared(parser)


def run(args: argparse.Namespace) -> None:
    with join(args.device, needs_peers=True) as world:
        results = measure(args, world)
        speed_up = report.ratio(statistics.median(row["speed_up"] for row in results[1:]))
        share = statistics.median(row["share"] for row in results[1:])
        note = (
            f"The weights were equal after every step. The median speed-up is {speed_up}, with "
            f"{share:.2%} changed; that share grows with --lr."
        )
        report.publish(args, world.device, world.settings, COLUMNS, results, [note])
