"""`fp8comm.PrepareModuleInput`: one gather for q, k and v, whatever the block does."""

import pytest
import torch
from torch.distributed.tensor import DTensor, Replicate, Shard, parallel
from torch.distributed.tensor.parallel import parallelize_module

import fp8comm
from tests.distributed import oracle
from tests.distributed.parallel.tp import models
from tests.distributed.parallel.tp.models import assert_close, step

pytestmark = pytest.mark.ranks(2, 3)
EXACT = {"activations": "exact", "grads": "exact"}


class Block(models.Attention):
    def __init__(self, body):
        torch.manual_seed(0)
        super().__init__()
        self.body = body

    def forward(self, x):
        return self.body(self, x)


def usual(block, x):
    return models.Attention.forward(block, x)


def uses_the_input_itself(block, x):
    scale = x.sum(-1, keepdim=True)
    y = usual(block, x)
    return y * (scale if isinstance(scale, type(y)) else like(y, scale))


def like(y, local):
    return DTensor.from_local(local, y.device_mesh, [Replicate()])


def changes_the_input(block, x):
    return block.proj(block.q(x) * block.k(x * 2) * block.v(x.sin()))


def calls_one_twice(block, x):
    return block.proj(block.q(x) * block.q(x).sin() + block.k(x) * block.v(x))


def parallelized(body, mesh, layout=Shard(1), column=fp8comm.ColwiseParallel, **options):  # noqa: B008
    formats = EXACT if column is fp8comm.ColwiseParallel else {}
    prepare = fp8comm.PrepareModuleInput(
        input_layouts=layout, desired_input_layouts=Replicate(), layer="qkv", **EXACT, **options
    )
    row = fp8comm.RowwiseParallel(output_layouts=layout, use_local_output=False)
    plan = {"": prepare, "[qkv]": column(**formats), "proj": row}
    return parallelize_module(Block(body).to(models.device_of(mesh)), mesh, plan)


def alone(body):
    block, (x, grad) = Block(body), models.data(13)
    y = block(x.requires_grad_())
    y.backward(grad)
    return models.results(block, x, y)


@pytest.mark.parametrize("local", [False, True])
@pytest.mark.parametrize("layout", [Shard(1), Replicate()], ids=str)
@pytest.mark.parametrize("body", [usual, uses_the_input_itself, changes_the_input, calls_one_twice])
def test_any_block_equals_one_process(body, layout, local, world):
    block = parallelized(body, world, layout, use_local_output=local, overlap={})
    assert_close(step(block, world, 13, layout), alone(body))


@pytest.mark.parametrize(
    ("options", "calls"),
    [
        ({}, 3),  # The gather, the gather again, and one reduce-scatter.
        ({"layout": Replicate()}, 2),  # The two halves of one all-reduce.
        ({"projections": ["q", "k"]}, 3),
        ({"projections": []}, 2),  # The layers keep the gathered input themselves.
        ({"column": parallel.ColwiseParallel}, 2),
    ],
)
def test_three_projections_cost_the_collectives_of_one(options, calls, world):
    block = parallelized(usual, world, **options)
    with fp8comm.count() as sent:
        actual = step(block, world, 13, options.get("layout", Shard(1)))
    assert_close(actual, alone(usual))
    assert sent.calls == calls


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("local", [False, True])
def test_a_write_to_the_input_is_seen(mode, local, world, rank, size):
    def body(block, x):
        q = block.q(x)
        x.mul_(2)
        return block.proj(q * block.k(x))

    block, (x, _) = parallelized(body, world, use_local_output=local), models.data(13)
    with mode():
        y = block(oracle.pieces(x, size, 1)[rank].to(models.device_of(world)).clone()).to_local()
        truth = oracle.pieces(Block(body)(x), size, 1)[rank]
    assert oracle.relative_error(y, truth) < 1e-6


def test_a_projection_that_is_not_called_gets_no_gradient(world):
    block = parallelized(lambda block, x: block.proj(block.q(x)), world, overlap={})
    block(models.data(6)[0].to(models.device_of(world))).to_local().sum().backward()
    assert block.q.weight.grad is not None and block.k.weight.grad is None


def test_other_inputs_are_prepared_as_torch_does(world, device, rank, size):
    class Inputs(torch.nn.Module):
        def forward(self, *args, **kwargs):
            return *args, *kwargs.values()

    layouts = {
        "input_layouts": (None, Shard(0), Replicate()),
        "desired_input_layouts": (None, Replicate(), Shard(0)),
        "input_kwarg_layouts": {"memory": Shard(0)},
        "desired_input_kwarg_layouts": {"memory": Replicate()},
        "use_local_output": True,
    }
    module = parallelize_module(
        Inputs(), world, fp8comm.PrepareModuleInput(activations="mxfp4", **layouts)
    )
    xs, whole = oracle.everyone(size, (2, 32)), oracle.values(0, (size, 32))
    ids = torch.tensor([[rank]], device=device)
    outs = module("text", ids, whole.to(device), memory=xs[rank].to(device))
    assert outs[0] == "text" and outs[1].flatten().tolist() == list(range(size))
    oracle.assert_same(outs[2], whole[rank : rank + 1])
    oracle.assert_same(outs[3], oracle.gathered(xs, "mxfp4"))
    with pytest.raises(ValueError, match="got 1 positional input"):
        module("text")
