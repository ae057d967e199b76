import copy
import pickle

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from fp8comm import QuantizedTensor, SeamError, quantize
from tests.unit.storage.helpers import (
    assert_equal,
    assert_same_storage,
    every_dtype,
    every_format,
    reloaded,
    saved,
    values,
)


def quantized(fmt="mxfp8", shape=(8, 64), **options):
    return QuantizedTensor(quantize(values(*shape, **options), fmt))


def address(tensor):
    return tensor.quantized_storage.data.data_ptr()


@pytest.fixture(params=[torch.enable_grad, torch.inference_mode], ids=["grad", "inference"])
def mode(request):
    with request.param():
        yield


@every_dtype
def test_dtype_is_the_storages(dtype, device):
    q = quantize(values(8, 64, dtype=dtype, device=device), "mxfp4")
    t = QuantizedTensor(q, fake_dtype=dtype)
    assert (t.dtype, t._dtype, t.shape, t.device) == (dtype, dtype, q.shape, device)
    assert_equal(t.dequantize(), q.dequantize())
    assert_equal(t.dequantize(torch.float32), q.dequantize(torch.float32))


def test_bad_construction_is_refused():
    with pytest.raises(ValueError, match=r"fake_dtype is torch.float16, but .* torch.bfloat16"):
        QuantizedTensor(quantize(values(4), "fp8"), fake_dtype=torch.float16)
    with pytest.raises(TypeError, match=r"what quantize.. returns, but got Tensor"):
        QuantizedTensor(values(4))
    with pytest.raises(TypeError, match="make_like takes a QuantizedTensor"):
        QuantizedTensor.make_like(values(4))


def test_make_like_shares_the_bytes():
    t = quantized()
    like = QuantizedTensor.make_like(t, shape=(16, 32), dtype=torch.float32, requires_grad=True)
    assert like.requires_grad and like.is_leaf and address(like) == address(t)
    assert_equal(like.dequantize(), t.dequantize(torch.float32).view(16, 32))


@every_format
def test_copies_stay_quantized(fmt, device, mode):
    t = quantized(fmt, device=device)
    sharing = [t.detach(), t.data, t.to(device), t.contiguous(), t.view(2, 4, 64).view(8, 64)]
    separate = [t.clone(), t.to(copy=True), copy.deepcopy(t), pickle.loads(pickle.dumps(t))]
    for other in (*sharing, *separate, reloaded(t), t.cpu().to(device)):
        assert type(other) is QuantizedTensor
        assert_same_storage(other.quantized_storage, t.quantized_storage)
    assert all(address(other) == address(t) for other in sharing)
    assert all(address(other) != address(t) for other in separate)


@every_format
def test_to_a_dtype_changes_only_what_is_decoded(fmt, device, mode):
    t = quantized(fmt, device=device)
    assert_same_storage(t.float().quantized_storage, t.quantized_storage.to(torch.float32))
    assert address(t.float()) != address(t)
    assert_equal(t.double(), t.dequantize().double())


def test_view_refuses_to_move_blocks_and_reshape_dequantizes(mode):
    t = quantized()
    with pytest.raises(SeamError, match="would move"):
        t.view(32, 16)
    with pytest.raises(TypeError, match="reinterpret"):
        t.view(torch.int16)
    assert_equal(t.reshape(32, 16) * 1, t.dequantize().view(32, 16))


READS = {
    "add": lambda t: t + t,
    "matmul": lambda t: t @ t.T,
    "cat": lambda t: torch.cat([t, t[:2]]),
    "sum": lambda t: t.sum(0),
    "element": lambda t: torch.tensor(t[3, 5].item()),
    "transposed": lambda t: t.t().contiguous(),
    "chunk": lambda t: t.chunk(3)[2] * 1,
    "expand": lambda t: t[1].expand(3, 64) * 1,
    "index": lambda t: t[[5, 1]],
    "embedding": lambda t: F.embedding(torch.tensor([7, 0], device=t.device), t),
    "zeros_like": lambda t: torch.zeros_like(t, device=t.device).add_(1),
    "copied into": lambda t: torch.empty(2, 64, 8, device=t.device).mT.copy_(t),
    "tolist": lambda t: torch.tensor(t.tolist()),
    "numpy": lambda t: torch.tensor(np.asarray(t.cpu())),
    "saved slice": lambda t: reloaded(t[2:4]),
    "deep-copied slice": lambda t: copy.deepcopy(t[:, 3]),
}


