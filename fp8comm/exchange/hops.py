"""A hop of a sum: ranks send each other their messages, and each adds up what it gets."""

import dataclasses
import itertools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from fp8comm.exchange import transfers
from fp8comm.exchange.message import Slot, lay_out
from fp8comm.exchange.rounds import IN_FLIGHT
from fp8comm.exchange.steps import Post, Send, Step, Wait
from fp8comm.exchange.tables import Chunks
from fp8comm.exchange.topology import Network
from fp8comm.kernels import OWN
from fp8comm.transport import Pattern, Transfer


class Delivery(NamedTuple):
    """Where one round's messages of a hop lie in the buffer, and the transfer that moves them."""

    transfer: Transfer
    sent: list[Slot]
    own: Slot
    offsets: list[int]
    """Where each sender's message for this rank arrives, in the sum's order. Its own is `OWN`."""


class Hop(NamedTuple):
    """One round's transfer, with the kernels that come before and after it."""

    transfer: Transfer
    packs: Chunks
    reduces: Chunks
    first: Sequence[Step] = ()
    """The steps that come before all packing."""


class Space:
    """Hands out the parts of a buffer, in which rounds take turns."""

    def __init__(self) -> None:
        self.nbytes = 0

    def reserve(self, sizes: Sequence[int]) -> list[int]:
        """For each round, the offset of that many bytes. Rounds in flight never overlap."""
        start, stride = self.nbytes, max(sizes)
        self.nbytes += stride * min(len(sizes), IN_FLIGHT)
        return [start + stride * (index % IN_FLIGHT) for index in range(len(sizes))]


def deliveries(
    network: Network,
    space: Space,
    rounds: Sequence[Mapping[int, Slot]],
    senders: Sequence[int],
    stamp: int,
    members: tuple[int, ...] | None,
) -> list[Delivery]:
    """Lay out a hop, in each of whose `rounds` this rank has a message for some ranks, itself too.

    `members` are the ranks that all send to each other in it, if it has such a set. A hop within
    a node must be the first in `space`, so that a neighbour can tell where its bytes lie.
    """
    rank, sources = network.rank, sorted(set(senders) - {network.rank})
    room = network.room if members else 0
    pattern = Pattern.ALL_TO_ALL if members else Pattern.SPARSE
    sizes = [{peer: slot.message.nbytes for peer, slot in slots.items()} for slots in rounds]
    # A rank's own message takes no space. But with several rounds, all ranks must begin each at
    # the same offset, so they all leave out only the smallest message.
    unsent = [of[rank] if len(rounds) == 1 else min(of.values()) for of in sizes]
    totals = [sum(of.values()) + room * (len(of) - 1) for of in sizes]
    starts = space.reserve([total - own for total, own in zip(totals, unsent, strict=True)])
    inboxes = space.reserve([len(sources) * (room + of[rank]) for of in sizes])

    def delivery(index: int) -> Delivery:
        outgoing, start, inbox = rounds[index], starts[index], inboxes[index]
        targets = [peer for peer in outgoing if peer != rank]
        sent, _ = lay_out((outgoing[peer] for peer in targets), start, room)
        received, _ = lay_out((outgoing[rank] for _ in sources), inbox, room)
        sends, receives = [*zip(targets, sent, strict=True)], [*zip(sources, received, strict=True)]
        remote = transfers.remote_offsets(
            network, receives, lambda _: sizes[index], room, members == network.node, start
        )
        transfer = dataclasses.replace(
            transfers.transfer(network, pattern, sends, receives, remote=remote, stamp=stamp),
            rooms=(start, inbox) if room else None,
            members=network.subgroup(members),
            round=index if rounds[1:] else None,
        )
        places = {rank: OWN} | {peer: slot.offset for peer, slot in receives}
        return Delivery(transfer, sent, outgoing[rank], [places[peer] for peer in senders])

    return list(map(delivery, range(len(rounds))))


def pipeline(*hops: Sequence[Hop]) -> list[Step]:
    """The steps of hops that follow each other, each given with all its rounds.

    A hop packs and sends a round before it waits for the one before, so its link never idles. All
    ranks start their transfers in one order, as they must on two of NCCL's communicators.
    """
    steps: list[Step] = []
    count = len(hops[0])
    if count == 1:
        for ((transfer, packs, reduces, first),) in hops:
            steps += [*first, *transfers.pipeline(transfer, packs, reduces)]
        return steps
    for tick, (delay, rounds) in itertools.product(range(count + len(hops)), enumerate(hops)):
        leaving, arriving = (
            [rounds[index]] if 0 <= index < count else []
            for index in (tick - delay, tick - delay - 1)
        )
        steps += (step for hop in leaving for step in itertools.chain(hop.first, *hop.packs))
        steps += (kind(hop.transfer) for hop in leaving for kind in (Post, Send))
        steps += (Wait(hop.transfer) for hop in arriving)
        steps += (step for hop in arriving for step in itertools.chain(*hop.reduces))
    return steps
