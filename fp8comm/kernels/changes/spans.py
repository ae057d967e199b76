"""What the kernels for changes work on.

A *word* is an element, or four bytes of a wider one. A *run* is some consecutive words of a tensor.
It is cut into *spans*, and each span has a *record* of its changed words. A change is stored as a
difference of one byte, or else as an *escape*: the whole new word.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

SPAN_WORDS = 1 << 15
PAGE_WORDS = 256
WHOLE_SPAN = 0xFFFF
"""Stands for a span's number of changes when its record is simply all its words."""

Array = np.ndarray[Any, Any]


def word_bytes(dtype: torch.dtype) -> int:
    return min(dtype.itemsize, 4)


class Source(NamedTuple):
    """A run's words: those of the contiguous `tensor` as `dtype`, from `start` on."""

    tensor: torch.Tensor
    dtype: torch.dtype
    start: int


class Target(NamedTuple):
    """Where a run is written: from word `start` on, in a row-major array of shape `box`.

    `tensor` holds the part of that array that begins at `origin`. Other words are skipped.
    """

    run: int
    tensor: torch.Tensor | None = None
    box: tuple[int, ...] = ()
    origin: tuple[int, ...] = ()
    start: int = 0


class Spans:
    """Runs of these lengths and bytes per word, cut into spans.

    `per_run` has an entry for each run, and the other arrays one for each span. `reference_at` and
    `slot_at` are a span's offsets in the copy of the words last sent, and in the scratch buffer.
    """

    def __init__(self, lengths: Sequence[int], widths: Sequence[int]) -> None:
        self.runs = tuple(zip(lengths, widths, strict=True))
        words = np.array(lengths, dtype=np.int64)
        self.per_run = -(-words // SPAN_WORDS)
        self.run, place = repeated(self.per_run)
        self.start = place * SPAN_WORDS
        self.length = np.minimum(words[self.run] - self.start, SPAN_WORDS)
        self.width = np.array(widths, dtype=np.int64)[self.run]
        room = (self.length * self.width + 15) & -16
        self.reference_at, self.reference_bytes = starts(room), int(room.sum())
        self.slot_at, self.scratch_bytes = starts(2 * room + 16), int((2 * room + 16).sum())

    def __len__(self) -> int:
        return len(self.run)

    def record_bytes(self, counts: Array) -> Array:
        """The size of each span's record. `counts` has its numbers of changes and of escapes."""
        changes, escapes = counts.T
        marks = (changes + -(-self.length // PAGE_WORDS) + 7) // 8 * (changes > 0)
        marked = 2 * changes + escapes * self.width + marks
        return (np.where(changes == WHOLE_SPAN, self.length * self.width, marked) + 3) & -4

    def allow(self, counts: Array) -> bool:
        """Whether records can have these numbers of changes and of escapes."""
        changes, escapes = counts.T
        fits = (changes >= 0) & (2 * changes <= self.length) & (escapes >= 0) & (escapes <= changes)
        return bool((fits | ((changes == WHOLE_SPAN) & (escapes == 0))).all())


@dataclasses.dataclass(eq=False)
class Deliveries:
    """The records in `body`, and where they go. A *row* is one span of one target."""

    spans: Spans
    counts: Array
    body: torch.Tensor
    targets: Sequence[Target]
    audited: Array | bool = False
    """For each row, whether `check` reads all the words that its target holds."""
    prepared: Any = None
    """The native backend's tables, which `check` builds and `write` reuses."""

    @functools.cached_property
    def per_target(self) -> Array:
        return self.spans.per_run[[target.run for target in self.targets]]

    @functools.cached_property
    def rows(self) -> tuple[Array, Array]:
        """For each span of each target: the target's index, and the span's."""
        target, place = repeated(self.per_target)
        first = starts(self.spans.per_run)[[target.run for target in self.targets]]
        return target, first[target] + place


class Outcomes(NamedTuple):
    """What `check` has found, with an entry for each row."""

    replaced: Array
    """The checksum of the words that the row would change."""
    checksum: Array
    """The checksum of the row's record."""
    is_malformed: Array
    held: Array
    """If it is audited, the checksum of the target's words in the span, leaving out zeros."""
    added: Array
    """What writing adds to that checksum. A whole span starts it from 0."""


def starts(sizes: Array) -> Array:
    return np.cumsum(sizes) - sizes


def repeated(counts: Array) -> tuple[Array, Array]:
    """For groups of these sizes, each member's group, and its place within the group."""
    index = np.repeat(np.arange(len(counts)), counts)
    return index, np.arange(len(index)) - starts(counts)[index]


def sums(values: Array, counts: Array) -> list[int]:
    """The sums of consecutive groups of `values` with these sizes, modulo 2^32."""
    totals = np.concatenate([[0], np.cumsum(values, dtype=np.int64)])
    return ((totals[np.cumsum(counts)] - totals[starts(counts)]) & 0xFFFFFFFF).tolist()
