"""Views, cuts and merges of any shape either refuse, or leave every value as it was."""

import math

import torch
from hypothesis import event, given, settings
from hypothesis import strategies as st

from fp8comm import QuantizedTensor, SeamError, quantize
from fp8comm.storage import merge, narrow
from tests.unit.storage.helpers import FORMATS, assert_equal, assert_same_storage, values

formats = st.sampled_from(FORMATS)
sizes = st.sampled_from([1, 2, 3, 4, 8, 16, 24, 32, 33, 64, 128, 256])
shapes = st.lists(sizes, min_size=1, max_size=4).filter(lambda shape: math.prod(shape) <= 2**17)


def may_refuse(operation, *args):
    try:
        return operation(*args)
    except SeamError:
        event("refused")
        return None


@settings(max_examples=200)
@given(formats, shapes, st.data())
def test_views(fmt, shape, data):
    x = values(*shape)
    order = data.draw(st.permutations(shape))
    new = (-1, *order[data.draw(st.integers(1, len(order))) :])
    if view := may_refuse(quantize(x, fmt).view, new):
        assert_same_storage(view, quantize(x.view(new), fmt))


@settings(max_examples=200)
@given(formats, shapes, st.data())
def test_cuts_hold_their_slices_and_merge_back(fmt, shape, data):
    q = quantize(values(*shape), fmt)
    dim = data.draw(st.integers(0, len(shape) - 1))
    seams = sorted(min(size, shape[dim]) for size in data.draw(st.lists(sizes, max_size=2)))
    cuts = [(a, b - a) for a, b in zip([0, *seams], [*seams, shape[dim]], strict=True)]
    pieces = [may_refuse(narrow, q, dim, *cut) for cut in cuts]
    for piece, cut in zip(pieces, cuts, strict=True):
        if piece:
            assert_equal(piece.dequantize(), q.dequantize().narrow(dim, *cut))
    if all(pieces):
        assert_same_storage(merge(pieces, dim), q)


@settings(max_examples=200)
@given(formats, shapes, st.data())
def test_merges(fmt, shape, data):
    dim = data.draw(st.integers(0, len(shape) - 1))
    first = values(*shape)
    first.view(-1)[0] = 100
    second = first.narrow(dim, 0, data.draw(st.integers(1, shape[dim]))).neg()
    if merged := may_refuse(merge, [quantize(first, fmt), quantize(second, fmt)], dim):
        assert_same_storage(merged, quantize(torch.cat([first, second], dim), fmt))


@settings(max_examples=200)
@given(formats, shapes, st.data())
def test_any_slice_of_a_quantized_tensor_reads_its_values(fmt, shape, data):
    q = quantize(values(*shape), fmt)
    index = []
    for size in shape:
        start, stop = sorted(data.draw(st.tuples(st.integers(0, size), st.integers(1, size))))
        index.append(slice(start, stop, data.draw(st.integers(1, 3))))
    order = data.draw(st.permutations(range(len(shape))))
    view = QuantizedTensor(q)[tuple(index)].permute(order)
    assert_equal(view * 1, q.dequantize()[tuple(index)].permute(order))
