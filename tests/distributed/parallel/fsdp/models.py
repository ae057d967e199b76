"""Small models, and how the tests shard and run them."""

import functools

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed._composable import replicate_with_fsdp
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.fsdp._fully_shard import _fsdp_common
from torch.distributed.tensor import DTensor, Shard

import fp8comm

WIDTH = 128
TOKENS = 50
MIXES_MESHES = hasattr(_fsdp_common, "ShardPlacementResult")  # From torch 2.13.


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.fc1, self.fc2 = nn.Linear(WIDTH, 96), nn.Linear(96, WIDTH)

    def forward(self, x):
        return x + self.fc2(F.gelu(self.fc1(self.norm(x))))


class Language(nn.Module):
    def __init__(self, block=Block, depth=2, tied=False):
        super().__init__()
        self.embedding = nn.Embedding(TOKENS, WIDTH)
        self.blocks = nn.ModuleList(block() for _ in range(depth))
        self.head = nn.Linear(WIDTH, TOKENS, bias=False)
        if tied:
            self.embedding.weight = self.head.weight

    def example(self, generator):
        return torch.randint(TOKENS, (2, 12), generator=generator)

    def forward(self, tokens):
        x = self.embedding(tokens)
        for block in self.blocks:
            x = block(x)
        return self.head(x)


class Stack(nn.Module):
    def __init__(self, shape, *blocks):
        super().__init__()
        self.shape, self.blocks = shape, nn.Sequential(*blocks)

    def example(self, generator):
        return torch.randn(self.shape, generator=generator)

    def forward(self, x):
        return self.blocks(x)


class Sometimes(Block):
    """Has a frozen weight, and a layer that only every second call uses."""

    def __init__(self):
        super().__init__()
        self.fc1.weight.requires_grad_(False)
        self.extra, self.last = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.calls = 0

    def forward(self, x):
        self.calls += 1
        x = super().forward(x)
        return self.last(x + self.extra(x) if self.calls % 2 == 0 else x)


class Mixture(Block):
    """Frozen parameters of four dtypes, with odd sizes that misalign those behind them."""

    def __init__(self):
        super().__init__()
        frozen = functools.partial(nn.Parameter, requires_grad=False)
        one_byte = torch.int8 if torch.__version__ >= "2.13" else torch.float8_e5m2
        self.steps = frozen(torch.arange(-3, 4).to(one_byte))
        self.adapter = frozen(torch.randn(WIDTH, WIDTH).bfloat16() / 16)
        self.table = frozen(torch.randn(5, 33).half())
        self.gain = frozen(torch.rand(3, WIDTH, dtype=torch.float64))

    def forward(self, x):
        x = x + x @ self.adapter.float() + self.table.float().mean() + self.steps.float()[-1] / 8
        return super().forward(x * self.gain.sum(0).float())


class HalfAndHalf(Block):
    """Trains parameters of two dtypes, which only DDP can."""

    def __init__(self):
        super().__init__()
        self.adapter = nn.Linear(WIDTH, WIDTH, dtype=torch.bfloat16)

    def forward(self, x):
        return super().forward(x + self.adapter(x.bfloat16()))


class Probe(nn.Module):
    """Shows the weights that it is given, and has exactly the gradients that a test gives it."""

    def __init__(self, **shapes):
        super().__init__()
        for name, shape in shapes.items():
            self.register_parameter(name, nn.Parameter(torch.randn(shape)))

    def forward(self, gradients):
        self.seen = {name: p.detach().clone() for name, p in self.named_parameters()}
        return sum((getattr(self, name) * value).sum() for name, value in gradients.items())


def seeded(build, *args, **kwargs):
    torch.manual_seed(0)
    return build(*args, **kwargs)


@functools.cache
def mesh_of(device, group=None, replicas=1):
    if replicas > 1:
        shape = (replicas, dist.get_world_size() // replicas)
        return init_device_mesh(device.type, shape, mesh_dim_names=("replica", "shard"))
    return DeviceMesh.from_group(group or dist.group.WORLD, device.type)


def shard(model, device, group=None, replicas=1, **options):
    for unit in (*getattr(model, "blocks", ()), model):
        if any(True for _ in unit.parameters()):
            fully_shard(unit, mesh=mesh_of(device, group, replicas), **options)
    return model


def replicate_units(model, device, **options):
    """FSDP's own `replicate`: the shard group has one rank."""
    mesh = init_device_mesh(device.type, (dist.get_world_size(),))
    for unit in (*getattr(model, "blocks", ()), model):
        replicate_with_fsdp.replicate(unit, mesh=mesh, **options)
    return model


def shard_on_two_meshes(model, device):
    """As a mixture of experts does: each block's fc1 lies on 2×2 ranks, and all else on all 4."""
    mesh = mesh_of(device, replicas=2)
    elsewhere = _fsdp_common.HSDPMeshInfo(mesh, shard_mesh_dim=1, replicate_mesh_dim=0)

    def place(parameter):
        if len(parameter) == 96:
            return _fsdp_common.ShardPlacementResult(Shard(0), elsewhere)
        return None

    return shard(model, device, shard_placement_fn=place)


def replicate(model, device, group=None, **options):
    return nn.parallel.DistributedDataParallel(model.to(device), process_group=group, **options)


def unwrapped(model):
    return getattr(model, "module", model)


def loss_of(model, device, step=0):
    generator = torch.Generator().manual_seed(100 * step + dist.get_rank())
    output = model(unwrapped(model).example(generator).to(device)).float()
    return F.mse_loss(output, torch.randn(output.shape, generator=generator).to(device))


def whole(tensor):
    return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).detach().cpu().clone()


def take_gradients(model):
    """Every gradient in full, by name. The model's own are cleared."""
    gradients = {
        name.replace("_checkpoint_wrapped_module.", ""): whole(parameter.grad)
        for name, parameter in unwrapped(model).named_parameters()
        if parameter.grad is not None
    }
    model.zero_grad()
    return gradients


def backward(model, device, step=0):
    loss_of(model, device, step).backward()
    return take_gradients(model)


def probe(model, gradients, device):
    model({name: value.to(device) for name, value in gradients.items()}).backward()
    return take_gradients(model)


def formats(hooks, side):
    return {row.name: str(row.format or "stock") for row in hooks.rows() if row.side == side}


def hooked(wrap, model, device, wrapping=None, **options):
    """The model under "fsdp" or "ddp", and its hooks."""
    if wrap == "fsdp":
        model = shard(model, device, **wrapping or {})
        return model, fp8comm.register_fsdp(model, **options)
    model = replicate(model, device, **wrapping or {})
    return model, fp8comm.register_ddp(model, **options)


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
