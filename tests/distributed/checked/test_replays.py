"""Captured graphs that are replayed: the checker's rules for that, and then the library's calls."""

import pytest
import torch
from torch.cuda import stream

import fp8comm
from tests.cuda import checker
from tests.distributed import groups, oracle
from tests.distributed.checked.helpers import finds, forked, values
from tests.distributed.parallel.fsdp import models

pytestmark = pytest.mark.ranks(2)
TRANSPORTS = pytest.mark.parametrize("peer_memory", ["0", "1"])


def test_a_replay_reads_new_values_and_keeps_its_numbers():
    x, factor = torch.ones(4), 2
    with checker.capture() as graph:
        y = (x * factor + x.new_ones(4)).flip(0)
    x.copy_(torch.arange(4))
    factor = 5
    graph.replay()
    assert y.tolist() == [7, 5, 3, 1]


@pytest.mark.parametrize("is_kept", [False, True])
def test_a_replay_needs_the_memory_from_before_its_capture(is_kept):
    kept = [torch.ones(4)]
    with checker.capture() as graph:
        kept[0].sum()
    del kept[is_kept:]
    with finds("capture", unless=is_kept):
        graph.replay()


@pytest.mark.parametrize("waits", [False, True])
def test_a_replay_races_with_another_stream_like_any_work(waits):
    x = torch.zeros(4)
    with checker.capture() as graph:
        x.add_(1)
    with finds("race", unless=waits):
        with stream(side := forked()):
            x.add_(1)
        if waits:
            torch.cuda.current_stream().wait_stream(side)
        graph.replay()


@TRANSPORTS
@pytest.mark.parametrize("async_op", [False, True])
@pytest.mark.parametrize("kind", [fp8comm.AllGatherPlan, fp8comm.ReduceScatterPlan])
def test_replays_of_a_plan_give_what_calls_do(kind, async_op, peer_memory, fresh_group, device):
    group = groups.set_up(fresh_group, device, peer_memory)

    def steps(is_captured):
        options = {"rounding": fp8comm.StochasticRounding(3), "group": group}
        if kind is fp8comm.ReduceScatterPlan:
            options["error_feedback"] = fp8comm.ErrorFeedback()
        plan = kind(x := values(), "nvfp4", **options)

        def call():
            result = plan(x, async_op=True).wait() if async_op else plan(x)
            return result if torch.is_tensor(result) else result.dequantize()

        call()
        with checker.capture() if is_captured else torch.no_grad() as graph:
            y = call()
        results = []
        for _ in range(2):
            x.mul_(-1.7)
            y = graph.replay() or y if is_captured else call()
            results.append(y.clone())
        return results

    models.assert_same(steps(is_captured=True), steps(is_captured=False))


@TRANSPORTS
def test_a_replayed_ring_multiplies_the_new_input(peer_memory, fresh_group, device):
    options = {"group": groups.set_up(fresh_group, device, peer_memory), "agree": False}
    x, weight = values(), values((64, 64))
    expected = fp8comm.all_gather_matmul(x * -3, weight, "mxfp8", **options)
    with checker.capture() as graph:
        y = fp8comm.all_gather_matmul(x, weight, "mxfp8", **options)
    x.mul_(-3)
    graph.replay()
    oracle.assert_same(y, expected)


def test_a_replay_outlives_the_closing_of_its_buffers():
    x, weight = values(), values((64, 64))
    with fp8comm.Userbuffers(64) as buffers:
        options = {"buffers": buffers, "agree": False}
        expected = fp8comm.all_gather_matmul(-x, weight, "mxfp8", **options)
        with checker.capture() as graph:
            y = fp8comm.all_gather_matmul(x, weight, "mxfp8", **options)
    x.neg_()
    graph.replay()
    oracle.assert_same(y, expected)


def test_a_replay_outlives_the_growth_of_its_window(fresh_group, device, rank):
    group, inputs = groups.set_up(fresh_group, device, "1"), oracle.everyone(2, (8, 64))
    plan = fp8comm.ReduceScatterPlan(x := -inputs[rank], "mxfp8", group=group)
    with checker.capture() as graph:
        y = plan(x)
    fp8comm.reduce_scatter(torch.ones(4096, 64), "mxfp8", group=group)
    x.neg_()
    graph.replay()
    oracle.assert_same(y, oracle.scattered(inputs, "mxfp8", rank))


@pytest.mark.parametrize("wrap", ["fsdp", "ddp"])
def test_a_replayed_training_step_advances_the_residuals(wrap, device, fresh_group, rank):
    def gradients(is_captured):
        model, wrapping = models.seeded(models.Language), {"group": fresh_group}
        model, _ = models.hooked(wrap, model, device, wrapping, error_feedback=True)
        x = models.unwrapped(model).example(torch.Generator().manual_seed(rank))
        for _ in range(2):
            models.backward(model, device)
        with checker.capture() if is_captured else torch.enable_grad() as graph:
            model(x).square().mean().backward()
        if is_captured:
            graph.replay()
            return models.take_gradients(model)
        model.zero_grad()  # A replay overwrites the gradients that its capture has allocated.
        model(x).square().mean().backward()
        return models.take_gradients(model)

    models.assert_same(gradients(is_captured=True), gradients(is_captured=False))


@TRANSPORTS
@pytest.mark.parametrize("is_replayed", [False, True])
def test_ranks_that_diverge_fail_and_no_host_waits(
    is_replayed, peer_memory, fresh_group, device, rank
):
    group, x, graphs = groups.set_up(fresh_group, device, peer_memory), values(), []
    plans = [fp8comm.ReduceScatterPlan(x, "mxfp8", group=group) for _ in range(2)]
    for plan in plans:
        with checker.capture() as graph:
            plan(x)
        graphs.append(graph)
    with checker.host_syncs() as syncs, pytest.raises(RuntimeError, match="ranks have diverged"):
        graphs[rank].replay() if is_replayed else plans[rank](x)
    assert not syncs
