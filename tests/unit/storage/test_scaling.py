import copy

import pytest
import torch

import fp8comm
from fp8comm import DelayedScaling, get_format, kernels, quantize
from tests.unit.storage.helpers import assert_equal, assert_same_storage, reloaded, values


def fitted(state, amaxes, device="cpu"):
    """The largest value that each step's scale can hold, given inputs with these amaxes."""
    steps = (torch.tensor([amax / 2, -amax], device=device) for amax in map(float, amaxes))
    return [round(quantize(x, "fp8", scale=state).scale_inv.item() * 448, 3) for x in steps]


@pytest.mark.parametrize("kind", [float, torch.tensor])
def test_a_static_scale_is_the_decode_factor_and_saturates(kind, device):
    x = values(7, 33, device=device) * 10
    scale = kind(0.125)
    q = quantize(x, "fp8", scale=scale if kind is float else scale.to(device))
    assert x.abs().max() > 448 * 0.125
    assert q.scale_inv.item() == 0.125
    assert_equal(q.data, (x * 8).clamp(-448, 448).to(torch.float8_e4m3fn).view(torch.uint8))


def test_a_storage_does_not_follow_later_changes_to_its_scale(device):
    scale = torch.tensor([0.5], device=device)
    q = quantize(values(8, device=device), "fp8", scale=scale)
    scale.fill_(2)
    assert q.scale_inv.item() == 0.5


@pytest.mark.parametrize(
    ("fmt", "scale", "error", "message"),
    [
        ("mxfp8", 1.0, ValueError, "only fp8 takes a scale"),
        ("fp8_row", DelayedScaling(), ValueError, "only fp8 takes a scale"),
        *[("fp8", bad, ValueError, "positive, normal") for bad in (0, -1, 1e-40, 1e39, torch.nan)],
        ("fp8", 10**400, ValueError, "positive, normal"),
        ("fp8", torch.zeros(()), ValueError, "positive, normal"),
        ("fp8", torch.ones(2), ValueError, "one element"),
        ("fp8", torch.ones(1, device="meta"), ValueError, "scale is on meta"),
        ("fp8", "delayed", TypeError, "a DelayedScaling, but is str"),
        ("fp8", True, TypeError, "but is bool"),
        (get_format("fp8", pow2=True), 0.3, ValueError, "power of two"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_bad_scales_are_refused(fmt, scale, error, message):
    with pytest.raises(error, match=message):
        quantize(values(8), fmt, scale=scale)


@pytest.mark.parametrize(
    ("options", "amaxes", "expected"),
    [
        ({}, [2, 8, 4, 1, 1], [2, 2, 8, 8, 8]),
        ({"history_len": 2}, [2, 8, 4, 1, 1, 1], [2, 2, 8, 8, 4, 1]),
        ({"history_len": 1}, [2, 8, 4, 1], [2, 2, 8, 4]),
        ({"algorithm": "most_recent"}, [2, 8, 4, 1], [2, 2, 8, 4]),
        ({"margin": 2}, [2, 8, 4], [2, 8, 32]),
        ({"algorithm": "most_recent"}, [2, 0, 0, 4, 1], [2, 2, 2, 2, 4]),
        ({"history_len": 2}, [8, 2, 0, 0, 0, 1, 1], [8, 8, 8, 8, 8, 8, 1]),
        ({}, [0, 2, 2], [448, 448, 2]),
    ],
)
@pytest.mark.parametrize("backend", ["reference", "native"])
def test_delayed_scales_follow_the_history(options, amaxes, expected, backend, device):
    with fp8comm.use_backend(backend):
        assert fitted(DelayedScaling(**options), amaxes, device) == expected


def test_the_first_delayed_step_is_current_scaling_and_later_ones_read_once(device, monkeypatch):
    x, state = values(7, 33, device=device), DelayedScaling()
    assert_same_storage(quantize(x, "fp8", scale=state), quantize(x, "fp8"))
    monkeypatch.delattr(kernels, "amax")
    quantize(x * 2, "fp8", scale=state)
    largest = x.abs().max().item()
    assert state.amax_history.tolist() == [2 * largest, largest] + [0] * 1022


def test_nonfinite_values_stay_out_of_the_history(device):
    state, x = DelayedScaling(history_len=2), torch.tensor([3, torch.inf, torch.nan], device=device)
    for _ in range(2):
        assert quantize(x, "fp8", scale=state).dequantize()[1:].isnan().all()
    assert state.amax_history.tolist() == [3, 3]


@pytest.mark.parametrize("amax", [1e-44, 3e38])
def test_extreme_histories_give_finite_values(amax, device):
    state, x = DelayedScaling(margin=8), torch.tensor([amax, 0], device=device)
    for _ in range(2):
        assert quantize(x, "fp8", scale=state).dequantize().isfinite().all()


def test_an_empty_tensor_does_not_use_up_the_first_step():
    state = DelayedScaling()
    quantize(torch.empty(0), "fp8", scale=state)
    assert fitted(state, [2]) == [2]


def test_a_restored_or_copied_state_continues_alike(device):
    state, restored = DelayedScaling(history_len=3), DelayedScaling(history_len=3)
    fitted(state, [8, 2], device)
    restored.load_state_dict(reloaded(state.state_dict()))
    for each in (copy.deepcopy(state), restored, state):
        assert fitted(each, [1, 1, 1, 1], device) == [8, 8, 2, 1]


def test_state_made_in_inference_mode_works_outside_it():
    with torch.inference_mode():
        state = DelayedScaling()
        fitted(state, [2])
    assert fitted(state, [4, 1]) == [2, 4]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 2}, "version 2.*upgrade fp8comm"),
        ({"amax_history": torch.ones(5)}, r"shape \(3,\), but is \(5,\)"),
        ({"amax": 1.0}, "amax must be a tensor"),
        ({"amax": torch.tensor([torch.nan])}, "non-finite"),
    ],
)
def test_a_bad_state_is_refused_and_changes_nothing(change, message):
    state = DelayedScaling(history_len=3)
    fitted(state, [2])
    with pytest.raises(ValueError, match=message):
        state.load_state_dict(DelayedScaling(history_len=3).state_dict() | change)
    assert fitted(state, [1]) == [2]


def test_the_state_of_something_else_is_refused():
    with pytest.raises(ValueError, match="not the state of a DelayedScaling: it lacks started"):
        DelayedScaling().load_state_dict(fp8comm.StochasticRounding().state_dict())


@pytest.mark.parametrize(
    ("option", "value", "error"),
    [
        ("history_len", 0, ValueError),
        ("history_len", 2**20 + 1, ValueError),
        ("margin", -1, ValueError),
        ("margin", 0.5, TypeError),
        ("algorithm", "mean", ValueError),
    ],
)
def test_bad_settings_are_refused(option, value, error):
    with pytest.raises(error, match=option):
        DelayedScaling(**{option: value})
