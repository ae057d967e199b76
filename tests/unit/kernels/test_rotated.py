"""The rotated formats against docs/formats.md, worked out with matrices, and their promises."""

import numpy as np
import pytest
import torch

import fp8comm
from fp8comm.formats import DTYPES
from fp8comm.kernels import PackOptions
from tests.unit.kernels.backends import assert_same_bits, on_every_backend, round_trip
from tests.unit.kernels.messages import Layout, normal

HADAMARD = np.array([[(-1) ** (i & j).bit_count() for j in range(64)] for i in range(64)])
SIGNS = np.array([(-1) ** (0x660FC3AA3396A5FF >> i & 1) for i in range(64)])
STEP = {8: 32, 6: 128, 4: 512, 2: 1024}
GAUSSIAN_ERROR = {8: 0.0063, 6: 0.0245, 4: 0.099, 2: 0.37}
every_width = pytest.mark.parametrize("bits", STEP)


def read_codes(bits, block):
    if bits == 6:
        return 4 * read_codes(4, block[:32]) + read_codes(2, block[32:])
    number = int.from_bytes(bytes(block), "little")
    return np.array([number >> bits * i & (2**bits - 1) for i in range(64)])


def error(values, x):
    return ((values.double() - x.double()).norm() / x.double().norm()).item()


@every_width
def test_the_bytes_are_the_documented_ones(bits, device):
    # Small integers, whose transform is exact in any order. The last block is short.
    x = normal(5, 150).mul(300).round()
    data, scales, values = round_trip(x, f"int{bits}_hadamard", device)
    blocks = np.pad(x.numpy(), ((0, 0), (0, 42))).reshape(-1, 64)
    decoded = []
    for block, stored, scale in zip(blocks, data.view(15, -1), scales.flatten(), strict=True):
        y = np.float32(HADAMARD @ (block * SIGNS) / 64)
        enc = np.float32(2688 if bits == 2 else 4080) / np.abs(y).max()
        fine = np.floor(y * enc).astype(int)
        codes = np.clip(fine // STEP[bits] + 2 ** (bits - 1), 0, 2**bits - 1)
        assert read_codes(bits, stored.tolist()).tolist() == codes.tolist()
        levels = 2 * codes + 1 - 2**bits
        wanted = np.float32(fine @ fine) / np.float32(fine @ levels) * 8192 / STEP[bits] / enc
        assert scale == torch.tensor(wanted).bfloat16()
        decoded.append(HADAMARD @ levels * SIGNS * scale.item() * STEP[bits] / 8192)
    assert values.tolist() == np.reshape(decoded, (5, -1))[:, :150].tolist()


@every_width
@pytest.mark.parametrize("spread", [0, 1, 3], ids=["gaussian", "heavy_tails", "outliers"])
def test_the_error_is_a_gaussians_and_nothing_shrinks(bits, spread, device):
    x = normal(64, 1024) * normal(64, 1024, seed=1).mul(spread).exp()
    values = round_trip(x, f"int{bits}_hadamard", device).values
    assert error(values, x) < GAUSSIAN_ERROR[bits]
    blocks, decoded = x.double().view(-1, 64), values.double().view(-1, 64)
    projections = (decoded * blocks).sum(1) / blocks.square().sum(1)
    assert (projections - 1).abs().max() < 0.005


@every_width
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_the_error_is_the_same_over_the_dtypes_whole_range(bits, dtype, device):
    info = torch.finfo(dtype)
    sizes = torch.logspace(np.log10(info.tiny * 8), np.log10(info.max / 5), 40, dtype=torch.float64)
    x = (normal(40, 1024).clamp(-4, 4) * sizes[:, None]).to(dtype)
    values = round_trip(x, f"int{bits}_hadamard", device, torch.float32).values
    assert max(map(error, values, x)) < 1.1 * GAUSSIAN_ERROR[bits]


@every_width
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_finite_values_come_back_finite_at_both_ends(bits, dtype, device):
    info, name = torch.finfo(dtype), f"int{bits}_hadamard"
    # The signs themselves are the worst case: they rotate into one value.
    patterns = torch.cat((normal(8, 64).sign(), torch.eye(64)[:4], torch.tensor(SIGNS)[None]))
    for size in (info.max, info.tiny, info.tiny * info.eps):
        assert round_trip((patterns * size).to(dtype), name, device).values.isfinite().all()
    for size in (info.max, 0.85 * info.tiny):  # 1e-38, but for float16.
        x = (patterns[:8] * size).to(dtype)
        assert error(round_trip(x, name, device).values, x) < GAUSSIAN_ERROR[bits] * 1.1 + 0.01


@every_width
def test_a_constant_block_and_a_lone_value_lose_only_the_scales_rounding(bits, device):
    x = torch.cat((torch.ones(1, 64), torch.eye(64))) * normal(65, 1)
    values = round_trip(x, f"int{bits}_hadamard", device).values
    torch.testing.assert_close(values, x, rtol=2**-8 + 1e-3, atol=0)


@every_width
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_any_codes_decode_alike_and_never_to_inf_under_any_scale(bits, dtype, device):
    layout = Layout(f"int{bits}_hadamard", (64, 4096), dtype)
    generator, segment = torch.Generator().manual_seed(0), layout.segment
    message = torch.randint(256, (layout.nbytes,), dtype=torch.uint8, generator=generator)
    message[: layout.data_bytes].view(64, -1)[:, : 8 * bits] = 255
    message[segment.scale_offset :][:8192].view(torch.int16)[:] = torch.arange(-32768, 32768, 16)
    message = message.to(device)
    (values,) = on_every_backend(device, lambda: [layout.unpack(message, dtype)])
    assert not values.isinf().any() and (values.abs() == torch.finfo(dtype).max).any()
    assert_same_bits(values[32, :64], torch.zeros(64, dtype=dtype))


@every_width
def test_options_that_make_no_sense_are_refused(bits, device):
    name, x = f"int{bits}_hadamard", normal(2, 64).to(device)
    for option in ({"pow2": True}, {"element": "e5m2"}, {"scale_rounding": "floor"}):
        with pytest.raises(ValueError, match="does not apply"):
            fp8comm.get_format(name, **option)
    with pytest.raises(ValueError, match="only fp8 takes a scale"):
        fp8comm.quantize(x, name, scale=1.0)
    with pytest.raises(ValueError, match=r"cannot round stochastically.*error feedback"):
        fp8comm.quantize(x, name, rounding=fp8comm.StochasticRounding())
    with pytest.raises(ValueError, match="cannot round stochastically"):
        Layout(name, x.shape, x.dtype).pack(x, PackOptions(key=torch.tensor([1], device=device)))
    with pytest.raises(ValueError, match="only the MX and NVFP4 formats convert"):
        fp8comm.to_torchao(fp8comm.quantize(x, name))
