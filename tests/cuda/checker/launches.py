"""Tells the checker which bytes the kernels touch, and runs the CUDA launcher beside them."""

import collections
import itertools
import types
import weakref

from fp8comm.kernels import OWN, cuda
from tests.cuda.checker import faults, host, memory
from tests.cuda.checker.memory import Strided

_WRITTEN_OPTIONS = ("residual", "overflowed", "seen_amax")
_INLINE_PEERS = 16
_footprints = weakref.WeakKeyDictionary()
_uploads = weakref.WeakValueDictionary()


def amax(original, table, x, packed, options):
    footprint = _launch(table, x)
    accesses = _each(x, "read", footprint.plain) + footprint.messages(packed, None, None, "write")
    _touch(accesses + [(each, "read", None) for each in options])
    original(table, x, packed, options)


def pack(original, table, x, packed, options):
    footprint = _launch(table, x)
    accesses = _each(x, "read", footprint.plain)
    accesses += footprint.messages(packed, "write", "write", "read")
    for name, tensor in options._asdict().items():
        accesses.append((tensor, "write" if name in _WRITTEN_OPTIONS else "read", None))
    _touch(accesses)
    original(table, x, packed, options)


def unpack(original, table, packed, out):
    footprint = _launch(table, out)
    _touch(footprint.messages(packed, *["read"] * 3) + _each(out, "write", footprint.plain))
    original(table, packed, out)


def reduce(original, table, packed, own, out, *scaling):
    footprint = _launch(table, out)
    sums = tuple(Strided(s.sum_offset, s.rows * s.cols * out.itemsize) for s in table.segments)
    accesses = [*_each(own, "read", footprint.own), (out, "write", sums)]
    _touch(footprint.messages(packed, *["read"] * 3) + accesses)
    original(table, packed, own, out, *scaling)


def pack_columns(original, fmt, x, packed, key):
    reads, writes = (x, packed.amax, key), packed[:2]
    _touch([(each, "read", None) for each in reads] + [(each, "write", None) for each in writes])
    original(fmt, x, packed, key)


def transpose(original, source, out, *sizes):
    _touch([(source, "read", None), (out, "write", None)])
    original(source, out, *sizes)


swizzle = transpose


def compare_rows(original, x, snapshot, piece_cols, squares):
    _touch([(x, "read", None), (snapshot, "read", None), (squares, "write", None)])
    original(x, snapshot, piece_cols, squares)


def update_snapshot(original, x, snapshot, changed):
    _touch([(x, "read", None), (snapshot, "write", None), (changed, "write", None)])
    original(x, snapshot, changed)


def find(original, spans, sources, known, scratch, findings, is_full):
    writes = [(each, "write", None) for each in (known, scratch, findings)]
    _touch([(each.tensor, "read", None) for each in sources] + writes)
    original(spans, sources, known, scratch, findings, is_full)


def join(original, spans, counts, known, scratch, body):
    _touch([(known, "read", None), (scratch, "read", None), (body, "write", None)])
    original(spans, counts, known, scratch, body)


def apply(original, deliveries, outcomes):
    verb = "write" if outcomes is None else "read"
    targets = [(each.tensor, verb, None) for each in deliveries.targets]
    _touch([(deliveries.body, "read", None), (outcomes, "write", None), *targets])
    original(deliveries, outcomes)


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


def _each(plain, verb, parts):
    """The accesses to a plain tensor, or to those of a list."""
    tensors = plain if isinstance(plain, list) else [plain]
    return [(tensors[index], verb, tuple(runs)) for index, runs in parts.items()]


def _launch(table, plain):
    cuda.run(None, table, table, None, (plain[0] if isinstance(plain, list) else plain).device)
    if table not in _footprints:
        _footprints[table] = _Footprint(table)
    return _footprints[table]


def _touch(accesses):
    here = faults.place()
    host.check_one_device("a kernel", [tensor for tensor, *_ in accesses])
    for tensor, verb, parts in accesses:
        if verb and parts != ():
            memory.touch(tensor, verb, here, parts)


class _Footprint:
    def __init__(self, table):
        self.plain = _plain(table, table.peers)
        self.own = _plain(table, [peer for peer in table.peers if peer.packed_offset == OWN])
        self.packed = _packed(table, table.peers)
        self.per_peer = [_packed(table, [peer]) for peer in table.peers]

    def messages(self, packed, *verbs):
        """The accesses to data, scales and amax: in those buffers, or in each peer's message."""
        if not isinstance(packed, list):
            return list(zip(packed, verbs, self.packed, strict=True))
        return [
            (message, verb, parts)
            for message, sections in zip(packed, self.per_peer, strict=True)
            for verb, parts in zip(verbs, sections, strict=True)
        ]


def _packed(table, peers):
    sent = [peer.packed_offset for peer in peers if peer.packed_offset != OWN]
    sections = zip(*(_sections(table, segment) for segment in table.segments), strict=True)
    return [
        tuple(Strided(shift + at, nbytes) for at, nbytes in each if nbytes for shift in sent)
        for each in sections
    ]


def _plain(table, peers):
    parts = collections.defaultdict(list)
    for peer, (index, segment) in itertools.product(peers, enumerate(table.segments)):
        tensor, start = table.locate(index, peer)
        nbytes = segment.rows_per_run * segment.cols * table.dtype.itemsize
        runs = (segment.rows // segment.rows_per_run, segment.run_stride)
        for place in {tensor, tensor + table.base_shift}:
            parts[place].append(Strided(start, nbytes, (runs,)))
        if table.flags_index:
            parts[table.flags_index].append(Strided(tensor, 1))
    return parts


def _sections(table, segment):
    """The offset and size of a segment's data, scales and amax."""
    fmt = table.format
    rows, cols = fmt.scale_shape((segment.rows, segment.cols))
    return (
        (segment.data_offset, segment.rows * fmt.row_bytes(segment.cols, table.wire_dtype)),
        (segment.scale_offset, 0 if fmt.is_exact else rows * cols * fmt.scale_dtype.itemsize),
        (segment.amax_offset, 4 if fmt.needs_amax else 0),
    )
