"""Offsets, indices and sizes beyond 32 bits."""

import pytest
import torch

import fp8comm
from fp8comm import kernels
from fp8comm.formats import FORMAT_NAMES
from fp8comm.kernels import OWN, PackOptions, Peer
from tests.unit.kernels.backends import assert_same_bits, on_every_backend
from tests.unit.kernels.messages import Layout, as_packed, normal

FAR = 1 << 33


@pytest.fixture(scope="module")
def memory(device, tmp_path_factory):
    """Over 8 GiB of addresses. On the CPU it is a sparse file, so only touched pages exist."""
    nbytes = FAR + (1 << 20)
    if device.type != "cpu":
        return torch.empty(nbytes, dtype=torch.uint8, device=device)
    file = tmp_path_factory.mktemp("memory") / "sparse"
    tensor = torch.from_file(str(file), shared=True, size=nbytes, dtype=torch.uint8)
    file.unlink()
    return tensor


@pytest.mark.parametrize("name", FORMAT_NAMES)
def test_offsets_and_strides_may_exceed_32_bits(name, memory, device):
    x = normal(2, 4096, dtype=torch.bfloat16).to(device)
    near = Layout(name, x.shape, x.dtype)
    message = near.pack(x)
    # The second row is 4 GiB after the first, and its middle element has the index 2^32.
    start, message_at, sum_at = FAR // 2 - 4096, FAR + (1 << 16), FAR + (1 << 17)
    segment = near.segment._replace(rows_per_run=1, run_stride=FAR // 2, sum_offset=sum_at)
    table = near.vary(segments=(segment,), peers=(Peer(start, message_at),))
    terms = near.vary(segments=(segment,), peers=(Peer(0, message_at), Peer(start, OWN)))
    rows = memory[start:].view(x.dtype).as_strided(x.shape, (FAR // 4, 1))
    sent, total = memory[message_at:][: near.nbytes], memory[sum_at:][: x.nbytes]
    packed = as_packed(memory)

    def compute(options=kernels.NO_OPTIONS):
        rows.copy_(x), sent.zero_(), total.zero_()
        if table.format.needs_amax:
            kernels.amax(table, memory, packed)
        kernels.pack(table, memory, packed, options)
        kernels.reduce(terms, packed, memory, memory.view(x.dtype))
        kernels.unpack(table, packed, memory)
        return sent.clone(), rows.clone(), total.view(x.dtype).view(x.shape).clone()

    summed = near.reduce([message, None], x, torch.empty_like(x))
    expected = message, near.unpack(message, x.dtype), summed
    for actual, wanted in zip(on_every_backend(device, compute), expected, strict=True):
        assert_same_bits(actual, wanted.cpu())
    if not table.format.is_rotated:
        key = torch.tensor([7], device=device)
        on_every_backend(device, lambda: compute(PackOptions(key=key)))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "cols"), [("mxfp8", -1), ("nvfp4", -1), ("fp8_row", -1), ("fp8_tile", 128)]
)
def test_a_tensor_of_2_to_the_31_plus_128_elements_is_right_at_its_tail(name, cols, device):
    # The tail has the largest value and the head a pattern, so each has the scales it has alone.
    head = normal(128 * 128, dtype=torch.bfloat16).clamp(-4, 4).to(device)
    ends = torch.cat((head, normal(128, seed=1, dtype=torch.bfloat16).to(device) * 8))
    x = kernels.empty(((1 << 31) + 128,), ends.dtype, device)
    x[:-128].view(-1, len(head))[:] = head
    x[-128:] = ends[-128:]
    shape = (1, -1) if cols == -1 else (-1, cols)
    with fp8comm.use_backend("reference"):
        small = fp8comm.quantize(ends.view(shape), name)
        expected = small.dequantize().flatten()

    q = fp8comm.quantize(x.view(shape), name)
    q.dequantize(out=x.zero_().view(shape))
    assert_same_bits(x[-len(ends) :], expected)
    assert_same_bits(x[: len(head)], expected[: len(head)])
    for part, wanted in (q.data, small.data), (q.scale_inv, small.scale_inv):
        assert_same_bits(part.flatten()[-wanted.numel() :], wanted.flatten())
