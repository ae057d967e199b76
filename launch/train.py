"""Train a language model with quantized communication, on one node or many.

    torchrun --nproc-per-node 2 launch/train.py --grads nvfp4 --error-feedback

`parallelize` holds all that fp8comm needs. docs/start.md has a Slurm script.
"""

import contextlib
import math
import time
from argparse import Namespace
from collections import defaultdict
from typing import NamedTuple

import torch
import torch.distributed as dist
from helpers import checkpoint, options
from helpers.tensor_plan import plan_for
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor
from tqdm import trange

import fp8comm
from fp8comm.cli.bench.model import build, next_token_loss
from fp8comm.cli.world import claim_gpu

HELD_OUT_BATCHES = 16


class TrainingRun(NamedTuple):
    losses: list[float]
    seconds: list[float]
    held_out_loss: float
    hooks: dict[str, fp8comm.Hooks]


def parallelize(
    model: nn.Module, mesh: DeviceMesh, args: Namespace
) -> tuple[nn.Module, dict[str, fp8comm.Hooks]]:
    gradients = {
        "grads": args.grads,
        "within_nodes": args.within_nodes,
        "error_feedback": args.error_feedback,
        "rounding": fp8comm.StochasticRounding(args.seed) if args.stochastic_rounding else None,
    }
    if args.parallel == "ddp":
        model = nn.parallel.DistributedDataParallel(model.to(mesh.device_type))
        return model, {"ddp": fp8comm.register_ddp(model, **gradients)}

    hooks: dict[str, fp8comm.Hooks] = {}
    if args.tp > 1:
        hooks["tp"] = fp8comm.register_tp(
            model,
            mesh["tp"],
            plan_for(model, args.tp),
            activations=args.activations,
            grads=args.grads,
            overlap=args.overlap_config,
            max_tokens=args.batch * args.context,
            agree=False,  # Every shard is a DTensor's, so its length is known.
        )
    data_mesh = mesh["replica", "shard"] if args.replicas > 1 else mesh["shard"]
    policy = MixedPrecisionPolicy(param_dtype=getattr(torch, args.dtype))
    blocks = max(
        (module for module in model.modules() if isinstance(module, nn.ModuleList)), key=size
    )
    for unit in (*blocks, model):
        fully_shard(unit, mesh=data_mesh, mp_policy=policy)
    if not hooks or mesh["shard"].size() > 1 or args.replica_format:
        formats = {"weights": args.weights, "replicas": args.replica_format}
        formats["weight_differences"] = args.weight_differences
        hooks["fsdp"] = fp8comm.register_fsdp(model, **formats, **gradients)
    return model, hooks


def train(args: Namespace, device: torch.device) -> TrainingRun:
    # The ranks of one tensor-parallel group read the same text, and count as one here.
    rank, ranks = dist.get_rank() // args.tp, dist.get_world_size() // args.tp
    shape = (args.replicas, ranks // args.replicas, args.tp)
    mesh = init_device_mesh(device.type, shape, mesh_dim_names=("replica", "shard", "tp"))
    model, corpus = build(args)
    model, hooks = parallelize(model, mesh, args)
    foreach = None if args.tp == 1 else False  # One fused update cannot span two meshes.
    optimizer = torch.optim.AdamW(model.parameters(), args.lr, (0.9, 0.95), foreach=foreach)
    done = checkpoint.latest(args.checkpoint) if args.resume else 0
    if done:
        if args.parallel == "ddp":
            # DDP sorts its buckets after one backward pass, and the order of sums follows them.
            loss_of(model, corpus.sample(args.batch).to(device), args).backward()
            optimizer.zero_grad()
        checkpoint.load(args.checkpoint, done, model, optimizer, hooks)

    losses, seconds = [], []
    progress = trange(
        done, args.steps, initial=done, total=args.steps, disable=dist.get_rank() != 0
    )
    for step in progress:
        start = time.perf_counter()
        # Text and dropout depend on the step alone, so a resumed run draws the same.
        torch.manual_seed(hash((args.seed, step, rank)))
        loss = loss_of(model, corpus.sample(args.batch).to(device), args)
        loss.backward()
        clip_gradients(model, 1.0)
        optimizer.param_groups[0]["lr"] = args.lr * schedule(step, args.steps)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(mean_over_ranks(loss))
        seconds.append(time.perf_counter() - start)
        progress.set_postfix(loss=f"{losses[-1]:.3f}", refresh=False)
        if args.checkpoint and ((step + 1) % args.save_every == 0 or step + 1 == args.steps):
            checkpoint.save(args.checkpoint, step + 1, model, optimizer, hooks)

    batches = corpus.held_out(ranks * HELD_OUT_BATCHES * args.batch)[rank::ranks].split(args.batch)
    trained = {hook: hook.counters.stock_bytes for hook in hooks.values()}
    with torch.no_grad(), contextlib.ExitStack() as stack:
        for hook in hooks.values():
            stack.enter_context(hook.suspended())  # So the loss is that of the true weights.
        total = sum(loss_of(model.eval(), batch.to(device), args) for batch in batches)
    for hook, stock_bytes in trained.items():
        hook.remove()
        hook.counters.stock_bytes = stock_bytes  # The counters are of the training steps.
    return TrainingRun(losses, seconds, mean_over_ranks(total / len(batches)), hooks)


def loss_of(model: nn.Module, batch: torch.Tensor, args: Namespace) -> torch.Tensor:
    casts = args.parallel == "ddp" and args.dtype == "bfloat16"  # FSDP's policy does it for FSDP.
    with torch.autocast(batch.device.type, torch.bfloat16, enabled=casts):
        return next_token_loss(model, batch)


def clip_gradients(model: nn.Module, limit: float) -> None:
    """`clip_grad_norm_` takes one mesh, and parameters outside a plan lie on a smaller one."""
    by_mesh = defaultdict(list)
    for parameter in model.parameters():
        if parameter.grad is not None:
            by_mesh[getattr(parameter, "device_mesh", None)].append(parameter)
    norms = [
        nn.utils.get_total_norm([parameter.grad for parameter in group])
        for group in by_mesh.values()
    ]
    total = torch.stack([n.full_tensor() if isinstance(n, DTensor) else n for n in norms]).norm()
    for group in by_mesh.values():
        nn.utils.clip_grads_with_norm_(group, limit, total)


def schedule(step: int, steps: int) -> float:
    """A linear warm-up over a tenth of the steps, under a cosine."""
    return min(1, 10 * (step + 1) / steps) * (1 + math.cos(math.pi * step / steps)) / 2


def mean_over_ranks(value: torch.Tensor) -> float:
    total = value.detach().clone()
    dist.all_reduce(total)
    return total.item() / dist.get_world_size()


def size(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


def connect() -> torch.device:
    """Join torchrun's job: on NCCL where there are GPUs, else on gloo."""
    if not torch.cuda.is_available():
        dist.init_process_group("gloo")
        return torch.device("cpu")
    device = claim_gpu()  # The GPU of LOCAL_RANK, which ranks share if there are too few.
    dist.init_process_group("nccl", device_id=device)
    return device


if __name__ == "__main__":
    args = options.parse()
    result = train(args, connect())
    if dist.get_rank() == 0:
        if args.overlap_config:
            print(f"\n{args.overlap_config.table(activations=args.activations, grads=args.grads)}")
        for hook in result.hooks.values():
            print(f"\n{hook}\n\nThis rank's {hook.counters}")
        print(f"Held-out loss: {result.held_out_loss:.6f}")
    dist.destroy_process_group()
