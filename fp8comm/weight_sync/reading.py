"""The receiver's tensors: finds them by a message's names, and tells which of them share memory."""

import functools
import types
from typing import Any

import numpy as np
import torch

from fp8comm.parallel import selection
from fp8comm.weight_sync import model as models
from fp8comm.weight_sync.model import Local, Model
from fp8comm.weight_sync.planes import planes_of

# Past this, numpy gives up on two views, and they count as overlapping. Its stubs lack the int.
_MAX_WORK: Any = 100_000


class Reading:
    """The model as it is now. One reading serves all messages of a step."""

    def __init__(self, model: Model) -> None:
        self.tensors = {local.names[0]: local for local in models.read(model)}
        by_name = {name: local for local in self.tensors.values() for name in local.names}
        self._by_name = {
            spelling: by_name[name] for spelling, name in models.other_spellings(model, by_name)
        } | by_name

    def find(self, name: str) -> Local | None:
        return self._by_name.get(name) or self._by_name.get(selection.unwrapped(name))

    def addresses(self) -> list[tuple[Any, ...]]:
        return [(name, x.device, x.data_ptr(), x.shape, x.stride()) for name, x in self._planes()]

    @functools.cached_property
    def overlapping(self) -> set[str]:
        """The tensors that share an element with another, and are not simply tied to it."""
        found: set[str] = set()
        reaching: list[tuple[str, torch.Tensor, int]] = []
        planes = sorted(self._planes(), key=lambda plane: plane[1].data_ptr())
        for name, x in planes:
            reaching = [earlier for earlier in reaching if earlier[2] > x.data_ptr()]
            for other, y, _ in reaching:
                if other != name and _share_memory(x, y):
                    found.update((name, other))
            reaching.append((name, x, _end(x)))
        return found

    def _planes(self) -> list[tuple[str, torch.Tensor]]:
        return [
            (name, plane)
            for name, local in self.tensors.items()
            for held in local.shards.values()
            for plane in planes_of(held)
            if plane.numel()
        ]


def _end(x: torch.Tensor) -> int:
    last = sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))
    return x.data_ptr() + (last + 1) * x.itemsize


def _share_memory(x: torch.Tensor, y: torch.Tensor) -> bool:
    try:
        return x.device == y.device and np.shares_memory(_outline(x), _outline(y), _MAX_WORK)
    except RuntimeError:  # numpy's TooHardError.
        return True


def _outline(x: torch.Tensor) -> Any:
    """An array with the tensor's addresses. They may be a GPU's, so it must never be read."""
    interface = {
        "version": 3,
        "data": (x.data_ptr(), True),
        "typestr": f"|V{x.itemsize}",
        "shape": tuple(x.shape),
        "strides": tuple(stride * x.itemsize for stride in x.stride()),
    }
    return np.asarray(types.SimpleNamespace(__array_interface__=interface))
