"""An all-gather and a reduce-scatter in one step for each peer, with pauses for matmuls."""

from collections.abc import Collection, Sequence

from fp8comm.exchange import rounds, tables, transfers
from fp8comm.exchange.exchange import Exchange
from fp8comm.exchange.message import Slot, by_peer, lay_out, slices, whole_tensors
from fp8comm.exchange.reduce import ring_traffic
from fp8comm.exchange.steps import LastPause, Pause, Post, Send, Sent, Step, Wait
from fp8comm.exchange.tables import Sums
from fp8comm.exchange.topology import Network
from fp8comm.exchange.transfers import Addressed, Outbox, each_chunk, interleaved
from fp8comm.kernels import OWN
from fp8comm.transport import Pattern, Tag, Transfer
from fp8comm.wire import Descriptor


def ring_gather(
    network: Network, shards: Sequence[Descriptor], dim: int, stored: Collection[int] = ()
) -> Exchange:
    """In step s a rank passes on, untouched, the bytes of the rank s places before it.

    It pauses after decoding each chunk, and begins with its own shard.
    """
    rank, size, chunk_bytes = network.rank, network.size, network.chunk_bytes
    slots, nbytes = lay_out(by_peer([slices(shards, dim, 0, shards[0].dtype)]), 0)
    order = [(rank - step) % size for step in range(size)]
    sends = [((rank + 1) % size, slots[source]) for source in order[:-1]]
    receives = [((rank - 1) % size, slots[source]) for source in order[1:]]
    stamp = transfers.layout_stamp(network, "ring_gather", slots)
    hops = _hops(network, sends, receives, stamp)

    mine = [Slot(whole_tensors([shards[rank]]), 0, slots[rank].offset)]
    first, packs = tables.packing(mine, chunk_bytes, stored)
    steps: list[Step] = [*map(Post, hops), *first]
    for step, source in enumerate(order):
        arrive = each_chunk(Wait, hops[step - 1]) if step else packs
        leave = each_chunk(Send, hops[step]) if step < len(hops) else []
        decodes = tables.unpacking([slots[source]], chunk_bytes)
        decodes = [[*chunk, Pause(source, index)] for index, chunk in enumerate(decodes)]
        if step == 0:  # All of its own shard leaves before the first matmul.
            steps += [*interleaved(arrive, leave), Sent(rank, 0), *interleaved(decodes)]
        else:
            steps += interleaved(arrive, leave, decodes)
    traffic = transfers.sent(network, *hops, in_place_of=sends)
    offsets = [slot.offset for slot in slots]
    window_spec = transfers.node_window(network, nbytes)
    return Exchange(nbytes, steps, traffic, tables.stages(mine), (), offsets, window_spec)


def ring_scatter(network: Network, shards: Sequence[Descriptor]) -> Exchange:
    """In step s a rank sends the rank s places after it that rank's piece, which is an input.

    Input 0 is its own piece, and input s that of step s. No partial sum travels, so nothing is
    quantized twice. It pauses before it reads each chunk, and reads its own piece last.
    """
    rank, size, chunk_bytes = network.rank, network.size, network.chunk_bytes
    order = [(rank + step) % size for step in range(size)]
    own, *outgoing = (Slot(whole_tensors([shards[peer]], step)) for step, peer in enumerate(order))
    targets, sources = order[1:], order[:0:-1]
    sent, end = lay_out(outgoing, 0)
    received, nbytes = lay_out((own for _ in sources), end)
    receives = dict(zip(sources, received, strict=True))

    def outbox(source: int) -> dict[int, int]:
        peers = [(source + step) % size for step in range(size)]
        return {peer: shards[peer].sections.nbytes for peer in peers}

    pieces = [Slot(whole_tensors([shard])) for shard in shards]
    stamp = transfers.layout_stamp(network, "ring_scatter", pieces)
    hops = _hops(network, [*zip(targets, sent, strict=True)], [*receives.items()], stamp, outbox)

    steps: list[Step] = [*map(Post, hops)]
    for target, slot, hop in zip(targets, sent, hops, strict=True):
        first, packs = tables.packing([slot], chunk_bytes)
        pauses = [[Pause(target, chunk)] for chunk in range(len(packs))]
        steps += interleaved(pauses, [first], packs, each_chunk(Send, hop))
    offsets = [OWN if peer == rank else receives[peer].offset for peer in range(size)]
    reduces = tables.reducing(own, offsets, Sums((shards[0].dtype,)), chunk_bytes)
    steps += [LastPause(rank, 0), *interleaved(*(each_chunk(Wait, hop) for hop in hops), reduces)]

    traffic = transfers.sent(network, *hops).plus(ring_traffic(network, pieces))
    window_spec = transfers.node_window(network, rounds.one_hop_bytes(network, pieces))
    return Exchange(nbytes, steps, traffic, tables.stages([own, *sent]), window_spec=window_spec)


def _hops(
    network: Network,
    sends: Addressed,
    receives: Addressed,
    stamp: int,
    outbox: Outbox | None = None,
) -> list[Transfer]:
    """One transfer for each step. All have one stamp, since several may share a window at once."""
    remote = transfers.remote_offsets(network, receives, outbox)
    return [
        transfers.transfer(
            network, Pattern.SPARSE, [send], [receive], Tag.RING, remote=remote, stamp=stamp
        )
        for send, receive in zip(sends, receives, strict=True)
    ]
