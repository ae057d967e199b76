"""Every 16-bit input, and every code under every scale byte, on every backend."""

import pytest
import torch

from fp8comm.formats import DTYPES, ELEMENT_MAX, get_format
from tests.unit.kernels.backends import assert_same_bits, on_every_backend, round_trip
from tests.unit.kernels.cases import ALL_FORMATS, every_value
from tests.unit.kernels.messages import Layout


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("fmt", ALL_FORMATS, ids=str)
def test_backends_agree_on_all_65536_values(fmt, dtype, device):
    # In order, a value meets a scale that fits it; with a stride, one that is far too large.
    values = every_value(dtype)
    x = torch.cat((values, values[torch.arange(65536) * 77 % 65536])).view(512, 256)
    decoded = round_trip(x, fmt, device).values
    if fmt.nonfinite == "zero":
        assert decoded.isfinite().all()
    else:
        assert not decoded[~x.isfinite()].isfinite().any()
    if not fmt.is_rotated:  # There a block's error can outweigh its small elements.
        assert not (decoded.float() * x.float() < 0).any()


@pytest.mark.parametrize("out_dtype", DTYPES, ids=str)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_exact_converts_all_values_as_torch_does_but_never_overflows(dtype, out_dtype, device):
    x = every_value(dtype)
    limit = torch.finfo(out_dtype).max
    expected = torch.where(x.isfinite(), x.double().clamp(-limit, limit), x.double())
    assert_same_bits(round_trip(x, "exact", device, out_dtype).values, expected.to(out_dtype))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(
    "fmt", ["mxfp8", get_format("mxfp8", element="e5m2"), "mxfp4", "nvfp4"], ids=str
)
def test_every_code_decodes_alike_under_every_scale_byte(fmt, dtype, device):
    # Rows this long are decoded one at a time, so each scale picks its own path.
    rows, cols = 256, 4096 if dtype == torch.bfloat16 else 512
    layout = Layout(fmt, (rows, cols), dtype)
    segment, message = layout.segment, torch.zeros(layout.nbytes, dtype=torch.uint8)
    message[: layout.data_bytes].view(-1, 256)[:] = torch.arange(256)
    message[segment.scale_offset : segment.amax_offset].view(rows, -1).T[:] = torch.arange(256)
    message[segment.amax_offset :].view(torch.float32)[0] = 70000.0
    message = message.to(device)
    (values,) = on_every_backend(device, lambda: [layout.unpack(message, dtype)])
    assert not values.isinf().any()
    assert values[255].isnan().all() and values[100].isfinite().float().mean() > 0.95


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("element", ["e4m3", "e5m2", "int8"])
def test_every_code_stays_finite_under_scales_around_the_dtypes_limit(element, dtype, device):
    fmt = "int8_block" if element == "int8" else get_format("fp8_block", element=element)
    rows, limit = 24, torch.finfo(dtype).max
    layout = Layout(fmt, (rows, 4096), dtype)
    segment, message = layout.segment, torch.zeros(layout.nbytes, dtype=torch.uint8)
    message[: layout.data_bytes].view(-1, 256)[:] = torch.arange(256)
    scales = message[segment.scale_offset : segment.amax_offset].view(torch.float32)
    scales.view(rows, -1).T[:] = limit / ELEMENT_MAX[element] * torch.logspace(-1, 1, rows, base=2)
    message = message.to(device)
    (values,) = on_every_backend(device, lambda: [layout.unpack(message, dtype)])
    assert not values.isinf().any() and (values[-1] == limit).any()
