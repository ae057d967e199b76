"""Cuts a rank's shards into pieces, each of which gives one message at every step."""

from collections.abc import Iterable, Iterator, Sequence

import torch

from fp8comm import _streams, _text, kernels
from fp8comm.formats import ceil_div
from fp8comm.kernels import changes
from fp8comm.weight_sync import description, message
from fp8comm.weight_sync.description import Part

_CUT_WORDS = 64  # Keeps the rest of a tensor aligned for vector loads.
_SPARE_BYTES = 32  # For the digits of a part's start and length, its checksum, and padding.


class Piece:
    def __init__(self, parts: Sequence[Part], device: torch.device, is_pinned: bool) -> None:
        self.parts, self.spans = parts, message.spans_of(parts)
        self._described = description.encode(parts)
        size = (self.spans.reference_bytes,)
        self.reference = (
            torch.empty(size, dtype=torch.uint8, device=device, pin_memory=True)
            if is_pinned
            else kernels.empty(size, torch.uint8, device)
        ).zero_()

    def message(
        self, position: message.Position, sources: Sequence[changes.Source], scratch: torch.Tensor
    ) -> torch.Tensor:
        """Compare the sources with the reference, which then equals them."""
        known = self.reference.to(
            device=scratch.device, non_blocking=_streams.has_streams(scratch.device)
        )
        findings = changes.find(self.spans, sources, known, scratch, bool(position.is_full))
        head, counts = (
            message.head(position, self._described, self.spans, findings),
            findings[:, :2],
        )
        size = len(head) + int(self.spans.record_bytes(counts).sum())
        out = kernels.empty((size,), torch.uint8, known.device)
        out[: len(head)] = _streams.upload(head, known.device)
        changes.join(self.spans, counts, known, scratch, out[len(head) :])
        if known is not self.reference:
            self.reference.copy_(known, non_blocking=True)
        return out


def cut(wholes: Iterable[Part], max_bytes: int) -> Iterator[list[Part]]:
    """So that no message has more than `max_bytes`, even if every word changes. At least one."""
    parts: list[Part] = []
    empty = room = max_bytes - message.FIXED_BYTES - _SPARE_BYTES
    text = 0
    for whole in wholes:
        rest, described = (
            whole._replace(length=whole.box_words),
            len(whole.to_json()) + _SPARE_BYTES,
        )
        while True:
            free = room - described - 4 * ceil_div(room, changes.SPAN_WORDS * rest.width)
            fits = free >= rest.length * rest.width
            length = rest.length if fits else free // rest.width // _CUT_WORDS * _CUT_WORDS
            if (fits or length > 0) and text + described < description.MAX_DESCRIPTION_BYTES:
                parts.append(rest._replace(length=length))
                room -= described + length * rest.width + 4 * ceil_div(length, changes.SPAN_WORDS)
                text += described
                if fits:
                    break
                rest = rest._replace(start=rest.start + length, length=rest.length - length)
            elif not parts:
                raise ValueError(
                    f"the names of {whole.weight.names[0]!s:.200} take {_text.size(described)}, "
                    "which is too much for a message"
                )
            yield parts
            parts, room, text = [], empty, 0
    yield parts
