"""Where a message's parts go: into the receiver's own tensors, or into copies that it holds."""

import collections
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import torch

from fp8comm import kernels, storage
from fp8comm.kernels import changes
from fp8comm.kernels.changes import Target
from fp8comm.storage import QuantizedTensorStorage
from fp8comm.weight_sync.boxes import Box
from fp8comm.weight_sync.description import Part
from fp8comm.weight_sync.model import Held, Local
from fp8comm.weight_sync.planes import Weight, planes_of
from fp8comm.weight_sync.reading import Reading


class Home(NamedTuple):
    """What the receiver knows of one of its tensors."""

    weight: Weight
    copies: dict[Box, Held]
    """These take the changes, where the tensor itself cannot. A quantized one is always whole."""


class Route(NamedTuple):
    """`box` is where `target.tensor` lies in its plane."""

    name: str
    box: Box
    target: Target


class Router:
    """Finds one message's routes. It keeps new homes apart, so that a refusal changes nothing."""

    def __init__(
        self,
        homes: dict[str, Home],
        reading: Reading | None,
        device: torch.device,
        is_strict: bool,
    ) -> None:
        self.new_homes: dict[str, Home] = {}
        self._homes, self._reading = collections.ChainMap(self.new_homes, homes), reading
        self._device, self._is_strict = device, is_strict
        self.names: list[list[str]] = []
        """For each part, the tensors that it goes to, on this rank or another."""

    def routes(self, parts: Sequence[Part], is_full: bool) -> list[Route]:
        routes = []
        for run, part in enumerate(parts):
            self.names.append(list(receivers := self._receivers(part.weight)))
            for name, local in receivers.items():
                copies = self._home(name, local, part.weight, is_full).copies
                for shard, held in (local.shards if local and not copies else copies).items():
                    plane = planes_of(held)[part.plane]
                    box = shard if plane is held else Box.whole(plane.shape)
                    origin = tuple(a - b for a, b in zip(box.offset, part.box.offset, strict=True))
                    routes.append(
                        Route(name, box, Target(run, plane, part.box.size, origin, part.start))
                    )
        return routes

    def check_has_all(self, parts: Sequence[Part]) -> None:
        """At a step's last message, whose parts these are."""
        if self._reading is None:
            return
        missing = sorted(set(self._reading.tensors) - set(self._homes))
        if missing and self._is_strict:
            raise ValueError(
                f"the sender has no {_listed(missing)}; strict=False leaves such tensors alone"
            )
        if not self._homes and (missing or parts):
            theirs = f", and the sender {parts[0].weight.names[0]!r:.200}" if parts else ""
            raise ValueError(
                "the sender and the model have no name in common: the model has "
                f"{_listed(missing) if missing else 'no tensors'}{theirs}; give either side a dict "
                "with the other's names"
            )

    def _receivers(self, weight: Weight) -> Mapping[str, Local | None]:
        if self._reading is None:
            return {weight.names[0]: None}
        found = [local for local in map(self._reading.find, weight.names) if local]
        if self._is_strict and not found:
            raise ValueError(
                f"the message has {_listed(weight.names)}, which the model lacks; strict=False "
                "skips such tensors"
            )
        return {local.names[0]: local for local in found}

    def _home(self, name: str, local: Local | None, weight: Weight, is_full: bool) -> Home:
        if local:
            _check_fits(local, weight)
        home, boxes = self._homes.get(name), self._copied_boxes(local, weight)
        if home is None or (home.weight == weight and list(home.copies) != boxes):
            if not is_full:
                raise ValueError(
                    f"the message changes {name}, which no full step has brought as it is now; "
                    "update(full=True) starts afresh"
                )
            device = next(iter(local.shards.values())).device if local and boxes else self._device
            copies = {box: _allocate(weight, box, device) for box in boxes}
            home = self.new_homes[name] = Home(weight, copies)
        known = home.weight
        if known.names != weight.names:
            raise ValueError(
                f"{_listed(known.names)} and {_listed(weight.names)} are one tensor here, but two "
                "on the sender; tie them on both sides or on neither"
            )
        if known != weight:
            raise ValueError(
                f"{name} was {_spelled(known)}, but the message has {_spelled(weight)}"
            )
        return home

    def _copied_boxes(self, local: Local | None, weight: Weight) -> list[Box]:
        """The boxes of a weight that need a copy; none if changes go into the tensor itself."""
        if local is None or self._reading is None:
            return [Box.whole(weight.shape)]
        # A change is a difference, so through two views of one element it would arrive twice.
        overlaps = local.names[0] in self._reading.overlapping
        if weight.format.is_exact:
            return list(local.shards) if overlaps or local.dtype != weight.dtype else []
        is_decoded = any(isinstance(held, torch.Tensor) for held in local.shards.values())
        return [Box.whole(weight.shape)] if overlaps or is_decoded else []


def _allocate(weight: Weight, box: Box, device: torch.device) -> Held:
    if weight.format.is_exact:
        return kernels.empty(box.size, weight.dtype, device)
    return storage.allocate(weight.format, torch.Size(box.size), weight.dtype, device)


def _check_fits(local: Local, weight: Weight) -> None:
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
