"""What torch's scaled matmul is given."""

import pytest
import torch
from torch.nn.functional import scaled_mm

import fp8comm
from fp8comm.overlap import scaled

PAIRS = [("mxfp8", "mxfp8"), ("nvfp4", "nvfp4"), ("nvfp4", "nvfp4_tile"), ("mxfp4", "mxfp4")]
PAIRS += [("fp8", "fp8"), ("fp8_row", "fp8"), ("fp8_block", "fp8_block"), ("fp8_block", "fp8_tile")]


def product(a, b):
    """`a @ b.t()`, by torch's public function, and with swizzled scales by its older one too."""
    fmt, (a, b) = a.format, scaled.operands(a, b)
    if fmt.has_swizzled_scales:  # In torch 2.16 only this one checks scales on the meta device.
        y = torch._scaled_mm(a.codes, b.codes, a.scales[0], b.scales[0], out_dtype=torch.bfloat16)
    if fmt.name == "mxfp4":  # The public one's check takes K for a number of bytes.
        return y
    return scaled_mm(
        a.codes, b.codes, a.scales, a.recipes, b.scales, b.recipes, a.swizzles, b.swizzles
    )


@pytest.mark.parametrize(("first", "second"), PAIRS)
def test_the_operands_of_all_three_matmuls_pass_torchs_checks(first, second):
    if first == "mxfp4" and torch.__version__ < "2.12":
        pytest.skip("in torch 2.11 both checks take K for a number of bytes")

    def both(fmt, *shape):
        return fp8comm.quantize(torch.empty(shape, device="meta"), fmt, columnwise=True)

    x, weight, grad = both(first, 384, 640), both(second, 256, 640), both(first, 384, 256)
    assert product(x, weight).shape == (384, 256)
    assert product(grad, weight.columnwise).shape == (384, 640)
    assert product(grad.columnwise, x.columnwise).shape == (256, 640)


@pytest.mark.parametrize("fmt", ["mxfp8", "nvfp4"])
def test_those_checks_take_ragged_rows_and_refuse_unswizzled_scales(fmt, monkeypatch):
    a, b = (fp8comm.quantize(torch.empty(rows, 96, device="meta"), fmt) for rows in (130, 48))
    assert product(a, b).shape == (130, 48)
    monkeypatch.setattr(fp8comm.QuantizedTensorStorage, "swizzled_scales", lambda q: q.scale_inv)
    with pytest.raises((RuntimeError, ValueError), match="scal"):
        product(a, b)


def test_each_gpu_multiplies_the_formats_that_it_was_built_for(device):
    """A wrong layout would otherwise only fall back to decoding."""
    capability = torch.cuda.get_device_capability(device) if device.type == "cuda" else None
    expected = ["fp8"] * (capability is None or capability >= (8, 9))
    if capability and capability[0] == 9:
        expected += ["fp8_row", *["fp8_block"] * (torch.version.cuda >= "12.9")]
    if capability and capability[0] >= 10:
        expected += ["mxfp8", "nvfp4"]
    for fmt in map(fp8comm.get_format, expected):
        assert scaled._has_kernel(fmt, fmt, torch.bfloat16, device), fmt
    assert not scaled._has_kernel(*[fp8comm.get_format("int8_block")] * 2, torch.bfloat16, device)
