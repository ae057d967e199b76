"""Tensor parallelism: `styles` put `layers` and `block` on modules; `register` does it by plan."""

from fp8comm.parallel.tensor.register import register_tp
from fp8comm.parallel.tensor.styles import ColwiseParallel, PrepareModuleInput, RowwiseParallel

__all__ = ["ColwiseParallel", "PrepareModuleInput", "RowwiseParallel", "register_tp"]
