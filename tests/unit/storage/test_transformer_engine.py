"""The conversions, against Transformer Engine's own classes."""

import pytest
import torch

from fp8comm import from_transformer_engine, get_format, quantize, to_transformer_engine
from fp8comm.storage import as_storage, joined
from fp8comm.storage.transformer_engine import VERSION
from tests.distributed.oracle import assert_same, assert_same_storage
from tests.unit.storage import engine
from tests.unit.storage.helpers import values

FORMATS = [
    *map(get_format, ["fp8", "fp8_block", "fp8_tile", "mxfp8", "nvfp4", "nvfp4_tile"]),
    get_format("fp8", element="e5m2", pow2=True),
    get_format("fp8_block", element="e5m2", pow2=False),
    get_format("mxfp8", element="e5m2"),
]
COPIES = ["rows", "columns", "both"]


@pytest.fixture(scope="module", params=[VERSION] if engine.IS_REAL else [VERSION, "2.15.0"])
def te(request, tmp_path_factory):
    with engine.loaded(tmp_path_factory.mktemp("engine"), request.param) as module:
        yield module


@pytest.fixture
def x(device):
    return values(3, 96, 160, dtype=torch.bfloat16).to(device)


def with_copies(x, fmt, copies):
    q = quantize(x, fmt, columnwise=copies != "rows")
    return joined(None, q.columnwise, q.shape) if copies == "columns" else q


def assert_same_copies(found, expected):
    assert (found.shape, found._dtype) == (expected.shape, expected._dtype)
    for a, b in ((found._rowwise(), expected._rowwise()), (found.columnwise, expected.columnwise)):
        assert (a is None) == (b is None)
        if a:
            assert_same_storage(a, b)


@pytest.mark.parametrize("copies", COPIES)
@pytest.mark.parametrize("fmt", FORMATS, ids=str)
def test_a_round_trip_changes_nothing(te, fmt, copies, x):
    q = with_copies(x, fmt, copies)
    theirs = to_transformer_engine(q)
    assert isinstance(theirs, torch.Tensor) and theirs.dtype == x.dtype
    assert_same_copies(from_transformer_engine(theirs), q)
    assert_same_copies(as_storage(theirs), q)
    if copies != "columns":
        assert from_transformer_engine(theirs).data.data_ptr() == q.data.data_ptr()


@pytest.mark.filterwarnings("ignore:Attempting to get shape")
@pytest.mark.parametrize("copies", COPIES)
@pytest.mark.parametrize("fmt", FORMATS, ids=str)
def test_its_plain_storage_classes_convert_too(te, fmt, copies, x):
    q = with_copies(x.flatten(0, 1), fmt, copies)
    theirs = to_transformer_engine(q)
    plain = type(theirs).__mro__[1](**theirs.get_metadata())
    assert not isinstance(plain, torch.Tensor) and plain.size() == q.shape
    assert_same_copies(from_transformer_engine(plain), q)


@pytest.mark.parametrize("fmt", FORMATS, ids=str)
def test_every_part_has_the_shape_that_its_quantizer_allocates(te, fmt, x, monkeypatch):
    float8 = te.Float8Tensor.__module__
    monkeypatch.setattr(f"{float8}.is_non_tn_fp8_gemm_supported", lambda: False, raising=False)
    theirs = to_transformer_engine(quantize(x, fmt, columnwise=True))
    if hasattr(theirs._quantizer, "inner_tensor_specs"):
        specs = theirs._quantizer.inner_tensor_specs(x.shape)
    else:  # Version 2.15 still allocates in Python.
        parts = vars(theirs._quantizer.make_empty(x.shape, device=x.device)).items()
        specs = {name: (part.shape, part.dtype) for name, part in parts if torch.is_tensor(part)}
    assert len(specs) >= 3
    for name, (shape, dtype) in specs.items():
        part = getattr(theirs, name)
        assert (part.shape, part.dtype, part.is_contiguous()) == (shape, dtype, True), name


@pytest.mark.parametrize("copies", COPIES)
@pytest.mark.parametrize("fmt", FORMATS, ids=str)
def test_it_decodes_our_values(te, fmt, copies, x):
    q, has_decoder = with_copies(x, fmt, copies), engine.IS_REAL and x.is_cuda
    if fmt.has_swizzled_scales and (not has_decoder or (fmt.stores_amax and copies == "columns")):
        found = decoded_by_layout(to_transformer_engine(q), fmt, copies == "columns")
    elif fmt.has_single_scale and copies == "columns" and not hasattr(te, "DType"):
        pytest.skip("version 2.15 cannot decode a transpose")
    else:
        found = to_transformer_engine(q).dequantize(dtype=torch.float32)
    torch.testing.assert_close(found.view(x.shape), q.dequantize(torch.float32), rtol=1e-6, atol=0)


def decoded_by_layout(theirs, fmt, by_column):
    """As its documentation describes MXFP8 and NVFP4, whose decoders are compiled."""
    side = "columnwise" if by_column else "rowwise"
    data, scales = (
        getattr(theirs, f"_{side}_data").flatten(0, -2),
        getattr(theirs, f"_{side}_scale_inv"),
    )
    if not fmt.stores_amax:
        element = torch.float8_e4m3fn if fmt.element == "e4m3" else torch.float8_e5m2
        factors = scales.view(torch.float8_e8m0fnu).float().repeat_interleave(32, 1 - by_column)
        return data.view(element).float() * factors[: data.shape[0], : data.shape[1]]
    sizes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], device=data.device)
    codes = torch.cat([sizes, -sizes])[torch.stack([data & 15, data >> 4], -1).flatten(1).long()]
    factors = scales.view(torch.float8_e4m3fn).float().repeat_interleave(16, 1)
    whole = (
        codes
        * factors[: codes.shape[0], : codes.shape[1]]
        * getattr(theirs, f"_amax_{side}")
        / 2688
    )
    return whole.t().contiguous() if by_column else whole


