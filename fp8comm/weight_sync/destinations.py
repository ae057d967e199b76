"""Finds where a message's parts go: into the receiver's tensors, or into copies of them."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import torch

from fp8comm import kernels, storage
from fp8comm.kernels import changes
from fp8comm.kernels.changes import Target
from fp8comm.storage import QuantizedTensorStorage
from fp8comm.weight_sync.layout import Box, Weight, WeightPart, planes_of
from fp8comm.weight_sync.model import ModelTensor, ModelView, ShardData
from fp8comm.weight_sync.partial import PartialTensor


class ReceivedWeight(NamedTuple):
    """What the receiver knows of one of its tensors."""

    weight: Weight
    copies: dict[Box, ShardData]
    """Where changes go if the model's tensor cannot take them. A quantized copy is always whole."""


class Destination(NamedTuple):
    """A tensor here that a part is written to. `box` is where it lies in the part's plane."""

    part: int
    name: str
    tensor: torch.Tensor
    box: Box
    target: Target
    is_partial: bool
    """Whether some of the plane may be on none of the receiver's ranks."""


class DestinationFinder:
    """Finds one message's destinations. It adds to `new_received`, so a refusal changes nothing."""

    def __init__(
        self,
        received: dict[str, ReceivedWeight],
        view: ModelView | None,
        device: torch.device,
        is_strict: bool,
    ) -> None:
        self.new_received: dict[str, ReceivedWeight] = {}
        self._received, self._view = received, view
        self._device, self._is_strict = device, is_strict
        self.names: list[list[str]] = []
        """For each part, the tensors that it goes to, on this rank or another."""
        self.altered: list[str] = []
        """The tensors that need other copies than before, since the model has replaced them."""

    def find(self, parts: Sequence[WeightPart], is_full: bool) -> list[Destination]:
        destinations = []
        for index, part in enumerate(parts):
            self.names.append(list(tensors := self._model_tensors(part.weight)))
            for name, local in tensors.items():
                copies = self._look_up(name, local, part.weight, is_full).copies
                is_partial = local is not None and isinstance(local.value, PartialTensor)
                for shard, held in (local.shards if local and not copies else copies).items():
                    plane = planes_of(held)[part.plane]
                    box = shard if plane is held else Box.whole(plane.shape)
                    origin = tuple(a - b for a, b in zip(box.offset, part.box.offset, strict=True))
                    target = Target(index, plane, part.box.size, origin, part.start)
                    lacks_some = is_partial and shard.size != part.weight.shape
                    destinations.append(Destination(index, name, plane, box, target, lacks_some))
        return destinations

    def check_has_all(self, parts: Sequence[WeightPart]) -> None:
        """At a step's end, raise if the model lacks values. `parts` are the last message's."""
        if self._view is None:
            return
        missing = sorted(
            self._view.tensors.keys() - self._received.keys() - self.new_received.keys()
        )
        if missing and self._is_strict:
            raise ValueError(
                f"the sender has no {_listed(missing)}; strict=False leaves such tensors alone"
            )
        if not (self._received or self.new_received) and (missing or parts):
            theirs = f", and the sender {parts[0].weight.names[0]!r:.200}" if parts else ""
            raise ValueError(
                "the sender and the model have no name in common: the model has "
                f"{_listed(missing) if missing else 'no tensors'}{theirs}; give either side a dict "
                "with the other's names"
            )

    def _model_tensors(self, weight: Weight) -> Mapping[str, ModelTensor | None]:
        if self._view is None:
            return {weight.names[0]: None}
        found = [local for local in map(self._view.find, weight.names) if local]
        if self._is_strict and not found:
            raise ValueError(
                f"the message has {_listed(weight.names)}, which the model lacks; strict=False "
                "skips such tensors"
            )
        return {local.names[0]: local for local in found}

    def _look_up(
        self, name: str, local: ModelTensor | None, weight: Weight, is_full: bool
    ) -> ReceivedWeight:
        """What is known of a tensor. A full step may introduce it, and allocates its copies."""
        if local:
            _check_fits(local, weight)
        entry = self.new_received.get(name) or self._received.get(name)
        boxes = self._copied_boxes(local, weight)
        if entry is None and not is_full:
            raise ValueError(
                f"the message changes {name}, which no full step has brought; "
                "update(full=True) starts afresh"
            )
        if entry is None or (entry.weight == weight and list(entry.copies) != boxes):
            if not is_full:
                self.altered.append(name)
            device = next(iter(local.shards.values())).device if local and boxes else self._device
            copies = {box: _allocate(weight, box, device) for box in boxes}
            entry = self.new_received[name] = ReceivedWeight(weight, copies)
        known = entry.weight
        if known.names != weight.names:
            raise ValueError(
                f"{_listed(known.names)} and {_listed(weight.names)} are one tensor here, but two "
                "on the sender; tie them on both sides or on neither"
            )
        if known != weight:
            raise ValueError(
                f"{name} was {_spelled(known)}, but the message has {_spelled(weight)}"
            )
        return entry

    def _copied_boxes(self, local: ModelTensor | None, weight: Weight) -> list[Box]:
        """The boxes of a weight that need a copy; none if changes go into the tensor itself."""
        if local is None or self._view is None:
            return [Box.whole(weight.shape)]
        # A change is a difference, so through two views of one element it would arrive twice.
        overlaps = local.names[0] in self._view.overlapping
        if weight.format.is_exact:
            return list(local.shards) if overlaps or local.dtype != weight.dtype else []
        is_decoded = any(isinstance(held, torch.Tensor) for held in local.shards.values())
        return [Box.whole(weight.shape)] if overlaps or is_decoded else []


def _allocate(weight: Weight, box: Box, device: torch.device) -> ShardData:
    if weight.format.is_exact:
        return kernels.empty(box.size, weight.dtype, device)
    return storage.allocate(weight.format, torch.Size(box.size), weight.dtype, device)


def _check_fits(local: ModelTensor, weight: Weight) -> None:
    name = local.names[0]
    if local.shape != weight.shape or not changes.casts(weight.dtype, local.dtype):
        advice = "" if local.shape != weight.shape else "; the sender's dtype= chooses that"
        raise ValueError(
            f"{name} is {local.dtype} of shape {local.shape}, but the message has "
            f"{_spelled(weight)}{advice}"
        )
    for held in local.shards.values():
        if isinstance(held, QuantizedTensorStorage):
            if held.format != weight.format or held.columnwise:
                raise ValueError(
                    f"{name} is {held}, but the message has row-wise {weight.format}; the sender's "
                    "fmt= and weight_overrides= choose that"
                )
        elif (
            held.is_conj()
            or held.is_neg()
            or (not held.is_contiguous() and storage.overlaps_itself(held))
        ):
            raise ValueError(f"{name} is an expanded or a negated view, and cannot be written")


def _spelled(weight: Weight) -> str:
    return f"{weight.format} {weight.dtype} of shape {weight.shape}"


def _listed(names: Iterable[str]) -> str:
    first, *others = names
    return f"{first!r:.200}" + (f" (and {len(others)} more)" if others else "")
