"""Turns messages at known places in the buffer into transfers, and puts steps in their order."""

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence

from fp8comm.exchange.exchange import Traffic, WindowSpec
from fp8comm.exchange.message import Slot
from fp8comm.exchange.steps import Post, Send, Step, Wait
from fp8comm.exchange.tables import Chunks
from fp8comm.exchange.topology import Network
from fp8comm.transport import Pattern, Span, Tag, Transfer, stamp_of

Addressed = Sequence[tuple[int, Slot]]
"""Pairs of a peer and a slot."""
Outbox = Callable[[int], Mapping[int, int]]
"""Given a rank: the bytes that it has for each destination, in the order of its buffer."""


def transfer(
    network: Network,
    pattern: Pattern,
    sends: Addressed,
    receives: Addressed,
    tag: Tag = Tag.EXCHANGE,
    *,
    remote: Mapping[int, int] | None = None,
    stamp: int | None = None,
) -> Transfer:
    sides = [_spans(slots, network.chunk_bytes) for slots in (sends, receives)]
    chunks = range(max(1, *map(len, sides)))
    outgoing, incoming = ([side.get(chunk, ()) for chunk in chunks] for side in sides)
    is_local = network.is_one_node and pattern in (Pattern.ALL_TO_ALL, Pattern.SPARSE)
    members = network.subgroup(network.node) if is_local else None
    return Transfer(pattern, outgoing, incoming, tag, remote, stamp, members=members)


def remote_offsets(
    network: Network,
    receives: Addressed = (),
    outbox: Outbox | None = None,
    room: int = 0,
    within_node: bool = False,
    start: int = 0,
) -> dict[int, int] | None:
    """The one rule for where a peer's bytes lie. It gives `Transfer.remote_offsets`.

    A message for all ranks has the same offset on each, and needs no `outbox`. Otherwise a rank's
    outbox begins at `start`: its messages for the other ranks, each after `room` bytes.
    On several nodes, peer memory can carry only a transfer that stays `within_node` on all ranks.
    """
    if not (within_node or network.is_one_node):
        return None
    offsets: dict[int, int] = {}
    sizes: Mapping[int, int] = {}
    for source, slot in receives:
        if outbox is None:
            break
        if (found := outbox(source)) is not sizes:  # Often all sources have the same one.
            sizes, peers = found, itertools.takewhile(lambda peer: peer != network.rank, found)
            earlier = {peer: room + sizes[peer] for peer in peers}
            end = start + sum(earlier.values())
        offsets.setdefault(source, end - earlier.get(source, 0) + room - slot.offset)
    return offsets


def layout_stamp(network: Network, operation: str, slots: Iterable[Slot], *details: object) -> int:
    """The stamp of a transfer, from `slots` and `details` that all ranks know alike."""
    messages = [slot.message.stamp for slot in slots]
    return stamp_of(operation, network.topology.fingerprint, messages, details)


def equal_slots(
    network: Network, nbytes: int, start: int = 0, stamp: int | None = None
) -> Transfer:
    """An all-gather, in place, of `nbytes` from each rank. A stamp adds room before each."""
    peers, room = network.peers if nbytes else [], 0 if stamp is None else network.room
    first, stride = start + room, room + nbytes
    sends = [Span(peer, first + network.rank * stride, nbytes) for peer in peers]
    receives = [Span(peer, first + peer * stride, nbytes) for peer in peers]
    remote, rooms = remote_offsets(network), (start, start) if room else None
    return Transfer(
        Pattern.ALL_GATHER, [sends], [receives], Tag.EXCHANGE, remote, stamp, rooms=rooms
    )


def node_window(network: Network, nbytes: int) -> WindowSpec | None:
    """The window for buffers of up to `nbytes`, or None unless all ranks share one node."""
    is_local = network.is_one_node and network.size > 1
    return WindowSpec(nbytes, network.topology) if is_local and nbytes else None


def pipeline(
    first: Transfer, packs: Chunks = (), decodes: Chunks = (), relays: Sequence[Transfer] = ()
) -> list[Step]:
    """Send each chunk once it is packed; pass it on and decode it once it has arrived."""
    relaying = [each_chunk(kind, relay) for relay in relays for kind in (Send, Wait)]
    return [
        *map(Post, (first, *relays)),
        *interleaved(packs, each_chunk(Send, first)),
        *interleaved(each_chunk(Wait, first), *relaying, decodes),
    ]


def interleaved(*lists: Chunks) -> list[Step]:
    """Every list's steps for the first chunk, then for the second, and so on."""
    chunks = itertools.zip_longest(*lists, fillvalue=())
    return [step for parts in chunks for steps in parts for step in steps]


def each_chunk(kind: type[Send | Wait], of: Transfer) -> Chunks:
    return [[kind(of, chunk)] for chunk in range(len(of.sends))]


def sent(network: Network, *transfers: Transfer, in_place_of: Addressed = ()) -> Traffic:
    """What the transfers send, beside the messages that torch would send in their own dtypes."""
    local = set(network.node)
    spans = [span for moved in transfers for chunk in moved.sends for span in chunk]
    plain = [(peer, slot.message.plain_bytes) for peer, slot in in_place_of]
    return Traffic(
        sent=sum(span.nbytes for span in spans),
        plain=sum(nbytes for _, nbytes in plain),
        between_nodes=sum(span.nbytes for span in spans if span.peer not in local),
        plain_between_nodes=sum(nbytes for peer, nbytes in plain if peer not in local),
    )


def _spans(slots: Addressed, chunk_bytes: int) -> dict[int, list[Span]]:
    """Each chunk's spans. Adjacent spans of one peer are joined."""
    chunks: dict[int, list[Span]] = {}
    for peer, slot in slots:
        for index, chunk in enumerate(slot.message.chunks(chunk_bytes)):
            joined = chunks.setdefault(index, [])
            for offset, nbytes in chunk.spans:
                offset += slot.offset
                last = joined[-1] if joined else None
                if last and last.peer == peer and last.offset + last.nbytes == offset:
                    joined[-1] = Span(peer, last.offset, last.nbytes + nbytes)
                else:
                    joined.append(Span(peer, offset, nbytes))
    return chunks
