"""Chooses between the native kernels and the reference."""

import contextlib
from types import ModuleType
from typing import Any

import torch

from fp8comm import _text
from fp8comm.kernels import native, reference

# Not thread-local: autograd and the collectives' workers run on other threads.
_selected = "native"


def use_backend(name: str) -> contextlib.AbstractContextManager[None]:
    """Choose the kernels inside a `with` block, for every thread. Both give the same bytes.

    Args:
        name: "native", the default, or "reference", which is plain PyTorch and slow.
    """
    if name not in ("reference", "native"):
        raise ValueError(f"the backend is 'reference' or 'native', but got {name!r}")
    return _BackendChoice(name)


class _BackendChoice(contextlib.ContextDecorator):
    """Selects a backend while it is entered, and warns if it is dropped without that."""

    def __init__(self, name: str) -> None:
        self._name, self._previous, self._was_used = name, list[str](), False

    def __call__(self, function: Any) -> Any:
        self._was_used = True
        return super().__call__(function)

    def __enter__(self) -> None:
        global _selected
        self._previous.append(_selected)
        _selected, self._was_used = self._name, True

    def __exit__(self, *error: object) -> None:
        global _selected
        _selected = self._previous.pop()

    def __del__(self) -> None:
        if not self._was_used:
            _text.warn(f"this did nothing; write `with fp8comm.use_backend({self._name!r}):`")


def backend(tensor: torch.Tensor) -> ModuleType:
    """The kernels without their checks, for a caller that has made those itself."""
    if _selected == "native" and (tensor.is_cpu or native.runs_on(tensor.device)):
        return native
    return reference
