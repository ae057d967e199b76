"""How often the kernels read each byte of global memory."""

import pytest
import torch

from fp8comm import kernels
from fp8comm.formats import FORMAT_NAMES, get_format
from fp8comm.kernels import Packed, PackOptions
from tests.cuda.launches import dense_table, quantize

SHAPES = [(130, 256), (3, 8192), (19, 77)]


@pytest.fixture
def reads(gpu):
    """Runs an action, and gives the set of the counts of reads of a buffer's bytes."""

    def count(buffer, action):
        counters = torch.zeros(buffer.nbytes, dtype=torch.uint8)
        gpu.watched, gpu.watched_size = buffer.data_ptr(), buffer.nbytes
        gpu.reads = counters.data_ptr()
        action()
        gpu.watched_size = 0
        return set(counters.unique().tolist())

    return count


def buffers(table, shape):
    x = torch.randn(shape, generator=torch.Generator().manual_seed(0)).bfloat16()
    return x, torch.zeros(table.extents.message, dtype=torch.uint8)


@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize("name", FORMAT_NAMES)
def test_each_byte_is_read_once_or_twice_with_a_tensor_wide_amax(reads, name, shape):
    table, summing = dense_table(name, [shape]), dense_table(name, [shape], peers=2, own=1)
    x, message = buffers(table, shape)
    passes = 2 if get_format(name).needs_amax else 1
    assert reads(x, lambda: quantize(table, x, message)) == {passes}

    packed, out = Packed(message, message, message), torch.empty_like(x)
    payload = message[: shape[0] * table.format.row_bytes(shape[1], x.dtype)]
    own = torch.zeros(summing.extents.own, dtype=torch.uint8)
    assert reads(payload, lambda: kernels.unpack(table, packed, out)) == {1}
    assert reads(payload, lambda: kernels.reduce(summing, packed, own, out)) == {1}
    assert reads(own[-x.nbytes :], lambda: kernels.reduce(summing, packed, own, out)) == {1}


def test_a_given_scale_casts_and_records_the_amax_in_one_pass(reads):
    table = dense_table("fp8", SHAPES[:1])
    x, message = buffers(table, SHAPES[0])
    options = PackOptions(scale=torch.ones(1), seen_amax=torch.zeros(1))
    assert reads(x, lambda: quantize(table, x, message, options)) == {1}
    assert options.seen_amax == x.abs().max()


@pytest.mark.parametrize(("cols", "passes"), [(32768, 1), (32769, 2)])
def test_only_a_row_beyond_a_thread_block_is_read_twice(reads, cols, passes):
    table = dense_table("fp8_row", [(1, cols)])
    x, message = buffers(table, (1, cols))
    assert reads(x, lambda: quantize(table, x, message)) == {passes}
