"""Named ranges for `torch.profiler`."""

import contextlib
from typing import Any

import torch

from fp8comm import _torch_private


def profiled(name: str) -> contextlib.AbstractContextManager[Any]:
    """A range only while the profiler is on: `record_function` always costs microseconds."""
    if _torch_private.profiler_is_on():
        return torch.profiler.record_function(f"fp8comm::{name}")
    return contextlib.nullcontext()
