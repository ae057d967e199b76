"""Models of each kind, some of which the script hooks or registers by itself."""

import gc
import weakref

import pytest
import torch
import torch.distributed as dist
from torch.distributed._composable.replicate import replicate
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
from torch.distributed.algorithms.join import Join
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import fp8comm


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.Linear(64, 64))

    def forward(self, x):
        return self.layers(x).tanh()


def net(name):
    return type(name, (Net,), {})()


def shard(module):
    return fully_shard(module, mesh=mesh)


def calls(model):
    with fp8comm.count() as sent:
        model(torch.ones(2, 64)).sum().backward()
    return sent.calls


def filling(value, bucket):
    (done := torch.futures.Future()).set_result(bucket.buffer().fill_(value))
    return done


dist.init_process_group("gloo")
mesh = dist.init_device_mesh("cpu", (2,))

model = DistributedDataParallel(net("EvaluatedAlone"))
if dist.get_rank() == 0:
    with torch.no_grad():
        model(torch.ones(2, 64))
    model(torch.ones(2, 64))
dist.barrier()
assert calls(model) == 1
freed, model = weakref.ref(model), None
gc.collect()
assert freed() is None

model = DistributedDataParallel(net("WithoutInput"))
with fp8comm.count() as sent, Join([model]):
    for _ in range(2 * dist.get_rank()):
        model(torch.ones(2, 64)).sum().backward()
assert sent.calls == 2

assert calls(replicate(net("Replicated"))) == 1

graphs = []
model = DistributedDataParallel(net("Compiled"))
model = torch.compile(model, backend=lambda graph, _: graphs.append(graph) or graph)
assert [calls(model) for _ in range(3)] == [1, 1, 1] and len(graphs) == 1

model = net("OnlyLayers")
for layer in model.layers:
    shard(layer)
assert calls(model) == 4

model = shard(net("RegisteredBefore"))
fp8comm.register(model, weights=None, grads="mxfp8")
assert calls(model) == 1

model = shard(net("RegisteredAfter"))
assert calls(model) == 2
fp8comm.register(model, weights=None, grads="mxfp8")
assert calls(model) == 1

model = DistributedDataParallel(net("Hooked"))
model.register_comm_hook(None, fp16_compress_hook)
assert calls(model) == 0

model = DistributedDataParallel(net("HookedLate"))
assert calls(model) == 1
model.register_comm_hook(2, filling)
model.zero_grad()
assert calls(model) == 0
assert all(parameter.grad.eq(2).all() for parameter in model.parameters())
with pytest.raises(RuntimeError, match="only be called once"):
    model.register_comm_hook(None, fp16_compress_hook)

model = DistributedDataParallel(net("Builtin"))
model._register_builtin_comm_hook(dist.BuiltinCommHookType.FP16_COMPRESS)
assert calls(model) == 0


class OwnForward(DistributedDataParallel):
    def forward(self, x):
        y = self.module(x)
        self.reducer.prepare_for_backward([])
        return y


assert calls(OwnForward(net("Subclassed"))) == 1
dist.destroy_process_group()
