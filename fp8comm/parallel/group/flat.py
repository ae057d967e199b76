"""The exchanges of a `QuantizedGroup`. Ranks may differ in shapes, so tensors travel flat."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from fp8comm import exchange
from fp8comm.exchange import Exchange, Network, Piece, Scaling, Stretch, Sums, by_peer, slices
from fp8comm.formats import Format
from fp8comm.parallel.selection import describe, exact_like


class Flat(NamedTuple):
    """One piece for each rank: back to back in one tensor, or each in a tensor of its own."""

    lengths: tuple[int, ...]
    dtype: torch.dtype
    is_list: bool = False

    @staticmethod
    def of_list(tensors: Sequence[torch.Tensor]) -> "Flat":
        return Flat(tuple(x.numel() for x in tensors), tensors[0].dtype, is_list=True)

    def pieces(self, fmt: Format, tensor: int = 0, least_bytes: float = 0) -> list[Piece]:
        """A piece of less than `least_bytes` is exact."""
        formats = (
            fmt if length * self.dtype.itemsize >= least_bytes else exact_like(fmt)
            for length in self.lengths
        )
        sent = [describe(f, [n], self.dtype) for f, n in zip(formats, self.lengths, strict=True)]
        if self.is_list:
            return [Piece(one, index, self.dtype) for index, one in enumerate(sent)]
        return slices(sent, 0, tensor, self.dtype)


def all_reduce(network: Network, fmt: Format, wholes: Sequence[Flat], scaling: Scaling) -> Exchange:
    dtypes = tuple(whole.dtype for whole in wholes)
    parts = [Stretch(fmt, index, 0, sum(whole.lengths)) for index, whole in enumerate(wholes)]
    return exchange.all_reduce(network, parts, dtypes, Sums(dtypes, scaling), _common_dtype(dtypes))


def reduce_scatter(
    network: Network, fmt: Format, wholes: Sequence[Flat], scaling: Scaling
) -> Exchange:
    dtypes = tuple(whole.dtype for whole in wholes)
    messages = by_peer([whole.pieces(fmt, index) for index, whole in enumerate(wholes)])
    return exchange.reduce_scatter(network, messages, Sums(dtypes, scaling), _common_dtype(dtypes))


def all_gather(network: Network, fmt: Format, wholes: Sequence[Flat]) -> Exchange:
    incoming = by_peer([whole.pieces(fmt, index) for index, whole in enumerate(wholes)])
    own = (piece.descriptor for piece in incoming[network.rank].message.pieces)
    return exchange.all_gather(network, exchange.whole_tensors(own), incoming)


def all_to_all(
    network: Network, fmt: Format, sent: Flat, received: Flat, min_bytes: int
) -> Exchange:
    """Each pair of ranks decides by its own piece, the only size that both know."""
    least = min_bytes / network.size
    outgoing, incoming = (by_peer([whole.pieces(fmt, 0, least)]) for whole in (sent, received))
    return exchange.all_to_all(network, outgoing, incoming)


def _common_dtype(dtypes: Sequence[torch.dtype]) -> torch.dtype:
    return dtypes[0] if len(set(dtypes)) == 1 else torch.float32
