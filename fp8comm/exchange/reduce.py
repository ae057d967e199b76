"""A reduce-scatter, in one level or in two."""

import functools
from collections.abc import Collection, Sequence
from typing import NamedTuple

import torch

from fp8comm.exchange import tables, transfers
from fp8comm.exchange.exchange import Exchange, Stage, Traffic, WindowSpec
from fp8comm.exchange.message import Message, Piece, Slot, lay_out
from fp8comm.exchange.steps import PackForNode, Step
from fp8comm.exchange.tables import Chunks, Sums
from fp8comm.exchange.topology import Network
from fp8comm.formats import get_format
from fp8comm.kernels import OWN
from fp8comm.transport import Pattern
from fp8comm.wire import Descriptor


def reduce_scatter(
    network: Network,
    messages: Sequence[Slot],
    sums: Sums,
    local_dtype: torch.dtype,
    stored: Collection[int] = (),
) -> Exchange:
    """Send each peer its message, quantized once; sum what arrives in float32.

    Output i gets this rank's pieces of tensor i, back to back; it must not overlap an input.
    `local_dtype` holds every rank's values exactly, and they travel in it within a node. Only a
    sum in one level can take `stored` inputs.
    """
    rank, nodes, chunk_bytes = network.rank, network.topology, network.chunk_bytes
    if nodes.has_two_levels:
        level = _collect_in_node(network, messages, local_dtype)
        senders = [nodes.counterpart(rank, node) for node in nodes.nodes]
    else:
        level = _Level(dict(enumerate(messages)), tables.stages(messages))
        senders = list(range(nodes.size))

    targets = [peer for peer in level.outgoing if peer != rank]
    sources = sorted(peer for peer in senders if peer != rank)
    room = 0 if nodes.has_two_levels else network.room
    sent, middle = lay_out((level.outgoing[peer] for peer in targets), level.nbytes, room)
    received, end = lay_out((level.outgoing[rank] for _ in sources), middle, room)
    own = level.outgoing[rank]._replace(offset=end)
    receives = dict(zip(sources, received, strict=True))
    pattern = Pattern.SPARSE if nodes.has_two_levels else Pattern.ALL_TO_ALL
    sends, arriving = list(zip(targets, sent, strict=True)), list(receives.items())
    sizes = {peer: slot.message.nbytes for peer, slot in enumerate(messages)}
    remote = transfers.remote_offsets(network, arriving, lambda _: sizes, room)
    stamp = transfers.layout_stamp(network, "reduce_scatter", messages, *map(float, sums.scaling))
    rooms = (level.nbytes, middle) if room else None
    transfer = transfers.transfer(
        network, pattern, sends, arriving, remote=remote, stamp=stamp, rooms=rooms
    )

    if stored:
        sent.insert(rank, own)
        end += own.message.nbytes
    first, packs = tables.packing(sent, chunk_bytes, stored, level.addends)
    offsets = [OWN if peer == rank else receives[peer].offset for peer in senders]
    reduces = tables.reducing(own, offsets, sums, chunk_bytes, stored, level.addends)
    steps = [*level.steps, *first, *transfers.pipeline(transfer, packs, reduces)]
    traffic = level.traffic.plus(transfers.sent(network, transfer))
    traffic = traffic.plus(ring_traffic(network, messages))
    largest = largest_buffer(messages, room)
    window_spec = level.window_spec or transfers.node_window(network, largest)
    return Exchange(end, steps, traffic, level.stages, window_spec=window_spec)


def largest_buffer(messages: Sequence[Slot], room: int = 0) -> int:
    """Upper bound on any rank's reduce-scatter buffer, in bytes."""
    sizes = [room + slot.message.nbytes for slot in messages]
    return sum(sizes) - min(sizes) + (len(sizes) - 1) * max(sizes)


