"""The kernels for changes in plain PyTorch, one span at a time. Words are held as int64."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from fp8comm.formats import ceil_div
from fp8comm.kernels.changes.spans import (
    PAGE_WORDS,
    WHOLE_SPAN,
    Array,
    Deliveries,
    Source,
    Spans,
    Target,
    starts,
    word_bytes,
)
from fp8comm.kernels.stochastic import mix

_LOW = 0xFFFFFFFF
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32}


def find(
    spans: Spans,
    sources: Sequence[Source],
    known: Tensor,
    scratch: Tensor,
    findings: Tensor,
    is_full: bool,
) -> None:
    cast = [(x.detach().view(-1).to(dtype).view(torch.uint8), first) for x, dtype, first in sources]
    columns = spans.run, spans.start, spans.length, spans.width, spans.reference_at, spans.slot_at
    for row, (run, start, length, width, at, slot) in enumerate(zip(*columns, strict=True)):
        source, first = cast[run]
        new, old = source[(first + start) * width :][: length * width], known[at:][: length * width]
        before, after = _to_words(old, width), _to_words(new, width)
        old.copy_(new)
        index = (before != after).nonzero().view(-1)
        record, escapes = _record(index, before[index], after[index], length, width)
        counts = [len(index), escapes]
        if is_full or 2 * len(index) > length or len(record) >= length * width:
            record, counts = _padded(new), [WHOLE_SPAN, 0]
        else:
            scratch[slot:][: len(record)] = record
        replaced = 0 if is_full else _checksum(index, before[index])
        findings[row] = torch.tensor([*counts, replaced, _checksum_of_bytes(record)])


def join(spans: Spans, counts: Array, known: Tensor, scratch: Tensor, body: Tensor) -> None:
    columns = counts[:, 0], spans.reference_at, spans.slot_at, spans.record_bytes(counts)
    records = [
        (known[at:] if changes == WHOLE_SPAN else scratch[slot:])[:size]
        for changes, at, slot, size in zip(*columns, strict=True)
    ]
    torch.cat(records, out=body)


def apply(deliveries: Deliveries, outcomes: Tensor | None) -> None:
    spans, sizes = deliveries.spans, deliveries.spans.record_bytes(deliveries.counts)
    audited = np.broadcast_to(deliveries.audited, deliveries.rows[0].shape)
    for row, (which, span) in enumerate(zip(*deliveries.rows, strict=True)):
        record = deliveries.body[starts(sizes)[span] :][: sizes[span]]
        target, width = deliveries.targets[which], int(spans.width[span])
        read = _read(record, int(spans.length[span]), width, *deliveries.counts[span].tolist())
        first, is_whole = target.start + spans.start[span], deliveries.counts[span, 0] == WHOLE_SPAN
        replaced = of_held = added = 0
        if audited[row] and target.tensor is not None:
            index = _arange(int(spans.length[span]), record)
            held, places, is_inside = _locate(target, index + first)
            of_held = _checksum_held(index[is_inside], held[places].long() % 256**width)
        if read is not None and target.tensor is not None:
            held, places, is_inside = _locate(target, read[0] + first)
            index, steps, words = (column[is_inside] for column in read)
            before = held[places].long() % 256**width
            after = torch.where(steps == 0, words, before + steps) % 256**width
            if outcomes is None:
                held[places] = after.to(held.dtype)
            counted = (before != after) | (not is_whole)
            replaced = _checksum(index[counted], before[counted])
            added = _checksum_held(index, after) - _checksum_held(index, before) * (not is_whole)
        if outcomes is not None:
            checksum = _checksum_of_bytes(record)
            outcomes[row] = torch.tensor([replaced, checksum, read is None, of_held, added & _LOW])


def _record(
    index: Tensor, before: Tensor, after: Tensor, length: int, width: int
) -> tuple[Tensor, int]:
    """The record of these changes, and how many of them are escapes."""
    if not len(index):
        return index.to(torch.uint8), 0
    steps = (after - before).to(_INTEGERS[width]).long()
    escapes = steps != steps.to(torch.int8)
    pairs = torch.stack([index % PAGE_WORDS, steps * ~escapes], dim=1)
    escaped = after[escapes, None] >> 8 * _arange(width, index)
    marks = index.new_zeros(ceil_div(len(index) + ceil_div(length, PAGE_WORDS), 8), 8)
    marks.view(-1)[_arange(len(index), index) + index // PAGE_WORDS] = 1
    sections = pairs.view(-1), escaped.view(-1), (marks << _arange(8, index)).sum(1)
    return _padded(torch.cat(sections).to(torch.uint8)), len(escaped)


def _read(
    record: Tensor, length: int, width: int, changes: int, escapes: int
) -> tuple[Tensor, Tensor, Tensor] | None:
    """Each change's index, its step, and its word where the step is 0. None if it is malformed."""
    if changes == WHOLE_SPAN:
        index = _arange(length, record)
        return index, torch.zeros_like(index), _to_words(record[: length * width], width)
    mark_bytes = ceil_div(changes + ceil_div(length, PAGE_WORDS), 8) if changes else 0
    pairs, escaped, marks, _ = record.tensor_split(
        [2 * changes, 2 * changes + escapes * width, 2 * changes + escapes * width + mark_bytes]
    )
    steps = pairs[1::2].to(torch.int8).long()
    marked = (marks[:, None] >> _arange(8, record) & 1).view(-1).nonzero().view(-1)
    if len(marked) != changes or (steps == 0).sum() != escapes:
        return None
    index = (marked - _arange(changes, record)) * PAGE_WORDS + pairs[::2]
    if (index >= length).any() or (index.diff() <= 0).any():
        return None
    words = torch.zeros_like(index).masked_scatter(steps == 0, _to_words(escaped, width))
    return index, steps, words


def _locate(target: Target, index: Tensor) -> tuple[Tensor, tuple[Tensor, ...], Tensor]:
    """The target viewed as words, the coordinates of `index` in it, and a mask of those inside."""
    assert target.tensor is not None
    held = target.tensor.detach().unsqueeze(-1).view(_INTEGERS[word_bytes(target.tensor.dtype)])
    in_box = torch.unravel_index(index, (*target.box, held.shape[-1]))
    places = torch.stack(in_box, dim=1) - index.new_tensor([*target.origin, 0])
    is_inside = ((places >= 0) & (places < index.new_tensor(held.shape))).all(1)
    return held, places[is_inside].unbind(1), is_inside


def _to_words(raw: Tensor, width: int) -> Tensor:
    return (raw.view(-1, width).long() << 8 * _arange(width, raw)).sum(1)


def _checksum(index: Tensor, words: Tensor) -> int:
    return int(mix((words + (index + 1) * 0x9E3779B9) & _LOW).sum()) & _LOW


def _checksum_held(index: Tensor, words: Tensor) -> int:
    return _checksum(index[words != 0], words[words != 0])


def _checksum_of_bytes(record: Tensor) -> int:
    return _checksum(_arange(len(record) // 4, record), _to_words(record, 4))


def _padded(record: Tensor) -> Tensor:
    return torch.nn.functional.pad(record, (0, -len(record) % 4))


def _arange(count: int, like: Tensor) -> Tensor:
    return torch.arange(count, device=like.device)
