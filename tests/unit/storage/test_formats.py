import dataclasses
import pickle

import pytest
import torch

import fp8comm
from fp8comm import get_format, quantize
from fp8comm.formats import TABLE
from tests.unit.storage.helpers import assert_equal, every_format, values


@pytest.mark.parametrize(
    ("name", "kind", "data_cols", "scale_shape", "scale_dtype"),
    [
        ("fp8", "Float8TensorStorage", 301, (1, 1), torch.float32),
        ("fp8_row", "Float8TensorStorage", 301, (130, 1), torch.float32),
        ("fp8_block", "Float8BlockwiseQTensorStorage", 301, (130, 3), torch.float32),
        ("fp8_tile", "Float8BlockwiseQTensorStorage", 301, (2, 3), torch.float32),
        ("int8_block", "Int8TensorStorage", 301, (130, 3), torch.float32),
        ("mxfp8", "MXFP8TensorStorage", 301, (130, 10), torch.uint8),
        ("mxfp4", "MXFP4TensorStorage", 151, (130, 10), torch.uint8),
        ("nvfp4", "NVFP4TensorStorage", 151, (130, 19), torch.uint8),
        ("nvfp4_tile", "NVFP4TensorStorage", 151, (9, 19), torch.uint8),
        ("int8_cubic", "CubicTensorStorage", 301, (130, 5), torch.bfloat16),
        ("int2_hadamard", "HadamardTensorStorage", 80, (130, 5), torch.bfloat16),
        ("int4_hadamard", "HadamardTensorStorage", 160, (130, 5), torch.bfloat16),
        ("int6_hadamard", "HadamardTensorStorage", 240, (130, 5), torch.bfloat16),
        ("int8_hadamard", "HadamardTensorStorage", 320, (130, 5), torch.bfloat16),
    ],
)
def test_each_format_has_its_class_and_parts(name, kind, data_cols, scale_shape, scale_dtype):
    q = quantize(torch.ones(2, 65, 301), name)
    assert type(q) is getattr(fp8comm, kind)
    assert (q.data.shape, q.data.dtype) == ((2, 65, data_cols), torch.uint8)
    assert (q.scale_inv.shape, q.scale_inv.dtype) == (scale_shape, scale_dtype)
    amax_bytes = 4 if name.startswith("nvfp4") else 0
    scale_bytes = scale_shape[0] * scale_shape[1] * scale_dtype.itemsize
    assert q.nbytes == 130 * data_cols + scale_bytes + amax_bytes


@pytest.mark.parametrize(
    ("name", "options", "scale", "decoded"),
    [
        ("fp8", {}, 15 / 448, 15),
        ("fp8", {"pow2": True}, 2**-4, 15),
        ("fp8", {"element": "e5m2", "pow2": True}, 2**-11, 16),
        ("fp8_block", {}, 2**-4, 15),
        ("fp8_block", {"pow2": False}, 15 / 448, 15),
        ("int8_block", {"pow2": True}, 2**-3, 15),
        ("mxfp8", {}, 127 - 4, 15),
        ("mxfp8", {"scale_rounding": "floor"}, 127 - 5, 14),
        ("mxfp4", {}, 127 + 2, 16),
        ("mxfp4", {"scale_rounding": "floor"}, 127 + 1, 12),
    ],
)
def test_options_change_the_scale_as_defined(name, options, scale, decoded, device):
    q = quantize(torch.tensor([15.0], device=device), get_format(name, **options))
    assert q.scale_inv.item() == pytest.approx(scale)
    assert q.dequantize().item() == pytest.approx(decoded)


@every_format
def test_zero_policy_treats_nonfinite_values_as_zero(fmt, device):
    x = torch.tensor([1, torch.nan, -torch.inf, 3], device=device)
    zeroed = quantize(x, get_format(fmt, nonfinite="zero")).dequantize()
    assert_equal(zeroed, quantize(x.nan_to_num(0, 0, 0), fmt).dequantize())
    kept = quantize(x, get_format(fmt, nonfinite="propagate")).dequantize()
    assert not kept[1:3].isfinite().any()


@every_format
def test_a_format_is_a_frozen_value(fmt):
    assert {fmt: "found"}[get_format(fmt.name, **fmt.options)] == "found"
    assert pickle.loads(pickle.dumps(fmt)) == fmt
    assert eval(repr(fmt)) == fmt
    with pytest.raises(dataclasses.FrozenInstanceError):
        fmt.pow2 = True


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("MXFP8", {}, "unknown format 'MXFP8' .did you mean 'mxfp8'"),
        ("bf16", {}, "formats are fp8, fp8_row"),
        ("mxfp4", {"element": "e5m2"}, "'element' does not apply to mxfp4"),
        ("mxfp8", {"pow2": True}, "'pow2' does not apply to mxfp8"),
        ("fp8", {"scale_rounding": "up"}, "'scale_rounding' does not apply to fp8"),
        ("fp8", {"block_cols": 64}, "'block_cols' does not apply"),
        ("fp8", {"element": "int8"}, "'e4m3' or 'e5m2', but got 'int8'"),
        ("fp8", {"pow2": 1}, "False or True, but got 1"),
        ("exact", {"nonfinite": None}, "'propagate' or 'zero'"),
        (dataclasses.replace(get_format("mxfp8"), block_cols=64), {}, "is not a format"),
        (dataclasses.replace(get_format("mxfp8"), element="e3m4"), {}, "but got 'e3m4'"),
    ],
)
def test_unknown_formats_and_options_are_refused(name, options, message):
    with pytest.raises(ValueError, match=message):
        get_format(name, **options)


def test_a_dtype_is_not_a_format():
    with pytest.raises(TypeError, match="a name or a Format, but got dtype"):
        get_format(torch.float8_e4m3fn)


def test_a_format_pickled_by_the_first_release_loads():
    pickled = (
        b"ccopy_reg\n_reconstructor\np0\n(cfp8comm.formats\nFormat\np1\nc__builtin__\nobject"
        b"\np2\nNtp3\nRp4\n(dp5\nVname\np6\nVmxfp8\np7\nsVelement\np8\nVe5m2\np9\nsVblock_rows\np10"
        b"\nI1\nsVblock_cols\np11\nI32\nsVrule\np12\nVmx\np13\nsVpow2\np14\nI00\nsVscale_rounding"
        b"\np15\nVup\np16\nsVnonfinite\np17\nVpropagate\np18\nsb."
    )
    assert pickle.loads(pickled) == get_format("mxfp8", element="e5m2")


def test_each_format_has_a_code_of_its_own():
    assert sorted(listing.code for listing in TABLE.values()) == list(range(len(TABLE)))


@every_format
def test_a_format_has_the_capabilities_that_it_states(fmt):
    x = values(256, 256).bfloat16()
    q = quantize(x, fmt)
    assert (q.amax is not None) == fmt.stores_amax
    assert (q.scale_inv.numel() == 1) == fmt.has_single_scale
    assert 8 * q.data.numel() == x.numel() * (16 if fmt.is_exact else fmt.code_bits)
    if fmt.survives_requantization:
        assert_equal(quantize(q.dequantize(), fmt).dequantize(), q.dequantize())
