"""Allocates what a kernel is about to fill."""

import os
from collections.abc import Sequence

import torch

from fp8comm import _C
from fp8comm._torch_private import is_real

# Enough to hold one aligned huge page, wherever it starts.
_MIN_HUGE_BYTES = 4 << 20


def empty(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """`torch.empty`; on the CPU, in huge pages if it is large, as NumPy's arrays are.

    Faulting fresh memory in by 4 KiB takes several times as long as decoding into it.
    """
    tensor = torch.empty(shape, dtype=dtype, device=device)
    is_large = tensor.is_cpu and is_real(tensor) and tensor.nbytes >= _MIN_HUGE_BYTES
    if is_large and os.environ.get("FP8COMM_HUGE_PAGES") != "0":
        _C.cpu.advise_huge_pages(tensor.data_ptr(), tensor.nbytes)
    return tensor
