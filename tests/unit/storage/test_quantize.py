import pytest
import torch

import fp8comm
from fp8comm import quantize
from tests.unit.storage.helpers import (
    assert_equal,
    assert_same_storage,
    every_dtype,
    every_format,
    values,
)


@every_format
@every_dtype
def test_values_come_back_close_and_in_their_own_dtype(fmt, dtype, device):
    x = values(3, 5, 67, dtype=dtype, device=device)
    y = quantize(x, fmt).dequantize()
    assert (y.dtype, y.shape, y.device) == (dtype, x.shape, device)
    bounds = {"exact": 0, "int8": 0.02, "cubic": 0.01, "e4m3": 0.04, "e5m2": 0.08, "e2m1": 0.2}
    bound = (bounds | {"int6": 0.03, "int4": 0.11, "int2": 0.4})[fmt.element]
    assert (y.double() - x).norm() <= bound * x.double().norm()


@every_format
@pytest.mark.parametrize("shape", [(), (1,), (0,), (0, 5), (5, 0), (2, 0, 3), (1,) * 64], ids=len)
def test_degenerate_shapes_round_trip(fmt, shape, device):
    x = torch.full(shape, -4.0, dtype=torch.float16, device=device)
    rounded_scale = 2**-8 * fmt.is_rotated
    torch.testing.assert_close(quantize(x, fmt).dequantize(), x, rtol=rounded_scale, atol=0)


@every_format
def test_strides_do_not_change_the_bytes(fmt, device):
    x = values(40, 70, device=device)
    negated = torch.complex(x.float(), x.float()).conj().imag
    for view in (x.t(), x[1::2, 3:], x[:1].expand(4, 70), x.view(-1)[1:], x[:1, 5], negated):
        copy = torch.empty(view.shape, dtype=view.dtype, device=device).copy_(view)
        assert_same_storage(quantize(view, fmt), quantize(copy, fmt))


@every_format
def test_out_is_overwritten_in_place(fmt, device):
    x = values(9, 40, device=device)
    out = quantize(x * 100, fmt)
    address = out.data.data_ptr()
    assert quantize(x, fmt, out=out) is out
    assert out.data.data_ptr() == address
    assert_same_storage(out, quantize(x, fmt))


@every_format
@every_dtype
def test_dequantize_takes_its_dtype_from_dtype_or_out(fmt, dtype, device):
    q = quantize(values(9, 40, device=device), fmt)
    expected = q.dequantize(torch.float32).to(dtype)
    assert_equal(q.dequantize(dtype), expected)
    for out in (torch.empty_like(expected), expected.new_empty(40, 9).t()):
        assert q.dequantize(out=out) is out
        assert_equal(out, expected)


@every_format
def test_a_narrower_dtype_keeps_finite_values_finite(fmt, device):
    q = quantize(torch.tensor([1e30, -1e30], device=device), fmt)
    assert q.dequantize(torch.float16).tolist() == [65504, -65504]


@every_format
def test_meta_tensors_give_shapes_and_sizes(fmt):
    q = quantize(torch.empty(9, 41, dtype=torch.float16, device="meta"), fmt)
    assert q.nbytes == quantize(values(9, 41), fmt).nbytes
    y = q.dequantize()
    assert (y.is_meta, y.shape, y.dtype) == (True, (9, 41), torch.float16)


@pytest.mark.parametrize("backend", ["reference", "native"])
def test_a_parameter_is_quantized_outside_autograd(backend):
    with fp8comm.use_backend(backend):
        q = quantize(torch.nn.Parameter(values(4, 32)), "fp8")
        assert not q.scale_inv.requires_grad and not q.dequantize().requires_grad


def test_autograd_notices_a_write_to_a_saved_tensor():
    out = values(4, 32)
    loss = (torch.ones_like(out, requires_grad=True) * out).sum()
    quantize(out, "mxfp8").dequantize(out=out)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def freed():
    x = torch.ones(4)
    x.untyped_storage().resize_(0)
    return x


