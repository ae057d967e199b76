"""The bytes of a message, as docs/weight_sync.md specifies them.

A message has a *head*, which lists the parts of weights that it covers, and then a *record* of the
changed words for each span of those parts.
"""

import functools
import json
import math
import struct
import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from fp8comm import _streams, _text, serialization
from fp8comm.formats import DTYPES, ceil_div, get_format
from fp8comm.kernels import changes
from fp8comm.kernels.changes import Array, Spans
from fp8comm.weight_sync.layout import Box, Weight, WeightPart

MAX_MESSAGE_BYTES = 1 << 30
_MAGIC, _VERSION = b"FP8W", 1
_START = struct.Struct("<4sHHI")  # Magic, version, reserved, checksum of the head's rest.
# A `MessagePosition`; the description's bytes, parts and spans; and a checksum of the records.
_FIELDS = struct.Struct("<2Q5I4I")
FIXED_BYTES = _START.size + _FIELDS.size
_USUAL_HEAD_BYTES = 1 << 17  # Downloaded at once, so that most heads take one copy from a GPU.
MAX_DESCRIPTION_BYTES = 4 << 20
_MAX_TENSOR_BYTES = 256 << 30
_CONTRADICTION = "the message's head contradicts itself"
_DTYPE_NAMES = """bool uint8 uint16 uint32 uint64 int8 int16 int32 int64 float16 bfloat16
float32 float64 complex64 complex128 float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz
float8_e8m0fnu float4_e2m1fn_x2"""
_DTYPES = {name: getattr(torch, name) for name in _DTYPE_NAMES.split()}


class MessagePosition(NamedTuple):
    """Where a message stands in the sequence of all messages."""

    run: int
    """A random number that all ranks of one `WeightSender` share."""
    step: int
    sender: int
    senders: int
    piece: int
    """The message's number among the `pieces` that this rank sends in each step."""
    pieces: int
    is_full: int


class WeightMessage(NamedTuple):
    """A parsed head, and the records that follow it as `body`."""

    position: MessagePosition
    parts: Sequence[WeightPart]
    spans: Spans
    counts: Array
    """For each span, its numbers of changes and of escapes."""
    replaced: list[int]
    """For each part, the checksum of the words that it replaces."""
    records_checksum: int
    head_checksum: int
    body: torch.Tensor
    nbytes: int

    def changed_parts(self) -> list[bool]:
        counts = changes.sums(self.counts[:, 0], self.spans.per_run)
        return [bool(count or self.position.is_full) for count in counts]


def spans_of(parts: Sequence[WeightPart]) -> Spans:
    return Spans([part.length for part in parts], [part.width for part in parts])


def records_checksum(of_spans: Array) -> int:
    return zlib.crc32(of_spans.astype("<u4").tobytes())


def make_head(position: MessagePosition, described: bytes, spans: Spans, findings: Array) -> bytes:
    described += bytes(-len(described) % 4)
    replaced = np.array(changes.sums(findings[:, 2], spans.per_run), dtype="<u4")
    sizes = len(described), len(replaced), len(spans), records_checksum(findings[:, 3])
    rest = _FIELDS.pack(*position, *sizes) + described + replaced.tobytes()
    rest += findings[:, :2].astype("<u2").tobytes()
    return _START.pack(_MAGIC, _VERSION, 0, zlib.crc32(rest)) + rest


def parse(given: object) -> WeightMessage:
    """Parse and check a message's head. Its records are checked when they are applied."""
    message = serialization.as_message(given, MAX_MESSAGE_BYTES)
    raw = _streams.download(message[:_USUAL_HEAD_BYTES])
    if not _MAGIC.startswith(raw[:4]):
        raise ValueError(
            f"not a WeightSender's message: it starts with {raw[:4]!r}, not {_MAGIC!r}"
        )
    _check_length(message, FIXED_BYTES, "its head")
    _, version, reserved, checksum = _START.unpack_from(raw)
    if (version, reserved) != (_VERSION, 0):
        raise ValueError(
            f"the message is damaged, or has the newer version {version}.{reserved}; this fp8comm "
            f"reads version {_VERSION}"
        )
    *place, described, num_parts, num_spans, of_records = _FIELDS.unpack_from(raw, _START.size)
    tables = FIXED_BYTES + described
    end = tables + 4 * (num_parts + num_spans)
    _check_length(message, end, "its head")
    if end > len(raw):
        raw = _streams.download(message[:end])
    if zlib.crc32(raw[_START.size : end]) != checksum:
        raise ValueError("the message is damaged: the checksum of its head does not match")

    position = MessagePosition(*place)
    is_placed = position.sender < position.senders and position.piece < position.pieces
    if described % 4 or not is_placed or position.is_full > 1:
        raise ValueError(_CONTRADICTION)
    parts, spans = _parts_and_spans(raw[FIXED_BYTES:tables], num_parts, num_spans)
    replaced = np.frombuffer(raw, "<u4", num_parts, tables).tolist()
    counts = np.frombuffer(raw[end - 4 * num_spans : end], "<u2").reshape(-1, 2).astype(np.int64)
    if not spans.allow(counts) or (position.is_full and (counts[:, 0] != changes.WHOLE_SPAN).any()):
        raise ValueError("the message's head has an impossible number of changes")
    size = end + int(spans.record_bytes(counts).sum())
    _check_length(message, size, "it")
    if len(message) > size:
        raise ValueError(f"the message has {len(message) - size} bytes after its end")
    body = serialization.aligned(message[end:])
    return WeightMessage(position, parts, spans, counts, replaced, of_records, checksum, body, size)


