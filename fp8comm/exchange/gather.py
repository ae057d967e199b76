"""Exchanges that deliver messages as they were packed.

A message that is sent says where its pieces lie in the inputs, and one that arrives where they
belong in the outputs. The inputs in `stored` come quantized.
"""

import dataclasses
from collections.abc import Collection, Mapping, Sequence

from fp8comm.exchange import tables, transfers
from fp8comm.exchange.exchange import Exchange, Traffic
from fp8comm.exchange.message import Message, Slot, lay_out
from fp8comm.exchange.steps import Largest, Step
from fp8comm.exchange.topology import Network
from fp8comm.transport import Pattern, Tag, Transfer, stamp_of


def all_gather(
    network: Network,
    own: Message,
    incoming: Sequence[Slot],
    stored: Collection[int] = (),
    shared_scale: bool = False,
    stage_shift: int = 0,
) -> Exchange:
    """Every rank gets every message. With `shared_scale`, all pack with the largest amax."""
    rank, others = network.rank, network.size - 1
    # A ring sends every message but one out of each node; each of its ranks counts a share.
    exits = (len(network.topology.nodes) > 1) * others / len(network.node)
    mean_plain = sum(slot.message.plain_bytes for slot in incoming) / network.size
    traffic = Traffic(0, own.plain_bytes * others, 0, round(mean_plain * exits))
    stamp = transfers.layout_stamp(network, "all_gather", incoming, shared_scale)
    if network.has_collectives:
        size = max(slot.message.nbytes for slot in incoming)
        room = network.room if size else 0
        slots = [slot._replace(offset=room + r * (room + size)) for r, slot in enumerate(incoming)]
        first, relays = transfers.equal_slots(network, size, stamp=stamp), list[Transfer]()
        nbytes = network.size * (room + size)
        traffic = traffic._replace(sent=size * others, between_nodes=round(size * exits))
    else:
        slots, nbytes = lay_out(incoming, 0)
        first, *relays = _spread(network, slots, stamp)
        traffic = traffic.plus(transfers.sent(network, first, *relays))

    mine = [Slot(own, 0, slots[rank].offset)]
    steps, packs = tables.packing(mine, network.chunk_bytes, stored, stage_shift=stage_shift)
    if shared_scale:
        sharing, nbytes = _share_amax(network, mine[0], nbytes)
        steps += sharing
    steps += transfers.pipeline(first, packs, tables.unpacking(slots, network.chunk_bytes), relays)
    offsets, window_spec = [slot.offset for slot in slots], transfers.node_window(network, nbytes)
    return Exchange(nbytes, steps, traffic, tables.stages(mine), (), offsets, window_spec)


def broadcast(
    network: Network, root: int, sent: Message, arriving: Message, stored: Collection[int] = ()
) -> Exchange:
    """Every rank gets the root's message, at offset 0."""
    is_root, slot = network.rank == root, Slot(sent)
    copies, far_copies = (network.size - 1, len(network.topology.nodes) - 1) if is_root else (0, 0)
    traffic = Traffic(0, sent.plain_bytes * copies, 0, sent.plain_bytes * far_copies)
    stamp = transfers.layout_stamp(network, "broadcast", [slot], root)
    if network.has_collectives:
        sends = [(peer, slot) for peer in network.peers if is_root]
        receives = [] if is_root else [(root, slot)]
        remote, relays = transfers.remote_offsets(network), list[Transfer]()
        first = transfers.transfer(
            network, Pattern.BROADCAST, sends, receives, remote=remote, stamp=stamp
        )
        traffic = traffic.plus(Traffic(sent.nbytes * copies, 0, sent.nbytes * far_copies, 0))
    else:
        nothing = Slot(Message([]))
        slots = [slot if rank == root else nothing for rank in range(network.size)]
        first, *relays = _spread(network, slots, stamp)
        traffic = traffic.plus(transfers.sent(network, first, *relays))
    mine = [slot] if is_root else []
    steps, packs = tables.packing(mine, network.chunk_bytes, stored)
    decodes = tables.unpacking([Slot(arriving)], network.chunk_bytes)
    steps += transfers.pipeline(first, packs, decodes, relays)
    window_spec = transfers.node_window(network, sent.nbytes)
    return Exchange(sent.nbytes, steps, traffic, tables.stages(mine), (), [0], window_spec)


