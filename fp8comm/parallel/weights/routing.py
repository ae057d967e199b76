"""Where a message's parts go: into the receiver's own tensors, or into copies that it holds."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import torch

from fp8comm import kernels, storage
from fp8comm.kernels.changes import Target
from fp8comm.parallel.weights.boxes import Box
from fp8comm.parallel.weights.description import Part
from fp8comm.parallel.weights.model import Held, Local
from fp8comm.parallel.weights.planes import Weight, planes_of
from fp8comm.storage import QuantizedTensorStorage


class Home(NamedTuple):
    """What the receiver knows of one of its tensors."""

    weight: Weight
    copy: Held | None
    """The whole weight, where changes cannot be applied to the tensor itself."""


class Route(NamedTuple):
    """`box` is where `target.tensor` lies in its plane."""

    name: str
    box: Box
    target: Target


class Router:
    """Finds one message's routes. It works on a copy of `homes`, so that a refusal leaves them."""

    def __init__(
        self,
        homes: Mapping[str, Home],
        tensors: Mapping[str, Local] | None,
        device: torch.device,
        is_strict: bool,
    ) -> None:
        self.homes, self._tensors = dict(homes), tensors
        self._device, self._is_strict = device, is_strict
        self.names: list[list[str]] = []
        """For each part, the tensors that it goes to, on this rank or another."""

    def routes(self, parts: Sequence[Part], is_full: bool) -> list[Route]:
        routes = []
        for run, part in enumerate(parts):
            self.names.append(list(receivers := self._receivers(part.weight)))
            for name, local in receivers.items():
                copy = self._home(name, local, part.weight, is_full).copy
                for shard, held in (
                    local.shards.items() if local and copy is None else [(None, copy)]
                ):
                    assert held is not None
                    plane = planes_of(held)[part.plane]
                    box = shard if shard and plane is held else Box.whole(plane.shape)
                    origin = tuple(a - b for a, b in zip(box.offset, part.box.offset, strict=True))
                    routes.append(
                        Route(name, box, Target(run, plane, part.box.size, origin, part.start))
                    )
        return routes

    def check_has_all(self) -> None:
        tensors = self._tensors.values() if self._tensors and self._is_strict else ()
        if missing := sorted({each.names[0] for each in tensors} - set(self.homes)):
            raise ValueError(
                f"the sender has no {_listed(missing)}; strict=False leaves such tensors alone"
            )

    def _receivers(self, weight: Weight) -> Mapping[str, Local | None]:
        if self._tensors is None:
            return {weight.names[0]: None}
        found = [self._tensors[name] for name in weight.names if name in self._tensors]
        if self._is_strict and not found:
            raise ValueError(
                f"the message has {_listed(weight.names)}, which the model lacks; strict=False "
                "skips such tensors"
            )
        return {each.names[0]: each for each in found}

    def _home(self, name: str, local: Local | None, weight: Weight, is_full: bool) -> Home:
        if local:
            _check_fits(local, weight)
        if name not in self.homes:
            if not is_full:
                raise ValueError(f"the message changes {name}, which no full step has brought")
            self.homes[name] = Home(weight, self._copy(local, weight))
        known = self.homes[name].weight
        if known.names != weight.names:
            raise ValueError(
                f"{_listed(known.names)} and {_listed(weight.names)} are one tensor here, but two "
                "on the sender; tie them on both sides or on neither"
            )
        if known != weight:
            raise ValueError(
                f"{name} was {_spelled(known)}, but the message has {_spelled(weight)}"
            )
        return self.homes[name]

    def _copy(self, local: Local | None, weight: Weight) -> Held | None:
        device = self._device
        if local:
            plain = [each for each in local.shards.values() if isinstance(each, torch.Tensor)]
            if weight.format.is_exact or not plain:
                return None
            device = plain[0].device
        if weight.format.is_exact:
            return kernels.empty(weight.shape, weight.dtype, device)
        return storage.allocate(weight.format, torch.Size(weight.shape), weight.dtype, device)


def _check_fits(local: Local, weight: Weight) -> None:
    name = local.names[0]
    if (local.shape, local.dtype) != (weight.shape, weight.dtype):
        advice = "" if local.shape != weight.shape else "; the sender's dtype= chooses that"
        raise ValueError(
            f"{name} is {local.dtype} of shape {local.shape}, but the message has "
            f"{_spelled(weight)}{advice}"
        )
    for held in local.shards.values():
        if isinstance(held, QuantizedTensorStorage):
            if held.format != weight.format or held.columnwise:
                raise ValueError(f"{name} is {held}, but the message has row-wise {weight.format}")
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
