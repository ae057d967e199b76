"""Turns messages at known places in the buffer into transfers, and puts steps in their order."""

import itertools
from collections.abc import Iterable, Mapping, Sequence

from fp8comm.exchange.exchange import Traffic, WindowSpec
from fp8comm.exchange.message import Slot
from fp8comm.exchange.steps import Post, Send, Step, Wait
from fp8comm.exchange.tables import Chunks
from fp8comm.exchange.topology import Network
from fp8comm.transport import Pattern, Span, Tag, Transfer, stamp_of

Addressed = Iterable[tuple[int, Slot]]
"""Pairs of a peer and a slot."""


def transfer(
    network: Network,
    pattern: Pattern,
    sends: Addressed,
    receives: Addressed,
    tag: Tag = Tag.EXCHANGE,
    shifts: Mapping[int, int] | None = None,
    stamp: int | None = None,
    rooms: tuple[int, int] | None = None,
) -> Transfer:
    sides = [_spans(each, network.chunk_bytes) for each in (sends, receives)]
    chunks = range(max(1, *map(len, sides)))
    outgoing, incoming = ([side.get(chunk, ()) for chunk in chunks] for side in sides)
    return Transfer(pattern, outgoing, incoming, tag, shifts, stamp, rooms=rooms)


def layout_stamp(network: Network, operation: str, slots: Iterable[Slot], *details: object) -> int:
    """The stamp of a transfer, from `slots` and `details` that all ranks know alike."""
    messages = [slot.message.stamp for slot in slots]
    return stamp_of(operation, network.topology.fingerprint, messages, details)


def equal_slots(
    network: Network, nbytes: int, start: int = 0, stamp: int | None = None
) -> Transfer:
    """An all-gather, in place, of `nbytes` from each rank. With a stamp, each follows its room."""
    peers, room = network.peers if nbytes else [], 0 if stamp is None else network.room
    first, stride = start + room, room + nbytes
    sends = [Span(peer, first + network.rank * stride, nbytes) for peer in peers]
    receives = [Span(peer, first + peer * stride, nbytes) for peer in peers]
    shifts, rooms = unshifted(network), (start, start) if room else None
    return Transfer(
        Pattern.ALL_GATHER, [sends], [receives], Tag.EXCHANGE, shifts, stamp, rooms=rooms
    )


def unshifted(network: Network) -> Mapping[int, int] | None:
    """The shifts of a transfer among all ranks, whose messages lie at the same offsets on each."""
    return {} if network.is_one_node else None


def node_window(network: Network, nbytes: int) -> WindowSpec | None:
    """What an exchange among all ranks needs of peer memory, if none's buffer exceeds `nbytes`."""
    is_local = network.is_one_node and network.size > 1
    return WindowSpec(nbytes, network.topology) if is_local and nbytes else None


def pipeline(
    first: Transfer,
    packs: Chunks | None = None,
    decodes: Chunks | None = None,
    relay: Transfer | None = None,
) -> list[Step]:
    """Send each chunk once it is packed; pass it on and decode it once it has arrived."""
    relaying = [each_chunk(kind, relay) for kind in (Send, Wait)] if relay else []
    return [
        *(Post(each) for each in (first, relay) if each),
        *interleaved(packs or [], each_chunk(Send, first)),
        *interleaved(each_chunk(Wait, first), *relaying, decodes or []),
    ]


def interleaved(*lists: Chunks) -> list[Step]:
    """Every list's steps for the first chunk, then for the second, and so on."""
    chunks = itertools.zip_longest(*lists, fillvalue=())
    return [step for parts in chunks for steps in parts for step in steps]


def each_chunk(kind: type[Send | Wait], of: Transfer) -> Chunks:
    return [[kind(of, chunk)] for chunk in range(len(of.sends))]


def sent(network: Network, *transfers: Transfer) -> Traffic:
    """The bytes that the transfers send, in all and out of the node."""
    local = set(network.node)
    spans = [span for each in transfers for chunk in each.sends for span in chunk]
    far = sum(span.nbytes for span in spans if span.peer not in local)
    return Traffic(sent=sum(span.nbytes for span in spans), between_nodes=far)


def unquantized(network: Network, sends: Sequence[tuple[int, Slot]]) -> Traffic:
    """What sending these messages in their own dtypes would take."""
    far = sum(slot.message.plain_bytes for peer, slot in sends if peer not in network.node)
    return Traffic(0, sum(slot.message.plain_bytes for _, slot in sends), 0, far)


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
