"""Builds the lists of csrc/codec/changes.h, whose structs are rows of int64, and launches."""

import functools
from collections.abc import Sequence

import numpy as np
import torch

from fp8comm import _C, _streams
from fp8comm.kernels import native
from fp8comm.kernels.changes.spans import (
    WHOLE_SPAN,
    Array,
    Deliveries,
    Source,
    Spans,
    Target,
    starts,
    word_bytes,
)

_CASTS = {torch.bfloat16: 1, torch.float16: 2}
_MAX_WINDOW_DIMS = 8
_NOWHERE = (0,) * (2 + 4 * _MAX_WINDOW_DIMS)

Shape = tuple[int, ...]


def find(
    spans: Spans,
    sources: Sequence[Source],
    known: torch.Tensor,
    scratch: torch.Tensor,
    findings: torch.Tensor,
    is_full: bool,
) -> None:
    runs = [
        (x.data_ptr(), start, word_bytes(x.dtype), 0 if x.dtype == dtype else _CASTS[dtype])
        for x, dtype, start in sources
    ]
    address, start, width, cast = np.array(runs, dtype=np.int64)[spans.run].T
    source = address + (start + spans.start) * width
    places = source, known.data_ptr() + spans.reference_at, scratch.data_ptr() + spans.slot_at
    rows = _uploaded(known.device, *places, spans.length, spans.width, cast)
    job = _C.FindChanges(rows.data_ptr(), len(spans), findings.data_ptr(), is_full)
    native.run_job(job, known.device)


def join(
    spans: Spans, counts: Array, known: torch.Tensor, scratch: torch.Tensor, body: torch.Tensor
) -> None:
    places = known.data_ptr() + spans.reference_at, scratch.data_ptr() + spans.slot_at
    source, sizes = np.where(counts[:, 0] == WHOLE_SPAN, *places), spans.record_bytes(counts)
    rows = _uploaded(body.device, source, body.data_ptr() + starts(sizes), sizes // 4)
    native.run_job(_C.JoinRecords(rows.data_ptr(), len(spans)), body.device)


def apply(deliveries: Deliveries, outcomes: torch.Tensor | None) -> None:
    """Write the records to their targets; or, given `outcomes`, only read both and fill that."""
    spans, device, (target, span) = deliveries.spans, deliveries.body.device, deliveries.rows
    if deliveries.prepared is None:
        record = deliveries.body.data_ptr() + starts(spans.record_bytes(deliveries.counts))
        of_span = np.stack([record, spans.length, spans.width, *deliveries.counts.T])[:, span]
        first = np.array([place.start for place in deliveries.targets])[target] + spans.start[span]
        windows = np.array(list(map(_window, deliveries.targets)), dtype=np.int64)
        audited = np.broadcast_to(deliveries.audited, span.shape)
        deliveries.prepared = (
            _uploaded(device, *of_span, first, target, audited),
            _streams.upload(windows.tobytes(), device),
        )
    rows, windows = deliveries.prepared
    results = 0 if outcomes is None else outcomes.data_ptr()
    native.run_job(_C.ApplyChanges(rows.data_ptr(), len(span), windows.data_ptr(), results), device)


def _uploaded(device: torch.device, *columns: Array) -> torch.Tensor:
    return _streams.upload(np.stack(columns, axis=1, dtype=np.int64).tobytes(), device)


def _window(target: Target) -> Shape:
    """The C++ `Window`: which words of the box the target's tensor holds, and their strides."""
    x = target.tensor
    if x is None:
        return _NOWHERE
    found = _overlap(target.box, target.origin, x.shape, x.stride(), x.dtype)
    return (x.data_ptr() + found[0], *found[1:]) if found else _NOWHERE


@functools.lru_cache(maxsize=4096)
def _overlap(box: Shape, origin: Shape, shape: Shape, strides: Shape, dtype: torch.dtype) -> Shape:
    """A `Window` whose corner is an offset from the tensor's first byte; () if it is empty."""
    width, corner = word_bytes(dtype), 0
    dims = [(dtype.itemsize // width, 0, dtype.itemsize // width, width)]
    for size, at, held, stride in reversed(list(zip(box, origin, shape, strides, strict=True))):
        begin, end, stride = max(at, 0), min(at + held, size), stride * dtype.itemsize
        if begin >= end:
            return ()
        corner += (begin - at) * stride
        inner, inner_begin, inner_end, inner_stride = dims[-1]
        if inner == 1:
            dims[-1] = (size, begin, end, stride)
        elif inner_end - inner_begin == inner and stride == inner * inner_stride:
            dims[-1] = (size * inner, begin * inner, end * inner, inner_stride)
        elif size > 1:
            dims.append((size, begin, end, stride))
    if len(dims) > _MAX_WINDOW_DIMS:
        raise ValueError(
            f"a tensor of shape {tuple(shape)} is cut or permuted along more than "
            f"{_MAX_WINDOW_DIMS} dimensions"
        )
    return (corner, len(dims), *sum(dims, ()), *_NOWHERE[2 + 4 * len(dims) :])
