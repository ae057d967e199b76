"""Tells the checker which bytes the kernels touch, and runs the CUDA launcher beside them."""

import types
import weakref

import torch

from fp8comm.kernels import OWN, cuda
from tests.cuda.checker import faults, memory
from tests.cuda.checker.memory import Strided

_WRITTEN_OPTIONS = ("residual", "overflowed", "seen_amax")
_INLINE_PEERS = 16
_footprints = weakref.WeakKeyDictionary()
_uploads = weakref.WeakValueDictionary()


def amax(original, table, x, packed, options):
    footprint = _launch(table, x.device)
    accesses = [(x, "read", footprint.plain), (packed[2], "write", footprint.packed[2])]
    _touch(accesses + [(each, "read", None) for each in options])
    original(table, x, packed, options)


def pack(original, table, x, packed, options):
    footprint = _launch(table, x.device)
    accesses = [(x, "read", footprint.plain)]
    accesses += zip(packed, ("write", "write", "read"), footprint.packed, strict=True)
    for name, tensor in options._asdict().items():
        accesses.append((tensor, "write" if name in _WRITTEN_OPTIONS else "read", None))
    _touch(accesses)
    original(table, x, packed, options)


def unpack(original, table, packed, out):
    footprint = _launch(table, out.device)
    _touch(
        [*zip(packed, ["read"] * 3, footprint.packed, strict=True), (out, "write", footprint.plain)]
    )
    original(table, packed, out)


def reduce(original, table, packed, own, out, *scaling):
    footprint = _launch(table, out.device)
    sums = tuple(Strided(s.sum_offset, s.rows * s.cols * out.itemsize) for s in table.segments)
    accesses = [(own, "read", footprint.own), (out, "write", sums)]
    _touch([*zip(packed, ["read"] * 3, footprint.packed, strict=True), *accesses])
    original(table, packed, own, out, *scaling)


def prepare(table, device):
    cuda.prepare(table, table, device)


def remember_upload(original, tensor):
    uploaded = original(tensor)
    _uploads[uploaded.data_ptr()] = uploaded
    return uploaded


class _Layout:
    def __init__(self, table):
        self.is_inline = len(table.segments) == 1 and len(table.peers) <= _INLINE_PEERS

    def image(self):
        return bytearray(16)


def _read_table(kernel, layout, address, *rest):
    if not layout.is_inline:
        memory.touch(_uploads[address], "read", faults.place())


EXTENSION = types.SimpleNamespace(
    cuda=types.SimpleNamespace(
        Layout=_Layout, load=lambda *args: None, run=_read_table, scratch_bytes=lambda operands: 0
    )
)
"""For `fp8comm.kernels.cuda`: kernels that read their table's copy on the device, and no more."""


def _launch(table, device: torch.device):
    cuda.run(None, table, table, None, device)
    if table not in _footprints:
        _footprints[table] = _Footprint(table)
    return _footprints[table]


def _touch(accesses):
    here = faults.place()
    for tensor, verb, parts in accesses:
        if parts != ():
            memory.touch(tensor, verb, here, parts)


class _Footprint:
    def __init__(self, table):
        sent = [peer.packed_offset for peer in table.peers if peer.packed_offset != OWN]
        self.plain = _plain(table, table.peers)
        self.own = _plain(table, [peer for peer in table.peers if peer.packed_offset == OWN])
        sections = zip(*(_sections(table, segment) for segment in table.segments), strict=True)
        self.packed = [
            tuple(Strided(shift + at, nbytes) for at, nbytes in each if nbytes for shift in sent)
            for each in sections
        ]


def _plain(table, peers):
    return tuple(
        Strided(
            peer.tensor_offset + segment.tensor_offset + addend,
            segment.rows_per_run * segment.cols * table.dtype.itemsize,
            ((segment.rows // segment.rows_per_run, segment.run_stride),),
        )
        for peer in peers
        for segment in table.segments
        for addend in table.addends
    )


def _sections(table, segment):
    """The offset and size of a segment's data, scales and amax."""
    fmt = table.format
    rows, cols = fmt.scale_shape((segment.rows, segment.cols))
    return (
        (segment.data_offset, segment.rows * fmt.row_bytes(segment.cols, table.wire_dtype)),
        (segment.scale_offset, 0 if fmt.is_exact else rows * cols * fmt.scale_dtype.itemsize),
        (segment.amax_offset, 4 if fmt.needs_amax else 0),
    )
