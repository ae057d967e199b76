"""Static scales, stochastic rounding and residuals, each against what it means."""

import math

import pytest
import torch

from fp8comm.formats import ELEMENT_MAX, FORMAT_NAMES, get_format
from fp8comm.kernels import PackOptions, Peer
from tests.unit.kernels.backends import assert_same_bits, on_every_backend
from tests.unit.kernels.messages import Layout, normal

QUANTIZED = [name for name in FORMAT_NAMES if name != "exact"]
EACH_ELEMENT = ["mxfp8", get_format("mxfp8", element="e5m2"), "mxfp4", "int8_block"]
KEY = -0x1234_5678_9ABC_DEF0


def scalar(value, device, dtype=torch.float32):
    return torch.tensor([value], dtype=dtype, device=device)


def dice(device, key=KEY):
    return PackOptions(key=scalar(key, device, torch.int64))


@pytest.mark.parametrize(("before", "after"), [(0.0, 900.0), (1000.0, 1000.0)])
def test_a_static_scale_clips_and_records_the_finite_amax(before, after, device):
    x = torch.tensor([[1.0, -900.0, math.inf, 0.25] * 40], device=device)
    layout = Layout("fp8", x.shape, x.dtype)

    def compute():
        options = PackOptions(scale=scalar(0.5, device), seen_amax=scalar(before, device))
        return layout.unpack(layout.pack(x, options)), options.seen_amax

    values, seen = on_every_backend(device, compute)
    assert_same_bits(values, torch.tensor([[1.0, -224.0, math.nan, 0.25] * 40]))
    assert seen.item() == after


@pytest.mark.parametrize("fmt", [*EACH_ELEMENT, "nvfp4"], ids=str)
def test_stochastic_rounding_is_unbiased_where_rounding_to_nearest_is_not(fmt, device):
    fmt, draws = get_format(fmt), 1024
    # Sizes from the element's subnormals to its largest value, which sets a scale of 1.
    top = ELEMENT_MAX[fmt.element]
    lowest = {"e4m3": -10, "e5m2": -17, "e2m1": -2, "int8": -1}[fmt.element]
    row = torch.logspace(lowest, math.log2(top), 128, base=2) * normal(128).sign()
    row[15::16] = top
    x = row.repeat(draws, 1).to(device)
    layout = Layout(fmt, x.shape, x.dtype)
    (values,) = on_every_backend(device, lambda: [layout.unpack(layout.pack(x, dice(device)))])

    below, above = values.double().aminmax(dim=0)
    step, nearest = above - below, layout.unpack(layout.pack(x))[0].cpu()
    assert ((values == below) | (values == above)).all()
    # A draw's deviation is at most half a step, so this is four standard errors or more.
    bound = 2 * step / math.sqrt(draws) + 0.003 * row.abs() * (step == 0)
    assert ((values.double().mean(0) - row).abs() <= bound).all()
    assert ((nearest - row).abs() > bound).sum() > 64
    # Errors too small to see in one column must not add up, toward zero or toward one sign.
    errors = ((values - row) / step)[:, step > 0]
    for signs in (1, row.sign()[step > 0]):
        assert (errors * signs).mean().abs() < 2 / math.sqrt(errors.numel())


@pytest.mark.parametrize("fmt", EACH_ELEMENT, ids=str)
def test_stochastic_bytes_depend_on_key_and_index_but_not_on_the_launch(fmt, device):
    rows, cols = 96, 4224
    x = normal(rows, cols, dtype=torch.bfloat16).to(device)
    layout = Layout(fmt, x.shape, x.dtype)
    (whole,) = on_every_backend(device, lambda: [layout.pack(x, dice(device))])
    payload = whole[: layout.data_bytes].view(rows, -1)

    for shape in ((1, rows * cols), (rows * cols // 128, 128)):
        reshaped = Layout(fmt, shape, x.dtype).pack(x, dice(device))
        assert torch.equal(reshaped.cpu(), whole)
    for count in (3, 32):
        part = Layout(fmt, (rows // count, cols), x.dtype)
        peers = tuple(Peer(i * x.nbytes // count, i * part.nbytes) for i in range(count))
        pieces = part.pack(x, dice(device), part.vary(peers=peers)).view(count, -1)
        assert torch.equal(pieces[:, : part.data_bytes].reshape(rows, -1).cpu(), payload)
    part = Layout(fmt, (rows, 128), x.dtype)
    columns = part.segment._replace(rows_per_run=1, run_stride=2 * cols, tensor_offset=2 * 4096)
    last = part.pack(x, dice(device), part.vary(segments=(columns,)))[: part.data_bytes]
    assert torch.equal(last.view(rows, -1).cpu(), payload[:, -part.data_bytes // rows :])

    for other in (KEY + 1, KEY + (1 << 32)):
        assert (layout.pack(x, dice(device, other)).cpu() != whole).float().mean() > 0.2


@pytest.mark.parametrize("residual_dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", QUANTIZED)
def test_a_residual_is_added_and_replaced_by_what_packing_lost(name, residual_dtype, device):
    x = normal(19, 200, dtype=torch.bfloat16).to(device)
    before = (normal(19, 200, seed=1) / 16).to(device, residual_dtype)
    layout, wide = Layout(name, x.shape, x.dtype), Layout(name, x.shape, torch.float32)

    def compute():
        flag = scalar(0, device, torch.int32)
        options = PackOptions(residual=before.clone(), gain=scalar(0.3, device), overflowed=flag)
        return layout.pack(x, options), options.residual, flag

    message, after, overflowed = on_every_backend(device, compute)
    corrected = x.float() + before.float() * 0.3
    assert torch.equal(message, wide.pack(corrected).cpu())
    assert_same_bits(after, (corrected.cpu() - wide.unpack(message)).to(residual_dtype))
    assert overflowed.item() == 0

    x[7, 199] = math.inf
    _, after, overflowed = on_every_backend(device, compute)
    assert overflowed.item() == 1 and after.isfinite().all() and after[7, 199] == 0
