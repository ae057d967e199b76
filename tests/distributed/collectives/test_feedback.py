import io

import pytest
import torch

import fp8comm
from fp8comm import ErrorFeedback
from tests.distributed import oracle
from tests.distributed.oracle import assert_same, relative_error

pytestmark = pytest.mark.ranks(2, 4)
SHAPE = (8, 128)


@pytest.fixture
def nodes(size):
    """Flat on two ranks, and two levels on four."""
    return {"ranks_per_node": 2 if size == 4 else None}


@pytest.fixture
def gradient(rank, device):
    return oracle.values(rank, SHAPE, torch.float32).to(device)


@pytest.fixture
def total(size):
    return sum(oracle.everyone(size, SHAPE, torch.float32))


def step(x, feedback, nodes, call=fp8comm.reduce_scatter):
    return call(x.clone(), "mxfp4", error_feedback=feedback, agree=False, **nodes)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("call", [fp8comm.reduce_scatter, fp8comm.all_reduce])
@pytest.mark.unchecked
def test_the_mean_of_200_is_ten_times_closer(call, dtype, gradient, total, nodes, rank, size):
    truth = total if call is fp8comm.all_reduce else total.chunk(size)[rank]
    feedback = ErrorFeedback(dtype=dtype)
    mean = sum(step(gradient, feedback, nodes, call) for _ in range(200)) / 200
    without = relative_error(step(gradient, None, nodes, call), truth)
    assert relative_error(mean, truth) < without / 10


@pytest.mark.ranks(2)
@pytest.mark.parametrize("fmt", ["int8_cubic", "nvfp4", "int2_hadamard", "int6_hadamard"])
def test_each_step_sends_the_input_plus_what_the_last_one_lost(
    fmt, rank, device, group, small_chunks
):
    feedback, lost = ErrorFeedback(), torch.zeros(45, 256)
    for seed in range(3):
        inputs = oracle.everyone(2, (90, 256), torch.float32, seed)
        mine, theirs = (inputs[r].chunk(2)[rank] for r in (rank, 1 - rank))
        sent = oracle.decoded(theirs + lost, fmt)
        lost = theirs + lost - sent
        x = inputs[rank].to(device)
        y = fp8comm.reduce_scatter(x, fmt, error_feedback=feedback, group=group)
        assert_same(y, mine + sent)


def test_it_costs_one_gradient_divided_by_the_ranks_per_node(gradient, nodes):
    for dtype in (torch.float32, torch.bfloat16):
        step(gradient, feedback := ErrorFeedback(dtype=dtype), nodes)
        assert feedback.nbytes == gradient.to(dtype).nbytes // (nodes["ranks_per_node"] or 1)


@pytest.mark.parametrize("call", [fp8comm.reduce_scatter, fp8comm.all_reduce])
def test_a_nonfinite_step_does_not_poison_the_residual(call, gradient, total, nodes, rank, size):
    truth = total if call is fp8comm.all_reduce else total.chunk(size)[rank]
    feedback, overflowing = ErrorFeedback(), gradient * 1e30
    overflowing[:, 3] = float("inf")
    before = relative_error(step(gradient, feedback, nodes, call), truth)
    assert not step(overflowing, feedback, nodes, call).isfinite().all()
    assert relative_error(step(gradient, feedback, nodes, call), truth) < 2 * before


@pytest.mark.parametrize("kind", ["number", "tensor", "scaler"])
def test_a_change_of_loss_scale_changes_nothing_else(kind, gradient, nodes, device):
    steady, scaler = ErrorFeedback(), torch.amp.GradScaler(device.type)
    scaled = ErrorFeedback(loss_scale=scaler)
    scaler.scale(gradient)
    for scale in (65536.0, 1024.0, 2.0**20):
        scaler.update(scale)
        if kind != "scaler":
            scaled.loss_scale = scale if kind == "number" else torch.tensor(scale, device=device)
        assert_same(step(gradient * scale, scaled, nodes) / scale, step(gradient, steady, nodes))


def test_a_saved_state_continues_bit_for_bit(gradient, nodes):
    original, restored, file = ErrorFeedback(), ErrorFeedback(), io.BytesIO()
    first = step(gradient, original, nodes)
    torch.save(original.state_dict(), file)
    file.seek(0)
    restored.load_state_dict(torch.load(file, weights_only=True))
    second = step(gradient, original, nodes)
    assert not torch.equal(first, second)
    assert_same(step(gradient, restored, nodes), second)


def test_a_residual_serves_one_reduction_until_it_is_reset(gradient, nodes):
    feedback = ErrorFeedback()
    step(gradient, feedback, nodes)
    with pytest.raises(fp8comm.MismatchError, match=r"holds the residual of .*\(8, 128\)"):
        fp8comm.reduce_scatter(gradient.view(16, 64), "mxfp4", error_feedback=feedback, **nodes)
    feedback.reset()
    assert_same(step(gradient[:4], feedback, nodes), step(gradient[:4], None, nodes))


@pytest.mark.ranks(4)
def test_a_residual_of_another_topology_is_refused(gradient, nodes):
    step(gradient, feedback := ErrorFeedback(), nodes)
    with pytest.raises(fp8comm.MismatchError, match="another division into nodes"):
        fp8comm.reduce_scatter(gradient, "mxfp4", error_feedback=feedback)


@pytest.mark.ranks(1)
@pytest.mark.parametrize(
    ("state", "cause"),
    [({"version": 2}, "has version 2"), ({"version": 1, "usage": "x"}, "no valid 'residual'")],
)
def test_a_state_that_cannot_be_read_says_why(state, cause):
    with pytest.raises(ValueError, match=cause):
        ErrorFeedback().load_state_dict(state)
