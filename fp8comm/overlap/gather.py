"""An all-gather whose parts can be multiplied as they arrive."""

import itertools
from collections.abc import Iterator
from typing import Any

import torch

from fp8comm import storage
from fp8comm.collectives import counting, deliver, transport
from fp8comm.collectives.codec import Packer, Slot, Source, Unpacker, lay_out
from fp8comm.collectives.communicator import Seat
from fp8comm.collectives.counting import Traffic
from fp8comm.collectives.lanes import Handle
from fp8comm.collectives.message import Placed, by_peer, slices
from fp8comm.kernels import NO_OPTIONS
from fp8comm.overlap import stock
from fp8comm.overlap.config import Route
from fp8comm.overlap.entries import RING
from fp8comm.overlap.flight import Flight, Steps
from fp8comm.overlap.pieces import Region, Shards, Split, alone, chunk_regions
from fp8comm.storage import QuantizedTensorStorage

_Arrival = tuple[int, int, Handle[None] | None]
"""A step, a chunk, and what to wait for."""


class Gathering:
    """Starts the all-gather of `x`. Each rank's shard is quantized once, whatever the method."""

    def __init__(
        self,
        flight: Flight,
        x: torch.Tensor | QuantizedTensorStorage,
        split: Split,
        route: Route,
        out: torch.Tensor | None = None,
    ) -> None:
        if out is None:
            out = torch.empty(split.whole_shape(x.shape), dtype=x.dtype, device=x.device)
        self.values = out
        """The decoded concatenation. Only the regions that `arrivals` has yielded are ready."""
        if route.format is None:
            assert isinstance(x, torch.Tensor)
            stock.all_gather(flight, x, split, out)
            self._arrivals = _whole(None)
            return
        self._shards = split.shards(route.format, x.shape, x.dtype)
        source: Source = storage.dense(x) if isinstance(x, torch.Tensor) else [x]
        kind: Any = _Ring if route.method == RING else _Bulk
        self._layout = layout = flight.lay_out(kind, self._shards, split.dim)
        self._buffer = flight.buffer(kind, self._shards[0], layout.nbytes)
        self._arrivals = layout.start(flight, self._buffer, source, out, route.method is not None)
        counting.record(layout.traffic, *route.counters)

    def arrivals(self) -> Iterator[Region]:
        return self._arrivals

    def wait(self) -> torch.Tensor:
        for _ in self._arrivals:
            pass
        return self.values

    def shard(self, rank: int) -> QuantizedTensorStorage:
        """What has arrived from `rank`, as a view of the buffer."""
        return self._shards[rank].view(self._buffer, self._layout.offsets[rank])


class _Bulk:
    """The library's all-gather, as one job."""

    def __init__(self, seat: Seat, shards: Shards, dim: int) -> None:
        placed = by_peer([slices(shards, dim, 0, shards[0].dtype)])
        messages = [each.message for each in placed]
        self._delivery = deliver.all_gather(seat, messages, Placed(alone(shards[seat.rank])))
        self._unpacker = self._delivery.unpacker(placed)
        self.nbytes, self.offsets = self._delivery.nbytes, self._delivery.offsets
        self.traffic = self._delivery.traffic

    def start(
        self,
        flight: Flight,
        buffer: torch.Tensor,
        source: Source,
        out: torch.Tensor,
        overlapped: bool,
    ) -> Iterator[Region]:
        def job() -> None:
            options, outputs = [NO_OPTIONS], {0: out}
            self._delivery.run(flight.link, buffer, [source], options, self._unpacker, outputs)

        return _whole(flight.submit(job, overlapped))


class _Ring:
    """In step s a rank passes on, untouched, the bytes of the rank s places before it."""

    def __init__(self, seat: Seat, shards: Shards, dim: int) -> None:
        rank, nodes, direct = seat
        slots, self.nbytes = lay_out(by_peer([slices(shards, dim, 0, shards[0].dtype)]), 0)
        self.offsets = [slot.offset for slot in slots]
        self._packer = Packer([Slot(alone(shards[rank]), 0, slots[rank].offset)], direct)

        order = [(rank - step) % nodes.size for step in range(nodes.size)]
        split = Split(dim, tuple(shard.shape[dim] for shard in shards))
        self._unpackers = [Unpacker([slots[source]], direct) for source in order]
        self._regions = [
            [split.region(source).then(each) for each in chunk_regions(slots[source][0], direct)]
            for source in order
        ]
        before, after = (rank - 1) % nodes.size, (rank + 1) % nodes.size
        self._hops = [
            transport.ring_hop(
                transport.spans([(after, slots[sent])], direct),
                transport.spans([(before, slots[received])], direct),
            )
            for sent, received in itertools.pairwise(order)
        ]
        plain = sum(shards[source].plain_bytes for source in order[:-1])
        leaves_node = after not in nodes.neighbours(rank)
        unquantized = Traffic(0, plain, 0, plain * leaves_node)
        self.traffic = deliver.measure(seat, *self._hops).plus(unquantized)

    def start(
        self,
        flight: Flight,
        buffer: torch.Tensor,
        source: Source,
        out: torch.Tensor,
        overlapped: bool,
    ) -> Iterator[Region]:
        steps = Steps(flight, buffer, self._hops)
        self._packer.begin([source], buffer, [NO_OPTIONS])
        for chunk in range(max(1, len(self._regions[0]))):
            self._packer.pack(chunk, [source], buffer, [NO_OPTIONS])
            if self._hops:
                steps.send(0, chunk)
        relayed = self._relay(steps)
        if flight.link.direct:
            # A thread passes chunks on while this one multiplies, so it gets all its jobs now.
            relayed = iter(list(relayed))
        else:
            # A GPU may run launches in their order, so each step goes just before its matmul.
            flight.unqueued.append(relayed)
        own = ((0, chunk, None) for chunk in range(len(self._regions[0])))
        return self._decode(itertools.chain(own, relayed), buffer, out)

    def _relay(self, steps: Steps) -> Iterator[_Arrival]:
        for step in range(1, len(self._regions)):
            for chunk in range(max(1, len(self._regions[step]))):
                arrived = steps.receive(step - 1, chunk)
                if step < len(self._hops):
                    steps.send(step, chunk)
                if self._regions[step]:
                    yield step, chunk, arrived
        steps.finish()

    def _decode(
        self, arrivals: Iterator[_Arrival], buffer: torch.Tensor, out: torch.Tensor
    ) -> Iterator[Region]:
        for step, chunk, arrived in arrivals:
            if arrived:
                arrived.wait()
            self._unpackers[step].unpack(chunk, buffer, {0: out})
            yield self._regions[step][chunk]


def _whole(handle: Handle[None] | None) -> Iterator[Region]:
    if handle:
        handle.wait()
    yield Region()
