"""How often the library makes the host wait for the GPU, and for which work."""

import pytest
import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard

import fp8comm
from tests.cuda import checker
from tests.distributed.checked.helpers import values
from tests.distributed.parallel.fsdp import models
from tests.distributed.parallel.tp import models as tp_models

pytestmark = pytest.mark.ranks(2, 3)

PLANS = {
    fp8comm.all_gather: fp8comm.AllGatherPlan,
    fp8comm.reduce_scatter: fp8comm.ReduceScatterPlan,
    fp8comm.all_reduce: fp8comm.AllReducePlan,
}


def drains(step):
    """For each host sync in `step`, whether it waits for the work on the caller's stream."""
    with checker.host_syncs() as syncs:
        step()
    return [each.drains_caller for each in syncs]


@pytest.mark.parametrize("call", [*PLANS, fp8comm.all_to_all])
def test_a_plain_call_waits_once_for_the_agreement_alone(call):
    assert drains(lambda: call(values(), "nvfp4")) == [False]
    assert drains(lambda: call(values(), "nvfp4", agree=False)) == []


@pytest.mark.parametrize("async_op", [False, True])
@pytest.mark.parametrize("call", PLANS)
def test_a_plan_never_waits(call, async_op):
    options = {"rounding": fp8comm.StochasticRounding()}
    if call is not fp8comm.all_gather:
        options["error_feedback"] = fp8comm.ErrorFeedback(loss_scale=torch.ones(1))
    plan = PLANS[call]([values(), values()], "nvfp4", **options)

    def step():
        result = plan([values(), values()], async_op=async_op)
        return result.wait() if async_op else result

    assert drains(step) == []


@pytest.mark.parametrize("async_op", [False, True])
def test_recv_does_not_drain_the_callers_stream_and_send_never_waits(async_op, rank):
    for _ in range(2):
        if rank == 0:
            assert drains(lambda: fp8comm.send(values(), 1, "mxfp8", async_op=async_op)) == []
        elif rank == 1:
            assert drains(lambda: fp8comm.recv(0, async_op=async_op)) == [False]


def test_send_recv_does_not_drain_the_callers_stream(rank, size):
    after, before = (rank + 1) % size, (rank - 1) % size
    assert drains(lambda: fp8comm.send_recv(values(), after, before, "mxfp8")) == [False]


def test_expert_dispatch_never_waits(rank, size):
    def step():
        x = values((sum(range(size)), 64)).requires_grad_()
        y = fp8comm.functional.all_to_all(x, "nvfp4", [rank] * size, [*range(size)])
        fp8comm.functional.all_reduce(y.sum(0), "nvfp4").sum().backward()

    assert drains(step) == []


@pytest.mark.parametrize("async_op", [False, True])
def test_a_quantized_group_never_waits(async_op):
    group = fp8comm.QuantizedGroup(all_reduce="nvfp4", all_to_all="mxfp8", min_bytes=64)

    def step():
        options = {"group": group, "async_op": async_op}
        works = [
            torch.distributed.all_reduce(values(), **options),
            torch.distributed.all_to_all_single(values(), values(), **options),
            torch.distributed.all_reduce(values(()), **options),
        ]
        for work in works * async_op:
            work.wait()

    assert drains(step) == []
    assert group.counters.calls == 2


@pytest.mark.parametrize("wrap", ["fsdp", "ddp"])
def test_a_training_step_never_waits(wrap, device):
    options = {"error_feedback": True, "rounding": fp8comm.StochasticRounding()}
    model, hooks = models.hooked(wrap, models.seeded(models.Language), device, **options)
    for _ in range(2):  # DDP sorts its buckets after the first.
        models.loss_of(model, device).backward()
    calls = hooks.counters.calls
    assert drains(lambda: models.loss_of(model, device).backward()) == []
    assert hooks.counters.calls > calls


def test_weight_differences_wait_once_in_a_step_for_all_units(device):
    model, _ = models.hooked("fsdp", models.Language(depth=3), device, weight_differences=True)
    models.loss_of(model, device).backward()
    assert len(drains(lambda: models.loss_of(model, device).backward())) == 1


@pytest.mark.parametrize("overlap", ["off", "defaults"])
@pytest.mark.parametrize(
    ("is_sharded", "agree", "count"), [(False, True, 0), (True, True, 2), (True, False, 0)]
)
def test_a_tensor_parallel_block_waits_only_for_the_lengths_of_a_sharded_input(
    is_sharded, agree, count, overlap
):
    mesh, model = DeviceMesh.from_group(torch.distributed.group.WORLD, "cpu"), tp_models.build()
    plan = tp_models.sequence_plan() if is_sharded else tp_models.plain_plan()
    fp8comm.register_tp(model, mesh, plan, agree=agree, overlap=tp_models.OVERLAPS[overlap])

    def step(tokens):
        x = torch.ones(2, tokens, tp_models.WIDTH, requires_grad=True)
        y = model(DTensor.from_local(x, mesh, [Shard(1)]) if is_sharded else x)
        y.backward(torch.ones_like(y))

    step(4)
    assert len(drains(lambda: step(5))) == count
