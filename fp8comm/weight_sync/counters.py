"""What a step moved, and where its time went."""

import contextlib
import dataclasses
import time
from collections.abc import Iterator

import numpy as np

from fp8comm import _text
from fp8comm.kernels.changes import WHOLE_SPAN, Array, Spans


@dataclasses.dataclass
class SyncCounters:
    """One rank's figures for the latest step of a `WeightSender` or a `WeightReceiver`.

    Attributes:
        step: The sender's step; 0 before the first.
        messages: How many were made, or applied.
        nbytes: Their size. A message counts once, however many receivers get it. A full copy for
            a late receiver, beside the others' changes, adds to this and to `messages` alone.
        dense_bytes: The size of the values that they cover, as a plain copy would move them.
        elements: How many values they cover. One of more than four bytes counts for each four.
        changed: How many of those changed. All count in a full step, and so does a span of 32,768
            that travels whole because about half or more changed.
        seconds: The host's time in each phase. A sender has "prepare" (reading the model and
            agreeing) and "find" (converting and comparing), a receiver "check" and "write". In
            `push` and `pull`, "meet" is the wait for the other side to call, and "transfer" all
            later waiting that no other phase hid. On a slow link, a full step also has "deflate"
            and "inflate", and then fewer than `nbytes` travel.
    """

    step: int = 0
    messages: int = 0
    nbytes: int = 0
    dense_bytes: int = 0
    elements: int = 0
    changed: int = 0
    seconds: dict[str, float] = dataclasses.field(default_factory=dict)

    @property
    def changed_share(self) -> float:
        """`changed` as a share of `elements`."""
        return self.changed / max(self.elements, 1)

    @property
    def dense_share(self) -> float:
        """`nbytes` as a share of `dense_bytes`."""
        return self.nbytes / max(self.dense_bytes, 1)

    def __str__(self) -> str:
        phases = (f", {phase} {1000 * seconds:.1f} ms" for phase, seconds in self.seconds.items())
        return (
            f"step {self.step}: {self.changed_share:.2%} changed, {_text.size(self.nbytes)} for "
            f"{_text.size(self.dense_bytes)} dense{''.join(phases)}"
        )


def count_message(
    counters: SyncCounters, nbytes: int, spans: Spans, counts: Array, is_repeat: bool = False
) -> None:
    counters.messages += 1
    counters.nbytes += nbytes
    if is_repeat:
        return
    counters.dense_bytes += int(spans.length @ spans.width)
    counters.elements += int(spans.length.sum())
    counters.changed += int(np.where(counts[:, 0] == WHOLE_SPAN, spans.length, counts[:, 0]).sum())


@contextlib.contextmanager
def timed(seconds: dict[str, float], phase: str) -> Iterator[None]:
    start = time.perf_counter()
    try:
        yield
    finally:
        seconds[phase] = seconds.get(phase, 0.0) + time.perf_counter() - start
