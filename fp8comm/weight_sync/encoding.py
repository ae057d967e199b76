"""Divides a sender's shards among messages, and makes those at each step."""

import zlib
from collections.abc import Iterable, Iterator, Sequence

import torch

from fp8comm import _streams, _text, kernels
from fp8comm.formats import ceil_div
from fp8comm.kernels import changes
from fp8comm.kernels.changes import Array
from fp8comm.weight_sync.layout import WeightPart
from fp8comm.weight_sync.message import (
    FIXED_BYTES,
    MAX_DESCRIPTION_BYTES,
    MessagePosition,
    make_head,
    spans_of,
    to_json,
)

_CUT_WORDS = 64  # A tensor is cut at a multiple of this, so that vector loads stay aligned.
_SPARE_BYTES = 32  # For the digits of a part's start and length, its checksum, and padding.
_SMALL_BYTES, _LEAST_MESSAGES = 4 << 20, 5  # Each message costs both hosts some milliseconds.


class MessageEncoder:
    """Makes one message at every step, always for the same parts.

    `reference` holds their words as they were last sent, from the byte `start` on.
    """

    start = 0  # For pickles from before it existed.

    def __init__(self, parts: Sequence[WeightPart], reference: torch.Tensor, start: int) -> None:
        self.parts, self.spans = parts, spans_of(parts)
        self.reference, self.start = reference, start
        self._described = zlib.compress(f"[{','.join(map(to_json, parts))}]".encode())

    def encode(
        self, position: MessagePosition, sources: Sequence[changes.Source], scratch: torch.Tensor
    ) -> tuple[torch.Tensor, Array]:
        """A message of how `sources` differ from the reference, and its spans' `counts`.

        The reference is updated to equal the sources.
        """
        kept = self.reference.narrow(0, self.start, self.spans.reference_bytes)
        reference = kept.to(
            device=scratch.device, non_blocking=_streams.has_streams(scratch.device)
        )
        findings = changes.find(self.spans, sources, reference, scratch, bool(position.is_full))
        head = make_head(position, self._described, self.spans, findings)
        counts = findings[:, :2]
        size = len(head) + int(self.spans.record_bytes(counts).sum())
        out = kernels.empty((size,), torch.uint8, reference.device)
        out[: len(head)] = _streams.upload(head, reference.device)
        changes.join(self.spans, counts, reference, scratch, out[len(head) :])
        if reference is not kept:
            kept.copy_(reference, non_blocking=True)
        return out, counts


def make_encoders(
    messages: Iterable[list[WeightPart]], max_bytes: int, device: torch.device, is_pinned: bool
) -> tuple[list[MessageEncoder], list[MessageEncoder]]:
    """An encoder for each message; and fewer that cover the same parts, two messages at a time.

    Both lists keep the words last sent in the same memory, so each step may use either.
    """
    single, paired = list[MessageEncoder](), []
    for pair in _pairs(messages, max_bytes):
        sizes = [spans_of(parts).reference_bytes for parts in pair]
        reference = (
            torch.empty(sum(sizes), dtype=torch.uint8, device=device, pin_memory=True)
            if is_pinned
            else kernels.empty([sum(sizes)], torch.uint8, device)
        ).zero_()
        single += map(MessageEncoder, pair, [reference] * 2, [0, sizes[0]])
        paired.append(MessageEncoder(pair[0] + pair[1], reference, 0) if pair[1:] else single[-1])
    return single, paired


def _pairs(messages: Iterable[list[WeightPart]], max_bytes: int) -> list[list[list[WeightPart]]]:
    """Each message with the next, if they fit in one even when every word changes; else alone."""
    pairs: list[list[list[WeightPart]]] = []
    for parts in messages:
        if pairs and len(pairs[-1]) == 1 and _fit(pairs[-1][0] + parts, max_bytes):
            pairs[-1].append(parts)
        else:
            pairs.append([parts])
    return pairs


def _fit(parts: Sequence[WeightPart], max_bytes: int) -> bool:
    text = sum(len(to_json(part)) + _SPARE_BYTES for part in parts)
    size = FIXED_BYTES + _SPARE_BYTES + text + sum(map(_whole_bytes, parts))
    return text < MAX_DESCRIPTION_BYTES and size <= max_bytes


def _whole_bytes(part: WeightPart) -> int:
    """What a part's records and their counts take if every word changes."""
    return part.length * part.width + 4 * ceil_div(part.length, changes.SPAN_WORDS)


def cut_into_messages(
    wholes: Sequence[WeightPart], max_bytes: int, senders: int
) -> Iterator[list[WeightPart]]:
    """Each message's parts, so that none exceeds `max_bytes` even if every word changes.

    There is always one message, so that a rank without shards still reports its step.
    """
    parts: list[WeightPart] = []
    total, done, text = sum(whole.box_words * whole.width for whole in wholes), 0, 0
    room = _room(done, total, max_bytes, senders)
    for whole in wholes:
        rest = whole._replace(length=whole.box_words)
        described = len(to_json(whole)) + _SPARE_BYTES
        while True:
            free = room - described - 4 * ceil_div(room, changes.SPAN_WORDS * rest.width)
            fits = free >= rest.length * rest.width
            length = rest.length if fits else free // rest.width // _CUT_WORDS * _CUT_WORDS
            if (fits or length > 0) and text + described < MAX_DESCRIPTION_BYTES:
                parts.append(rest._replace(length=length))
                room -= described + _whole_bytes(parts[-1])
                text, done = text + described, done + length * rest.width
                if fits:
                    break
                rest = rest._replace(start=rest.start + length, length=rest.length - length)
            elif not parts:
                raise ValueError(
                    f"the names of {whole.weight.names[0]!s:.200} take {_text.size(described)}, "
                    "which is too much for a message"
                )
            yield parts
            parts, room, text = [], _room(done, total, max_bytes, senders), 0
    yield parts


def _room(done: int, total: int, max_bytes: int, senders: int) -> int:
    """The bytes for the parts of the message that follows `done` of a step's `total`.

    Finding, sending and applying overlap, except for the first message's finding and the last one's
    applying. So those are small, and a step has several messages even if it would fit in one.
    """
    tapered = min(3 * done, (total - done) * 4 // 5)
    if senders == 1:
        size = max(min(tapered, total // _LEAST_MESSAGES), _SMALL_BYTES)
    else:  # The receiver pays for every sender's messages, so each makes fewer.
        size = max(tapered, 2 * _SMALL_BYTES if done else _SMALL_BYTES)
    return min(size, max_bytes) - FIXED_BYTES - _SPARE_BYTES