@pytest.mark.parametrize("fmt", ["mxfp8", "nvfp4", "nvfp4_tile"])
def test_swizzled_scales_are_read(te, fmt, x):
    q = quantize(x, fmt, columnwise=True)
    theirs = to_transformer_engine(q)
    for scales, copy in (
        (theirs._rowwise_scale_inv, q),
        (theirs._columnwise_scale_inv, q.columnwise),
    ):
        scales.view(-1).copy_(copy.swizzled_scales())
    theirs._with_gemm_swizzled_scales = True
    assert_same_copies(from_transformer_engine(theirs), q)


@pytest.mark.parametrize("fmt", ["mxfp8", "nvfp4", "nvfp4_tile", "fp8_block", "fp8_tile"])
@pytest.mark.parametrize("cut", [(0,), (1,), (0, 1)], ids=str)
def test_scales_without_padding_are_read(te, fmt, cut, x):
    bare = {
        "mxfp8": [(288, 5), (9, 160)],
        "nvfp4": [(288, 10), (160, 18)],
        "nvfp4_tile": [(288, 10), (160, 18)],
        "fp8_block": [(2, 288), (3, 160)],
        "fp8_tile": [(3, 2), (2, 3)],
    }
    theirs = to_transformer_engine(q := quantize(x, fmt, columnwise=True))
    for name, shape in zip(("_rowwise_scale_inv", "_columnwise_scale_inv"), bare[fmt], strict=True):
        for dim in cut:
            setattr(theirs, name, getattr(theirs, name).narrow(dim, 0, shape[dim]).contiguous())
    assert_same_copies(from_transformer_engine(theirs), q)


def test_a_tensor_that_its_quantizer_makes_of_bare_scales_is_read(te, x):
    q = quantize(x.flatten(0, 1), "mxfp8")
    quantizer = to_transformer_engine(q)._quantizer
    theirs = quantizer.create_tensor_from_data(q.data, q.scale_inv, x.dtype)
    assert_same_copies(from_transformer_engine(theirs), q)


def test_a_stale_transpose_is_left_out(te, x):
    theirs = to_transformer_engine(quantize(x, "fp8", columnwise=True))
    theirs._reset_caches()
    assert from_transformer_engine(theirs).columnwise is None


def test_without_a_tensor_scale_nvfp4_takes_1(te, x):
    theirs = to_transformer_engine(q := quantize(x / x.abs().max() * 2688, "nvfp4"))
    theirs._amax_rowwise, theirs._quantizer.disable_second_level_scale = None, True
    assert_same(from_transformer_engine(theirs).dequantize(), q.dequantize())


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda t, te: setattr(t._quantizer, "with_rht", True), "random Hadamard transform"),
        (lambda t, te: setattr(t, "_quantizer", None), "no quantizer"),
        (lambda t, te: setattr(t, "_row_scaled_nvfp4", True), "amax for each row"),
        (lambda t, te: setattr(t, "_nvfp4_e4m3_max", 256), "nvfp4_e4m3_max=256"),
        (
            lambda t, te: setattr(t, "_scale_dtype", type(t._fp4_dtype).kFloat8UE5M3),
            "kFloat8UE5M3 scales",
        ),
        (lambda t, te: setattr(t, "_amax_columnwise", None), "no _amax_columnwise"),
        (
            lambda t, te: setattr(t, "_rowwise_scale_inv", t._rowwise_scale_inv[:287]),
            "should have shape",
        ),
        (lambda t, te: delattr(t, "_with_gemm_swizzled_scales"), "not the NVFP4TensorStorage of"),
        (lambda t, te: t.prepare_for_saving(), "holds no data"),
    ],
)
def test_what_cannot_be_held_is_refused_by_name(te, change, cause, x):
    theirs = to_transformer_engine(quantize(x, "nvfp4", columnwise=True))
    change(theirs, te)
    with pytest.raises(ValueError, match=cause):
        from_transformer_engine(theirs)


def test_a_hadamard_transform_does_not_touch_the_rowwise_copy(te, x):
    theirs = to_transformer_engine(quantize(x, "nvfp4", columnwise=True))
    theirs._quantizer.with_rht = True
    theirs.update_usage(rowwise_usage=True, columnwise_usage=False)
    assert_same_copies(from_transformer_engine(theirs), quantize(x, "nvfp4"))


@pytest.mark.parametrize(
    ("fmt", "shape", "cause"),
    [
        ("fp8_row", (32, 32), "no tensor"),
        ("mxfp4", (32, 32), "no tensor"),
        ("mxfp8", (33, 32), "multiples of 32"),
    ],
)
def test_what_it_cannot_hold_is_refused(fmt, shape, cause):
    with pytest.raises(ValueError, match=cause):
        to_transformer_engine(quantize(torch.ones(shape), fmt))
    with pytest.raises(TypeError, match="but got Tensor"):
        from_transformer_engine(torch.ones(shape))
