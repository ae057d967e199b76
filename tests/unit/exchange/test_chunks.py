"""How a large CPU message is cut, so that packing, transfer and decoding overlap."""

import itertools
import math

import pytest
import torch

from fp8comm.exchange import message, whole_tensors
from fp8comm.formats import get_format
from fp8comm.transport import GlooTransport
from fp8comm.wire import Descriptor

CHUNK = GlooTransport.chunk_bytes
FORMATS = (
    "exact",
    "fp8",
    "fp8_tile",
    "mxfp8",
    "nvfp4",
    "nvfp4_tile",
    "int6_hadamard",
    "int8_cubic",
)


def described(fmt, shapes):
    return whole_tensors([Descriptor(get_format(fmt), shape, torch.bfloat16) for shape in shapes])


@pytest.mark.parametrize("fmt", FORMATS)
@pytest.mark.parametrize(
    "shapes",
    [
        [(4099, 1031)],
        [(2**24 + 5,)],
        [(3, 1024, 2048)],
        [(7,), (4096, 4096), (0, 8), (33, 5)],
        [(100, 700)] * 200,
    ],
    ids=["odd", "flat", "three dimensions", "small beside large", "many"],
)
def test_chunks_hold_every_element_and_no_byte_twice(fmt, shapes):
    whole = described(fmt, shapes)
    chunks = whole.chunks(CHUNK)
    assert 1 < len(chunks) <= message.MAX_CHUNKS

    filled = [0] * len(shapes)
    for piece, segment in (cut for chunk in chunks for cut in chunk.cuts):
        assert segment.sum_offset == filled[piece.tensor]
        filled[piece.tensor] += segment.rows * segment.cols
    assert filled == list(map(math.prod, shapes))

    spans = [*sorted(span for chunk in chunks for span in chunk.spans), (whole.nbytes, 0)]
    assert all(start + size <= after for (start, size), (after, _) in itertools.pairwise(spans))


@pytest.mark.parametrize("fmt", FORMATS)
def test_the_chunks_that_nothing_hides_are_small(fmt):
    whole = described(fmt, [(8192, 4096)])
    first, *_, last = (sum(size for _, size in chunk.spans) for chunk in whole.chunks(CHUNK))
    assert max(first, last) < whole.nbytes / 25
