import sys

import pytest
import torch
from torchao.prototype.mx_formats.config import ScaleCalculationMode
from torchao.prototype.mx_formats.mx_tensor import MXTensor
from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor, per_tensor_amax_to_scale

from fp8comm import QuantizedTensor, from_torchao, get_format, quantize, to_torchao
from fp8comm.storage import as_storage
from tests.unit.storage.helpers import assert_equal, assert_same_storage, values

MX = {
    torch.float8_e4m3fn: get_format("mxfp8"),
    torch.float8_e5m2: get_format("mxfp8", element="e5m2"),
    torch.float4_e2m1fn_x2: get_format("mxfp4"),
}
every_shape = pytest.mark.parametrize("shape", [(130, 96), (2, 100, 64)], ids=str)
both_layouts = pytest.mark.parametrize("swizzled", [False, True], ids=["plain", "swizzled"])


def assert_close_in_float32(actual, expected):
    """torchao applies NVFP4's two scales in another order."""
    torch.testing.assert_close(actual, expected, rtol=4e-7, atol=0)


@pytest.mark.parametrize("element", MX, ids=str)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@every_shape
@both_layouts
def test_an_mx_tensor_becomes_the_storage_that_quantize_gives(element, dtype, shape, swizzled):
    x = values(*shape, dtype=dtype)
    theirs = MXTensor.to_mx(x, element, 32, ScaleCalculationMode.RCEIL, is_swizzled_scales=swizzled)
    q = from_torchao(theirs)
    assert_same_storage(q, quantize(x, MX[element]))
    assert_same_storage(as_storage(theirs), q)
    assert q.data.data_ptr() == theirs.qdata.data_ptr()
    assert (q.scale_inv.data_ptr() == theirs.scale.data_ptr()) != swizzled


@pytest.mark.parametrize("two_level", [False, True])
@every_shape
@both_layouts
def test_an_nvfp4_tensor_keeps_its_values(two_level, shape, swizzled):
    x = values(*shape, dtype=torch.float32)
    scale = per_tensor_amax_to_scale(x.abs().max()) if two_level else None
    theirs = NVFP4Tensor.to_nvfp4(x, per_tensor_scale=scale, is_swizzled_scales=swizzled)
    q = from_torchao(theirs)
    assert q.data.data_ptr() == theirs.qdata.data_ptr()
    plain = NVFP4Tensor.to_nvfp4(x, per_tensor_scale=scale)
    assert_close_in_float32(q.dequantize(), plain.dequantize(torch.float32))


@pytest.mark.parametrize("fmt", [*MX.values(), "nvfp4", "nvfp4_tile"], ids=str)
@every_shape
def test_torchao_decodes_our_storages_and_hands_them_back(fmt, shape, device):
    q = quantize(values(*shape, device=device), fmt)
    theirs = to_torchao(QuantizedTensor(q))
    assert (theirs.shape, theirs.orig_dtype) == (shape, torch.bfloat16)
    assert theirs.qdata.data_ptr() == q.data.data_ptr()
    assert_close_in_float32(theirs.dequantize(torch.float32), q.dequantize(torch.float32))
    assert from_torchao(theirs)._dtype == torch.bfloat16
    assert_equal(from_torchao(theirs).dequantize(torch.float32), q.dequantize(torch.float32))


def test_nvfp4_tensor_scales_survive_the_round_trip():
    for exponent in torch.linspace(-100, 100, 300):
        q = quantize(values(1, 16, dtype=torch.float32) * 2**exponent, "nvfp4")
        assert_equal(from_torchao(to_torchao(q)).dequantize(), q.dequantize())


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda x: x, TypeError, "an MXTensor or an NVFP4Tensor, but got Tensor"),
        (lambda x: MXTensor.to_mx(x, torch.float8_e4m3fn, 16), ValueError, "blocks of 32, but"),
        (lambda x: MXTensor.to_mx(x, "fp6_e2m3"), ValueError, "has fp6_e2m3"),
        (lambda x: MXTensor.to_mx(x, torch.float8_e4m3fn).t(), ValueError, "is transposed"),
        (lambda x: NVFP4Tensor.to_nvfp4(x).t(), ValueError, "is transposed"),
        (
            lambda x: NVFP4Tensor.to_nvfp4(x.view(2, 32, 64), per_tensor_scale=torch.ones(2, 1, 1)),
            ValueError,
            "one for each expert",
        ),
    ],
)
def test_what_has_no_storage_is_refused(make, error, message):
    theirs = make(values(64, 64))
    with pytest.raises(error, match=message):
        from_torchao(theirs)


def test_what_torchao_cannot_hold_is_refused():
    with pytest.raises(ValueError, match="only the MX and NVFP4 formats"):
        to_torchao(quantize(values(4, 64), "fp8"))
    with pytest.raises(ValueError, match=r"multiple of 32, but the shape is \(4, 48\)"):
        to_torchao(quantize(values(4, 48), "mxfp8"))
    with pytest.raises(TypeError, match="call quantize"):
        to_torchao(values(4, 64))


def test_a_missing_torchao_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, MXTensor.__module__, None)
    with pytest.raises(ImportError, match="pip install torchao"):
        to_torchao(quantize(values(4, 64), "mxfp8"))
