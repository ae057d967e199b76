"""Chooses between the native kernels and the reference."""

import contextlib
from collections.abc import Iterator
from types import ModuleType

import torch

from fp8comm.kernels import native, reference

# Not thread-local: autograd and the collectives' workers run on other threads.
_selected = "native"


@contextlib.contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Choose the kernels inside a `with` block, for every thread. Both give the same bytes.

    Args:
        name: "native", the default, or "reference", which is plain PyTorch and slow.
    """
    global _selected
    if name not in ("reference", "native"):
        raise ValueError(f"the backend is 'reference' or 'native', but got {name!r}")
    previous, _selected = _selected, name
    try:
        yield
    finally:
        _selected = previous


def backend(tensor: torch.Tensor) -> ModuleType:
    """The kernels without their checks, for a caller that has made those itself."""
    if _selected == "native" and (tensor.is_cpu or native.runs_on(tensor.device)):
        return native
    return reference
