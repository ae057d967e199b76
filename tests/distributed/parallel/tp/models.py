"""A transformer layer whose sizes all differ, its plans, and the same step in one process."""

import functools

import torch
from torch import nn
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor, parallel

from tests.distributed import oracle

WIDTH, HEADS, HIDDEN = 40, 36, 70  # At 3 and 4 ranks, HIDDEN gives uneven weight shards.
NAMES = ("qkv", "proj", "fc1", "fc2")
COLUMNS, ROWS = ("qkv", "fc1"), ("proj", "fc2")

OVERLAPS = {
    "off": None,
    "defaults": {},
    "rings": {
        f"{layer}_{stage}": {"method": "ring_exchange"}
        for layer in NAMES
        for stage in ("fprop", "dgrad")
    },
    "pipelines": {
        name: {"method": "pipeline", "num_splits": 3}
        for name in ("qkv_dgrad", "fc1_dgrad", "proj_fprop", "fc2_fprop")
    },
    "bulk": {
        f"{layer}_{stage}": {"method": "bulk"}
        for layer in NAMES
        for stage in ("fprop", "dgrad", "wgrad")
    },
}


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.v = (nn.Linear(WIDTH, HEADS) for _ in range(3))
        self.proj = nn.Linear(HEADS, WIDTH)

    def forward(self, x):
        # Every token sees all earlier ones, so a wrong order of shards shows.
        return self.proj(self.q(x) * (self.k(x).sigmoid() * self.v(x)).cumsum(1).tanh())


class MLP(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc1, self.fc2 = nn.Linear(WIDTH, HIDDEN), nn.Linear(HIDDEN, WIDTH)

    def forward(self, x):
        return self.fc2(nn.functional.gelu(self.fc1(x)))


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm1, self.attention = nn.LayerNorm(WIDTH), Attention()
        self.norm2, self.mlp = nn.LayerNorm(WIDTH), MLP()

    def forward(self, x):
        x = x + self.attention(self.norm1(x))
        return x + self.mlp(self.norm2(x))


def build(device="cpu"):
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(0)
        return Layer().to(device)


def plain_plan():
    columns = ("attention.q", "attention.k", "attention.v", "mlp.fc1")
    plan = {name: parallel.ColwiseParallel() for name in columns}
    return plan | {name: parallel.RowwiseParallel() for name in ("attention.proj", "mlp.fc2")}


def sequence_plan(local=False):
    """With `local`, plain tensors pass between the blocks; otherwise DTensors do."""
    row = parallel.RowwiseParallel(output_layouts=Shard(1), use_local_output=local)
    return plain_plan() | {
        "norm*": parallel.SequenceParallel(),
        "attention": parallel.PrepareModuleInput(
            input_layouts=Shard(1), desired_input_layouts=Replicate()
        ),
        "attention.proj": row,
        "mlp.fc1": parallel.ColwiseParallel(input_layouts=Shard(1)),
        "mlp.fc2": row,
    }


def data(tokens, batch=2, seed=0):
    """An input, and the gradient of the output."""
    return [oracle.values(0, (batch, tokens, WIDTH), torch.float32, seed + i) for i in (0, 99)]


@functools.cache
def expected(tokens, batch=2):
    model, (x, grad) = build(), data(tokens, batch)
    y = model(x.requires_grad_())
    y.backward(grad)
    return results(model, x, y)


def device_of(mesh):
    """Not the bare name: under the stream checker, "cpu" means the host."""
    return torch.device(mesh.device_type)


def step(model, mesh, tokens, layout, batch=2):
    """One forward and backward pass on DTensors of this layout, or on plain tensors for None."""
    model.zero_grad()
    x, grad = (each.to(device_of(mesh)) for each in data(tokens, batch))
    if layout is not None:
        x, grad = (distribute_tensor(t, mesh, [layout], src_data_rank=None) for t in (x, grad))
    y = model(x.requires_grad_())
    y.backward(grad)
    return results(model, x, y)


def results(model, x, y):
    found = {"output": y, "input.grad": x.grad}
    found |= {name: each.grad for name, each in model.named_parameters() if each.requires_grad}
    return {name: whole(each) for name, each in found.items()}


def whole(tensor):
    tensor = tensor.detach()
    return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).cpu()


def errors(actual, truth):
    assert actual.keys() == truth.keys()
    return {name: oracle.relative_error(actual[name], truth[name]) for name in truth}


def assert_close(actual, truth, bound=2e-6):
    """By default to float32 rounding."""
    found = errors(actual, truth)
    assert all(error < bound for error in found.values()), found
