"""DeepSpeed's ZeRO-2, stock and then through a `QuantizedGroup`. Rank 0 prints JSON."""

import copy
import json
import types

import deepspeed
import torch
import torch.distributed as dist
from torch import nn

import fp8comm


def train(model, group):
    alone, _ = dist.new_subgroups(1)
    mpu = types.SimpleNamespace(
        get_data_parallel_group=lambda: group,
        get_data_parallel_rank=group.rank,
        get_data_parallel_world_size=group.size,
        get_model_parallel_group=lambda: alone,
        get_model_parallel_rank=alone.rank,
        get_model_parallel_world_size=alone.size,
    )
    config = {"train_micro_batch_size_per_gpu": 32, "zero_optimization": {"stage": 2}}
    config["zero_optimization"] |= {"reduce_bucket_size": 10**6, "allgather_bucket_size": 10**6}
    optimizer = torch.optim.AdamW(model.parameters())
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config, mpu=mpu)
    torch.manual_seed(1 + dist.get_rank())
    x, losses = torch.randn(32, 256, device=engine.device), []
    for _ in range(20):
        engine.backward(loss := (engine(x) - x).square().mean())
        engine.step()
        losses.append(loss.item())
    weights = torch.cat([each.detach().flatten() for each in model.parameters()])
    dist.broadcast(first := weights.clone(), 0)
    assert torch.equal(first, weights)
    return losses


deepspeed.init_distributed("gloo")
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(256, 512), nn.GELU(), nn.Linear(512, 256))
results = {"stock": train(copy.deepcopy(model), dist.new_group())}
# ZeRO gathers the updated weights outside the model's passes, so those stay exact.
formats = dict.fromkeys(["all_reduce", "reduce_scatter", "all_gather"], "int8_cubic")
ours = fp8comm.QuantizedGroup(**formats, during=model)
results["quantized"] = train(model, ours)
if dist.get_rank() == 0:
    counters = {name: getattr(ours.counters, name) for name in ("bytes_sent", "plain_bytes")}
    print("RESULTS", json.dumps(results | counters), flush=True)
dist.destroy_process_group()
