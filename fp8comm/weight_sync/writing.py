"""Writes to the receiver's tensors, and notices if something else has written there.

The receiver keeps a checksum of each span of words. A message's changes update it without reading
the rest of the span. Each step *audits* some spans: it reads them whole, and compares.
"""

import collections
from collections.abc import Hashable, Iterable, Mapping, Sequence, Set

import numpy as np
import torch

from fp8comm import _torch_private, serialization
from fp8comm.kernels import changes
from fp8comm.kernels.changes import Array
from fp8comm.storage import QuantizedTensorStorage
from fp8comm.weight_sync.destinations import Destination, ReceivedWeight
from fp8comm.weight_sync.layout import Box, planes_of
from fp8comm.weight_sync.message import WeightMessage, records_checksum
from fp8comm.weight_sync.model import ModelTensor, ModelView, PlaneKey

_AUDIT_STEPS = 8


def _due_for_audit(checksums: Array, per_tensor: Array, step: int) -> Array:
    """Which spans to read in this step. `per_tensor` says how many of them each tensor has.

    Every span is read once in `_AUDIT_STEPS` steps. So that a zeroed tensor is noticed at once,
    each step also reads one span of each tensor that should not be all zeros, if it has one.
    """
    tensor, place = changes.repeated(per_tensor)
    is_due, has_values = (place + step % _AUDIT_STEPS) % _AUDIT_STEPS == 0, checksums != 0
    is_covered = np.bincount(tensor[is_due & has_values], minlength=len(per_tensor)) > 0
    candidates = np.flatnonzero(has_values & ~is_covered[tensor])
    is_due[candidates[np.unique(tensor[candidates], return_index=True)[1]]] = True
    return is_due


Replaced = tuple[int, str, Box, int]
"""A part, a tensor's name, a box of it, and the checksum of what the part replaces in that box."""
Checksums = dict[Hashable, Array]
"""For each destination, the checksums of its spans as the last message left them."""


class PendingWrite:
    """One message, checked against the tensors that it would change. Only `write` changes them.

    Raises `ValueError` if its records are damaged. With `trusts_unknown`, a destination that has no
    checksums yet gets them from its present values.
    """

    def __init__(
        self,
        message: WeightMessage,
        destinations: Sequence[Destination],
        checksums: Checksums,
        trusts_unknown: bool,
    ) -> None:
        self._trusts_unknown = trusts_unknown
        self._message, self._destinations, self._checksums = message, destinations, checksums
        self._launches: list[changes.Deliveries] = []
        self._new_checksums: Checksums = {}
        self.altered: list[str] = []
        """Tensors that failed this step's audit."""
        self.replaced: list[Replaced] = []
        by_device = collections.defaultdict(list)
        for destination in destinations:
            by_device[destination.tensor.device].append(destination)
        # Parts that nothing here takes are still read, for the message's checksum.
        taken = {destination.part for destination in destinations}
        untaken = set(range(len(message.parts))) - taken
        of_records = np.zeros(len(message.spans), dtype=np.int64)
        for device, own in by_device.items() or [(message.body.device, [])]:
            targets = [destination.target for destination in own]
            targets += map(changes.Target, untaken)
            body, untaken = serialization.aligned(message.body.to(device=device)), set()
            launch = changes.Deliveries(message.spans, message.counts, body, targets)
            of_records[launch.rows[1]] = self._check(launch, own)
            self._launches.append(launch)
        if records_checksum(of_records) != message.records_checksum:
            raise ValueError("the message is damaged: the checksum of its changes does not match")

    def find_altered(self, of_all_ranks: Iterable[Replaced]) -> str | None:
        """A tensor that lacks the values that the message replaces, by all ranks' `replaced`.

        A part's checksum is the sum over its shards, and replicas must agree on each.
        """
        shards = collections.defaultdict[tuple[int, str], set[tuple[Box, int]]](set)
        for part, name, box, checksum in of_all_ranks:
            shards[part, name].add((box, checksum))
        for (part, name), found in shards.items():
            total = sum(checksum for _, checksum in found) & 0xFFFFFFFF
            if total != self._message.replaced[part] or len(dict(found)) < len(found):
                return name
        return None

    def write(self) -> None:
        with torch.inference_mode():
            for launch in self._launches:
                changes.write(launch)
        is_changed = self._message.changed_parts()
        written = [place.tensor for place in self._destinations if is_changed[place.part]]
        _torch_private.increment_version(written)
        self._checksums.update(self._new_checksums)

    def _check(self, launch: changes.Deliveries, destinations: Sequence[Destination]) -> Array:
        """Read one device's records and targets, and return the records' checksums.

        `destinations` are the launch's first targets; the others have no tensor.
        """
        position, (target, span) = self._message.position, launch.rows
        ends = np.cumsum(launch.per_target).tolist()
        rows = {
            self._key(destination): (destination, slice(start, end))
            for destination, start, end in zip(destinations, [0, *ends], ends, strict=False)
        }
        expected = np.zeros(len(span), dtype=np.int64)
        is_unknown = np.zeros(len(span), dtype=bool)
        if not position.is_full:
            for key, (destination, own) in rows.items():
                if key in self._checksums:
                    expected[own] = self._checksums[key]
                elif self._trusts_unknown:
                    is_unknown[own] = True
                else:  # It has been sharded anew.
                    self.altered.append(destination.name)
            launch.audited = is_unknown | _due_for_audit(expected, launch.per_target, position.step)
        found = changes.check(launch)
        if found.is_malformed.any():
            raise ValueError("the message is damaged: a record of its changes is malformed")
        expected = np.where(is_unknown, found.held, expected)
        differing = target[launch.audited & (found.held != expected)]
        self.altered += [destinations[index].name for index in differing[:1]]
        kept = np.where(launch.counts[span, 0] == changes.WHOLE_SPAN, 0, expected)
        after = (kept + found.added) & 0xFFFFFFFF
        self._new_checksums.update({key: after[own] for key, (_, own) in rows.items()})
        totals = changes.sums(found.replaced, launch.per_target)
        for place, total in zip(destinations, totals, strict=False):
            if not place.is_partial:  # Its sum would never be complete, so the audit must do.
                self.replaced.append((place.part, place.name, place.box, total))
        return found.checksum

    def _key(self, destination: Destination) -> Hashable:
        return destination.name, destination.box, self._message.parts[destination.part][1:]


