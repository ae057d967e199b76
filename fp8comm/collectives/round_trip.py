"""One rank's side of an all-reduce: a `Reduction`, then a `Delivery` of the quantized sums."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from fp8comm.collectives import deliver
from fp8comm.collectives.communicator import Seat
from fp8comm.collectives.message import Message, Piece, Placed, by_peer, shard_lengths, slices
from fp8comm.collectives.reduction import Reduction, Scaling
from fp8comm.collectives.transport import Transport
from fp8comm.formats import Format
from fp8comm.kernels import PackOptions, Table
from fp8comm.wire import Descriptor, align


class Stretch(NamedTuple):
    """Adjacent elements of one tensor, which are split over the ranks; no block leaves it."""

    format: Format
    tensor: int
    start: int
    length: int
    row: tuple[int, ...] = ()
    """With a shape, `length` counts rows of that shape, and each stays whole."""


class RoundTrip:
    """`dtypes` are those of this rank's tensors; their sums are rounded to `sum_dtypes`."""

    def __init__(
        self,
        seat: Seat,
        stretches: Sequence[Stretch],
        dtypes: Sequence[torch.dtype],
        sum_dtypes: Sequence[torch.dtype],
        local_dtype: torch.dtype,
    ) -> None:
        pieces = []
        for fmt, tensor, start, length, row in stretches:
            lengths = shard_lengths(length, seat.topology.size)
            parts = [Descriptor(fmt, (each, *row), sum_dtypes[tensor]) for each in lengths]
            pieces.append(slices(parts, 0, tensor, dtypes[tensor], start * dtypes[tensor].itemsize))
        self.messages = messages = by_peer(pieces)
        self.reduction = Reduction(seat, messages, sum_dtypes, local_dtype)

        self.sum_sizes = [0] * len(dtypes)
        sums = []
        for descriptor, tensor, *_ in messages[seat.rank].message.pieces:
            offset = self.sum_sizes[tensor] * descriptor.dtype.itemsize
            sums.append(Piece(descriptor, tensor, descriptor.dtype, offset))
            self.sum_sizes[tensor] += math.prod(descriptor.shape)
        incoming = [placed.message for placed in messages]
        self._delivery = deliver.all_gather(seat, incoming, Placed(Message(sums)))
        self._unpacker = self._delivery.unpacker(messages)
        self.traffic = self.reduction.traffic.plus(self._delivery.traffic)

        # The two exchanges take turns in one region; the sums lie behind it.
        self.nbytes = max(self.reduction.nbytes, self._delivery.nbytes)
        self._sums = []
        for size, dtype in zip(self.sum_sizes, sum_dtypes, strict=True):
            self._sums.append((self.nbytes, size * dtype.itemsize, dtype))
            self.nbytes += align(size * dtype.itemsize)

    @property
    def tables(self) -> list[Table]:
        return self.reduction.tables + self._delivery.packer.tables + self._unpacker.tables

    def run(
        self,
        link: Transport,
        buffer: torch.Tensor,
        tensors: Sequence[torch.Tensor],
        options: Sequence[PackOptions],
        scaling: Scaling,
    ) -> None:
        """In place. `options` are the reduction's, followed by one for each tensor's sum."""
        sums = [buffer.narrow(0, start, size).view(dtype) for start, size, dtype in self._sums]
        self.reduction.run(link, buffer, tensors, options[: -len(sums)], sums, scaling)
        self._delivery.run(
            link,
            buffer,
            sums,
            options[-len(sums) :],
            self._unpacker,
            dict(enumerate(tensors)),
            overwrites_input=True,
        )
