"""One rank's side of a reduce-scatter, flat or in two levels. Pure layout, as a `Delivery` is."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch

from fp8comm.collectives import transport
from fp8comm.collectives.codec import Packer, Reducer, Slot, Source, lay_out
from fp8comm.collectives.communicator import Seat
from fp8comm.collectives.counting import Traffic, profiled
from fp8comm.collectives.deliver import measure
from fp8comm.collectives.message import Message, Piece, Placed
from fp8comm.collectives.transport import Transport
from fp8comm.formats import get_format
from fp8comm.kernels import NO_OPTIONS, OWN, PackOptions, Table
from fp8comm.wire import Descriptor


class Scaling(NamedTuple):
    """Applied to the float32 sum: `sum * factor / divisor`."""

    factor: float = 1.0
    divisor: float = 1.0


class Reduction:
    """Rank r gets the sum of all ranks' `messages[r]`: its pieces of tensor i, back to back, in
    output i. `local_dtype` holds every rank's values exactly; they cross a node's inside in it.

    `stored` names the tensors that come already quantized, which only a flat sum can take.
    """

    def __init__(
        self,
        seat: Seat,
        messages: Sequence[Placed],
        out_dtypes: Sequence[torch.dtype],
        local_dtype: torch.dtype,
        stored: frozenset[int] = frozenset(),
    ) -> None:
        rank, nodes, direct = seat
        plain = sum(each.message.plain_bytes for each in messages)
        plain -= messages[rank].message.plain_bytes

        self.node_sum = _NodeSum(seat, messages, local_dtype) if nodes.has_two_levels else None
        if self.node_sum:
            mine, start, addends = self.node_sum.sums, self.node_sum.end, self.node_sum.addends
            senders = [nodes.deputy(rank, node) for node in nodes.nodes]
        else:
            mine, start, addends = dict(enumerate(messages)), 0, (0,)
            senders = list(range(nodes.size))

        targets = [peer for peer in mine if peer != rank]
        sources = sorted(peer for peer in senders if peer != rank)
        sent, end = lay_out((mine[peer] for peer in targets), start)
        received, end = lay_out((mine[rank] for _ in sources), end)
        own = Slot(*mine[rank], end)
        self.nbytes = end + own.message.nbytes if stored else end

        receives = dict(zip(sources, received, strict=True))
        self._hop = transport.all_to_all_hop(
            list(zip(targets, sent, strict=True)), list(receives.items()), nodes.size, direct
        )
        packed = [*sent[:rank], own, *sent[rank:]] if stored else sent
        self._packer = Packer(packed, direct, addends)
        offsets = [OWN if peer == rank else receives[peer].offset for peer in senders]
        self._reducer = Reducer(own, offsets, out_dtypes, direct, addends, stored)
        self._num_chunks = max(1, len(self._packer.chunks), len(self._reducer.chunks))

        hops = (self.node_sum.hop, self._hop) if self.node_sum else (self._hop,)
        ring_share = (len(nodes.nodes) > 1) * plain // len(nodes.neighbours(rank))
        self.traffic = measure(seat, *hops).plus(Traffic(0, plain, 0, ring_share))

    @property
    def tables(self) -> list[Table]:
        local = self.node_sum.tables if self.node_sum else []
        return local + self._packer.tables + self._reducer.tables

    def residual_sizes(self, input_sizes: Sequence[int]) -> list[int]:
        """Element counts of what gets quantized: the inputs, or this rank's share of node sums."""
        return [self.node_sum.elements] if self.node_sum else list(input_sizes)

    def run(
        self,
        link: Transport,
        buffer: torch.Tensor,
        sources: Sequence[Source],
        options: Sequence[PackOptions],
        outputs: Sequence[torch.Tensor],
        scaling: Scaling,
    ) -> None:
        """Send each peer its piece, quantized once; sum what arrives in float32.

        `options` has one entry for each of `residual_sizes`. No output may overlap an input.
        """
        if self.node_sum:
            with profiled("node_sum"):
                self.node_sum.collect(link, buffer, sources)
            sources = [buffer] * len(sources)
            options = [self.node_sum.widen(options[0])] * len(sources)
        with profiled("pack"):
            transfer = link.begin(buffer, self._hop)
            self._packer.begin(sources, buffer, options)
            for chunk in range(self._num_chunks):
                self._packer.pack(chunk, sources, buffer, options)
                transfer.send(chunk)
        with profiled("reduce"):
            for chunk in range(self._num_chunks):
                transfer.wait(chunk)
                self._reducer.reduce(chunk, buffer, sources, outputs, *scaling)
            transfer.finish()
        if self.node_sum and options[0].seen_amax is not None:
            options[0].seen_amax.div_(self.node_sum.headroom)


