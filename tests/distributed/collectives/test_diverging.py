"""Ranks that run different exchanges fail, on every transport, and never get each other's bytes."""

import contextlib
import datetime

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import pipelining
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard

import fp8comm
from fp8comm.runtime import communicator
from tests.distributed import groups

pytestmark = [pytest.mark.ranks(2, 3), pytest.mark.unchecked]

CPU = torch.device("cpu")
TRANSPORTS = {"window": ("1", False), "sockets": ("0", False), "collectives": ("0", True)}
ON_ALL = pytest.mark.parametrize("made", TRANSPORTS, indirect=True)
# Collectives of unequal sizes or kinds are undefined in NCCL, and abort or hang on gloo.
ON_OUR_OWN = pytest.mark.parametrize("made", ["window", "sockets"], indirect=True)


@pytest.fixture
def made(request):
    group = dist.new_group(backend="gloo", timeout=datetime.timedelta(seconds=20))
    yield groups.set_up(group, CPU, *TRANSPORTS[request.param])
    dist.destroy_process_group(group)


@contextlib.contextmanager
def all_fail():
    """The first rank to notice hangs up, which the others may see before they notice themselves."""
    with pytest.raises(RuntimeError) as raised:
        yield
    messages = [None] * dist.get_world_size()
    dist.all_gather_object(messages, str(raised.value))
    assert any("the ranks have diverged" in message for message in messages), messages
    assert not any("Timed out" in message for message in messages), messages


@ON_ALL
@pytest.mark.parametrize(
    ("kind", "elements"),
    [
        (fp8comm.AllGatherPlan, 384),
        (fp8comm.AllGatherPlan, 1 << 20),  # Each has a window of its own.
        (fp8comm.ReduceScatterPlan, 384),
        (fp8comm.AllReducePlan, 3 << 16),
    ],
)
def test_equal_plans_in_another_order(kind, elements, made, rank):
    x = torch.ones(elements)
    plans = [kind(x, "mxfp8", group=made) for _ in range(2)]
    for plan in plans:
        plan(x.clone())
    with all_fail():
        plans[rank == 1](x)
    assert x.eq(1).all()
    with pytest.raises(RuntimeError, match="can no longer be used"):
        plans[0](x)


@ON_ALL
@pytest.mark.parametrize(
    "call",
    [fp8comm.all_gather, fp8comm.reduce_scatter, fp8comm.all_to_all],
    ids=lambda f: f.__name__,
)
@pytest.mark.parametrize("odd", ["shape", "format"])
def test_unagreed_calls_of_as_many_bytes(call, odd, made, rank):
    shape = (12, 64) if rank == 1 and odd == "shape" else (6, 128)
    element = "e5m2" if rank == 1 and odd == "format" else "e4m3"
    with all_fail():
        call(
            torch.ones(shape), fp8comm.get_format("mxfp8", element=element), group=made, agree=False
        )


@ON_ALL
def test_a_sum_that_meets_an_average(made, rank):
    op = "avg" if rank == 1 else "sum"
    with all_fail():
        fp8comm.all_reduce(torch.ones(384), "mxfp8", op=op, group=made, agree=False)


@ON_OUR_OWN
@pytest.mark.parametrize("elements", [(384, 768), (384, 1 << 18), (1 << 17, 1 << 18)], ids=str)
def test_unequal_sizes_even_if_one_rank_must_grow_its_window(elements, made, rank):
    fp8comm.all_reduce(torch.ones(elements[0]), "mxfp8", group=made)
    with all_fail():
        fp8comm.all_reduce(torch.ones(elements[rank == 1]), "mxfp8", group=made, agree=False)


@ON_OUR_OWN
def test_a_plan_that_meets_a_plain_call(made, rank):
    plan = fp8comm.AllGatherPlan(x := torch.ones(1024), "mxfp8", group=made)
    with all_fail():
        plan(x) if rank == 1 else fp8comm.all_gather(x, "mxfp8", group=made)


@ON_ALL
@pytest.mark.ranks(2)
def test_splits_that_only_a_pair_knows(made, rank):
    x = torch.ones((8, 64) if rank else (4, 128))
    with all_fail():
        splits = [len(x) // 2] * 2
        fp8comm.functional.all_to_all(
            x, "mxfp8", output_splits=splits, input_splits=splits, group=made
        )


@ON_ALL
@pytest.mark.ranks(3)
def test_a_sum_in_two_levels(made, rank):
    x = torch.ones(6, 64)
    plans = [fp8comm.ReduceScatterPlan(x, "mxfp8", ranks_per_node=2, group=made) for _ in range(2)]
    plans[0](x)
    with all_fail():
        plans[rank == 1](x)


@ON_ALL
@pytest.mark.parametrize("method", ["ring_exchange", "bulk"])
def test_overlapped_calls_of_as_many_bytes(method, made, rank):
    x = torch.ones((12, 64) if rank == 1 else (6, 128))
    weight = torch.ones(x.shape[1], x.shape[1])
    with all_fail():
        fp8comm.all_gather_matmul(x, weight, "mxfp8", method=method, group=made, agree=False)


@pytest.mark.parametrize("made", ["sockets"], indirect=True)
@pytest.mark.ranks(2)
def test_two_equal_pipelines_in_another_order(made, rank):
    stages = [fp8comm.PipelineStage(nn.Linear(64, 64), rank, 2, CPU, group=made) for _ in range(2)]
    schedules = [pipelining.ScheduleGPipe(stage, 2) for stage in stages]
    inputs = [torch.ones(8, 64)] * (rank == 0)
    for schedule in schedules:
        schedule.step(*inputs)
    if rank == 0:  # It only sends, so it may finish before the other hangs up.
        with contextlib.suppress(RuntimeError):
            schedules[0].step(*inputs)
        return
    with pytest.raises(RuntimeError, match="diverged: this one is in the activations of micro"):
        schedules[1].step()


def sharded(group, layers):
    model, mesh = nn.Sequential(*layers), DeviceMesh.from_group(group, "cpu")
    for module in (*layers, model):
        fully_shard(module, mesh=mesh)
    fp8comm.register(model, weights="mxfp8", grads="mxfp8")
    return model


@ON_ALL
@pytest.mark.ranks(2)
def test_a_layer_that_one_rank_skips_for_an_equal_one(made, rank):
    model = sharded(made, [nn.Linear(64, 64), nn.Linear(64, 64)])
    model.forward = lambda x: model[rank](x)
    with all_fail():
        model(torch.ones(2, 64))


@ON_ALL
@pytest.mark.ranks(2)
def test_two_equal_models_in_another_order(made, rank):
    models = [sharded(made, [nn.Linear(64, 64)]) for _ in range(2)]
    with all_fail():
        models[rank](torch.ones(2, 64))


@ON_OUR_OWN
@pytest.mark.ranks(2)
def test_the_error_names_this_ranks_parameters(made, rank):
    model = sharded(made, [nn.Linear(64, 64), nn.Linear(64, 64)])
    model.forward = lambda x: model[rank](x)
    communicator(made).health.disconnects.clear()  # So that each rank notices by itself.
    with pytest.raises(
        RuntimeError, match=rf"weights for {rank}.weight and 1 more.*rank {1 - rank}"
    ):
        model(torch.ones(2, 64))
    dist.barrier()
