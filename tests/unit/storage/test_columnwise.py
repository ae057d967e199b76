"""Storages with a column-wise copy, or with only that."""

import copy
import io

import pytest
import torch

import fp8comm
from fp8comm import QuantizedTensor, SeamError, quantize
from fp8comm.formats import FORMAT_NAMES
from fp8comm.storage import merge
from tests.distributed.oracle import assert_same, assert_same_storage
from tests.unit.storage.helpers import values

SOME = ["fp8", "fp8_tile", "mxfp8", "nvfp4", "int4_hadamard", "int8_cubic", "exact"]


def assert_has_both(q, x, fmt):
    assert_same_storage(q, quantize(x, fmt))
    assert_same_storage(q.columnwise, quantize(x.flatten(0, -2).t(), fmt))


def saved(obj):
    torch.save(obj, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def serialized(q):
    return fp8comm.deserialize(fp8comm.serialize(q))


@pytest.fixture
def x(device):
    return values(2, 19, 40, dtype=torch.float16).to(device)


@pytest.mark.parametrize("fmt", FORMAT_NAMES)
@pytest.mark.parametrize("shape", [(), (0,), (5,), (0, 4), (4, 0)], ids=str)
def test_every_shape_is_a_matrix(fmt, shape, device):
    x = torch.full(shape, 3.0, device=device)
    q, rows = (
        quantize(x, fmt, columnwise=True),
        x.reshape(shape[0] if shape[1:] else 1, *shape[-1:] or [1]),
    )
    assert_same_storage(serialized(q).columnwise, quantize(rows.t(), fmt))


@pytest.mark.parametrize("fmt", SOME)
@pytest.mark.parametrize(
    "through",
    [
        copy.copy,
        copy.deepcopy,
        saved,
        serialized,
        lambda q: q.t().t().view(q.shape),
        lambda q: q.view(38, 40).view(q.shape),
        lambda q: q.to("cpu").to(q.device),
        lambda q: type(q)(**q.get_metadata()),
        lambda q: QuantizedTensor(q).clone().detach().quantized_storage,
        lambda q: saved(QuantizedTensor(q)).quantized_storage,
        lambda q: (
            torch.empty_like(t := QuantizedTensor(q), device=q.device).copy_(t).quantized_storage
        ),
    ],
)
def test_both_copies_survive(fmt, through, x):
    assert_has_both(through(quantize(x, fmt, columnwise=True)), x, fmt)


@pytest.mark.parametrize("fmt", SOME)
def test_another_dtype_is_both_copies(fmt, x):
    q = quantize(x, fmt, columnwise=True)
    assert q.nbytes == quantize(x, fmt).nbytes + q.columnwise.nbytes
    assert_same(q.to(torch.float32).columnwise.dequantize(), q.columnwise.dequantize(torch.float32))


@pytest.mark.parametrize("fmt", SOME)
def test_a_write_leaves_no_stale_copy(fmt, x):
    q = quantize(-x, fmt, columnwise=True)
    assert_has_both(quantize(x, fmt, out=q), x, fmt)
    assert_has_both(QuantizedTensor(q).copy_(2 * x).quantized_storage, 2 * x, fmt)
    QuantizedTensor(q).copy_(QuantizedTensor(quantize(x, fmt)))
    assert (q.columnwise.dequantize().t() - x.flatten(0, 1)).norm() < 0.3 * x.norm()
    with pytest.raises(ValueError, match="out has no column-wise copy"):
        quantize(x, fmt, out=quantize(x, fmt), columnwise=True)


def test_state_advances_once_for_both_copies(x):
    states = [
        {"scale": fp8comm.DelayedScaling(), "rounding": fp8comm.StochasticRounding()} for _ in "ab"
    ]
    for step in (x, 3 * x):
        both = quantize(step, "fp8", columnwise=True, **states[0])
        assert_same_storage(both, quantize(step, "fp8", **states[1]))
        assert_same(both.columnwise.dequantize().t(), both.dequantize().flatten(0, 1))


def test_a_view_that_changes_the_matrix_is_refused(x):
    q = quantize(x, "fp8", columnwise=True)
    for viewed in (q, QuantizedTensor(q)):
        with pytest.raises(SeamError, match="column-wise copy"):
            viewed.view(-1)
    assert_same(QuantizedTensor(q).reshape(-1).dequantize(), q.dequantize().view(-1))


def test_a_compiled_module_takes_a_weight_with_both_copies(x):
    weight = QuantizedTensor(quantize(x[0], "mxfp8", columnwise=True))
    linear = torch.compile(torch.nn.functional.linear, backend="aot_eager", fullgraph=True)
    assert_same(linear(x, weight), x @ weight.dequantize().t())


@pytest.mark.parametrize("fmt", SOME)
@pytest.mark.parametrize("through", [copy.deepcopy, saved, serialized, lambda q: q.to(q.device)])
def test_a_storage_with_only_columns(fmt, through, x):
    rows = quantize(x, fmt)
    q = through(rows.t())
    assert (q.shape, q.dtype, q.nbytes) == ((40, 38), x.dtype, rows.nbytes)
    assert_same(q.dequantize(), rows.dequantize().flatten(0, 1).t())
    assert_same_storage(q.t(), rows.view(38, 40))
    for use in (
        lambda: q.data,
        lambda: QuantizedTensor(q),
        lambda: quantize(q.dequantize(), fmt, out=q),
    ):
        with pytest.raises(ValueError, match="only a column-wise copy"):
            use()


def test_a_columnwise_copy_must_fit(x):
    q = quantize(x, "mxfp8")
    with pytest.raises(ValueError, match=r"columnwise must be mxfp8 of shape \(40, 38\)"):
        type(q)(**q.get_metadata(), columnwise=q)
    with pytest.raises(ValueError, match="only MX and NVFP4"):
        quantize(x, "fp8_block").swizzled_scales()


@pytest.mark.parametrize("fmt", ["mxfp8", "mxfp4", "fp8_tile", "exact"])
@pytest.mark.parametrize("dim", [0, 1, 2])
@pytest.mark.parametrize("only_columns", [False, True])
def test_merging_equals_quantizing_the_whole(fmt, dim, only_columns, device):
    x = values(2, 256, 256).to(device)
    shards = [quantize(each, fmt, columnwise=True) for each in x.chunk(2, dim)]
    if only_columns:
        shards = [fp8comm.storage.joined(None, each.columnwise, each.shape) for each in shards]
    assert_same_storage(merge(shards, dim).columnwise, quantize(x.flatten(0, 1).t(), fmt))


def test_what_lacks_a_columnwise_copy_is_pickled_as_version_1(x):
    one, both = quantize(x, "mxfp8"), quantize(x, "mxfp8", columnwise=True)
    assert [each.__reduce__()[1][0] for each in (one, both)] == [1, 2]
