"""An FSDP2 loop that knows nothing of fp8comm: `plain.py STEPS [ANYTHING ...]`."""

import sys

import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard

if __name__ == "__main__":
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.Linear(64, 64))
    mesh = dist.init_device_mesh("cpu", (dist.get_world_size(),))
    for unit in (*model, model):
        fully_shard(unit, mesh=mesh)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for _ in range(int(sys.argv[1])):
        model(torch.randn(4, 64)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    sys.stdout.write(f"trained with {sys.argv[1:]}\n")
    dist.destroy_process_group()
