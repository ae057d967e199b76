"""Calls into the compiled module. It does not link torch, so it gets pointers and sizes."""

import functools
import os
from collections.abc import Sequence

import torch

from fp8comm import _C
from fp8comm._torch_private import is_real
from fp8comm.formats import Format, as_matrix
from fp8comm.kernels import cuda
from fp8comm.kernels.table import NO_OPTIONS, Messages, Packed, PackOptions, Plain, Table

_DTYPES = {
    torch.float32: _C.DType.float32,
    torch.float16: _C.DType.float16,
    torch.bfloat16: _C.DType.bfloat16,
    torch.uint8: _C.DType.bytes,
}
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


def runs_on(device: torch.device) -> bool:
    return device.type == "cpu" or (device.type == "cuda" and cuda.is_built())


def unpack(table: Table, packed: Messages, out: Plain) -> None:
    _run(_C.Kernel.unpack, table, out, packed)


def reduce(
    table: Table, packed: Messages, own: Plain, out: torch.Tensor, factor: float, divisor: float
) -> None:
    sums = (out.data_ptr(), _DTYPES[out.dtype], factor, divisor)
    _run(_C.Kernel.reduce, table, own, packed, NO_OPTIONS, sums)


def pack_columns(fmt: Format, x: torch.Tensor, packed: Packed, key: torch.Tensor | None) -> None:
    codec, addresses = _codec(fmt, x.dtype, x.dtype), map(_address, (*packed, key))
    run_job(_C.ColumnPack(codec, x.data_ptr(), *as_matrix(x.shape), *addresses), x.device)


def transpose(source: torch.Tensor, out: torch.Tensor, rows: int, cols: int, bits: int) -> None:
    run_job(_C.Transposition(source.data_ptr(), out.data_ptr(), rows, cols, bits), out.device)


def swizzle(scales: torch.Tensor, out: torch.Tensor, rows: int, repeat: int) -> None:
    job = _C.Swizzle(scales.data_ptr(), out.data_ptr(), rows, scales.shape[1], repeat)
    run_job(job, out.device)


def compare_rows(
    x: torch.Tensor, snapshot: torch.Tensor, piece_cols: int, squares: torch.Tensor
) -> None:
    matrices = x.data_ptr(), _DTYPES[x.dtype], snapshot.data_ptr(), _DTYPES[snapshot.dtype]
    rows, cols = x.shape
    run_job(_C.RowComparison(*matrices, rows, cols, piece_cols, squares.data_ptr()), x.device)


def update_snapshot(x: torch.Tensor, snapshot: torch.Tensor, changed: torch.Tensor) -> None:
    tensors = x.data_ptr(), _DTYPES[x.dtype], snapshot.data_ptr(), _DTYPES[snapshot.dtype]
    run_job(_C.SnapshotUpdate(*tensors, snapshot.nbytes, changed.data_ptr()), x.device)


def prepare(table: Table, device: torch.device) -> None:
    """Do now what the first launch would, so that it can be captured in a CUDA graph."""
    if device.type == "cuda" and runs_on(device):
        cuda.prepare(table, _compiled(table), device)


def _run(
    kernel: _C.Kernel,
    table: Table,
    plain: Plain,
    packed: Messages,
    options: PackOptions = NO_OPTIONS,
    sums: tuple[int, _C.DType, float, float] | None = None,
) -> None:
    # Helpers are inlined here: each Python call adds noticeably to the time of a small launch.
    data, scales, amax = (packed[0], None, None) if isinstance(packed, list) else packed
    operands = _C.Operands(
        0 if isinstance(plain, list) else plain.data_ptr(),
        data.data_ptr(),
        0 if scales is None else scales.data_ptr(),
        0 if amax is None else amax.data_ptr(),
    )
    if isinstance(plain, list):
        operands.set_tensors(list(map(torch.Tensor.data_ptr, plain)))
    if isinstance(packed, list):
        operands.set_messages(list(map(torch.Tensor.data_ptr, packed)))
    if options is not NO_OPTIONS:
        _set_options(operands, options)
    if sums:
        operands.set_sum(*sums)
    compiled = table.prepared.get("native") or _compiled(table)
    if data.is_cpu:
        _C.cpu.run(kernel, compiled, operands, torch.get_num_threads())
    else:
        cuda.run(kernel, table, compiled, operands, data.device)


amax = functools.partial(_run, _C.Kernel.amax)
pack = functools.partial(_run, _C.Kernel.pack)


def _compiled(table: Table) -> _C.Table:
    if "native" not in table.prepared:
        codec = _codec(table.format, table.dtype, table.wire_dtype)
        lists = table.segments, table.peers, table.homes
        numbers = table.peer_stride, table.max_sms, table.base_shift, table.flags_index
        table.prepared["native"] = _C.Table(codec, *lists, *numbers)
    return table.prepared["native"]


def _codec(fmt: Format, dtype: torch.dtype, wire_dtype: torch.dtype) -> _C.Codec:
    return _C.Codec(
        element=getattr(_C.Element, fmt.element),
        rule=getattr(_C.Rule, fmt.rule),
        block_rows=fmt.block_rows,
        block_cols=fmt.block_cols,
        pow2=fmt.pow2,
        floor_scale=fmt.scale_rounding == "floor",
        zero_nonfinite=fmt.nonfinite == "zero",
        dtype=_DTYPES[dtype],
        wire_dtype=_DTYPES[wire_dtype],
    )


def run_job(job: object, device: torch.device) -> None:
    if device.type == "cpu":
        _C.cpu.run_job(job, torch.get_num_threads())
    else:
        cuda.run_job(job, device)


def _set_options(operands: _C.Operands, options: PackOptions) -> None:
    if options.scale is not None:
        operands.set_scale(options.scale.data_ptr(), _address(options.seen_amax))
    if options.key is not None:
        operands.set_key(options.key.data_ptr())
    if options.residual is not None:
        operands.set_feedback(
            options.residual.data_ptr(),
            _DTYPES[options.residual.dtype],
            _address(options.gain),
            _address(options.overflowed),
        )


def _address(tensor: torch.Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()
