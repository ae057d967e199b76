"""A reduce-scatter in two hops, so that only one sum for each node crosses the network.

Each rank serves some destinations. In the first hop it collects its node's values for those, and
adds them up in its buffer. In the second it quantizes those sums, and sends them.
"""

import dataclasses
import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import torch

from fp8comm.exchange import hops, rounds, tables, transfers
from fp8comm.exchange.exchange import Exchange, Stage, WindowSpec
from fp8comm.exchange.message import Message, Piece, Slot
from fp8comm.exchange.steps import NODE_SUMS, Launch, NodeSum, Pack, PackForNode, Step
from fp8comm.exchange.tables import Sums
from fp8comm.exchange.topology import Network
from fp8comm.kernels import OWN, Home, Peer
from fp8comm.wire import align


class _Portion(NamedTuple):
    """One round's share of one destination's message."""

    near: Message
    """As it leaves the inputs for the first hop."""
    far: Message
    """As it leaves the node. Its offsets are in the imagined tensor of `_numbered`."""
    places: list[int]
    """Where each piece's sums lie among the portion's, in bytes; and last, where they end."""


def build(
    network: Network,
    messages: Sequence[Slot],
    sums: Sums,
    local_dtype: torch.dtype,
    dtype: torch.dtype,
    count: int,
    stamp: int,
) -> Exchange:
    """The arguments are those of `reduce_scatter`. Within a node, values travel in `dtype`."""
    network = network._replace(chunk_bytes=0)
    served: dict[int, list[int]] = {peer: [] for peer in network.node}
    for destination in range(network.size):
        served[network.topology.counterpart(destination, network.node)].append(destination)
    mine, whole = served[network.rank], dict.fromkeys(slot.message for slot in messages)

    numbered = {message: _numbered(message, local_dtype) for message in whole}
    cut = {m: _portions(network, m, numbered[m][0], dtype, count) for m in whole}
    kept = [i for i in range(count) if any(cut[m][i].near.nbytes for m in whole)] or [0]
    by_round = [[cut[slot.message][index] for slot in messages] for index in kept]
    lengths = (numbered[messages[destination].message][1] for destination in mine)
    *shifts, nbytes = itertools.accumulate(lengths, initial=0)

    space = hops.Space()
    collecting = [_for_neighbours(portions, messages, served) for portions in by_round]
    near = hops.deliveries(network, space, collecting, network.node, stamp, network.node)
    starts = space.reserve([sum(portions[d].places[-1] for d in mine) for portions in by_round])
    leaving = [
        {d: Slot(portions[d].far, shift) for d, shift in zip(mine, shifts, strict=True)}
        for portions in by_round
    ]
    senders = [network.topology.counterpart(network.rank, node) for node in network.topology.nodes]
    far = hops.deliveries(network, space, leaving, senders, stamp, network.counterparts)

    first_hop, second_hop = [], []
    others = [destinations for peer, destinations in served.items() if peer != network.rank]
    for portions, start, inner, outer in zip(by_round, starts, near, far, strict=True):
        places = {}  # From the offset of each piece of sums to where it really lies.
        for destination, shift in zip(mine, shifts, strict=True):
            _, leaves, offsets = portions[destination]
            for piece, offset in zip(leaves.pieces, offsets, strict=False):
                places[shift + piece.offset] = start + offset
            start += offsets[-1]
        strides = None
        if len(whole) == 1:  # As under FSDP. Then no packing needs segments for each destination.
            inner = inner._replace(sent=[*_by_destination(inner, portions[0], messages, others)])
            strides = nbytes // len(mine), portions[0].places[-1]
        first_hop.append(_collecting(inner, [*places.values()], len(sums.dtypes)))
        second_hop.append(_crossing(outer, places, strides, sums))

    slots = [Slot(numbered[messages[d].message][0], s) for d, s in zip(mine, shifts, strict=True)]
    stages = [_stage_of_sums(network, messages, slots, nbytes // 4)]
    if network.within_nodes:
        quantized = {m: Message(rounds.for_node(network, m.pieces, dtype)) for m in whole}
        inputs = tables.stages([Slot(quantized[slot.message], slot.shift) for slot in messages])
        stages += (stage._replace(is_within_node=True) for stage in inputs)
    largest = max(
        rounds.two_hop_bytes(network, [portion.far for portion in portions], dtype)
        for portions in by_round
    )
    window_spec = WindowSpec(min(len(kept), rounds.IN_FLIGHT) * largest, network.topology)
    traffic = transfers.sent(network, *(delivery.transfer for delivery in near + far))
    steps = hops.pipeline(first_hop, second_hop)
    return Exchange(space.nbytes, steps, traffic, stages, window_spec=window_spec)


def _numbered(message: Message, local_dtype: torch.dtype) -> tuple[Message, int]:
    """A node's sums for `message`, as if they lay in one float32 tensor; and that tensor's bytes.

    No such tensor exists, but an element's place in it picks its random bits and its residual.
    Each piece is padded as it would be in `local_dtype`, since saved residuals have that layout.
    """
    pieces, end = [], 0
    for piece in message.pieces:
        pieces.append(Piece(rounds.as_sum(piece), piece.tensor, torch.float32, end))
        padded = align(piece.descriptor._replace(dtype=local_dtype).plain_bytes)
        end += padded // local_dtype.itemsize * 4
    return Message(pieces), end


def _portions(
    network: Network, message: Message, numbered: Message, dtype: torch.dtype, count: int
) -> list[_Portion]:
    portions = []
    for parts in rounds.cut(message, count, network.within_nodes):
        far = [
            Piece(rounds.as_sum(piece), piece.tensor, torch.float32, offset + 4 * skipped)
            for piece, position, skipped in parts
            for offset in [numbered.pieces[position].offset]
        ]
        near = Message(rounds.for_node(network, (part.piece for part in parts), dtype))
        places = [*itertools.accumulate(map(rounds.sum_bytes, far), initial=0)]
        portions.append(_Portion(near, Message(far, rounds.sum_starts(message, parts)), places))
    return portions


def _for_neighbours(
    portions: Sequence[_Portion], messages: Sequence[Slot], served: Mapping[int, Sequence[int]]
) -> dict[int, Slot]:
    """One message for each rank of the node, with the portions of all that it serves.

    Neighbours whose messages differ only by a shift share one, and so share a table's segments.
    """

    @functools.cache
    def joined(parts: tuple[tuple[Message, int], ...]) -> Message:
        return Message(
            piece._replace(offset=piece.offset + shift)
            for message, shift in parts
            for piece in message.pieces
        )

    slots = {}
    for peer, destinations in served.items():
        first = min(messages[destination].shift for destination in destinations)
        parts = tuple((portions[d].near, messages[d].shift - first) for d in destinations)
        slots[peer] = Slot(joined(parts), first)
    return slots


def _by_destination(
    delivery: hops.Delivery,
    portion: _Portion,
    messages: Sequence[Slot],
    served: Sequence[Sequence[int]],
) -> Iterator[Slot]:
    """The neighbours' messages, taken apart again, where all destinations have this `portion`."""
    for slot, destinations in zip(delivery.sent, served, strict=True):
        for index, destination in enumerate(destinations):
            offset = slot.offset + index * portion.near.nbytes
            yield Slot(portion.near, messages[destination].shift, offset)


def _collecting(delivery: hops.Delivery, places: Sequence[int], tensors: int) -> hops.Hop:
    """The first hop, which writes the sums of this rank's pieces to `places` in the buffer."""
    transfer, sent, own, offsets = delivery
    first, packs = tables.packing(sent, 0, stage_shift=1)
    own = own._replace(message=Message(own.message.pieces, [place // 4 for place in places]))
    sums = Sums((torch.float32,) * tensors, first_view=0)  # Not outputs; `NodeSum` needs no view.
    reduces = tables.reducing(own, offsets, sums, 0, step_type=NodeSum)

    def copying(step: Step) -> Step:
        assert isinstance(step, Launch)
        return PackForNode(step.table, step.tensor) if step.table.format.is_exact else step

    return hops.Hop(transfer, [[*map(copying, chunk)] for chunk in packs], reduces, first)


def _crossing(
    delivery: hops.Delivery, places: Mapping[int, int], strides: tuple[int, int] | None, sums: Sums
) -> hops.Hop:
    """The second hop, whose kernels read the node's sums at `places` in the buffer.

    If all destinations' sums are alike, `strides` is how far apart they are: in the tensor of
    `_numbered`, and in the buffer.
    """
    transfer, sent, own, offsets = delivery

    def from_buffer(step: Step) -> Step:
        assert isinstance(step, Launch)
        segments, peers, shift = step.table.segments, step.table.peers, 0
        numbered_stride, stride = strides or (1, 0)
        if strides is None and any(peer.packed_offset == OWN for peer in peers):
            shift = own.shift
        elif strides is None:
            segments = tuple(tables.shifted(part, *peer) for peer in peers for part in segments)
            peers = (Peer(),)
        homes = tuple(
            Home(0, places[shift + segment.tensor_offset], stride) for segment in segments
        )
        table = dataclasses.replace(
            step.table,
            segments=segments,
            peers=peers,
            homes=homes,
            peer_stride=numbered_stride,
            prepared={},
        )
        step = dataclasses.replace(step, table=table, tensor=NODE_SUMS)
        return dataclasses.replace(step, stage=0) if isinstance(step, Pack) else step

    first, packs = tables.packing(sent, 0)
    packs, reduces = (
        [[*map(from_buffer, chunk)] for chunk in chunks]
        for chunks in (packs, tables.reducing(own, offsets, sums, 0))
    )
    return hops.Hop(transfer, packs, reduces, [*map(from_buffer, first)])


def _stage_of_sums(
    network: Network, messages: Sequence[Slot], slots: Sequence[Slot], elements: int
) -> Stage:
    formats = (piece.descriptor.format for piece in messages[network.rank].message.pieces)
    fmt = min(formats, key=lambda candidate: candidate.is_exact)
    return Stage(fmt, elements, slots, 1 << (len(network.node) - 1).bit_length())
