"""A training loop that registers nothing, for `fp8comm run`. It prints its median step's time."""

import argparse
import statistics
import time

import torch
import torch.distributed as dist
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from fp8comm.cli import world
from fp8comm.cli.bench.model import VOCABULARY, Transformer, next_token_loss

WARM_UP, CONTEXT = 4, 32

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--device", choices=("cpu", "cuda"))
parser.add_argument("--ddp", action="store_true", help="and not FSDP2")
parser.add_argument("--width", type=int, default=256)
parser.add_argument("--steps", type=int, default=40)
args = parser.parse_args()

with world.join(args.device) as ranks:
    torch.manual_seed(0)
    model = Transformer(args.width, 2, CONTEXT).to(ranks.device)
    if args.ddp:
        model = torch.nn.parallel.DistributedDataParallel(model)
    else:
        mesh = dist.init_device_mesh(ranks.device.type, (ranks.size,))
        policy = MixedPrecisionPolicy(torch.bfloat16 if ranks.device.type == "cuda" else None)
        for unit in (*model.blocks, model):
            fully_shard(unit, mesh=mesh, mp_policy=policy)
    optimizer, seconds = torch.optim.AdamW(model.parameters()), []
    torch.manual_seed(ranks.rank)
    for _ in range(args.steps):
        start = time.perf_counter()
        loss = next_token_loss(model, torch.randint(VOCABULARY, (2, CONTEXT), device=ranks.device))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        assert loss.isfinite(), loss
        seconds.append(time.perf_counter() - start)
    world.say(f"A step took {statistics.median(seconds[WARM_UP:]) * 1e3:.1f} ms.")
