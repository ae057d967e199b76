"""One rank's side of the exchanges that deliver messages as they were packed.

A `Delivery` is pure layout: it holds no buffer and no group, so it can be cached and shared.
"""

import dataclasses
from collections.abc import Mapping, Sequence

import torch
import torch.distributed as dist

from fp8comm.collectives import transport
from fp8comm.collectives.codec import Packer, Slot, Source, Unpacker, lay_out
from fp8comm.collectives.communicator import Seat
from fp8comm.collectives.counting import Traffic, profiled
from fp8comm.collectives.message import Message, Placed
from fp8comm.collectives.transport import Hop, Tag, Transport, spans
from fp8comm.kernels import PackOptions


@dataclasses.dataclass(frozen=True, eq=False)
class Delivery:
    seat: Seat
    nbytes: int
    """The size of the buffer that `run` needs."""
    offsets: Sequence[int]
    """Where in that buffer each source's message ends up."""
    num_chunks: int
    packer: Packer
    hop: Hop
    traffic: Traffic
    relay: Hop | None = None

    def unpacker(self, messages: Sequence[Placed]) -> Unpacker:
        """For `messages` that say where each source's pieces belong in the outputs."""
        slots = [Slot(*each, offset) for each, offset in zip(messages, self.offsets, strict=True)]
        return Unpacker(slots, self.seat.direct)

    def run(
        self,
        link: Transport,
        buffer: torch.Tensor,
        sources: Sequence[Source],
        options: Sequence[PackOptions],
        unpacker: Unpacker | None = None,
        outputs: Mapping[int, torch.Tensor] | None = None,
        *,
        shared_scale: bool = False,
        overwrites_input: bool = False,
    ) -> None:
        """Pack, exchange and, with `outputs`, decode each chunk while the next is under way."""
        with profiled("pack"):
            self.packer.begin(sources, buffer, options)
            if shared_scale:
                _share_amax(link, buffer, self.packer.slots[0])
            transfer = link.begin(buffer, self.hop)
            relay = link.begin(buffer, self.relay) if self.relay else None
            for chunk in range(self.num_chunks):
                self.packer.pack(chunk, sources, buffer, options)
                transfer.send(chunk)
        with profiled("unpack"):
            for chunk in range(self.num_chunks):
                transfer.wait(chunk)
                if relay:
                    relay.send(chunk)
                    relay.wait(chunk)
                if unpacker and outputs and not overwrites_input:
                    unpacker.unpack(chunk, buffer, outputs)
            transfer.finish()
            if relay:
                relay.finish()
            # Only now, so that a peer's failure leaves the input whole.
            if unpacker and outputs and overwrites_input:
                unpacker.unpack_all(buffer, outputs)


def all_gather(seat: Seat, messages: Sequence[Message], own: Placed) -> Delivery:
    """Every rank gets every message. `own` is this rank's, with its place in the inputs."""
    rank, nodes, direct = seat
    others, local = nodes.size - 1, len(nodes.neighbours(rank))
    # A ring takes every message but one out of each node, and that node's ranks share the bill.
    exits = (len(nodes.nodes) > 1) * others / local
    mean_plain = sum(message.plain_bytes for message in messages) / nodes.size
    plain = Traffic(0, own.message.plain_bytes * others, 0, round(mean_plain * exits))
    if direct:
        return _spread(seat, messages, own, plain)
    slot_bytes = max(message.nbytes for message in messages)
    return Delivery(
        seat,
        nbytes=nodes.size * slot_bytes,
        offsets=[source * slot_bytes for source in range(nodes.size)],
        num_chunks=1,
        packer=Packer([Slot(*own, rank * slot_bytes)], False),
        hop=Hop(collective=transport.all_gather_in_place(rank, nodes.size, slot_bytes)),
        traffic=plain._replace(sent=slot_bytes * others, between_nodes=round(slot_bytes * exits)),
    )


def broadcast(seat: Seat, message: Message, root: int) -> Delivery:
    """Every rank gets the root's message, at offset 0."""
    rank, nodes, direct = seat
    copies, far_copies = (nodes.size - 1, len(nodes.nodes) - 1) if rank == root else (0, 0)
    plain = Traffic(0, message.plain_bytes * copies, 0, message.plain_bytes * far_copies)
    messages = [message if source == root else Message([]) for source in range(nodes.size)]
    if direct:
        spread = _spread(seat, messages, Placed(messages[rank]), plain)
        return dataclasses.replace(spread, offsets=[0])

    def collective(group: dist.ProcessGroup, buffer: torch.Tensor) -> None:
        if message.nbytes:
            dist.broadcast(buffer[: message.nbytes], group=group, group_src=root)

    sent = Traffic(message.nbytes * copies, 0, message.nbytes * far_copies, 0)
    packer = Packer([Slot(messages[rank], 0, 0)], False)
    hop = Hop(collective=collective)
    return Delivery(seat, message.nbytes, [0], 1, packer, hop, plain.plus(sent))


