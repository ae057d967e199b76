"""Launches of a chosen geometry, as cases that tests/unit/kernels/cases.py can run and compare."""

import math

import torch

from fp8comm import kernels
from fp8comm.formats import get_format
from fp8comm.kernels import OWN, Packed, Peer, Segment, Table
from fp8comm.wire import align
from tests.unit.kernels.cases import GUARD, Case

CPU = torch.device("cpu")


def dense_table(fmt, shapes, dtype=torch.bfloat16, peers=1, own=None):
    """Segments back to back and 16-byte aligned. Peer `own` is read from the plain tensor."""
    fmt, segments, plain, packed = get_format(fmt), [], 0, 0
    for rows, cols in shapes:
        scales = align(packed + rows * fmt.row_bytes(cols, dtype))
        amax = align(scales + math.prod(fmt.scale_shape((rows, cols))) * fmt.scale_dtype.itemsize)
        segments.append(Segment(rows, cols, rows, 0, plain, packed, scales, amax, plain))
        plain, packed = align(plain + rows * cols * dtype.itemsize), align(amax + 4)
    places = tuple(Peer(i * plain, OWN if i == own else i * packed) for i in range(peers))
    return Table(fmt, dtype, dtype, tuple(segments), places)


def case_of(kernel, table):
    """Finite values whose size changes all along, so that every part of a block counts."""
    generator = torch.Generator().manual_seed(0)
    count = table.extents.tensor // table.dtype.itemsize
    values = torch.randn(count, generator=generator) * torch.randn(count, generator=generator).exp()
    tensor = values.to(table.dtype).view(torch.uint8)
    message = torch.full((max(table.extents.message, 1),), 0x55, dtype=torch.uint8)
    if kernel != "pack":
        senders = tuple(peer for peer in table.peers if peer.packed_offset != OWN)
        sender = Table(table.format, table.dtype, table.dtype, table.segments, senders)
        with kernels.use_backend("reference"):
            quantize(sender, tensor, message)
    buffers = {"tensor": tensor, "message": message}
    if kernel == "reduce":
        buffers["sum"] = torch.zeros(table.sum_extent(table.dtype.itemsize), dtype=torch.uint8)
    guarded = {name: torch.nn.functional.pad(x, (GUARD, GUARD)) for name, x in buffers.items()}
    return Case(kernel, table, guarded, sum_dtype=table.dtype)


def with_residual(case):
    """A packing case with error feedback, which needs the most shared memory."""
    count = case.table.extents.tensor // case.table.dtype.itemsize
    options = {
        "residual": torch.linspace(-0.1, 0.1, count),
        "gain": torch.ones(1),
        "overflowed": torch.zeros(1, dtype=torch.int32),
    }
    for name, values in options.items():
        case.buffers[name] = torch.nn.functional.pad(values.view(torch.uint8), (GUARD, GUARD))
    return case


def quantize(table, x, message, options=kernels.NO_OPTIONS):
    packed = Packed(message, message, message)
    if table.format.needs_amax and options.scale is None:
        kernels.amax(table, x, packed, options)
    kernels.pack(table, x, packed, options)
