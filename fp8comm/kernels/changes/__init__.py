"""Kernels that record which words of some tensors changed, and apply such records.

The sender calls `find` and then `join`; the receiver calls `check` and then `write`. `spans`
explains the terms, docs/weight_sync.md specifies a record, and `reference` has the kernels in plain
PyTorch. On CUDA, `find` and `check` each make the host wait once.
"""

from collections.abc import Sequence
from types import ModuleType

import numpy as np
import torch

from fp8comm import _streams
from fp8comm.kernels import native as compiled
from fp8comm.kernels.backends import backend
from fp8comm.kernels.changes import native, reference
from fp8comm.kernels.changes.spans import (
    SPAN_WORDS,
    WHOLE_SPAN,
    Array,
    Deliveries,
    Outcomes,
    Source,
    Spans,
    Target,
    repeated,
    sums,
    word_bytes,
)
from fp8comm.kernels.checks import check_buffer


def find(
    spans: Spans,
    sources: Sequence[Source],
    known: torch.Tensor,
    scratch: torch.Tensor,
    is_full: bool,
) -> Array:
    """Record how the sources differ from `known`, the words last sent, and update those.

    `known` starts as zeros. The records stay in it and in `scratch`, until `join` collects them.
    Returns a row for each span: its changes, its escapes, and the checksums of the words that it
    replaces and of its record.
    """
    device = known.device
    _check_aligned("reference", known, spans.reference_bytes, device, 16)
    _check_aligned("scratch", scratch, spans.scratch_bytes, device, 16)
    for (x, dtype, start), (length, width) in zip(sources, spans.runs, strict=True):
        if word_bytes(dtype) != width or not casts(x.dtype, dtype) or start < 0:
            raise ValueError(f"{x.dtype} as {dtype} has no words of {width} bytes from {start} on")
        width = word_bytes(x.dtype)
        _check_aligned("source", x, (start + length) * width * (length > 0), device, width)
    findings = torch.empty(len(spans), 4, dtype=torch.int32, device=device)
    if len(spans):
        _kernels(known).find(spans, sources, known, scratch, findings, is_full)
    return _downloaded(findings)


def casts(source: torch.dtype, dtype: torch.dtype) -> bool:
    """Whether `find` can read a tensor of dtype `source` as `dtype`, without a copy."""
    return source == dtype or (source == torch.float32 and dtype in (torch.bfloat16, torch.float16))


def join(
    spans: Spans, counts: Array, known: torch.Tensor, scratch: torch.Tensor, body: torch.Tensor
) -> None:
    """Copy the records that `find` has made into `body`, one after the other."""
    _check_body(spans, counts, body)
    check_buffer("reference", known, spans.reference_bytes, body.device)
    check_buffer("scratch", scratch, spans.scratch_bytes, body.device)
    if body.numel():
        _kernels(body).join(spans, counts, known, scratch, body)


def check(deliveries: Deliveries) -> Outcomes:
    """Read the records and their targets, and change nothing."""
    body = deliveries.body
    _check_body(deliveries.spans, deliveries.counts, body)
    for target in deliveries.targets:
        _check_target(target, *deliveries.spans.runs[target.run], body.device)
    shape = len(deliveries.rows[0]), len(Outcomes._fields)
    outcomes = torch.empty(shape, dtype=torch.int32, device=body.device)
    if len(outcomes):
        _kernels(body).apply(deliveries, outcomes)
    return Outcomes(*_downloaded(outcomes).T)


def checksums(tensors: Sequence[torch.Tensor], audited: Sequence[Array] = ()) -> list[Array]:
    """For each tensor, the checksums of its spans. With `audited`, only marked spans are read."""
    found: dict[int, Array] = {}
    for device in dict.fromkeys(x.device for x in tensors):
        own = {index: x for index, x in enumerate(tensors) if x.device == device}
        widths = [word_bytes(x.dtype) for x in own.values()]
        spans = Spans([x.nbytes // word_bytes(x.dtype) for x in own.values()], widths)
        targets = [Target(run, x, x.shape, (0,) * x.dim()) for run, x in enumerate(own.values())]
        no_changes = np.zeros((len(spans), 2), dtype=np.int64)
        no_records = torch.empty(0, dtype=torch.uint8, device=device)
        marks = np.concatenate([audited[index] for index in own]) if audited else True
        held = check(Deliveries(spans, no_changes, no_records, targets, marks)).held
        found.update(zip(own, np.split(held, np.cumsum(spans.per_run)[:-1]), strict=True))
    return [found[index] for index in range(len(tensors))]


def write(deliveries: Deliveries) -> None:
    """Write the records to their targets. `check` must have accepted them."""
    if deliveries.body.numel() and len(deliveries.rows[0]):
        _kernels(deliveries.body).apply(deliveries, None)


def reach(x: torch.Tensor) -> int:
    """The bytes from a tensor's first element to the end of its last. It must not be empty."""
    if x.is_contiguous():
        return x.nbytes
    last = sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))
    return (last + 1) * x.itemsize


def _kernels(tensor: torch.Tensor) -> ModuleType:
    return native if backend(tensor) is compiled else reference


def _downloaded(table: torch.Tensor) -> Array:
    raw = _streams.download(table) if len(table) else b""
    return np.frombuffer(raw, np.uint32).reshape(table.shape).astype(np.int64)


def _check_aligned(
    name: str, buffer: torch.Tensor, nbytes: int, device: torch.device, alignment: int
) -> None:
    check_buffer(name, buffer, nbytes, device)
    if nbytes and buffer.data_ptr() % alignment:
        raise ValueError(f"the {name} buffer must start on a boundary of {alignment} bytes")


def _check_body(spans: Spans, counts: Array, body: torch.Tensor) -> None:
    if not spans.allow(counts):
        raise ValueError("a span has more changes than a record holds")
    _check_aligned("records", body, int(spans.record_bytes(counts).sum()), body.device, 4)


def _check_target(target: Target, length: int, width: int, device: torch.device) -> None:
    x = target.tensor
    if x is None or not x.numel():
        return
    if x.untyped_storage().nbytes() < x.storage_offset() * x.itemsize + reach(x):
        raise ValueError(f"a target of shape {tuple(x.shape)} reaches beyond its memory")
    if (x.device, word_bytes(x.dtype)) != (device, width) or x.data_ptr() % width:
        raise ValueError(f"a target must hold aligned words of {width} bytes on {device}")
    if target.start < 0 or (length and min(target.box, default=1) < 1):
        raise ValueError(f"a box of {target.box} has no word {target.start}")