def all_to_all(
    network: Network,
    outgoing: Sequence[Slot],
    incoming: Sequence[Slot],
    stored: Collection[int] = (),
    sizes: Sequence[Sequence[int]] | None = None,
    calls: object = (),
) -> Exchange:
    """Rank r gets `outgoing[r]`. This rank's own is packed straight into its place.

    Peer memory needs `sizes`: for every rank, the bytes of each message that it sends. It also
    needs `calls`, which says what all those messages hold, for the stamp.
    """
    rank, peers, room = network.rank, network.peers, network.room
    sent, middle = lay_out((outgoing[peer] for peer in peers), 0, room)
    received, end = lay_out((incoming[peer] for peer in peers), middle, room)
    (own,), nbytes = lay_out([outgoing[rank]], end)
    sends, receives = (list(zip(peers, slots, strict=True)) for slots in (sent, received))
    remote = window_spec = None
    if sizes:
        remote = transfers.remote_offsets(
            network, receives, lambda source: dict(enumerate(sizes[source])), room
        )
        # A rank's buffer holds its row and its column of `sizes`, which share its own message.
        columns = enumerate(zip(*sizes, strict=True))
        largest = max(sum(sizes[peer]) + sum(column) - column[peer] for peer, column in columns)
        window_spec = transfers.node_window(network, largest + 2 * room * len(peers))
    transfer = dataclasses.replace(
        transfers.transfer(network, Pattern.ALL_TO_ALL, sends, receives, remote=remote),
        stamp=stamp_of("all_to_all", calls),
        sent_stamps={peer: slot.message.stamp for peer, slot in sends},
        received_stamps={peer: slot.message.stamp for peer, slot in receives},
        rooms=(0, middle) if room else None,
    )
    sent.insert(rank, own)
    received.insert(rank, incoming[rank]._replace(offset=own.offset))

    steps, packs = tables.packing(sent, network.chunk_bytes, stored)
    steps += transfers.pipeline(transfer, packs, tables.unpacking(received, network.chunk_bytes))
    traffic = transfers.sent(network, transfer, in_place_of=sends)
    offsets = [slot.offset for slot in received]
    return Exchange(nbytes, steps, traffic, tables.stages(sent), (), offsets, window_spec)


def send_recv(
    network: Network,
    pattern: Pattern,
    tag: Tag,
    outgoing: Mapping[int, Message],
    incoming: Mapping[int, Message],
    stored: Collection[int] = (),
) -> Exchange:
    """Send to at most one peer, and receive from at most one, at offset 0.

    A message to this rank itself is packed straight into that place.
    """
    receives = [(peer, Slot(message)) for peer, message in incoming.items() if peer != network.rank]
    start = sum(slot.message.nbytes for _, slot in receives)
    mine, nbytes = lay_out(map(Slot, outgoing.values()), start)
    sends = [(peer, mine[0]) for peer in outgoing if peer != network.rank]
    transfer = transfers.transfer(network, pattern, sends, receives, tag)
    steps, packs = tables.packing(mine, network.chunk_bytes, stored)
    steps += transfers.pipeline(transfer, packs)
    traffic = transfers.sent(network, transfer, in_place_of=sends)
    return Exchange(nbytes, steps, traffic, tables.stages(mine))


def carried(network: Network, peer: int, message: Message) -> Exchange:
    """A message that the caller moves: a job packs it for `peer`, and `Job.decode` reads it."""
    slots = [Slot(message)]
    steps, packs = tables.packing(slots, 0)
    steps += transfers.interleaved(packs, tables.unpacking(slots, 0))
    sends = [(peer, slots[0])]
    transfer = transfers.transfer(network, Pattern.ONE_WAY, sends, [])
    traffic = transfers.sent(network, transfer, in_place_of=sends)
    return Exchange(message.nbytes, steps, traffic, tables.stages(slots))


def _spread(network: Network, slots: Sequence[Slot], stamp: int) -> list[Transfer]:
    """An all-gather by sends: a message enters each other node once, and is relayed there.

    Returns the first transfer, and the relay if this rank takes part in one.
    """
    rank, nodes, home = network.rank, network.topology, network.node
    neighbours = [peer for peer in home if peer != rank]
    counterparts = [nodes.counterpart(rank, node) for node in nodes.nodes if node is not home]
    entry = {far: nodes.counterpart(far, home) for far in range(nodes.size) if far not in home}
    entering_here = [far for far in entry if entry[far] == rank]
    entering_elsewhere = sorted((near, far) for far, near in entry.items() if near != rank)

    sends = [(peer, slots[rank]) for peer in counterparts + neighbours]
    receives = [(peer, slots[peer]) for peer in entering_here + neighbours]
    remote = transfers.remote_offsets(network)
    first = transfers.transfer(network, Pattern.PAIRS, sends, receives, remote=remote, stamp=stamp)
    sends = [(peer, slots[far]) for peer in neighbours for far in entering_here]
    receives = [(near, slots[far]) for near, far in entering_elsewhere]
    relay = transfers.transfer(network, Pattern.PAIRS, sends, receives, Tag.RELAY, stamp=stamp)
    return [first, relay] if sends or receives else [first]


def _share_amax(network: Network, own: Slot, start: int) -> tuple[list[Step], int]:
    """Replace each amax by the group's largest, through a row for each rank from `start` on.

    Returns the steps, and where the rows end.
    """
    pieces = zip(own.message.pieces, own.message.offsets, strict=True)
    # An empty piece has no amax of its own.
    amaxes = [
        ((own.offset + offset + sent.sections.amax_offset) // 4, bool(sent.sections.nbytes))
        for (sent, *_, is_columns), offset in pieces
        if sent.format.needs_amax and not is_columns
    ]
    row, rows = len(amaxes), start // 4
    mine = rows + network.rank * row
    steps: list[Step] = [Largest(at, has, 1, mine + i) for i, (at, has) in enumerate(amaxes)]
    steps += transfers.pipeline(transfers.equal_slots(network, 4 * row, start))
    steps += [Largest(rows + i, network.size, row, at) for i, (at, has) in enumerate(amaxes) if has]
    return steps, start + 4 * row * network.size
