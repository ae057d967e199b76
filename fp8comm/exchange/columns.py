"""Runs an exchange that was built for one flat tensor on the tensors that would be copied into it.

Elements keep their index in the flat tensor, and with it their random bits and their residual.
"""

import bisect
import dataclasses
import functools
import itertools
from collections.abc import Sequence

import torch

from fp8comm.exchange.exchange import Exchange
from fp8comm.exchange.steps import Launch, Step, Unpack
from fp8comm.exchange.tables import shifted
from fp8comm.kernels import OWN, Home, Peer, Table

_MAX_ROWS_WITH_TAILS = 16
"""A short tensor's padded end, its tail, is copied apart in groups of up to this size.

Tails add a segment for each peer and tensor to a table, so larger groups pad whole tensors.
"""


@dataclasses.dataclass(frozen=True)
class Columns:
    """A flat tensor of `rows` rows, in which row r holds the r-th part of each tensor of a list."""

    rows: int
    widths: tuple[int, ...]
    """The bytes of one part of each tensor."""
    lengths: tuple[int, ...]
    """The bytes of each tensor. Zeros fill the parts that it does not reach."""

    def padded(self, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """`tensors`, and for each that is short, a copy of its last part and one part of zeros."""
        if self.rows > _MAX_ROWS_WITH_TAILS:
            return list(map(self._padded_whole, tensors, self.widths))
        tails = []
        for index in self._tails:
            flat, width = tensors[index].view(-1), self.widths[index] // tensors[index].itemsize
            whole, rest = divmod(len(flat), width)
            tails.append(flat.new_zeros(min(self.rows - whole, 2) * width))
            tails[-1][:rest] = flat[whole * width :]
        return [*tensors, *tails]

    def applied(self, exchange: Exchange) -> Exchange:
        """`exchange` with lists: the `padded` one as its input, and one for what it unpacks."""

        def moved(step: Step) -> Step:
            if isinstance(step, Launch) and step.tensor == 0:
                return dataclasses.replace(step, table=self._table(step.table))
            return step

        return dataclasses.replace(exchange, steps=list(map(moved, exchange.steps)))

    def applied_to_differences(self, gather: Exchange) -> Exchange:
        """`applied`, for an all-gather that subtracts as it packs and adds as it decodes.

        In both lists the tensors are followed by their bases, and in the input those by the flags
        of `Table.flags_index`. No tensor is short.
        """
        count, gather = len(self.widths), self.applied(gather)

        def with_bases(step: Step) -> Step:
            if not isinstance(step, Launch):
                return step
            flags_index = 0 if isinstance(step, Unpack) else 2 * count
            table = dataclasses.replace(step.table, base_shift=count, flags_index=flags_index)
            return dataclasses.replace(step, table=table)

        return dataclasses.replace(gather, steps=list(map(with_bases, gather.steps)))

    def _padded_whole(self, tensor: torch.Tensor, width: int) -> torch.Tensor:
        missing = self.rows * width // tensor.itemsize - tensor.numel()
        return torch.nn.functional.pad(tensor.view(-1), (0, missing)) if missing else tensor

    def _table(self, table: Table) -> Table:
        segments, peers, shift = table.segments, table.peers, 0
        last = max(peer.tensor_offset for peer in peers)
        if own := [peer.tensor_offset for peer in peers if peer.packed_offset == OWN]:
            (shift,) = own
        elif any(self._home(s.tensor_offset + last).tensor >= len(self.widths) for s in segments):
            # Some peers' parts lie in a tail, so each peer needs segments of its own.
            segments = tuple(shifted(s, *peer) for peer in peers for s in segments)
            peers = (Peer(),)
        homes = [self._home(segment.tensor_offset + shift) for segment in segments]
        return dataclasses.replace(
            table,
            segments=segments,
            peers=peers,
            homes=tuple(home._replace(peer_stride=0) if own else home for home in homes),
            peer_stride=self._starts[-1],
            prepared={},
        )

    def _home(self, offset: int) -> Home:
        row, column = divmod(offset, self._starts[-1])
        index = bisect.bisect(self._starts, column) - 1
        width, within = self.widths[index], column - self._starts[index]
        if index in self._tails and (beyond := row - self.lengths[index] // width) >= 0:
            return Home(self._tails[index], min(beyond, 1) * width + within)
        return Home(index, row * width + within, width)

    @functools.cached_property
    def _starts(self) -> list[int]:
        return list(itertools.accumulate(self.widths, initial=0))

    @functools.cached_property
    def _tails(self) -> dict[int, int]:
        """For each short tensor, its tail's place in the padded list."""
        if self.rows > _MAX_ROWS_WITH_TAILS:
            return {}
        short = [i for i, width in enumerate(self.widths) if self.lengths[i] < self.rows * width]
        return {index: place for place, index in enumerate(short, len(self.widths))}
