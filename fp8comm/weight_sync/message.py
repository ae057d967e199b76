"""A message's bytes: its head, and then the records. docs/weight_sync.md specifies them."""

import struct
import zlib
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from fp8comm import _streams, _text, serialization
from fp8comm.formats import ceil_div
from fp8comm.kernels import changes
from fp8comm.kernels.changes import Array, Spans
from fp8comm.weight_sync import description
from fp8comm.weight_sync.description import Part

MAX_MESSAGE_BYTES = 1 << 30

_MAGIC, _VERSION = b"FP8W", 1
_START = struct.Struct(
    "<4sHHI"
)  # Magic, version, reserved, and a checksum of the rest of the head.
_FIELDS = struct.Struct("<2Q5I")  # A `Position`.
_SIZES = struct.Struct("<4I")  # Description, parts, spans; and a checksum of the records.
FIXED_BYTES = _START.size + _FIELDS.size + _SIZES.size
_USUAL_HEAD_BYTES = 1 << 17  # One copy from a GPU brings this much.


class Position(NamedTuple):
    """Which message this is: of which senders, and where in their sequence."""

    run: int
    step: int
    sender: int
    senders: int
    piece: int
    pieces: int
    is_full: int


class Message(NamedTuple):
    position: Position
    parts: Sequence[Part]
    spans: Spans
    counts: Array
    replaced: list[int]
    """For each part, the checksum of the words that it replaces."""
    records_checksum: int
    head_checksum: int
    body: torch.Tensor

    def changed_parts(self) -> list[bool]:
        counts = changes.sums(self.counts[:, 0], self.spans.per_run)
        return [bool(count or self.position.is_full) for count in counts]


def spans_of(parts: Sequence[Part]) -> Spans:
    return Spans([part.length for part in parts], [part.width for part in parts])


def records_checksum(of_spans: Array) -> int:
    return zlib.crc32(of_spans.astype("<u4").tobytes())


def head(position: Position, described: bytes, spans: Spans, findings: Array) -> bytes:
    described += bytes(-len(described) % 4)
    replaced = np.array(changes.sums(findings[:, 2], spans.per_run), dtype="<u4")
    sizes = len(described), len(replaced), len(spans), records_checksum(findings[:, 3])
    rest = _FIELDS.pack(*position) + _SIZES.pack(*sizes) + described + replaced.tobytes()
    rest += findings[:, :2].astype("<u2").tobytes()
    return _START.pack(_MAGIC, _VERSION, 0, zlib.crc32(rest)) + rest


def parse(given: object) -> Message:
    """Checks all but the records' own bytes."""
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
    described, num_parts, num_spans, of_records = _SIZES.unpack_from(raw, FIXED_BYTES - _SIZES.size)
    tables = FIXED_BYTES + described
    end = tables + 4 * (num_parts + num_spans)
    _check_length(message, end, "its head")
    if end > len(raw):
        raw = _streams.download(message[:end])
    if zlib.crc32(raw[_START.size : end]) != checksum:
        raise ValueError("the message is damaged: the checksum of its head does not match")

    position = Position(*_FIELDS.unpack_from(raw, _START.size))
    parts = description.decode(raw[FIXED_BYTES:tables])
    expected = len(parts), sum(ceil_div(part.length, changes.SPAN_WORDS) for part in parts)
    is_placed = position.sender < position.senders and position.piece < position.pieces
    if expected != (num_parts, num_spans) or described % 4 or not is_placed or position.is_full > 1:
        raise ValueError("the message's head contradicts itself")
    if sum(part.length * part.width for part in parts) > MAX_MESSAGE_BYTES:
        raise ValueError(
            f"the message covers more than the limit of {_text.size(MAX_MESSAGE_BYTES)}"
        )
    spans, replaced = spans_of(parts), np.frombuffer(raw, "<u4", num_parts, tables).tolist()
    counts = np.frombuffer(raw[end - 4 * num_spans : end], "<u2").reshape(-1, 2).astype(np.int64)
    if not spans.allow(counts) or (position.is_full and (counts[:, 0] != changes.WHOLE_SPAN).any()):
        raise ValueError("the message's head has an impossible number of changes")
    size = end + int(spans.record_bytes(counts).sum())
    _check_length(message, size, "it")
    if len(message) > size:
        raise ValueError(f"the message has {len(message) - size} bytes after its end")
    body = serialization.aligned(message[end:])
    return Message(position, parts, spans, counts, replaced, of_records, checksum, body)


def _check_length(message: torch.Tensor, needed: int, what: str) -> None:
    if len(message) < needed:
        raise ValueError(
            f"the message is truncated or damaged: {what} takes {needed} bytes, but there are "
            f"{len(message)}"
        )
