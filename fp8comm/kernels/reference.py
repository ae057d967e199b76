"""The kernels in plain PyTorch, for any device: walks a table and applies `arithmetic`."""

from collections.abc import Callable, Iterator

import torch

from fp8comm.formats import Format, as_matrix
from fp8comm.kernels import arithmetic, stochastic
from fp8comm.kernels.table import OWN, Messages, Packed, PackOptions, Plain, Segment, Table


@torch.no_grad()
def amax(table: Table, x: Plain, packed: Messages, options: PackOptions) -> None:
    for part in _peer_segments(table, x, packed):
        largest = arithmetic.zero_nonfinite(part.source(options)).abs().max()
        _write(*part.amax, largest)


@torch.no_grad()
def pack(table: Table, x: Plain, packed: Messages, options: PackOptions) -> None:
    for part in _peer_segments(table, x, packed):
        if table.format.is_exact:
            # It loses nothing, so it ignores every option. `wire_dtype` is never the narrower.
            _write(*part.data, _apply_policy(table, part.values()).to(table.wire_dtype))
        else:
            _pack_quantized(part, options)


@torch.no_grad()
def unpack(table: Table, packed: Messages, out: Plain) -> None:
    for part in _peer_segments(table, out, packed):
        values = part.decode(table.dtype)
        if table.base_shift and not table.format.is_exact:
            values = part.values(table.base_shift) + values
        for runs in map(part.runs, {0, table.base_shift}):
            runs.copy_(_bytes(values).view(runs.shape))


@torch.no_grad()
def reduce(
    table: Table, packed: Messages, own: Plain, out: torch.Tensor, factor: float, divisor: float
) -> None:
    for index, segment in enumerate(table.segments):
        parts = (_PeerSegment(table, index, peer, own, packed) for peer in range(len(table.peers)))
        terms = (
            _apply_policy(table, part.values()).float()
            if part.peer.packed_offset == OWN
            else part.decode(torch.float32)
            for part in parts
        )
        total = sum(terms, start=next(terms))
        total = arithmetic.divide(total * arithmetic.constant(factor, total), divisor)
        _write(out, segment.sum_offset, total.to(out.dtype))


@torch.no_grad()
def pack_columns(fmt: Format, x: torch.Tensor, packed: Packed, key: torch.Tensor | None) -> None:
    rows, cols = as_matrix(x.shape)
    table = Table(fmt, x.dtype, x.dtype, (Segment(cols, rows, cols),))
    pack(table, x.view(rows, cols).t().contiguous(), packed, PackOptions(key=key))