@pytest.mark.parametrize(
    ("x", "error", "message"),
    [
        (torch.ones(4, dtype=torch.int32), TypeError, "bfloat16, but is torch.int32"),
        (torch.ones(4, dtype=torch.float64), TypeError, "bfloat16, but is torch.float64"),
        (torch.ones(4).to(torch.float8_e4m3fn), TypeError, "but is torch.float8_e4m3fn"),
        ([1.0], TypeError, "must be a torch.Tensor, but is list"),
        (torch.ones(4).to_sparse(), TypeError, "call .to_dense"),
        (fp8comm.QuantizedTensor(quantize(torch.ones(4), "fp8")), TypeError, "dequantize it"),
        (torch.ones((1,) * 65), ValueError, "may have 64 dimensions, but this has 65"),
        (torch.ones(0, 2**61), ValueError, r"limit of 2\^60 elements"),
    ],
    ids=range(8),
)
def test_bad_input_is_refused_by_name(x, error, message):
    with pytest.raises(error, match=message):
        quantize(x, "mxfp8")


def test_a_tensor_whose_memory_was_freed_is_refused():
    with pytest.raises(ValueError, match="its storage was freed"):
        quantize(freed(), "mxfp8")


@pytest.mark.parametrize(
    ("x", "fmt", "message"),
    [
        (values(4, 32), "mxfp4", "format mxfp4, but has mxfp8"),
        (values(2, 64), "mxfp8", r"shape \(2, 64\), but has \(4, 32\)"),
        (values(4, 32).half(), "mxfp8", "dtype torch.float16, but has torch.bfloat16"),
        (values(4, 32).to("meta"), "mxfp8", "device meta, but has cpu"),
    ],
)
def test_a_wrong_out_is_refused_before_anything_changes(x, fmt, message):
    out = quantize(values(4, 32, seed=1), "mxfp8")
    before, rounding = out.clone(), fp8comm.StochasticRounding()
    with pytest.raises(ValueError, match=message):
        quantize(x, fmt, out=out, rounding=rounding)
    assert_same_storage(out, before)
    assert rounding.state_dict()["calls"] == 0


def test_out_of_quantize_must_be_a_storage():
    with pytest.raises(TypeError, match=r"a storage from quantize.*but is Tensor"):
        quantize(values(4), "fp8", out=torch.empty(4, dtype=torch.uint8))


def inference_zeros():
    with torch.inference_mode():
        return torch.zeros(4, 32)


@pytest.mark.parametrize(
    ("out", "dtype", "error", "message"),
    [
        (torch.zeros(128), None, ValueError, r"shape \(4, 32\), but has \(128,\)"),
        (torch.zeros(4, 32).double(), None, TypeError, "but is torch.float64"),
        (torch.zeros(4, 32), torch.half, ValueError, "dtype is torch.float16, but out is"),
        (torch.zeros(4, 32), torch.int8, TypeError, "but is torch.int8"),
        (torch.zeros(32).expand(4, 32), None, ValueError, "share memory"),
        (torch.zeros(4, 32, requires_grad=True), None, ValueError, "requires grad"),
        (inference_zeros(), None, ValueError, "inference_mode"),
    ],
)
def test_dequantize_refuses_a_wrong_out_and_leaves_it_alone(out, dtype, error, message):
    with pytest.raises(error, match=message):
        quantize(values(4, 32), "mxfp8").dequantize(dtype, out=out)
    assert not out.any()


def test_dequantize_does_not_cross_devices():
    with pytest.raises(ValueError, match="must be on cpu, but is on meta"):
        quantize(values(4), "fp8").dequantize(out=torch.empty(4, device="meta"))


def test_input_and_output_may_not_overlap():
    q = quantize(values(64), "exact")
    alias = q.data.view(torch.bfloat16)
    with pytest.raises(ValueError, match="shares memory"):
        q.dequantize(out=alias)
    with pytest.raises(ValueError, match="shares memory"):
        quantize(alias, "exact", out=q)
