"""Tensor parallelism.

`register` and `styles` put `modules` on a model. Those call the differentiable functions of
`linear`, which stand on the custom ops of `ops`. `communication` keeps each module's state.
"""

from fp8comm.parallel.tp.register import register_tp
from fp8comm.parallel.tp.styles import ColwiseParallel, PrepareModuleInput, RowwiseParallel

__all__ = ["ColwiseParallel", "PrepareModuleInput", "RowwiseParallel", "register_tp"]
