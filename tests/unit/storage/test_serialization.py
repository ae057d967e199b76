import struct
import zlib

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fp8comm import QuantizedTensor, deserialize, get_format, quantize, serialize
from tests.unit.storage.helpers import (
    FORMATS,
    assert_equal,
    assert_same_storage,
    every_dtype,
    every_format,
    values,
)


def header(shape=(2, 32), *, version=1, fmt=6, options=0, dtype=2, reserved=0):
    """As docs/formats.md has it, padded to the first section."""
    fields = b"FP8C" + struct.pack("<HBBBBH", version, fmt, options, dtype, len(shape), reserved)
    sizes = b"".join(size.to_bytes(8, "little") for size in shape)
    checksum = zlib.crc32(fields + sizes).to_bytes(4, "little")
    return fields + checksum + sizes + bytes(-len(sizes) % 16)


def sealed(contents):
    return contents + zlib.crc32(contents).to_bytes(4, "little")


def as_bytes(q):
    return serialize(q).numpy().tobytes()


def test_the_bytes_are_those_of_the_specification():
    x = torch.tensor([6, -3, 0.5], dtype=torch.float16)
    assert as_bytes(quantize(x, get_format("nvfp4", nonfinite="zero"))) == sealed(
        header((3,), version=3, fmt=8, options=0b1000, dtype=1)
        + struct.pack("<f", 6).ljust(16, b"\0")
        + b"\x7e".ljust(16, b"\0")
        + b"\xd7\x01"
    )


@every_format
@every_dtype
def test_round_trip(fmt, dtype, device):
    for shape in [(), (0, 3), (3, 0), (5,), (2, 3, 133), (1,) * 64]:
        q = quantize(values(*shape, dtype=dtype, device=device), fmt)
        message = serialize(q)
        assert (message.dtype, message.dim(), message.device) == (torch.uint8, 1, device)
        assert_same_storage(deserialize(message), q)
        assert_equal(serialize(QuantizedTensor(q)), message)


@pytest.mark.parametrize("kind", [bytes, bytearray, memoryview])
def test_bytes_open_too(kind):
    q = quantize(values(3, 40), "fp8_row")
    assert_same_storage(deserialize(kind(as_bytes(q))), q)


@pytest.mark.parametrize("fmt", ["exact", "fp8_row", "nvfp4"])
def test_a_message_may_lie_anywhere_in_a_buffer(fmt, device):
    q = quantize(values(3, 40, dtype=torch.float32, device=device), fmt)
    message = serialize(q)
    shifted = [torch.cat([message[:offset], message])[offset:] for offset in (1, 2, 4)]
    for moved in (*shifted, message.repeat_interleave(2)[::2]):
        assert_equal(deserialize(moved).dequantize(), q.dequantize())
    assert deserialize(message).data.untyped_storage().data_ptr() == message.data_ptr()


@every_format
def test_every_truncation_is_named(fmt):
    message = as_bytes(quantize(values(2, 17), fmt))
    for length in range(len(message)):
        with pytest.raises(ValueError, match="truncated"):
            deserialize(message[:length])