def all_to_all(seat: Seat, outgoing: Sequence[Placed], incoming: Sequence[Message]) -> Delivery:
    """Rank r gets `outgoing[r]`. This rank's own is packed straight into its place."""
    rank, nodes, direct = seat
    peers = [peer for peer in range(nodes.size) if peer != rank]
    received, end = lay_out((Placed(incoming[peer]) for peer in peers), 0)
    (own, *sent), nbytes = lay_out((outgoing[peer] for peer in (rank, *peers)), end)
    sends, receives = (list(zip(peers, slots, strict=True)) for slots in (sent, received))
    hop = transport.all_to_all_hop(sends, receives, nodes.size, direct)
    packer = Packer([*sent[:rank], own, *sent[rank:]], direct)
    offsets = [slot.offset for slot in (*received[:rank], own, *received[rank:])]
    traffic = measure(seat, hop).plus(_plain_traffic(seat, sends))
    num_chunks = max(1, hop.num_chunks, len(packer.chunks))
    return Delivery(seat, nbytes, offsets, num_chunks, packer, hop, traffic)


def send(seat: Seat, message: Message, peer: int) -> Delivery:
    sends = [(peer, Slot(message, 0, 0))]
    hop = transport.point_hop(spans(sends, seat.direct), [])
    traffic = measure(seat, hop).plus(_plain_traffic(seat, sends))
    packer = Packer([sends[0][1]], seat.direct)
    return Delivery(seat, message.nbytes, [0], hop.num_chunks, packer, hop, traffic)


def receive(seat: Seat, message: Message, peer: int) -> Delivery:
    hop = transport.point_hop([], spans([(peer, Slot(message, 0, 0))], seat.direct))
    return Delivery(seat, message.nbytes, [0], hop.num_chunks, Packer([], False), hop, Traffic())


def measure(seat: Seat, *hops: Hop) -> Traffic:
    """The bytes that the hops send, in all and out of the node."""
    local = set(seat.topology.neighbours(seat.rank))
    sends = [span for hop in hops for chunk in hop.sends for span in chunk]
    far = sum(span.nbytes for span in sends if span.peer not in local)
    return Traffic(sent=sum(span.nbytes for span in sends), between_nodes=far)


def _plain_traffic(seat: Seat, sends: Sequence[tuple[int, Slot]]) -> Traffic:
    local = seat.topology.neighbours(seat.rank)
    far = sum(slot.message.plain_bytes for peer, slot in sends if peer not in local)
    return Traffic(0, sum(slot.message.plain_bytes for _, slot in sends), 0, far)


def _spread(seat: Seat, messages: Sequence[Message], own: Placed, plain: Traffic) -> Delivery:
    """Point to point: a message enters each other node once, and is passed on there unchanged."""
    rank, nodes, _ = seat
    slots, nbytes = lay_out(map(Placed, messages), 0)
    home = nodes.neighbours(rank)
    neighbours = [peer for peer in home if peer != rank]
    deputies = [nodes.deputy(rank, node) for node in nodes.nodes if node is not home]
    entry = {far: nodes.deputy(far, home) for far in range(nodes.size) if far not in home}
    charges = [far for far in entry if entry[far] == rank]

    hop = Hop(
        spans(((peer, slots[rank]) for peer in deputies + neighbours), True),
        spans(((peer, slots[peer]) for peer in charges + neighbours), True),
    )
    relayed = sorted((deputy, far) for far, deputy in entry.items() if deputy != rank)
    relay = Hop(
        spans(((peer, slots[far]) for peer in neighbours for far in charges), True),
        spans(((deputy, slots[far]) for deputy, far in relayed), True),
        Tag.RELAY,
    )
    return Delivery(
        seat,
        nbytes,
        offsets=[slot.offset for slot in slots],
        num_chunks=max(1, *(len(message.chunks(True)) for message in messages)),
        packer=Packer([Slot(*own, slots[rank].offset)], True),
        hop=hop,
        traffic=plain.plus(measure(seat, hop, relay)),
        relay=relay if relay.num_chunks else None,
    )


def _share_amax(link: Transport, buffer: torch.Tensor, own: Slot) -> None:
    """Replace each tensor-wide amax of this rank by the largest in the group."""
    slots = [
        piece.descriptor.amax_slot(buffer, own.offset + offset)
        if piece.descriptor.sections.nbytes
        else buffer.new_zeros(1, dtype=torch.float32)
        for piece, offset in zip(own.message.pieces, own.message.offsets, strict=True)
        if piece.descriptor.format.needs_amax
    ]
    if slots:
        largest = link.share(torch.cat(slots).view(torch.uint8)).view(torch.float32).amax(0)
        for slot, value in zip(slots, largest, strict=True):
            slot.copy_(value)
