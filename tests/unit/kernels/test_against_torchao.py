"""Against torchao's quantizers, on ordinary values: at the ends of the range it has other rules."""

import pytest
import torch
from torchao.prototype.mx_formats.config import ScaleCalculationMode
from torchao.prototype.mx_formats.mx_tensor import MXTensor
from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor, per_tensor_amax_to_scale

import fp8comm
from fp8comm.formats import get_format
from tests.unit.kernels.backends import assert_same_bits, round_trip
from tests.unit.kernels.messages import normal

MX_ELEMENTS = {
    get_format("mxfp8"): torch.float8_e4m3fn,
    get_format("mxfp8", element="e5m2"): torch.float8_e5m2,
    get_format("mxfp4"): torch.float4_e2m1fn_x2,
}
MODES = {"up": ScaleCalculationMode.RCEIL, "floor": ScaleCalculationMode.FLOOR}
TORCHAO_DTYPES = [torch.bfloat16, torch.float32]


@pytest.mark.parametrize("dtype", TORCHAO_DTYPES, ids=str)
@pytest.mark.parametrize("rounding", MODES)
@pytest.mark.parametrize("fmt", MX_ELEMENTS, ids=str)
def test_mx_has_the_bytes_and_values_of_to_mx(fmt, rounding, dtype, device):
    x = (normal(120, 256) * 2.0 ** torch.arange(-60, 60)[:, None]).to(dtype)
    theirs = MXTensor.to_mx(x, MX_ELEMENTS[fmt], 32, MODES[rounding])
    ours = round_trip(x, get_format(fmt, scale_rounding=rounding), device)
    assert_same_bits(ours.scales, theirs.scale.view(torch.uint8).view(ours.scales.shape))
    assert_same_bits(ours.data, theirs.qdata.view(torch.uint8))
    assert_same_bits(ours.values, theirs.dequantize(dtype))


@pytest.mark.parametrize("seed", range(3))
def test_nvfp4_has_the_bytes_of_to_nvfp4(seed, device):
    # torchao orders its float32 operations differently, which decides ties; float32 has few.
    x = normal(64, 256, seed=seed) * normal(64, 1, seed=9).exp()
    theirs = NVFP4Tensor.to_nvfp4(x, 16, per_tensor_amax_to_scale(x.abs().max()))
    ours = round_trip(x, "nvfp4", device)
    assert_same_bits(ours.scales, theirs.scale.view(torch.uint8).view(ours.scales.shape))
    assert_same_bits(ours.data, theirs.qdata.view(torch.uint8))
    torch.testing.assert_close(ours.values, theirs.dequantize(torch.float32), rtol=3e-7, atol=0)


@pytest.mark.parametrize("fmt", ["mxfp8", "mxfp4", "nvfp4"])
@pytest.mark.parametrize("shape", [(256, 256), (1, 1), (130, 70), (3, 45, 1000)], ids=str)
def test_swizzled_scales_equal_to_blocked(fmt, shape, device):
    from torchao.prototype.mx_formats.utils import to_blocked

    x = torch.randn(shape, generator=torch.Generator().manual_seed(0)).mul(3).exp()
    q = fp8comm.quantize(x.to(device), fmt, columnwise=True)
    for each in (q, q.columnwise):
        assert torch.equal(each.swizzled_scales(), to_blocked(each.scale_inv))
