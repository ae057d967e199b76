"""Kernels that compare a tensor with its *snapshot*, a copy of its earlier values, in one pass."""

import torch

from fp8comm._torch_private import is_shape_only
from fp8comm.formats import DTYPES, ceil_div
from fp8comm.kernels.backends import backend
from fp8comm.kernels.checks import check_buffer

_PIECE_COLS = 8192
"""A longer row is cut into pieces, so that several threads or warps can share it."""


def compare_rows(x: torch.Tensor, snapshot: torch.Tensor) -> torch.Tensor:
    """For each row of a matrix, the float32 norms of `x - snapshot` and of `x`.

    `x` is first rounded to the snapshot's dtype. Each backend adds the squares in an order of its
    own, so the last bits may differ between them.
    """
    if x.dtype != torch.float32:
        x = x.to(snapshot.dtype)
    _check(x, snapshot)
    rows, cols = x.shape
    squares = x.new_empty(rows, ceil_div(cols, _PIECE_COLS), 2, dtype=torch.float32)
    if x.numel():
        backend(x).compare_rows(x, snapshot, _PIECE_COLS, squares)
    return (squares[:, 0] if squares.shape[1] == 1 else squares.sum(1)).sqrt_()


def update_snapshot(x: torch.Tensor, snapshot: torch.Tensor, changed: torch.Tensor) -> None:
    """Round `x` into `snapshot`. If that alters any bit, set the uint8 `changed` to 1."""
    if x.dtype not in (snapshot.dtype, torch.float32) or changed.dtype != torch.uint8:
        raise ValueError(
            f"a {snapshot.dtype} snapshot needs a tensor of its dtype or float32, and a uint8 "
            f"flag, but got {x.dtype} and {changed.dtype}"
        )
    if x.numel() and not is_shape_only(x):
        _check(x, snapshot)
        check_buffer("flag", changed, 1, x.device)
        backend(x).update_snapshot(x, snapshot, changed)


def _check(x: torch.Tensor, snapshot: torch.Tensor) -> None:
    if snapshot.dtype not in DTYPES or snapshot.shape != x.shape:
        raise ValueError(
            f"a snapshot is float32, float16 or bfloat16, in the tensor's shape {tuple(x.shape)}; "
            f"but got {snapshot.dtype} in {tuple(snapshot.shape)}"
        )
    check_buffer("tensor", x, x.nbytes, x.device)
    check_buffer("snapshot", snapshot, snapshot.nbytes, x.device)
