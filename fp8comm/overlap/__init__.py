"""Collectives that run while a matmul does, and the configuration that says how.

`config` turns a userbuffers file into a `Route` for each collective, with its `tuning`. `jobs`
runs exchanges in the background, in `buffers`; `gather` and `scatter` interleave them with matmuls.
`scaled` multiplies without decoding, and `matmul` offers all that to users.
"""

from fp8comm.overlap.buffers import Userbuffers, check_tokens, max_tokens_of
from fp8comm.overlap.config import OverlapConfig, Route, Routes
from fp8comm.overlap.entries import (
    BULK,
    COLUMN_LAYERS,
    MAX_SPLITS,
    PIPELINE,
    RING,
    ROW_LAYERS,
    check_spelling,
)
from fp8comm.overlap.gather import Gathering
from fp8comm.overlap.jobs import Jobs
from fp8comm.overlap.matmul import all_gather_matmul, matmul_reduce_scatter
from fp8comm.overlap.pieces import Product, Split, matrix
from fp8comm.overlap.scaled import warn_of_decoding
from fp8comm.overlap.scatter import reduce
