import copy
import pickle

import pytest
import torch

import fp8comm
from fp8comm import SeamError, quantize
from tests.unit.storage.helpers import (
    assert_equal,
    assert_same_storage,
    every_dtype,
    every_format,
    reloaded,
    saved,
    values,
)

SHARING = {
    "metadata": lambda q: type(q)(**q.get_metadata()),
    "view": lambda q: q.view(q.shape),
    "to": lambda q: q.to(q.device),
    "copy": copy.copy,
}
COPYING = {
    "clone": lambda q: q.clone(),
    "deepcopy": copy.deepcopy,
    "pickle": lambda q: pickle.loads(pickle.dumps(q)),
    "save": reloaded,
}


@every_format
@every_dtype
def test_every_kind_of_copy_keeps_dtype_and_bytes(fmt, dtype, device):
    q = quantize(values(5, 37, dtype=dtype, device=device), fmt)
    assert q._dtype is q.dtype is dtype
    for name, duplicate in (SHARING | COPYING).items():
        other = duplicate(q)
        assert_same_storage(other, q)
        assert other.dequantize().dtype == dtype
        assert (other.data.data_ptr() == q.data.data_ptr()) == (name in SHARING), name


@every_format
def test_to_changes_device_and_dtype_without_requantizing(fmt, device):
    q = quantize(values(5, 37, dtype=torch.float16), fmt)
    for moved in (
        q.to(device).to(torch.float32),
        q.to(device, torch.float32),
        q.to(dtype=torch.float32, device=device),
    ):
        assert_equal(moved.dequantize(), q.dequantize(torch.float32).to(device))
    assert q._dtype == q.to("meta")._dtype == torch.float16


def test_saving_a_view_leaves_its_buffer_out():
    buffer = torch.zeros(2**20, dtype=torch.uint8)
    q = fp8comm.MXFP8TensorStorage(
        format="mxfp8",
        shape=(32,),
        fake_dtype=torch.float16,
        data=buffer[:32],
        scale_inv=buffer[32:33].view(1, 1),
    )
    assert len(saved(q)) < 4096


def test_repr_is_one_line_and_needs_no_data():
    x = torch.empty(4, 64, dtype=torch.bfloat16, device="meta")
    assert repr(quantize(x, fp8comm.get_format("mxfp8", element="e5m2"))) == (
        "MXFP8TensorStorage(mxfp8(element=e5m2), shape=(4, 64), dtype=torch.bfloat16, "
        "device='meta')"
    )


@pytest.mark.parametrize(
    ("fmt", "old", "new"),
    [
        ("fp8", (6, 35), (7, 30)),
        ("exact", (6, 35), (-1,)),
        ("fp8_row", (6, 35), (2, 3, 35)),
        ("fp8_tile", (2, 100, 130), (200, 130)),
        ("mxfp8", (4, 64), (8, 32)),
        ("mxfp4", (4, 64), (256,)),
        ("nvfp4", (4, 64), (2, 8, 16)),
        ("nvfp4", (), (1, 1)),
        ("nvfp4_tile", (0, 64), (5, 0)),
    ],
)
def test_a_view_that_keeps_the_blocks_equals_quantizing_that_shape(fmt, old, new, device):
    x = values(*old, device=device)
    assert_same_storage(quantize(x, fmt).view(new), quantize(x.view(new), fmt))


@pytest.mark.parametrize(
    ("fmt", "old", "new"),
    [
        ("fp8_row", (4, 64), (8, 32)),
        ("fp8_tile", (256, 256), (128, 512)),
        ("mxfp8", (4, 64), (16, 16)),
        ("mxfp8", (4, 48), (192,)),
        ("nvfp4_tile", (3, 3), (9,)),
    ],
)
def test_a_view_that_moves_blocks_is_refused(fmt, old, new):
    with pytest.raises(SeamError, match=r"would move .* keep the last dimension"):
        quantize(values(*old), fmt).view(new)


def test_view_takes_only_a_shape_of_equal_size():
    q = quantize(values(4, 64), "fp8")
    with pytest.raises(ValueError, match=r"cannot view shape \(4, 64\)"):
        q.view(5, 64)
    with pytest.raises(TypeError, match=r"use to\(torch.float16\)"):
        q.view(torch.float16)


def zero_bytes(*shape):
    return torch.zeros(shape, dtype=torch.uint8)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"fake_dtype": None}, TypeError, "fake_dtype must be float32, float16 or bfloat16"),
        ({"fake_dtype": torch.float64}, TypeError, "but is torch.float64"),
        ({"format": "mxfp4"}, ValueError, "held by MXFP4TensorStorage"),
        ({"shape": (4, 64)}, ValueError, r"needs data .* \(4, 32\), but got .* \(4, 16\)"),
        ({"shape": (-4, 32)}, ValueError, "negative size"),
        ({"shape": (4.0, 32)}, TypeError, "float"),
        ({"data": b"bytes"}, TypeError, "data must be a torch.Tensor, but is bytes"),
        ({"data": torch.zeros(4, 16)}, ValueError, "data of torch.uint8"),
        ({"data": zero_bytes(16, 4).t()}, ValueError, "data must be contiguous"),
        ({"scale_inv": None}, TypeError, "scale_inv must be a torch.Tensor"),
        ({"scale_inv": zero_bytes(4, 1)}, ValueError, r"scale_inv .* \(4, 2\)"),
        ({"scale_inv": zero_bytes(4, 2).to("meta")}, ValueError, "scale_inv is on meta"),
        ({"amax": None}, TypeError, "amax must be a torch.Tensor"),
        ({"amax": torch.ones(2)}, ValueError, r"amax .* \(1,\)"),
        (
            {"amax": fp8comm.QuantizedTensor(quantize(torch.ones(1), "fp8"))},
            TypeError,
            "only wraps its data",
        ),
    ],
)
def test_constructors_check_their_parts(change, error, message):
    parts = quantize(values(4, 32), "nvfp4").get_metadata()
    with pytest.raises(error, match=message):
        fp8comm.NVFP4TensorStorage(**parts | change)


@every_format
def test_no_constructor_guesses_a_dtype(fmt):
    q = quantize(values(4, 32), fmt)
    parts = q.get_metadata()
    del parts["fake_dtype"]
    with pytest.raises(TypeError, match="fake_dtype"):
        type(q)(**parts)


def test_only_nvfp4_takes_an_amax():
    parts = quantize(values(4, 32), "fp8").get_metadata()
    with pytest.raises(ValueError, match="only NVFP4 has an amax"):
        fp8comm.Float8TensorStorage(**parts | {"amax": torch.ones(1)})


def test_parts_that_shrank_after_construction_are_not_read():
    q = quantize(values(4, 32), "mxfp8")
    q.data.untyped_storage().resize_(16)
    with pytest.raises(ValueError, match="needs 128 bytes, but has 16"):
        q.dequantize()
