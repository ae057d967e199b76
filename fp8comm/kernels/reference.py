"""The kernels in plain PyTorch, for any device: walks a table and applies `arithmetic`."""

from collections.abc import Iterator

import torch

from fp8comm.kernels import arithmetic, stochastic
from fp8comm.kernels.table import OWN, Packed, PackOptions, Peer, Segment, Table


@torch.no_grad()
def amax(table: Table, x: torch.Tensor, packed: Packed, options: PackOptions) -> None:
    for segment, peer in _cells(table):
        values = _source(table, x, segment, peer, options)
        largest = arithmetic.zero_nonfinite(values).abs().max()
        _write(packed.amax, segment.amax_offset + peer.packed_offset, largest)


@torch.no_grad()
def pack(table: Table, x: torch.Tensor, packed: Packed, options: PackOptions) -> None:
    for segment, peer in _cells(table):
        if table.format.is_exact:
            _pack_exact(table, x, packed, segment, peer)
        else:
            _pack_quantized(table, x, packed, segment, peer, options)


@torch.no_grad()
def unpack(table: Table, packed: Packed, out: torch.Tensor) -> None:
    for segment, peer in _cells(table):
        values = _decode(table, packed, segment, peer, table.dtype)
        runs = _runs(table, out, segment, peer.tensor_offset)
        runs.copy_(_bytes(values).view(runs.shape))


@torch.no_grad()
def reduce(
    table: Table,
    packed: Packed,
    own: torch.Tensor,
    out: torch.Tensor,
    factor: float,
    divisor: float,
) -> None:
    for segment in table.segments:
        terms = (
            _apply_policy(table, _plain(table, own, segment, peer)).float()
            if peer.packed_offset == OWN
            else _decode(table, packed, segment, peer, torch.float32)
            for peer in table.peers
        )
        total = sum(terms, start=next(terms))
        total = arithmetic.divide(total * arithmetic.constant(factor, total), divisor)
        _write(out, segment.sum_offset, total.to(out.dtype))


@torch.no_grad()
def squared_error(table: Table, x: torch.Tensor, packed: Packed) -> torch.Tensor:
    """The sums of squares of what packing lost and of the values, over the finite ones."""
    squares = torch.zeros(2, dtype=torch.float64, device=x.device)
    for segment, peer in _cells(table):
        values = _plain(table, x, segment, peer).double()
        lost = values - _decode(table, packed, segment, peer, torch.float32)
        squares += arithmetic.zero_nonfinite(torch.stack((lost, values))).square().sum((1, 2))
    return squares


def _pack_exact(
    table: Table, x: torch.Tensor, packed: Packed, segment: Segment, peer: Peer
) -> None:
    """`exact` loses nothing, so it ignores every option. `wire_dtype` is never the narrower."""
    values = _apply_policy(table, _plain(table, x, segment, peer))
    _write(packed.data, segment.data_offset + peer.packed_offset, values.to(table.wire_dtype))


def _pack_quantized(
    table: Table,
    x: torch.Tensor,
    packed: Packed,
    segment: Segment,
    peer: Peer,
    options: PackOptions,
) -> None:
    values = _source(table, x, segment, peer, options)
    tensor_amax = uniform = None
    if table.format.needs_amax and options.scale is None:
        tensor_amax = _read_amax(packed, segment, peer)
    if options.key is not None:
        uniform = stochastic.uniform(options.key, _indices(table, segment, peer, x.device))
    data, scales = arithmetic.encode(table.format, values, tensor_amax, options.scale, uniform)
    _write(packed.data, segment.data_offset + peer.packed_offset, data)
    _write(packed.scales, segment.scale_offset + peer.packed_offset, scales)

    if options.seen_amax is not None:
        options.seen_amax.clamp_(min=arithmetic.zero_nonfinite(values).abs().max())
    if options.residual is not None:
        assert options.overflowed is not None
        lost = values - _decode(table, packed, segment, peer, torch.float32)
        lost = arithmetic.zero_nonfinite(lost.to(options.residual.dtype))
        options.residual.view(-1)[_indices(table, segment, peer, x.device)] = lost
        options.overflowed.masked_fill_(~values.isfinite().all(), 1)


def _decode(
    table: Table, packed: Packed, segment: Segment, peer: Peer, dtype: torch.dtype
) -> torch.Tensor:
    fmt, shape = table.format, (segment.rows, segment.cols)
    data_offset = segment.data_offset + peer.packed_offset
    if fmt.is_exact:
        return arithmetic.convert(_read(packed.data, data_offset, shape, table.wire_dtype), dtype)
    data = _read(packed.data, data_offset, fmt.data_shape(shape, dtype), torch.uint8)
    scale_offset = segment.scale_offset + peer.packed_offset
    scales = _read(packed.scales, scale_offset, fmt.scale_shape(shape), fmt.scale_dtype)
    tensor_amax = _read_amax(packed, segment, peer) if fmt.stores_amax else None
    return arithmetic.decode(fmt, data, scales, tensor_amax, segment.cols, dtype)


def _source(
    table: Table, x: torch.Tensor, segment: Segment, peer: Peer, options: PackOptions
) -> torch.Tensor:
    """The float32 values that get quantized."""
    values = _plain(table, x, segment, peer).float()
    if options.residual is None:
        return values
    assert options.gain is not None
    residual = options.residual.view(-1)[_indices(table, segment, peer, x.device)]
    return values + residual.float() * options.gain


def _plain(table: Table, x: torch.Tensor, segment: Segment, peer: Peer) -> torch.Tensor:
    """A segment of the plain tensor; in its own dtype unless it is a sum."""
    first, *others = (
        _typed(_runs(table, x, segment, peer.tensor_offset + addend), table.dtype)
        for addend in table.addends
    )
    total = sum((other.float() for other in others), start=first)
    return total.view(segment.rows, segment.cols)


def _apply_policy(table: Table, values: torch.Tensor) -> torch.Tensor:
    return arithmetic.zero_nonfinite(values) if table.format.nonfinite == "zero" else values


def _cells(table: Table) -> Iterator[tuple[Segment, Peer]]:
    return ((segment, peer) for peer in table.peers for segment in table.segments)


def _indices(table: Table, segment: Segment, peer: Peer, device: torch.device) -> torch.Tensor:
    itemsize = table.dtype.itemsize
    runs = torch.arange(segment.rows // segment.rows_per_run, device=device)
    starts = (segment.tensor_offset + peer.tensor_offset + runs * segment.run_stride) // itemsize
    within = torch.arange(segment.rows_per_run * segment.cols, device=device)
    return (starts[:, None] + within).view(segment.rows, segment.cols)


def _runs(table: Table, tensor: torch.Tensor, segment: Segment, shift: int) -> torch.Tensor:
    """A view of the segment's bytes, one run to a row."""
    run_bytes = segment.rows_per_run * segment.cols * table.dtype.itemsize
    return _bytes(tensor)[segment.tensor_offset + shift :].as_strided(
        (segment.rows // segment.rows_per_run, run_bytes), (segment.run_stride, 1)
    )


def _read_amax(packed: Packed, segment: Segment, peer: Peer) -> torch.Tensor:
    return _read(packed.amax, segment.amax_offset + peer.packed_offset, (1, 1), torch.float32)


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
