"""A reduce-scatter: in one hop here, and across nodes in the two of `node_sums`."""

import dataclasses
import functools
from collections.abc import Collection, Sequence

import torch

from fp8comm.exchange import hops, node_sums, rounds, tables, transfers
from fp8comm.exchange.exchange import Exchange, Traffic
from fp8comm.exchange.message import Message, Slot
from fp8comm.exchange.tables import Sums
from fp8comm.exchange.topology import Network


def reduce_scatter(
    network: Network,
    messages: Sequence[Slot],
    sums: Sums,
    local_dtype: torch.dtype,
    stored: Collection[int] = (),
    *,
    narrow_dtype: torch.dtype | None = None,
    count: int | None = None,
) -> Exchange:
    """Send each peer its message; sum what arrives in float32.

    Output i gets this rank's pieces of tensor i, back to back; it must not overlap an input.

    Args:
        local_dtype: Holds every rank's values exactly. They travel in it within a node.
        stored: The inputs that come quantized. Only a sum in one hop and one round takes any.
        narrow_dtype: A smaller dtype that holds them too, and travels in place of `local_dtype`.
        count: The number of rounds, equal on all ranks; by default that of `round_count`.
    """
    dtype = narrow_dtype or local_dtype
    count = count or rounds.round_count(network, messages, dtype)
    details: list[object] = [*map(float, sums.scaling), count]
    if network.topology.has_two_levels:
        details += str(dtype), str(network.within_nodes)
    stamp = transfers.layout_stamp(network, "reduce_scatter", messages, *details)
    if network.topology.has_two_levels:
        built = node_sums.build(network, messages, sums, local_dtype, dtype, count, stamp)
    else:
        built = _in_one_hop(network, messages, sums, stored, count, stamp)
    return dataclasses.replace(built, traffic=built.traffic.plus(ring_traffic(network, messages)))


def ring_traffic(network: Network, messages: Sequence[Slot]) -> Traffic:
    """What torch's reduce-scatter would send."""
    plain = sum(messages[peer].message.plain_bytes for peer in network.peers)
    return Traffic(0, plain, 0, (len(network.topology.nodes) > 1) * plain // len(network.node))


def _in_one_hop(
    network: Network,
    messages: Sequence[Slot],
    sums: Sums,
    stored: Collection[int],
    count: int,
    stamp: int,
) -> Exchange:
    by_round, everyone, space = [messages], tuple(range(network.size)), hops.Space()
    if count > 1:
        network, cut = network._replace(chunk_bytes=0), functools.cache(_cut)
        by_rank = [
            [Slot(part, slot.shift) for part in cut(slot.message, count)] for slot in messages
        ]
        by_round = [slots for slots in zip(*by_rank, strict=True) if _has_bytes(slots)] or by_round
    outgoing = [dict(enumerate(slots)) for slots in by_round]
    built = []
    for transfer, sent, own, offsets in hops.deliveries(
        network, space, outgoing, everyone, stamp, everyone
    ):
        if stored:
            own = own._replace(offset=space.reserve([own.message.nbytes])[0])
            sent.insert(network.rank, own)
        first, packs = tables.packing(sent, network.chunk_bytes, stored)
        reduces = tables.reducing(own, offsets, sums, network.chunk_bytes, stored)
        built.append(hops.Hop(transfer, packs, reduces, first))
    traffic = transfers.sent(network, *(hop.transfer for hop in built))
    window_spec = transfers.node_window(network, rounds.one_hop_bytes(network, *by_round))
    steps, stages = hops.pipeline(built), tables.stages(messages)
    return Exchange(space.nbytes, steps, traffic, stages, window_spec=window_spec)


def _cut(message: Message, count: int) -> list[Message]:
    return [
        Message((part.piece for part in parts), rounds.sum_starts(message, parts))
        for parts in rounds.cut(message, count)
    ]


def _has_bytes(slots: Sequence[Slot]) -> bool:
    return any(slot.message.nbytes for slot in slots)
