"""Sharded layers under selective checkpointing, which saves an operator that "auto" calls too."""

import copy
import functools

import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts


class Layer(torch.nn.Linear):
    def forward(self, x):
        y = super().forward(x)
        return (y / y.detach().abs().max()).tanh()


dist.init_process_group("gloo")
torch.manual_seed(0)
plain, x = Layer(256, 256), torch.randn(8, 256)
layer = fully_shard(copy.deepcopy(plain), mesh=dist.init_device_mesh("cpu", (2,)))
saving = functools.partial(create_selective_checkpoint_contexts, [torch.ops.aten.max.default])
for model in plain, layer:
    checkpoint(model, x, use_reentrant=False, context_fn=saving).square().sum().backward()
error = layer.weight.grad.full_tensor() - plain.weight.grad
assert error.norm() < 0.05 * plain.weight.grad.norm()
dist.destroy_process_group()
