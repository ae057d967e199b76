import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist

from fp8comm import DelayedScaling, StochasticRounding, get_format, quantize
from tests.unit.storage.helpers import STOCHASTIC, assert_equal, reloaded, values


def draw(rounding, device="cpu"):
    q = quantize(values(256, device=device), "mxfp4", rounding=rounding)
    return tuple(q.data.tolist())


@pytest.mark.parametrize("fmt", [*STOCHASTIC, get_format("mxfp8", element="e5m2")], ids=str)
def test_the_mean_over_calls_and_positions_is_the_input(fmt, device):
    row, rounding = values(128, dtype=torch.float32, device=device), StochasticRounding(1)
    x = row.expand(128, 128)
    draws = torch.cat([quantize(x, fmt, rounding=rounding).dequantize() for _ in range(32)])
    # A draw between two codes has a deviation of at most half their distance.
    distance = draws.amax(0) - draws.amin(0)
    bound = 5 * distance / 2 / len(draws) ** 0.5 + row.abs().max() * 1e-5
    assert ((draws.double().mean(0) - row).abs() <= bound).all()
    assert ((quantize(x, fmt).dequantize()[0] - row).abs() > bound).sum() > 32


def test_nvfp4_rounds_block_scales_up_so_that_nothing_clips(device):
    x = torch.tensor([[2688.0], [6 * 16.5]], device=device)
    nearest, up = quantize(x, "nvfp4"), quantize(x, "nvfp4", rounding=StochasticRounding())
    scales = [q.scale_inv.view(torch.float8_e4m3fn)[1].item() for q in (nearest, up)]
    assert scales == [16, 18]


@pytest.mark.parametrize("fmt", ["exact", "mxfp8", "mxfp4", "fp8_block"])
def test_representable_values_never_move(fmt, device):
    x = quantize(values(16, 128, device=device), fmt).dequantize()
    assert_equal(quantize(x, fmt, rounding=StochasticRounding()).dequantize(), x)


def test_bytes_repeat_for_one_seed_and_differ_by_seed_and_call(device):
    def run(seed):
        rounding = StochasticRounding(seed)
        return [draw(rounding, device) for _ in range(4)]

    assert run(0) == run(0)
    assert len({*run(0), *run(1), *run(-1), *run(2**64 - 1)}) == 16


def test_bytes_differ_by_rank(monkeypatch):
    used, draws = StochasticRounding(), set()
    draw(used)
    monkeypatch.setattr(dist, "is_initialized", lambda: True)
    for rank in range(4):
        monkeypatch.setattr(dist, "get_rank", lambda rank=rank: rank)
        rounding = StochasticRounding()
        first, second = draw(rounding), draw(rounding)
        assert draw(copy.deepcopy(used)) == second
        draws |= {first, second}
    assert len(draws) == 8


def test_threads_never_share_a_draw():
    rounding = StochasticRounding()
    with ThreadPoolExecutor(4) as pool:
        assert len(set(pool.map(draw, [rounding] * 64))) == 64


def test_torchs_generator_is_left_alone():
    before = torch.get_rng_state()
    draw(StochasticRounding())
    assert_equal(torch.get_rng_state(), before)


def test_a_restored_or_copied_state_continues_the_stream(device):
    rounding, restored = StochasticRounding(7), StochasticRounding()
    first = draw(rounding, device)
    restored.load_state_dict(reloaded(rounding.state_dict()))
    duplicate = copy.deepcopy(rounding)
    assert draw(rounding, device) == draw(restored, device) == draw(duplicate, device) != first


def test_repeated_steps_draw_anew_and_advance_the_history(device):
    """On a GPU the steps are replays of one CUDA graph."""
    x = values(4, 256, device=device)
    options = {"rounding": StochasticRounding(), "scale": DelayedScaling(history_len=4)}
    out = quantize(x, "fp8", **options)

    def step():
        quantize(x, "fp8", out=out, **options)

    if device.type == "cuda":
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            step()
        step = graph.replay
    draws = set()
    for _ in range(3):
        step()
        draws.add(tuple(out.data.view(-1).tolist()))
    assert len(draws) == 3
    assert options["scale"].amax_history.tolist() == [x.abs().max().item()] * 4


def test_bad_arguments_are_refused():
    with pytest.raises(TypeError, match=r"StochasticRounding\(seed\), not 'stochastic'"):
        draw("stochastic")
    with pytest.raises(TypeError, match="seed must be an int"):
        StochasticRounding(0.5)
    rounding = StochasticRounding(3)
    with pytest.raises(ValueError, match="calls must be from 0"):
        rounding.load_state_dict({"version": 1, "seed": 4, "calls": -1})
    assert draw(rounding) == draw(StochasticRounding(3))
