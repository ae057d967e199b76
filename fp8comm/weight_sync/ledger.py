"""Checksums of what the receiver holds, by which it notices that something else has written there.

Each span has one. A message's changes update it without reading the rest of the span, and each step
reads only the spans whose turn it is.
"""

import numpy as np

from fp8comm.kernels import changes
from fp8comm.kernels.changes import Array

ROUND_STEPS = 8


def due(checksums: Array, per_tensor: Array, step: int) -> Array:
    """Which spans to read in this step. `per_tensor` says how many of them each tensor has.

    Each has its turn once in `ROUND_STEPS`. Each tensor also gives at least one span that is not
    blank, if it has any, so that a tensor that was zeroed is noticed at once.
    """
    tensor, place = changes.repeated(per_tensor)
    is_due, has_values = (place + step % ROUND_STEPS) % ROUND_STEPS == 0, checksums != 0
    candidates = np.flatnonzero(has_values & ~np.isin(tensor, tensor[is_due & has_values]))
    is_due[candidates[np.unique(tensor[candidates], return_index=True)[1]]] = True
    return is_due
