"""Tensor parallelism: `styles` put `layers` and `block` on modules; `register` does it by plan."""

from fp8comm.parallel.tp.register import register_tp
from fp8comm.parallel.tp.styles import ColwiseParallel, PrepareModuleInput, RowwiseParallel

__all__ = ["ColwiseParallel", "PrepareModuleInput", "RowwiseParallel", "register_tp"]
