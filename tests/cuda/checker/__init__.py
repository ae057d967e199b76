"""Sends CPU tensors down fp8comm's CUDA branches, and finds what would go wrong on a GPU.

    mpiexec -n 2 python -m pytest --with-mpi --stream-checker tests/distributed
    torchrun --nproc-per-node 2 -m tests.cuda.checker launch/demo.py

CONTRIBUTING.md says what it finds, and what it cannot.
"""

from tests.cuda.checker.faults import CheckerError
from tests.cuda.checker.graphs import capture
from tests.cuda.checker.installation import checking, install
from tests.cuda.checker.nccl import operations
from tests.cuda.checker.streams import host_syncs

__all__ = ["CheckerError", "capture", "checking", "host_syncs", "install", "operations"]
