"""`int8_cubic` against docs/formats.md, worked out in integers and float64, and its promises."""

import numpy as np
import pytest
import torch

import fp8comm
from fp8comm.formats import DTYPES
from tests.unit.kernels.backends import assert_same_bits, on_every_backend, round_trip
from tests.unit.kernels.cases import every_value
from tests.unit.kernels.messages import Layout, normal

NAME = "int8_cubic"
CUBES = np.arange(128) ** 3
every_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=str)


def factors(scale):
    dec = np.float32(scale) * np.float32(64**3 / 127**3)
    return np.float32(1) / dec, dec


def nearest_codes(x, scale):
    """A tie goes to the larger of the two."""
    doubled = np.abs(x.numpy() * factors(scale)[0]).astype(np.float64) * 2 * 64**3
    return np.sign(x.numpy()) * np.searchsorted(CUBES[:-1] + CUBES[1:], doubled, side="right")


def in_blocks(values, scale):
    """Blocks whose first element gives them this scale."""
    rows = torch.nn.functional.pad(values, (0, -len(values) % 63)).view(-1, 63)
    return torch.cat((torch.full((len(rows), 1), scale), rows), dim=1)


def spread(*shape, dtype=torch.float32):
    """Values of which a block's smallest are many orders of magnitude below its largest."""
    return (normal(*shape) * normal(*shape, seed=1).mul(2).exp()).to(dtype)


def error(values, x):
    return ((values.double() - x.double()).norm() / x.double().norm()).item()


def test_the_bytes_are_the_documented_ones(device):
    x = spread(5, 150)
    data, scales, values = round_trip(x, NAME, device)
    assert (data.shape, scales.shape) == ((5, 150), (5, 3))  # The short block is not padded.
    sizes = every_value(torch.bfloat16)[32768:65400].float().numpy()
    for row in range(5):
        for index, block in enumerate((slice(0, 64), slice(64, 128), slice(128, 150))):
            scale = sizes[sizes >= x[row, block].abs().max().item()].min()
            codes = nearest_codes(x[row, block], scale)
            assert scales[row, index].item() == scale
            assert data[row, block].view(torch.int8).tolist() == codes.tolist()
            decoded = np.float32(codes**3 / 64**3 * np.float64(factors(scale)[1]))
            assert values[row, block].tolist() == decoded.tolist()


@pytest.mark.parametrize("scale", [1.0, 1.9921875, 3 * 2.0**-119, 1.5 * 2.0**127])
def test_values_on_both_sides_of_every_midpoint_get_the_nearest_code(scale, device):
    midpoints = torch.tensor((CUBES[:-1] + CUBES[1:]) / 2 / 127**3 * scale, dtype=torch.float32)
    around = (midpoints.view(torch.int32)[:, None] + torch.arange(-4, 5, dtype=torch.int32)).view(
        -1
    )
    x = in_blocks(torch.cat((around.view(torch.float32), -around.view(torch.float32))), scale)
    codes = round_trip(x, NAME, device).data.view(torch.int8)
    assert np.array_equal(codes.numpy(), nearest_codes(x, scale))


def test_no_estimate_of_the_root_is_off_by_a_code(device):
    # Kernels start from a few of a float's leading bits: this is 2,048 values in every binade.
    bits = torch.arange((127 - 25) << 23, 127 << 23, 4097, dtype=torch.int32)
    x = in_blocks(bits.view(torch.float32), 1.0)
    codes = round_trip(x, NAME, device).data.view(torch.int8)
    assert np.array_equal(codes.numpy(), nearest_codes(x, 1.0))