def ring_traffic(network: Network, messages: Sequence[Slot]) -> Traffic:
    """What torch's reduce-scatter would send."""
    plain = sum(messages[peer].message.plain_bytes for peer in network.peers)
    return Traffic(0, plain, 0, (len(network.topology.nodes) > 1) * plain // len(network.node))


class _Level(NamedTuple):
    """What this rank quantizes for each destination, and the steps that collect it."""

    outgoing: dict[int, Slot]
    stages: Sequence[Stage]
    steps: Sequence[Step] = ()
    traffic: Traffic = Traffic()
    nbytes: int = 0
    addends: tuple[int, ...] | None = None
    window_spec: WindowSpec | None = None


def _collect_in_node(network: Network, messages: Sequence[Slot], dtype: torch.dtype) -> _Level:
    """Each rank collects, unquantized, its node's pieces for some of the destinations.

    Each neighbour's contribution forms one block in the buffer. The blocks are added only when
    the next level's kernels read them, so no node sum is ever written to memory. This rank's own
    block takes the place of what it has sent.
    """
    rank, home = network.rank, network.node
    neighbours = [peer for peer in home if peer != rank]
    destinations: dict[int, list[int]] = {peer: [] for peer in home}
    for destination in range(network.size):
        destinations[network.topology.counterpart(destination, home)].append(destination)
    unquantized = functools.cache(functools.partial(_unquantized, dtype=dtype))
    pieces = [Slot(unquantized(message), shift) for message, shift, _ in messages]

    sends, receives, end = [], [], 0
    for peer in neighbours:
        slots, end = lay_out((pieces[far] for far in destinations[peer]), end)
        sends += [(peer, slot) for slot in slots]
    own, block_bytes = lay_out((pieces[far] for far in destinations[rank]), 0)
    blocks, end = {rank: 0}, max(end, block_bytes)
    for peer in neighbours:
        blocks[peer] = end
        slots, end = lay_out(own, end)
        receives += [(peer, slot) for slot in slots]
    sizes = {peer: sum(pieces[far].message.nbytes for far in destinations[peer]) for peer in home}
    remote = transfers.remote_offsets(network, receives, lambda _: sizes, within_node=True)
    stamp = transfers.layout_stamp(network, "node_sum", messages, dtype)
    transfer = transfers.transfer(
        network, Pattern.SPARSE, sends, receives, remote=remote, stamp=stamp
    )
    steps = transfers.pipeline(transfer, _copies([slot for _, slot in sends], network.chunk_bytes))
    steps += [step for chunk in _copies(own, 0) for step in chunk]

    summed = functools.cache(lambda message: _summed(message, unquantized(message)))
    outgoing = {
        destination: Slot(summed(messages[destination].message), slot.offset)
        for destination, slot in zip(destinations[rank], own, strict=True)
    }
    formats = (piece.descriptor.format for piece in messages[rank].message.pieces)
    fmt = min(formats, key=lambda candidate: candidate.is_exact)
    elements = block_bytes // dtype.itemsize
    stage = Stage(fmt, elements, list(outgoing.values()), 1 << (len(home) - 1).bit_length())
    addends = tuple(blocks[peer] for peer in home)
    # A rank sends its neighbours less than the whole, and gets about as much from them.
    window_spec = WindowSpec(2 * sum(sizes.values()), network.topology)
    traffic = transfers.sent(network, transfer)
    return _Level(outgoing, [stage], steps, traffic, end, addends, window_spec)


def _copies(slots: Sequence[Slot], chunk_bytes: int) -> Chunks:
    chunks = tables.launches(slots, chunk_bytes)
    return [[PackForNode(table, tensor) for tensor, table in chunk] for chunk in chunks]


def _unquantized(message: Message, dtype: torch.dtype) -> Message:
    pieces = []
    for piece in message.pieces:
        fmt, shape, _ = piece.descriptor
        exact = get_format("exact", nonfinite=fmt.nonfinite)
        pieces.append(piece._replace(descriptor=Descriptor(exact, shape, dtype)))
    return Message(pieces)


def _summed(message: Message, unquantized: Message) -> Message:
    """`message` as it leaves the node: float32 sums, read from copies of `unquantized`."""
    pieces = zip(message.pieces, unquantized.pieces, unquantized.offsets, strict=True)
    return Message(
        Piece(descriptor._replace(dtype=torch.float32), tensor, local.descriptor.dtype, offset)
        for (descriptor, tensor, *_), local, offset in pieces
    )
