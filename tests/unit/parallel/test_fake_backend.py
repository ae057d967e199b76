"""One process plays a rank of 512 on the `fake` backend, which moves no values."""

import pytest
import torch
import torch.distributed as dist
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.testing._internal.distributed.fake_pg import FakeStore

import fp8comm
from fp8comm import kernels

RANKS = 512


@pytest.fixture(params=[0, RANKS - 1])
def rank(request):
    dist.init_process_group("fake", store=FakeStore(), rank=request.param, world_size=RANKS)
    yield request.param
    dist.destroy_process_group()


def layers():
    return torch.nn.Sequential(torch.nn.Linear(256, 1100), torch.nn.Linear(1100, 70))


@pytest.mark.parametrize("ranks_per_node", [None, 8])
def test_fsdp_shapes_hold_and_tables_stay_short(ranks_per_node, rank, monkeypatch):
    model = layers()
    policy = MixedPrecisionPolicy(torch.bfloat16)
    fully_shard(model, mesh=init_device_mesh("cpu", (RANKS,)), mp_policy=policy)
    hooks = fp8comm.register_fsdp(
        model, grads="nvfp4", error_feedback=True, ranks_per_node=ranks_per_node
    )
    tables, pack = [], kernels.native.pack
    monkeypatch.setattr(kernels.native, "pack", lambda *args: (tables.append(args[0]), pack(*args)))
    output = model(torch.ones(2, 256))
    output.sum().backward()

    assert output.shape == (2, 70)
    shapes = [tuple(parameter.grad.to_local().shape) for parameter in model.parameters()]
    first, second = (3, 1) if rank == 0 else (0, 0)
    assert shapes == [(first, 256), (first,), (second, 1100), (second,)]
    assert max(len(table.segments) for table in tables) <= 4

    residuals = hooks.state_dict()[f"rank_{rank}_of_{RANKS}"]["residuals"]
    assert residuals["0.weight"]["values"].shape == (3 * 256 * RANKS // (ranks_per_node or 1),)


def test_ddp_shapes_hold(rank):
    model = torch.nn.parallel.DistributedDataParallel(layers(), init_sync=False)
    hooks = fp8comm.register_ddp(model, ranks_per_node=8)
    model(torch.ones(2, 256)).sum().backward()
    assert all(parameter.grad.shape == parameter.shape for parameter in model.parameters())
    assert 0 < hooks.counters.bytes_between_nodes < hooks.counters.plain_bytes_between_nodes


@pytest.mark.parametrize(
    "options",
    [{}, {"weight_differences": True}, {"error_feedback": True, "ranks_per_node": 8}],
    ids=len,
)
def test_a_hooked_model_runs_on_fake_tensors(options, rank, monkeypatch):
    monkeypatch.delattr(kernels.native, "_run")
    mesh = init_device_mesh("cpu", (RANKS,))
    with FakeTensorMode():
        model = fully_shard(layers(), mesh=mesh)
        hooks = fp8comm.register_fsdp(model, rounding=fp8comm.StochasticRounding(0), **options)
        model(torch.ones(2, 256)).sum().backward()
    assert all(parameter.grad.shape == parameter.shape for parameter in model.parameters())
    assert hooks.counters.calls == 2


def test_collectives_give_shapes_for_fake_tensors(rank, monkeypatch):
    monkeypatch.delattr(kernels.native, "_run")
    with FakeTensorMode():
        x = torch.ones(RANKS, 64)
        assert (
            fp8comm.all_gather(x[:1], "nvfp4", async_op=True).wait().dequantize().shape == x.shape
        )
        assert fp8comm.reduce_scatter(x, "mxfp8").shape == (1, 64)
        assert fp8comm.all_to_all(x, "mxfp8", out=torch.empty_like(x)).shape == x.shape
        for method in ("ring_exchange", "bulk"):
            assert fp8comm.all_gather_matmul(x[:1], x.t(), "fp8", method=method).shape[0] == RANKS
            assert fp8comm.matmul_reduce_scatter(x, x.t(), "fp8", method=method).shape[0] == 1
        plan = fp8comm.AllReducePlan(x, "exact")
        assert plan(x) is x
    with pytest.raises(TypeError, match="only stands in for a tensor"):
        plan(torch.ones(RANKS, 64))