@every_dtype
@pytest.mark.parametrize("is_stochastic", [False, True], ids=["nearest", "stochastic"])
def test_zeros_stay_zero_and_no_sign_changes(is_stochastic, dtype, device):
    x = (spread(40, 200).clamp(-6e4, 6e4) * (normal(40, 200, seed=2) > 0)).to(device, dtype)

    def compute():
        rounding = fp8comm.StochasticRounding(5) if is_stochastic else None
        return [fp8comm.quantize(x, NAME, rounding=rounding).dequantize()]

    (values,), x = on_every_backend(device, compute), x.cpu()
    assert not values[x == 0].any()
    assert (values.sign() * x.sign() >= 0).all()


def test_small_values_keep_their_size_beside_a_large_one(device):
    x = normal(256, 64)
    x[:, 0] *= 10_000
    assert error(round_trip(x, NAME, device).values[:, 1:], x[:, 1:]) < 0.13


def test_the_error_is_the_same_from_1e_36_to_the_largest_float(device):
    sizes = torch.logspace(-36, np.log10(torch.finfo().max), 75, dtype=torch.float64)
    blocks = normal(75, 16, 64).double()
    x = (blocks / blocks.abs().amax(-1, keepdim=True) * sizes[:, None, None]).float().flatten(1)
    x = x.clamp(torch.finfo().min, torch.finfo().max)
    values = round_trip(x, NAME, device).values
    assert values.isfinite().all()
    assert max(map(error, values, x)) < 0.0092


def test_the_top_code_decodes_to_just_the_scale_at_most(device):
    scales = every_value(torch.bfloat16)[32768:].float()
    scales = scales[(scales >= 2.0**-120) & scales.isfinite()].view(-1, 1)
    _, stored, values = round_trip(scales, NAME, device)
    assert torch.equal(stored.float(), scales)
    assert set((scales.view(torch.int32) - values.view(torch.int32)).flatten().tolist()) <= {
        0,
        1,
        2,
    }


@every_dtype
def test_decoded_values_survive_a_second_quantization(dtype, device):
    info = torch.finfo(dtype)
    ends = np.log10(info.tiny * info.eps), np.log10(info.max)
    x = spread(300, 200).double() * torch.logspace(*ends, 300, dtype=torch.float64)[:, None]
    once = round_trip(x.clamp(info.min, info.max).to(dtype), NAME, device).values
    assert torch.equal(round_trip(once, NAME, device).values, once)


def test_stochastic_rounding_picks_a_neighbour_and_is_right_on_average(device):
    row = torch.cat((torch.ones(1), torch.logspace(-7, -0.01, 63) * normal(63).sign()))
    x = row.expand(4096, 64).contiguous().to(device)

    def compute():
        q = fp8comm.quantize(x, NAME, rounding=fp8comm.StochasticRounding(1))
        return q.data.view(torch.int8), q.dequantize()

    codes, values = on_every_backend(device, compute)
    lower = (row.abs().double() ** (1 / 3) * 127).floor()[1:]
    assert set((codes[:, 1:].abs() - lower).flatten().tolist()) == {0, 1}
    steps = ((lower + 1) ** 3 - lower**3) / 127**3
    assert ((values.double().mean(0) - row)[1:].abs() < 4 * steps / 2 / 4096**0.5).all()


@every_dtype
def test_any_codes_decode_alike_and_never_to_inf_under_any_scale(dtype, device):
    layout = Layout(NAME, (64, 4096), dtype)
    generator = torch.Generator().manual_seed(0)
    message = torch.randint(256, (layout.nbytes,), dtype=torch.uint8, generator=generator)
    message[: layout.data_bytes : 64] = 128  # No sender writes -128.
    scales = message[layout.segment.scale_offset :][:8192].view(torch.int16)
    scales[:] = torch.arange(-32768, 32768, 16)
    scales[-9] = 0x7F7F
    message = message.to(device)
    (values,) = on_every_backend(device, lambda: [layout.unpack(message, dtype)])
    assert not values.isinf().any() and (values.abs() == torch.finfo(dtype).max).any()
    assert_same_bits(values[32, :64].abs(), torch.zeros(64, dtype=dtype))
