"""Offsets beyond 32 bits and grids beyond one axis. Only the pages that are touched exist."""

import dataclasses
import mmap

import pytest
import torch

from fp8comm import kernels
from fp8comm.formats import get_format
from fp8comm.kernels import OWN, Packed, PackOptions, Peer, Segment, Table
from tests.cuda.launches import dense_table, quantize

FAR = 2**33 + 16
BF16 = torch.bfloat16


def sparse(nbytes):
    pages = mmap.mmap(-1, nbytes, mmap.MAP_PRIVATE | 0x4000)  # MAP_NORESERVE
    return torch.frombuffer(pages, dtype=torch.uint8)


def random_bytes(count):
    return torch.randn(count, generator=torch.Generator().manual_seed(0)).to(BF16).view(torch.uint8)


@pytest.mark.parametrize("name", ["mxfp8", "nvfp4", "fp8_tile"])
def test_every_offset_and_stride_may_exceed_32_bits(name):
    segment = Segment(4, 64, 2, FAR, FAR, FAR, FAR + 256, FAR + 512, FAR)
    table = Table(get_format(name), BF16, BF16, (segment,), (Peer(FAR, FAR),))
    summing = dataclasses.replace(table, peers=(Peer(FAR, FAR), Peer(FAR, OWN)), prepared={})
    results = []
    for backend in ("native", "reference"):
        x, decoded, message, total = (sparse(3 * FAR + 1024) for _ in range(4))
        x[2 * FAR :][:256], x[3 * FAR :][:256] = random_bytes(256).chunk(2)
        packed = Packed(message, message, message)
        with kernels.use_backend(backend):
            quantize(table, x, message, PackOptions(key=torch.tensor([7])))
            kernels.unpack(table, packed, decoded)
            kernels.reduce(summing, packed, x, total.view(BF16))
        parts = message[2 * FAR :], decoded[2 * FAR :], decoded[3 * FAR :], total[FAR:]
        results.append(torch.stack([part[:1024] for part in parts]))
    assert results[0].any(dim=1).all()
    assert torch.equal(*results)


@pytest.mark.parametrize("cols", [64, 72])
def test_random_bits_carry_where_an_index_passes_32_bits_inside_a_chunk(cols):
    (segment,) = dense_table("mxfp8", [(1, cols)]).segments
    start = 2**33 - 16
    table = Table(get_format("mxfp8"), BF16, BF16, (segment._replace(tensor_offset=start),))
    x, messages = sparse(start + 1024), torch.zeros(2, 16, 128, dtype=torch.uint8)
    x[start:] = random_bytes(512)
    for backend, by_key in zip(("native", "reference"), messages, strict=True):
        for key, message in enumerate(by_key):
            with kernels.use_backend(backend):
                quantize(table, x, message, PackOptions(key=torch.tensor([key << 32])))
    assert torch.equal(*messages)


@pytest.mark.parametrize("name", ["mxfp8", "mxfp4", "fp8_row", "fp8_tile"])
def test_the_last_thread_blocks_reach_the_tail_of_a_huge_tensor(gpu, name):
    huge, tail = (dense_table(name, [(rows, 128)]) for rows in (2**26 + 1, 1))
    (segment,), (near,) = huge.segments, tail.segments
    x, decoded, message = (sparse(huge.extents.tensor) for _ in range(3))
    x[-256:] = random_bytes(128)
    expected, expected_values = torch.zeros(1024, dtype=torch.uint8), torch.empty_like(x[-256:])
    with kernels.use_backend("reference"):
        quantize(tail, x[-256:], expected)
        kernels.unpack(tail, Packed(expected, expected, expected), expected_values)

    gpu.last_blocks = 2
    quantize(huge, x, message)
    kernels.unpack(huge, Packed(message, message, message), decoded)
    codes = expected[: near.scale_offset]
    assert torch.equal(message[: segment.scale_offset][-len(codes) :], codes)
    assert torch.equal(decoded[-256:], expected_values)


def test_a_table_beyond_the_grid_is_refused_with_the_limit():
    table = dense_table("fp8_tile", [(2**35, 1)])
    with pytest.raises(ValueError, match=r"fewer than 2\^31 patches .* split the tensor"):
        kernels.prepare(table, torch.device("cpu"))


@pytest.mark.slow
def test_more_peers_than_the_grid_is_high():
    peers = 65537
    table = dense_table("exact", [(1, 8)], peers=peers)
    x, message = random_bytes(8 * peers), torch.zeros(peers, 32, dtype=torch.uint8)
    quantize(table, x, message)
    assert torch.equal(message[:, :16].flatten(), x)