def transpose(source: torch.Tensor, out: torch.Tensor, rows: int, cols: int, bits: int) -> None:
    if bits == 4:
        codes = arithmetic.unpack_nibbles(_bytes(source).view(rows, -1), cols)
        _write(out, 0, arithmetic.pack_nibbles(codes.t()))
    else:
        _write(out, 0, _bytes(source).view(rows, cols, bits // 8).transpose(0, 1))


def swizzle(scales: torch.Tensor, out: torch.Tensor, rows: int, repeat: int) -> None:
    scales = scales.repeat_interleave(repeat, dim=0)[:rows]
    scales = torch.nn.functional.pad(scales, (0, -scales.shape[1] % 4, 0, -rows % 128))
    _write(out, 0, scales.view(-1, 4, 32, scales.shape[1] // 4, 4).transpose(1, 3))


@torch.no_grad()
def compare_rows(
    x: torch.Tensor, snapshot: torch.Tensor, piece_cols: int, squares: torch.Tensor
) -> None:
    x = x.to(snapshot.dtype).float()
    for index, values in enumerate((x - snapshot, x)):
        sums = [piece.square().sum(1) for piece in values.split(piece_cols, 1)]
        squares[..., index] = torch.stack(sums, 1)


@torch.no_grad()
def update_snapshot(x: torch.Tensor, snapshot: torch.Tensor, changed: torch.Tensor) -> None:
    x = x.to(snapshot.dtype)
    changed.masked_fill_((_bytes(x) != _bytes(snapshot)).any(), 1)
    _write(snapshot, 0, x)


@torch.no_grad()
def measure(
    pack: Callable[..., None], table: Table, x: Plain, packed: Messages, options: PackOptions
) -> list[tuple[int, torch.Tensor]]:
    """Pack, and measure the error: each packed part's offset in `x`, with its `squares`."""
    parts = list(_peer_segments(table, x, packed))
    sources = [part.source(options) for part in parts]  # Packing overwrites the residual.
    pack(table, x, packed, options)
    return [
        (part.segment.tensor_offset + part.peer.tensor_offset, squares(x, part.decode(x.dtype)))
        for part, x in zip(parts, sources, strict=True)
    ]


def squares(true: torch.Tensor, decoded: torch.Tensor) -> torch.Tensor:
    """The sums of squares of the error and of the true values, over the finite ones."""
    both = arithmetic.zero_nonfinite(torch.stack((true.float() - decoded, true.float())))
    return torch.linalg.vector_norm(both.view(2, true.numel()), dim=1, dtype=torch.float64).square()


class _PeerSegment:
    """One peer's part of one segment, and where it lies in each buffer."""

    def __init__(self, table: Table, index: int, peer: int, x: Plain, packed: Messages) -> None:
        self.table, self.segment, self.peer = table, table.segments[index], table.peers[peer]
        self._x, self._place = x, table.locate(index, self.peer)
        buffers = Packed(*[packed[peer]] * 3) if isinstance(packed, list) else packed
        self.data = buffers.data, self.segment.data_offset + self.peer.packed_offset
        self.scales = buffers.scales, self.segment.scale_offset + self.peer.packed_offset
        self.amax = buffers.amax, self.segment.amax_offset + self.peer.packed_offset

    def runs(self, list_shift: int = 0) -> torch.Tensor:
        """A view of its bytes in the plain tensor, with a row for each run of adjacent rows."""
        (index, offset), segment = self._place, self.segment
        tensor = self._x[index + list_shift] if isinstance(self._x, list) else self._x
        run_bytes = segment.rows_per_run * segment.cols * self.table.dtype.itemsize
        return _bytes(tensor)[offset:].as_strided(
            (segment.rows // segment.rows_per_run, run_bytes), (segment.run_stride, 1)
        )

    def values(self, list_shift: int = 0) -> torch.Tensor:
        """Its plain values or, given the table's `base_shift`, those of its base."""
        return _typed(self.runs(list_shift), self.table.dtype).view(self.segment[:2])

    def source(self, options: PackOptions) -> torch.Tensor:
        """The float32 values that get quantized."""
        table, values = self.table, self.values()
        if table.base_shift:
            values = values - self.values(table.base_shift)
        if table.flags_index:
            values = values.masked_fill(_bytes(self._x[table.flags_index])[self._place[0]] == 0, 0)
        values = values.float()
        if options.residual is None:
            return values
        assert options.gain is not None
        residual = options.residual.view(-1)[self.indices(values.device)]
        return values + residual.float() * options.gain

    def indices(self, device: torch.device) -> torch.Tensor:
        segment = self.segment
        runs = torch.arange(segment.rows // segment.rows_per_run, device=device)
        starts = segment.tensor_offset + self.peer.tensor_offset + runs * segment.run_stride
        within = torch.arange(segment.rows_per_run * segment.cols, device=device)
        return (starts[:, None] // self.table.dtype.itemsize + within).view(segment[:2])

    def tensor_amax(self) -> torch.Tensor:
        return _read(*self.amax, (1, 1), torch.float32)

    def decode(self, dtype: torch.dtype) -> torch.Tensor:
        fmt, shape = self.table.format, (self.segment.rows, self.segment.cols)
        if fmt.is_exact:
            return arithmetic.convert(_read(*self.data, shape, self.table.wire_dtype), dtype)
        data = _read(*self.data, fmt.data_shape(shape, dtype), torch.uint8)
        scales = _read(*self.scales, fmt.scale_shape(shape), fmt.scale_dtype)
        tensor_amax = self.tensor_amax() if fmt.stores_amax else None
        return arithmetic.decode(fmt, data, scales, tensor_amax, self.segment.cols, dtype)


def _peer_segments(table: Table, x: Plain, packed: Messages) -> Iterator[_PeerSegment]:
    peers, segments = range(len(table.peers)), range(len(table.segments))
    return (_PeerSegment(table, index, peer, x, packed) for peer in peers for index in segments)


def _pack_quantized(part: _PeerSegment, options: PackOptions) -> None:
    fmt, values = part.table.format, part.source(options)
    tensor_amax = uniform = None
    if fmt.needs_amax and options.scale is None:
        tensor_amax = part.tensor_amax()
    if options.key is not None:
        uniform = stochastic.uniform(options.key, part.indices(values.device))
    data, scales = arithmetic.encode(fmt, values, tensor_amax, options.scale, uniform)
    _write(*part.data, data)
    _write(*part.scales, scales)

    if options.seen_amax is not None:
        options.seen_amax.clamp_(min=arithmetic.zero_nonfinite(values).abs().max())
    if options.residual is not None:
        assert options.overflowed is not None
        lost = values - part.decode(torch.float32)
        lost = arithmetic.zero_nonfinite(lost.to(options.residual.dtype))
        options.residual.view(-1)[part.indices(values.device)] = lost
        options.overflowed.masked_fill_(~values.isfinite().all(), 1)


def _apply_policy(table: Table, values: torch.Tensor) -> torch.Tensor:
    return arithmetic.zero_nonfinite(values) if table.format.nonfinite == "zero" else values


def _read(
    buffer: torch.Tensor | None, offset: int, shape: tuple[int, ...], dtype: torch.dtype
) -> torch.Tensor:
    assert buffer is not None
    nbytes = shape[0] * shape[1] * dtype.itemsize
    return _typed(_bytes(buffer)[offset : offset + nbytes], dtype).view(shape)


def _write(buffer: torch.Tensor | None, offset: int, values: torch.Tensor) -> None:
    assert buffer is not None
    source = _bytes(values.contiguous())
    _bytes(buffer)[offset : offset + len(source)] = source


def _typed(raw: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    # Copy first: the bytes may not be aligned for the dtype.
    return raw.clone(memory_format=torch.contiguous_format).view(-1).view(dtype)


def _bytes(tensor: torch.Tensor) -> torch.Tensor:
    # A contiguous tensor of one element may have any stride, which `view(dtype)` refuses.
    return tensor.detach().as_strided((tensor.numel(),), (1,)).view(torch.uint8)
