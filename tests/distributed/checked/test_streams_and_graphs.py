"""The library on several streams, and in and around the capture of a CUDA graph."""

import pytest
import torch
from torch.cuda import stream

import fp8comm
from fp8comm.runtime import communicator
from tests.cuda import checker
from tests.distributed import groups, oracle
from tests.distributed.checked.helpers import forked, values
from tests.distributed.parallel.fsdp import models

pytestmark = pytest.mark.ranks(2, 3)


def test_a_blocking_job_follows_one_in_flight(device):
    queue, x = communicator(None).queue(device), torch.zeros(4)
    queue.start(lambda: x.add_(1), [x])
    assert queue.run(x.sum) == 4


def test_the_caller_follows_a_background_job_that_fails(device, fresh_group):
    queue, x = communicator(fresh_group).queue(device), torch.zeros(4)
    with pytest.raises(ZeroDivisionError):
        queue.start(lambda: (x.add_(1), 1 / 0), [x])
    assert x.sum() == 4


def test_a_handle_joins_within_its_own_capture_alone(size):
    plan, x = fp8comm.AllReducePlan(values(), "exact"), torch.ones(12, 64)
    before = plan(x, async_op=True)
    with checker.capture():
        before.wait()
        within = plan(x, async_op=True)
        within.wait()
    within.wait()
    with checker.capture():
        within.wait()
        plan(x)
    assert within.wait().eq(size**3).all()
    assert before.is_completed()


def test_a_state_orders_the_streams_within_a_capture_and_not_across_its_edge():
    def steps(around):
        rounding, x = fp8comm.StochasticRounding(), values()
        results = [fp8comm.quantize(x, "mxfp8", rounding=rounding)]
        with around():
            results.append(fp8comm.quantize(x, "mxfp8", rounding=rounding))
            with stream(forked()):
                results.append(fp8comm.quantize(x, "mxfp8", rounding=rounding))
            results.append(fp8comm.quantize(x, "mxfp8", rounding=rounding))
        return [*results, fp8comm.quantize(x, "mxfp8", rounding=rounding)]

    for found, expected in zip(steps(checker.capture), steps(torch.no_grad), strict=True):
        oracle.assert_same_storage(found, expected)


@pytest.mark.parametrize("async_op", [False, True])
@pytest.mark.parametrize("ranks_per_node", [None, 2])
@pytest.mark.parametrize("kind", [fp8comm.AllGatherPlan, fp8comm.ReduceScatterPlan])
def test_a_captured_plan_gives_what_an_eager_one_does(kind, ranks_per_node, async_op):
    def second_step(around):
        options = {"rounding": fp8comm.StochasticRounding(3), "ranks_per_node": ranks_per_node}
        if kind is fp8comm.ReduceScatterPlan:
            options["error_feedback"] = fp8comm.ErrorFeedback()
        xs = [values(), values((6, 32))]
        plan = kind(xs, "nvfp4", **options)
        plan(xs)
        with around():
            results = plan(xs, async_op=True).wait() if async_op else plan(xs)
            return [each if torch.is_tensor(each) else each.dequantize() for each in results]

    models.assert_same(second_step(checker.capture), second_step(torch.no_grad))


@pytest.mark.parametrize("has_buffers", [False, True])
@pytest.mark.parametrize(
    ("call", "method"),
    [
        (fp8comm.all_gather_matmul, "ring_exchange"),
        (fp8comm.matmul_reduce_scatter, "ring_exchange"),
        (fp8comm.matmul_reduce_scatter, "pipeline"),
    ],
)
def test_a_captured_overlap_gives_what_an_eager_one_does(call, method, has_buffers):
    buffers = fp8comm.Userbuffers(64) if has_buffers else None
    x, weight = values(), values((64, 64))
    options = {"method": method, "buffers": buffers, "agree": False}
    expected = call(x, weight, "mxfp8", **options)
    with checker.capture():
        found = call(x, weight, "mxfp8", **options)
    oracle.assert_same(found, expected)


@pytest.mark.parametrize("wrap", ["fsdp", "ddp"])
def test_a_training_step_can_be_captured_once_its_residuals_are_in_place(wrap, device, fresh_group):
    def gradients(around):
        model, wrapping = models.seeded(models.Language), {"group": fresh_group}
        model, _ = models.hooked(wrap, model, device, wrapping, error_feedback=True)
        for _ in range(2):
            models.backward(model, device)
        with around():
            models.loss_of(model, device).backward()
        return models.take_gradients(model)

    models.assert_same(gradients(checker.capture), gradients(torch.enable_grad))


def agreeing(group):
    fp8comm.all_gather(values(), "mxfp8", group=group)


def first_feedback(group):
    feedback = fp8comm.ErrorFeedback()
    fp8comm.all_reduce(values(), "mxfp8", error_feedback=feedback, agree=False, group=group)


def first_table(group):
    fp8comm.all_gather([values(), values()], "mxfp8", agree=False, group=group)[0].dequantize()


def first_delayed_scale(group):
    fp8comm.quantize(values(), "fp8", scale=fp8comm.DelayedScaling())


@pytest.mark.parametrize(
    ("program", "message"),
    [
        (agreeing, "ranks cannot agree while a CUDA graph is captured"),
        (first_feedback, "every replay would reset the residual"),
        (first_table, "first used during CUDA graph capture"),
        (first_delayed_scale, "every replay would repeat the first step"),
    ],
)
def test_what_a_replay_could_not_repeat_is_refused(program, message, fresh_group):
    with pytest.raises(RuntimeError, match=message), checker.capture():
        program(fresh_group)


def test_a_hooks_first_step_with_residuals_is_refused_in_a_capture(device, fresh_group):
    model, wrapping = models.seeded(models.Language), {"group": fresh_group}
    model, _ = models.hooked("ddp", model, device, wrapping, error_feedback=True)
    loss = models.loss_of(model, device)
    with pytest.raises(RuntimeError, match="would reset the residuals"), checker.capture():
        loss.backward()


@pytest.mark.ranks(2)
def test_peer_memory_serves_a_capture_and_keeps_what_it_captured(fresh_group, device, rank):
    group, inputs = groups.set_up(fresh_group, device, "1"), oracle.everyone(2, (8, 64))
    plan = fp8comm.ReduceScatterPlan(inputs[rank], "mxfp8", group=group)
    with checker.capture():
        y = plan(inputs[rank], async_op=True).wait()
    oracle.assert_same(y, oracle.scattered(inputs, "mxfp8", rank))

    memory = communicator(group).queue(device).peer_memory
    before, large = memory.nbytes, torch.ones(4096, 64)
    fp8comm.reduce_scatter(large, "mxfp8", group=group)
    assert memory.nbytes == before + len(groups.mapped(device, group)["jobs"])
    with pytest.raises(RuntimeError, match="cannot grow while"), checker.capture():
        fp8comm.reduce_scatter(large.repeat(2, 1), "mxfp8", group=group, agree=False)