@pytest.mark.parametrize(("fmt", "columnwise"), [("exact", False), ("nvfp4", True)])
def test_every_flipped_bit_is_caught(fmt, columnwise):
    message = as_bytes(quantize(values(2, 17), fmt, columnwise=columnwise))
    for bit in range(len(message) * 8):
        damaged = bytearray(message)
        damaged[bit // 8] ^= 1 << bit % 8
        with pytest.raises(ValueError, match="message"):
            deserialize(damaged)


def test_the_checksum_covers_a_message_that_is_read_in_chunks(device, monkeypatch):
    monkeypatch.setattr("fp8comm.serialization._DOWNLOAD_BYTES", 50)
    message = serialize(quantize(values(3, 40, device=device), "mxfp8"))
    raw = message.cpu().numpy().tobytes()
    assert raw == sealed(raw[:-4])
    message[-5] ^= 1
    with pytest.raises(ValueError, match="damaged: the checksum of its 172 bytes"):
        deserialize(message)


@pytest.mark.parametrize("version", [1, 2])
def test_an_older_message_opens_and_is_written_again_with_a_checksum(version):
    q = quantize(values(2, 32, dtype=torch.bfloat16), "mxfp8")
    older = header(version=version) + as_bytes(q)[32:-4]
    assert_same_storage(deserialize(older), q)
    assert as_bytes(deserialize(older)) == as_bytes(q)


BODY = bytes(16 + 64)


@pytest.mark.parametrize(
    ("message", "problem"),
    [
        (header(version=4) + BODY, "version 4.*upgrade fp8comm"),
        (header(version=3) + BODY, "truncated.*takes 116 bytes, but there are 112"),
        (header(version=0) + BODY, "version field has the unknown value 0"),
        (header(fmt=200) + BODY, "format field has the unknown value 200"),
        (header(dtype=3) + BODY, "dtype field"),
        (header(options=16) + BODY, "options field"),
        (header(reserved=1) + BODY, "reserved field"),
        (header(options=2) + BODY, "inconsistent: option 'pow2' does not apply to mxfp8"),
        (header() + BODY + b"\n", "bytes after its end.*takes 112 bytes, but there are 113"),
        (header((2**30, 2**30)) + BODY, "truncated"),
        (header((0, 2**63)), r"limit of 2\^60"),
        (header((1,) * 65) + BODY, "65 dimensions; the limit is 64"),
        (b"PK\x03\x04" + BODY, "not an fp8comm message"),
        (torch.zeros(112), "one-dimensional uint8 tensor, but got torch.float32"),
        (torch.zeros(2, 56, dtype=torch.uint8), r"shape \(2, 56\)"),
        (torch.zeros(112, dtype=torch.uint8, device="meta"), "meta device"),
    ],
    ids=lambda value: value[:24] if isinstance(value, str) else "",
)
def test_a_bad_message_says_what_is_wrong(message, problem):
    with pytest.raises(ValueError, match=problem):
        deserialize(message)


def test_other_objects_are_refused():
    with pytest.raises(TypeError, match="uint8 tensor or bytes, but got str"):
        deserialize("weights.fp8c")
    with pytest.raises(TypeError, match="call quantize"):
        serialize(values(4))
    with pytest.raises(ValueError, match="meta device"):
        serialize(quantize(values(4).to("meta"), "fp8"))


def opens_or_refuses(message):
    try:
        q = deserialize(message)
    except ValueError:
        return
    assert len(serialize(q)) == len(message) + 4 * (message[4] < 3)
    assert q.dequantize().shape == q.shape


@st.composite
def forged_headers(draw):
    """With the right checksum, so that they reach the checks behind it."""
    size = st.integers(0, 40) | st.sampled_from([0, 2**31, 2**32, 2**60, 2**63, 2**64 - 1])
    return header(
        draw(st.lists(size, max_size=4)),
        fmt=draw(st.integers(0, 10)),
        options=draw(st.sampled_from([0, 8]) | st.integers(0, 16)),
        dtype=draw(st.integers(0, 3)),
    )


@settings(max_examples=300)
@given(forged_headers(), st.binary(min_size=1, max_size=16))
def test_fuzzed_headers(head, pattern):
    for length in (0, 16, 17, 48):
        opens_or_refuses(head + (pattern * length)[:length])


@settings(max_examples=200)
@given(st.sampled_from(FORMATS), st.integers(0, 150), st.integers(0, 20), st.binary(max_size=20))
def test_fuzzed_splices(fmt, start, removed, inserted):
    message = as_bytes(quantize(values(2, 33), fmt))
    opens_or_refuses(message[:start] + inserted + message[start + removed :])


@settings(max_examples=200)
@given(st.sampled_from(FORMATS), st.binary(min_size=1, max_size=64))
def test_any_body_decodes_to_something(fmt, pattern):
    message = as_bytes(quantize(values(2, 33), fmt))
    q = deserialize(sealed((message[:32] + pattern * len(message))[: len(message) - 4]))
    assert q.dequantize().shape == (2, 33)