def _check_length(message: torch.Tensor, needed: int, what: str) -> None:
    if len(message) < needed:
        raise ValueError(
            f"the message is truncated or damaged: {what} takes {needed} bytes, but there are "
            f"{len(message)}"
        )


def to_json(part: WeightPart) -> str:
    names, fmt, dtype, shape = part.weight
    weight = names, fmt.name, fmt.options, str(dtype).removeprefix("torch."), shape
    place = part.plane, *part.box, part.start, part.length
    return json.dumps([*weight, *place], separators=(",", ":"))


def check_weight(weight: Weight) -> None:
    """Raise unless a message can describe this weight."""
    name = weight.names[0]
    if weight.dtype not in (_DTYPES.values() if weight.format.is_exact else DTYPES):
        raise ValueError(f"{name} is {weight.dtype}, which {weight.format} cannot hold")
    if math.prod(size or 1 for size in weight.shape) * weight.dtype.itemsize > _MAX_TENSOR_BYTES:
        raise ValueError(
            f"{name} has shape {weight.shape}, past the limit of {_text.size(_MAX_TENSOR_BYTES)}"
        )


@functools.lru_cache(maxsize=4096)  # A sender repeats its descriptions at every step.
def _parts_and_spans(
    description: bytes, num_parts: int, num_spans: int
) -> tuple[tuple[WeightPart, ...], Spans]:
    parts = _parse_description(description)
    expected = len(parts), sum(ceil_div(part.length, changes.SPAN_WORDS) for part in parts)
    if expected != (num_parts, num_spans):
        raise ValueError(_CONTRADICTION)
    if sum(part.length * part.width for part in parts) > MAX_MESSAGE_BYTES:
        raise ValueError(
            f"the message covers more than the limit of {_text.size(MAX_MESSAGE_BYTES)}"
        )
    return parts, spans_of(parts)


def _parse_description(description: bytes) -> tuple[WeightPart, ...]:
    try:
        inflater = zlib.decompressobj()
        text = inflater.decompress(description, MAX_DESCRIPTION_BYTES)
        if not inflater.eof or len(inflater.unused_data) > 3:
            limit = _text.size(MAX_DESCRIPTION_BYTES)
            raise ValueError(f"it has the wrong length, or is past the limit of {limit}")
        return tuple(_parse_part(*fields) for fields in _list_of(list, json.loads(text)))
    except (zlib.error, ValueError, TypeError, RecursionError) as error:
        raise ValueError(f"the message's description is not valid: {error!s:.500}") from None


def _parse_part(
    names: Any, fmt: Any, options: Any, dtype: Any, shape: Any, *place: Any
) -> WeightPart:
    plane, offset, size, start, length = place
    if not _list_of(str, names) or dtype not in _DTYPES:
        raise ValueError(f"a tensor has the names {names} and the dtype {dtype}")
    weight = Weight(tuple(names), get_format(fmt, **options), _DTYPES[dtype], _sizes(shape))
    check_weight(weight)
    part = WeightPart(weight, plane, Box(_sizes(offset), _sizes(size)), start, length)
    if _sizes([plane, start, length])[0] >= len(weight.planes):
        raise ValueError(f"{names[0]} has no plane {plane}")
    sides = zip(*part.box, weight.planes[plane].shape, strict=True)
    if any(at + size > whole for at, size, whole in sides) or start + length > part.box_words:
        raise ValueError(f"a part of {names[0]} lies outside it")
    return part


def _sizes(value: Any) -> tuple[int, ...]:
    if len(_list_of(int, value)) > 64 or not all(0 <= size <= _MAX_TENSOR_BYTES for size in value):
        raise ValueError(f"the sizes {value} are past the limits")
    return tuple(value)


def _list_of(kind: type, value: Any) -> list[Any]:
    if type(value) is not list or any(type(item) is not kind for item in value):
        raise ValueError(f"expected a list of {kind.__name__}, but found {value!r:.100}")
    return value
