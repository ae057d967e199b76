"""An exchange that one rank leaves part-way must never be completed by a later one's bytes."""

import contextlib
import datetime
import signal
import time

import pytest
import torch
import torch.distributed as dist

import fp8comm
from fp8comm.transport import PeerTransport
from tests.distributed import oracle

pytestmark = [pytest.mark.ranks(2), pytest.mark.unchecked]


def new_group(seconds=20):
    return dist.new_group(backend="gloo", timeout=datetime.timedelta(seconds=seconds))


@contextlib.contextmanager
def interrupted_after(seconds):
    previous = signal.signal(signal.SIGALRM, signal.default_int_handler)
    signal.setitimer(signal.ITIMER_REAL, seconds)
    try:
        with pytest.raises(KeyboardInterrupt):
            yield
    finally:
        signal.signal(signal.SIGALRM, previous)


def test_a_retry_after_ctrl_c_is_refused_and_the_peer_gets_no_wrong_sum(rank):
    group, x = new_group(), torch.full((4096,), rank + 1.0)
    plan = fp8comm.AllReducePlan(x, "mxfp8", group=group)
    if rank == 0:
        with interrupted_after(0.3):
            plan(x)
        dist.barrier()
        with pytest.raises(RuntimeError, match=r"abandoned part-way \(KeyboardInterrupt\)"):
            plan(x * 16)
    else:
        time.sleep(1.5)
        arrived = dist.barrier(async_op=True)
        with pytest.raises(RuntimeError):
            plan(x)
        arrived.wait()
        oracle.assert_same(x, torch.full((4096,), 2.0))


def test_ctrl_c_while_waiting_for_a_handle_loses_nothing(rank):
    group, x = new_group(), torch.full((4096,), rank + 1.0)
    plan = fp8comm.AllReducePlan(x, "mxfp8", group=group)
    if rank == 0:
        handle = plan(x, async_op=True)
        with interrupted_after(0.1):
            handle.wait()
    dist.barrier()
    (handle if rank == 0 else plan(x, async_op=True)).wait()
    oracle.assert_same(plan(x * 16), torch.full((4096,), 96.0))


def test_an_interrupted_receive_does_not_swallow_the_next_message(rank):
    group = new_group()
    if rank == 0:
        with interrupted_after(0.1):
            fp8comm.recv(1, group=group)
        with pytest.raises(RuntimeError, match="abandoned part-way"):
            fp8comm.recv(1, group=group)
    dist.barrier()


@pytest.mark.parametrize("name", ["all_gather", "reduce_scatter", "all_reduce", "all_to_all"])
def test_a_failed_allocation_fails_the_peer_and_every_later_call(name, rank, monkeypatch):
    def fail(*args, **kwargs):
        raise torch.OutOfMemoryError("no memory")

    group, call = new_group(), getattr(fp8comm, name)
    with monkeypatch.context() as patch, pytest.raises(RuntimeError) as raised:
        if rank == 0:
            patch.setattr(fp8comm.kernels, "empty", fail)
            patch.setattr(PeerTransport, "scratch", fail)  # A sum in peer memory allocates nothing.
        call(torch.ones(64, 64), "mxfp8", group=group)
    assert "imed out" not in str(raised.value)
    for later in (call, fp8comm.all_gather):
        with pytest.raises(RuntimeError, match="can no longer be used"):
            later(torch.ones(64, 64), "mxfp8", group=group)


def test_a_failed_matmul_within_a_ring_fails_every_later_call(rank, monkeypatch):
    group, x = new_group(), torch.ones(8, 64)
    with monkeypatch.context() as patch, pytest.raises((RuntimeError, ZeroDivisionError)):
        if rank == 0:
            patch.setattr(torch, "mm", lambda *args, **kwargs: 1 / 0)
        fp8comm.matmul_reduce_scatter(x, x.t(), "mxfp8", method="ring_exchange", group=group)
    with pytest.raises(RuntimeError, match="can no longer be used"):
        fp8comm.all_gather(x, "mxfp8", group=group)


@pytest.mark.parametrize("call", [fp8comm.reduce_scatter, fp8comm.all_reduce])
@pytest.mark.parametrize("planned", [False, True])
def test_a_short_residual_is_refused_on_all_ranks_before_anything_moves(call, planned, rank):
    group, feedback = new_group(), fp8comm.ErrorFeedback()
    options = {"error_feedback": feedback, "group": group}
    x = oracle.values(rank, (4, 64))
    call(x.clone(), "mxfp4", **options)
    state = feedback.state_dict()
    expected = call(x.clone(), "mxfp4", **options)

    feedback.load_state_dict({**state, "residual": state["residual"][rank:]})
    plan = fp8comm.AllReducePlan if call is fp8comm.all_reduce else fp8comm.ReduceScatterPlan
    with pytest.raises(fp8comm.MismatchError, match=r"on rank 1: .*needs a residual of"):
        (plan if planned else call)(x.clone(), "mxfp4", **options)
    feedback.load_state_dict(state)
    oracle.assert_same(call(x.clone(), "mxfp4", **options), expected)


def test_a_receives_timeout_runs_from_wait(rank):
    group = new_group(seconds=2)
    handle = fp8comm.recv(1, group=group, async_op=True) if rank == 0 else None
    time.sleep(2.5)
    dist.barrier()
    if handle:
        oracle.assert_same(handle.wait().dequantize(), torch.ones(64))
        with pytest.raises(RuntimeError, match="Timed out"):
            fp8comm.recv(1, group=group, async_op=True).wait()
    else:
        fp8comm.send(torch.ones(64), 0, "mxfp8", group=group)
    dist.barrier()
