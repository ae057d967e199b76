"""Makes an exchange reduce and decode straight from its peers' memory, with no copy before."""

import bisect
import dataclasses
import itertools
from collections.abc import Iterator, Sequence

from fp8comm.exchange.exchange import Exchange
from fp8comm.exchange.steps import (
    AcquirePeers,
    Launch,
    Reduce,
    ReleasePeers,
    Step,
    Unpack,
    Wait,
)
from fp8comm.exchange.tables import shifted
from fp8comm.kernels import OWN, Peer
from fp8comm.transport import Transfer


def direct(exchange: Exchange, with_outputs: bool, max_sms: int = 0) -> Exchange:
    """The same exchange, except that what it reads in peers' memory never reaches its buffer.

    Args:
        with_outputs: Also the steps that write outputs. Then its steps must run in their order.
        max_sms: The limit for the kernels that read peers' memory.
    """
    key = (with_outputs, max_sms)
    if key not in exchange.variants:
        steps: list[Step] = []
        for adjacent in _arrivals(exchange.steps):
            steps += _rewritten(adjacent, with_outputs, max_sms)
        exchange.variants[key] = dataclasses.replace(exchange, steps=steps)
    return exchange.variants[key]


def _arrivals(steps: Sequence[Step]) -> list[list[Step]]:
    """The steps in groups, so that a transfer's waits are with the kernels that read its bytes."""
    groups: list[list[Step]] = []
    for step in steps:
        is_first_wait = isinstance(step, Wait) and not step.chunk
        if is_first_wait or not (groups and isinstance(step, Wait | Unpack | Reduce)):
            groups.append([])
        groups[-1].append(step)
    return groups


def _rewritten(adjacent: Sequence[Step], with_outputs: bool, max_sms: int) -> Sequence[Step]:
    first, reads = adjacent[0], [step for step in adjacent if isinstance(step, Launch)]
    if not isinstance(first, Wait) or first.transfer.remote_offsets is None or not reads:
        return adjacent
    if not with_outputs and any(step.output is not None for step in reads):
        return adjacent
    origins, steps = _Origins(first.transfer), list[Step]()
    for step in adjacent:
        if isinstance(step, Wait):
            steps.append(AcquirePeers(step.transfer, step.chunk))
        elif isinstance(step, Reduce):
            steps.append(_reduce(step, origins, max_sms))
        elif isinstance(step, Unpack):
            steps += _unpacks(step, origins, max_sms)
    return [*steps, ReleasePeers(first.transfer)]


class _Origins:
    """Which peer's bytes a transfer would put at an offset of the buffer."""

    def __init__(self, transfer: Transfer) -> None:
        self._remote_offsets = transfer.remote_offsets or {}
        spans = (span for chunk in transfer.receives for span in chunk)
        self._spans = sorted((offset, offset + nbytes, peer) for peer, offset, nbytes in spans)

    def at(self, offset: int) -> tuple[int | None, int]:
        """The peer and its remote offset, or None and 0 for bytes that this rank wrote."""
        index = bisect.bisect(self._spans, (offset + 1,))
        if index and offset < self._spans[index - 1][1]:
            peer = self._spans[index - 1][2]
            return peer, self._remote_offsets.get(peer, 0)
        return None, 0


def _reduce(step: Reduce, origins: _Origins, max_sms: int) -> Step:
    start, peers, sources = step.table.segments[0].data_offset, [], []
    for plain, packed in step.table.peers:
        source, remote = (None, 0) if packed == OWN else origins.at(start + packed)
        peers.append(Peer(plain, packed + remote))
        sources.append(source)
    table = dataclasses.replace(step.table, peers=tuple(peers), max_sms=max_sms, prepared={})
    return dataclasses.replace(step, table=table, sources=tuple(sources))


def _unpacks(step: Unpack, origins: _Origins, max_sms: int) -> Iterator[Step]:
    """One launch for each source."""
    table, parts = step.table, dict[tuple[Peer, int | None, int], list[int]]()
    for peer, (index, segment) in itertools.product(table.peers, enumerate(table.segments)):
        origin = origins.at(segment.data_offset + peer.packed_offset)
        parts.setdefault((peer, *origin), []).append(index)
    for ((plain, packed), source, remote), indices in parts.items():
        part = dataclasses.replace(
            table,
            segments=tuple(shifted(table.segments[i], 0, packed + remote) for i in indices),
            peers=(Peer(plain),),
            homes=tuple(table.homes[i] for i in indices if table.homes),
            max_sms=0 if source is None else max_sms,
            prepared={},
        )
        yield Unpack(part, step.tensor, sources=(source,))