class _NodeSum:
    """The first level: each rank collects, unquantized, its node's pieces for some destinations.

    Each neighbour's contribution forms one block in the buffer. The blocks are added only when
    the next level's kernels read them, so no node sum is ever written to memory. This rank's own
    block takes the place of what it has sent.
    """

    def __init__(self, seat: Seat, messages: Sequence[Placed], dtype: torch.dtype) -> None:
        rank, nodes, direct = seat
        home = nodes.neighbours(rank)
        neighbours = [peer for peer in home if peer != rank]
        duties: dict[int, list[int]] = {peer: [] for peer in home}
        for destination in range(nodes.size):
            duties[nodes.deputy(destination, home)].append(destination)
        unquantized = functools.cache(functools.partial(_unquantized, dtype=dtype))
        pieces = [Placed(unquantized(message), shift) for message, shift in messages]

        sends, receives, end = [], [], 0
        for peer in neighbours:
            slots, end = lay_out((pieces[destination] for destination in duties[peer]), end)
            sends += [(peer, slot) for slot in slots]
        block = [pieces[destination] for destination in duties[rank]]
        own, block_bytes = lay_out(block, 0)
        blocks, end = {rank: 0}, max(end, block_bytes)
        for peer in neighbours:
            blocks[peer] = end
            slots, end = lay_out(block, end)
            receives += [(peer, slot) for slot in slots]

        self.end = end
        self.headroom = 1 << (len(home) - 1).bit_length()
        self.addends = tuple(blocks[peer] for peer in home)
        self.elements = block_bytes // dtype.itemsize
        self.hop = transport.all_to_all_hop(sends, receives, nodes.size, direct)
        self._sent, self._own = Packer([slot for _, slot in sends], direct), Packer(own, False)
        self.tables = self._sent.tables + self._own.tables
        summed = functools.cache(lambda message: _summed(message, unquantized(message)))
        self.sums = {
            destination: Placed(summed(messages[destination].message), slot.offset)
            for destination, slot in zip(duties[rank], own, strict=True)
        }

    def widen(self, options: PackOptions) -> PackOptions:
        """A caller's scale fits one rank's values, and would clip the node's sum."""
        if options.scale is None:
            return options
        return options._replace(scale=options.scale * self.headroom)

    def collect(self, link: Transport, buffer: torch.Tensor, sources: Sequence[Source]) -> None:
        chunks, options = range(max(1, self.hop.num_chunks)), [NO_OPTIONS] * len(sources)
        transfer = link.begin(buffer, self.hop)
        for chunk in chunks:
            self._sent.pack(chunk, sources, buffer, options)
            transfer.send(chunk)
        for chunk in chunks:
            transfer.wait(chunk)
        transfer.finish()
        self._own.pack(0, sources, buffer, options)


def _unquantized(message: Message, dtype: torch.dtype) -> Message:
    pieces = []
    for piece in message.pieces:
        fmt, shape, _ = piece.descriptor
        exact = get_format("exact", nonfinite=fmt.nonfinite)
        pieces.append(piece._replace(descriptor=Descriptor(exact, shape, dtype)))
    return Message(pieces)


def _summed(message: Message, unquantized: Message) -> Message:
    """`message` as it leaves the node: float32 sums, read from copies of `unquantized`."""
    return Message(
        [
            Piece(piece.descriptor._replace(dtype=torch.float32), piece.tensor, local.dtype, offset)
            for piece, local, offset in zip(
                message.pieces,
                (each.descriptor for each in unquantized.pieces),
                unquantized.offsets,
                strict=True,
            )
        ]
    )
