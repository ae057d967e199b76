"""Collectives that run while a matmul does, and the configuration that says how.

`config` turns a userbuffers file into a `Route` for each collective. `flight` runs exchanges in
the background, in `buffers`; `gather` and `scatter` interleave them with matmuls. `matmul` offers
those to users.
"""

from fp8comm.overlap.buffers import Userbuffers
from fp8comm.overlap.config import OverlapConfig
from fp8comm.overlap.matmul import all_gather_matmul, matmul_reduce_scatter

__all__ = ["OverlapConfig", "Userbuffers", "all_gather_matmul", "matmul_reduce_scatter"]