@pytest.mark.parametrize("read", READS.values(), ids=READS)
def test_other_operations_see_the_dequantized_values(read, device, mode):
    t = quantized("nvfp4", dtype=torch.float32, device=device)
    assert_equal(read(t), read(t.dequantize()))


WRITES = {
    "add_": lambda t: t.add_(1),
    "data": lambda t: t.data.mul_(2),
    "out": lambda t: torch.add(t, t, out=t),
    "foreach": lambda t: torch._foreach_mul_([t], 2),
    "init": nn.init.normal_,
    "row": lambda t: t.__setitem__(0, t[1]),
    "mask": lambda t: t.__setitem__(t > 0, 0),
    "transposed": lambda t: t.t().zero_(),
    "reshaped": lambda t: t.reshape(32, 16).zero_(),
    "chunk": lambda t: t.chunk(2)[0].fill_(1),
}


@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
def test_a_write_that_would_be_lost_raises(write, mode):
    t = quantized()
    with pytest.raises(RuntimeError, match="temporary dequantized copy"):
        write(t)
    assert_equal(t.dequantize(), quantized().dequantize())


def test_other_routes_to_the_memory_are_closed():
    t = quantized(dtype=torch.float32)
    with pytest.raises(ValueError, match="read-only"):
        t.numpy()[0] = 0
    with pytest.raises(BufferError, match="dequantize"):
        torch.from_dlpack(t)
    with pytest.raises(TypeError, match="use copy_"):
        t.data = values(8, 64)


@every_format
def test_copy_quantizes_into_the_tensor_and_its_views_follow(fmt, device, mode):
    t, x = quantized(fmt, device=device), values(8, 64, seed=1)
    rows = t[2:4]
    t.copy_(x)
    assert_same_storage(t.quantized_storage, quantize(x.to(device), fmt))
    assert_equal(rows.dequantize(), t.dequantize()[2:4])


def test_copy_from_the_same_format_takes_the_bytes(device):
    # Requantizing would choose another scale.
    source = QuantizedTensor(quantize(values(8, 64, seed=1, device=device), "fp8", scale=3.0))
    t = quantized("fp8", device=device).copy_(source)
    assert_same_storage(t.quantized_storage, source.quantized_storage)
    other = quantized("mxfp4", device=device).copy_(source)
    assert_same_storage(other.quantized_storage, quantize(source.dequantize(), "mxfp4"))


def test_a_slice_decodes_only_its_rows():
    t = quantized(shape=(256, 64))
    with torch.profiler.profile(profile_memory=True) as profile:
        t[100:102].sum()
    assert 0 < max(event.cpu_memory_usage for event in profile.events()) <= 2 * 64 * 2


def test_a_frozen_parameter_stays_one_when_saved_or_copied():
    parameter = nn.Parameter(quantized("mxfp4", shape=(256, 256)), requires_grad=False)
    assert len(saved(parameter)) < 256 * 256 * 0.6
    for other in (parameter, reloaded(parameter), copy.deepcopy(parameter)):
        assert isinstance(other, nn.Parameter) and isinstance(other, QuantizedTensor)
        assert not other.requires_grad
    assert reloaded(parameter, map_location="meta").quantized_storage.data.is_meta


def test_gradients_are_those_of_the_dequantized_values(device):
    t = quantized(device=device).requires_grad_()
    plain = t.dequantize().detach().requires_grad_()
    for weight in (t, plain):
        F.linear(values(3, 64, device=device), weight).square().sum().backward()
    assert_equal(t.grad, plain.grad)


def test_share_memory_moves_the_parts():
    t = quantized("nvfp4").share_memory_()
    q = t.quantized_storage
    assert t.is_shared() and q.data.is_shared() and q.scale_inv.is_shared() and q.amax.is_shared()


def test_repr_needs_no_data():
    assert f"{quantized('fp8_tile').to('meta')}" == (
        "QuantizedTensor(fp8_tile, block=128x128, dtype=torch.bfloat16, shape=(8, 64), "
        "device='meta')"
    )


def test_a_view_past_the_end_is_refused_when_read():
    weight = QuantizedTensor(quantize(values(4, 32), "mxfp8"))
    with pytest.raises(ValueError, match="reaches element 131 of a tensor of 128"):
        weight.as_strided((4,), (1,), 128) + 0
