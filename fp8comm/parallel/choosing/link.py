"""What a hook sends on one link, and the few samples of that which are timed."""

import bisect
import collections
import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from fp8comm.exchange import Topology
from fp8comm.formats import Format
from fp8comm.runtime import Communicator

Run = Callable[[], Sequence[torch.Tensor]]
"""One collective on scratch tensors, with the copies that it needs. It returns new results."""

# Below the first size a call's time is all latency, and above the second mostly bandwidth.
_SIZE_CLASSES = (64 << 10, 4 << 20)
_COLUMN_STEP = 64


class Payload(NamedTuple):
    """The tensors of one collective, such as an FSDP unit's shards or a DDP bucket."""

    formats: tuple[Format, ...]
    shapes: tuple[tuple[int, ...], ...]
    dtype: torch.dtype
    """That of torch's collective."""
    source_dtype: torch.dtype
    """That of the tensors, which for gradients may be narrower."""
    shards: int = 1
    """The whole of each tensor is this many times its shape."""

    @property
    def sizes(self) -> list[int]:
        return [math.prod(shape) for shape in self.shapes]

    @property
    def nbytes(self) -> int:
        return sum(self.sizes) * self.shards * self.dtype.itemsize

    @property
    def is_mostly_exact(self) -> bool:
        pairs = zip(self.formats, self.sizes, strict=True)
        return 2 * sum(size for fmt, size in pairs if fmt.is_exact) > sum(self.sizes)

    def shrunk(self, nbytes: int) -> "Payload":
        """The same tensors with fewer rows, or else shorter ones, in about `nbytes`."""
        if nbytes >= self.nbytes:
            return self
        return self._replace(shapes=tuple(_shrunk(s, nbytes / self.nbytes) for s in self.shapes))


class Link(NamedTuple):
    """The collectives of one side, on one group."""

    side: str
    """One of "weights", which are gathered, and "grads" and "replicas", which are summed."""
    comm: Communicator
    topology: Topology
    mesh: list[Communicator]
    """The groups whose ranks all send on such a link at once, in the same order on each."""
    device: torch.device
    payloads: Sequence[Payload]
    rehearse: Callable[[Payload, Sequence[Format | None]], list[Run]]
    """Gives torch's run, and then ours with each of these formats for `within_nodes`."""

    def samples(self) -> list[tuple[Payload, int]]:
        """A payload for each class of similar ones, with the bytes that it stands for."""
        classes = collections.defaultdict(list)
        for payload in filter(lambda payload: payload.nbytes, self.payloads):
            size_class = bisect.bisect(_SIZE_CLASSES, payload.nbytes)
            classes[size_class, payload.is_mostly_exact].append(payload)
        samples = []
        for members in classes.values():
            members.sort(key=lambda payload: payload.nbytes)
            ends = list(itertools.accumulate(payload.nbytes for payload in members))
            # The one in which the median byte travels.
            samples.append((members[bisect.bisect_left(ends, ends[-1] / 2)], ends[-1]))
        return samples


def _shrunk(shape: tuple[int, ...], fraction: float) -> tuple[int, ...]:
    elements, columns = math.prod(shape) * fraction, math.prod(shape[1:])
    if len(shape) < 2 or not elements:
        return (math.ceil(elements),)
    if elements >= columns:
        return round(elements / columns), columns
    return 1, min(math.ceil(elements / _COLUMN_STEP) * _COLUMN_STEP, columns)