class CopyFiller:
    """Fills the model's tensors that cannot take changes directly, from the receiver's copies.

    Those are tensors that arrive quantized or in a wider dtype, and tensors that overlap.
    """

    def __init__(self) -> None:
        self._checksums: dict[PlaneKey, Array] = {}

    def fill(
        self, view: ModelView, received: Mapping[str, ReceivedWeight], changed: Set[str], step: int
    ) -> None:
        """Write the tensors that this step changed, and mend those altered here."""
        names = {name for name in view.tensors if name in received and received[name].copies}
        unchanged, overlapping = names - changed, names & view.overlapping
        written = (names & changed) | self._altered(view.planes(unchanged), step)
        self._checksums = {
            key: of_spans for key, of_spans in self._checksums.items() if key[0] not in written
        }
        for name in sorted(written):
            _fill_from_copy(view.tensors[name], received[name])
            if name in overlapping:  # Now, before the next one overwrites it.
                self._record(view.planes([name]))
        # What changes at every step is overwritten at every step, and needs no checksum.
        self._record(view.planes((written & unchanged) - overlapping))
        if written & overlapping and (lost := self._altered(view.planes(overlapping), None)):
            raise ValueError(
                f"{min(lost)} shares memory with another tensor here, but the sender has different "
                "values for them; tie them on both sides, in an exact format, or on neither"
            )

    def _record(self, planes: dict[PlaneKey, torch.Tensor]) -> None:
        self._checksums.update(zip(planes, changes.checksums(list(planes.values())), strict=True))

    def _altered(self, planes: dict[PlaneKey, torch.Tensor], step: int | None) -> set[str]:
        """The tensors whose checksums are missing or wrong. Without a step, audit every span."""
        known = {key: self._checksums[key] for key in planes if key in self._checksums}
        altered = {key[0] for key in planes if key not in known}
        if known:
            expected = np.concatenate(list(known.values()))
            lengths = np.array(list(map(len, known.values())))
            is_due = np.full(len(expected), True)
            if step is not None:
                is_due = _due_for_audit(expected, lengths, step)
            marks = np.split(is_due, np.cumsum(lengths)[:-1])
            found = np.concatenate(changes.checksums([planes[key] for key in known], marks))
            keys = list(known)
            differing = changes.repeated(lengths)[0][is_due & (found != expected)]
            altered.update(keys[index][0] for index in differing)
        return altered


@torch.inference_mode()
def _fill_from_copy(local: ModelTensor, source: ReceivedWeight) -> None:
    decoded = None
    for box, shard in local.shards.items():
        copy = source.copies.get(box, next(iter(source.copies.values())))
        if isinstance(copy, QuantizedTensorStorage) and isinstance(shard, torch.Tensor):
            decoded = copy.dequantize() if decoded is None else decoded
            copy = box.of(decoded)
        for plane, values in zip(planes_of(shard), planes_of(copy), strict=True):
            plane.copy_(values)
