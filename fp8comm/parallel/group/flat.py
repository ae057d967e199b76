"""The exchanges of a `QuantizedGroup`. Ranks may differ in shapes, so tensors travel flat."""

import bisect
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from fp8comm import exchange
from fp8comm.exchange import Exchange, Message, Network, Piece, Scaling, Slot, Stretch, Sums
from fp8comm.formats import Format
from fp8comm.parallel.selection import describe, exact_like

Cuts = tuple[tuple[int, bool], ...]
"""The element at which each parameter of a buffer begins, ascending, and whether it is exact."""
UNCUT: Cuts = ((0, False),)


class Flat(NamedTuple):
    """One share for each rank: back to back in one tensor, or each in a tensor of its own."""

    lengths: tuple[int, ...]
    dtype: torch.dtype
    is_list: bool = False
    cuts: Cuts = UNCUT

    @staticmethod
    def of_list(tensors: Sequence[torch.Tensor]) -> "Flat":
        return Flat(tuple(x.numel() for x in tensors), tensors[0].dtype, is_list=True)

    def pieces(self, fmt: Format, tensor: int, least_bytes: float) -> Iterator[list[Piece]]:
        """The pieces of each rank's share. A share of less than `least_bytes` is exact."""
        start, size = 0, self.dtype.itemsize
        for rank, length in enumerate(self.lengths):
            sent = fmt if length * size >= least_bytes else exact_like(fmt)
            home = rank if self.is_list else tensor
            yield [
                Piece(describe(f, [n], self.dtype), home, self.dtype, (start + at) * size)
                for f, at, n in _parts(sent, within(self.cuts, start, length), length)
            ]
            start += 0 if self.is_list else length

    def gathering(self, rank: int) -> "Flat":
        """The buffer that holds this rank's share from every rank."""
        length = self.lengths[rank]
        own = within(self.cuts, sum(self.lengths[:rank]), length)
        starts = range(0, length * len(self.lengths), length)
        return self._replace(cuts=tuple((start + at, e) for start in starts for at, e in own))


def within(cuts: Cuts, start: int, length: int) -> Cuts:
    """The cuts of a stretch of a buffer, counted from its start. The first is at 0."""
    first = max(bisect.bisect(cuts, (start, True)) - 1, 0)
    later = cuts[first + 1 : bisect.bisect_left(cuts, (start + length, False))]
    return (0, cuts[first][1]), *((at - start, is_exact) for at, is_exact in later)


def all_reduce(network: Network, fmt: Format, wholes: Sequence[Flat], scaling: Scaling) -> Exchange:
    dtypes = tuple(whole.dtype for whole in wholes)
    parts = [
        Stretch(sent, index, start, length)
        for index, whole in enumerate(wholes)
        for sent, start, length in _parts(fmt, whole.cuts, sum(whole.lengths))
    ]
    return exchange.all_reduce(network, parts, dtypes, Sums(dtypes, scaling), _common_dtype(dtypes))


def reduce_scatter(
    network: Network, fmt: Format, wholes: Sequence[Flat], scaling: Scaling
) -> Exchange:
    dtypes, messages = tuple(whole.dtype for whole in wholes), _messages(fmt, wholes)
    return exchange.reduce_scatter(network, messages, Sums(dtypes, scaling), _common_dtype(dtypes))


def all_gather(network: Network, fmt: Format, wholes: Sequence[Flat]) -> Exchange:
    incoming = _messages(fmt, wholes)
    own = (piece.descriptor for piece in incoming[network.rank].message.pieces)
    return exchange.all_gather(network, exchange.whole_tensors(own), incoming)


def all_to_all(
    network: Network, fmt: Format, sent: Flat, received: Flat, min_bytes: int
) -> Exchange:
    """Each pair of ranks decides by its own share, the only size that both know."""
    least = min_bytes / network.size
    outgoing, incoming = (_messages(fmt, [whole], least) for whole in (sent, received))
    return exchange.all_to_all(network, outgoing, incoming)


def _parts(fmt: Format, cuts: Cuts, length: int) -> Iterator[tuple[Format, int, int]]:
    """The format, start and length of each part between the cuts."""
    for (start, is_exact), (end, _) in zip(cuts, (*cuts[1:], (length, False)), strict=True):
        yield exact_like(fmt) if is_exact else fmt, start, end - start


def _messages(fmt: Format, wholes: Sequence[Flat], least_bytes: float = 0) -> list[Slot]:
    """One message for each rank, with its share of every tensor."""
    shares = (whole.pieces(fmt, index, least_bytes) for index, whole in enumerate(wholes))
    return [
        Slot(Message(piece for share in of_rank for piece in share))
        for of_rank in zip(*shares, strict=True)
    ]


def _common_dtype(dtypes: Sequence[torch.dtype]) -> torch.dtype:
    return dtypes[0] if len(set(dtypes)) == 1 else torch.float32
