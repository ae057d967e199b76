"""Fills the receiver's tensors that cannot take changes themselves, from its copies of them.

Those are tensors whose weight arrives quantized or in a wider dtype, and tensors that overlap.
"""

from collections.abc import Iterable, Mapping, Set

import numpy as np
import torch

from fp8comm.kernels import changes
from fp8comm.kernels.changes import Array
from fp8comm.storage import QuantizedTensorStorage
from fp8comm.weight_sync import ledger
from fp8comm.weight_sync.boxes import Box
from fp8comm.weight_sync.model import Local
from fp8comm.weight_sync.planes import planes_of
from fp8comm.weight_sync.reading import Reading
from fp8comm.weight_sync.routing import Home

Planes = dict[tuple[str, Box, int], torch.Tensor]
"""By a tensor's name, a shard of it, and the plane's number."""


class Mirrors:
    def __init__(self) -> None:
        self._checksums: dict[tuple[str, Box, int], Array] = {}

    def fill(
        self, reading: Reading, homes: Mapping[str, Home], changed: Set[str], step: int
    ) -> None:
        """Write the tensors that this step changed, and mend those altered here."""
        names = {name for name in reading.tensors if name in homes and homes[name].copies}
        still, overlapping = names - changed, names & reading.overlapping
        written = (names & changed) | self._altered(_planes(reading, still), step)
        self._checksums = {
            key: of_spans for key, of_spans in self._checksums.items() if key[0] not in written
        }
        for name in sorted(written):
            _write(reading.tensors[name], homes[name])
            if name in overlapping:  # Now, before the next one overwrites it.
                self._record(_planes(reading, [name]))
        # What changes at every step is overwritten at every step, and needs no checksum.
        self._record(_planes(reading, (written & still) - overlapping))
        if written & overlapping and (lost := self._altered(_planes(reading, overlapping), None)):
            raise ValueError(
                f"{min(lost)} shares memory with another tensor here, but the sender has different "
                "values for them; tie them on both sides, in an exact format, or on neither"
            )

    def _record(self, planes: Planes) -> None:
        self._checksums.update(zip(planes, changes.checksums(list(planes.values())), strict=True))

    def _altered(self, planes: Planes, step: int | None) -> set[str]:
        """The tensors that have no checksum or another. Without a step, it reads every span."""
        known = {key: self._checksums[key] for key in planes if key in self._checksums}
        altered = {key[0] for key in planes if key not in known}
        if known:
            expected = np.concatenate(list(known.values()))
            lengths = np.array(list(map(len, known.values())))
            is_due = (
                np.full(len(expected), True)
                if step is None
                else ledger.due(expected, lengths, step)
            )
            marks = np.split(is_due, np.cumsum(lengths)[:-1])
            found = np.concatenate(changes.checksums([planes[key] for key in known], marks))
            keys, differing = (
                list(known),
                changes.repeated(lengths)[0][is_due & (found != expected)],
            )
            altered.update(keys[index][0] for index in differing)
        return altered


def _planes(reading: Reading, names: Iterable[str]) -> Planes:
    return {
        (name, box, index): plane
        for name in names
        for box, held in reading.tensors[name].shards.items()
        for index, plane in enumerate(planes_of(held))
    }


@torch.inference_mode()
def _write(local: Local, home: Home) -> None:
    decoded = None
    for box, shard in local.shards.items():
        copy = home.copies.get(box, next(iter(home.copies.values())))
        if isinstance(copy, QuantizedTensorStorage) and isinstance(shard, torch.Tensor):
            decoded = copy.dequantize() if decoded is None else decoded
            copy = box.of(decoded)
        for plane, values in zip(planes_of(shard), planes_of(copy), strict=True):
            plane.copy_(values)
