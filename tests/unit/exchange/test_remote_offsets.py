"""A rank that reads a peer's memory finds its bytes where that peer's own exchange put them."""

import pytest
import torch

from fp8comm import exchange, get_format
from fp8comm.exchange import Network, Post, Sums, by_peer, consecutive, slices, whole_tensors
from fp8comm.wire import Descriptor

SIZE, DTYPE = 6, torch.float32


def shards(shift=0):
    rows = [(3 * (rank + shift)) % 7 for rank in range(SIZE)]
    return [Descriptor(get_format("mxfp8"), (length, 96), DTYPE) for length in rows]


def messages(shift=0):
    return by_peer([slices(shards(shift), 0, 0, DTYPE)])


def all_to_all(network):
    sizes = [[slot.message.nbytes for slot in messages(source)] for source in range(SIZE)]
    incoming = by_peer([slices([shards(s)[network.rank] for s in range(SIZE)], 0, 0, DTYPE)])
    return exchange.all_to_all(network, messages(network.rank), incoming, sizes=sizes)


def all_gather(network):
    return exchange.all_gather(network, whole_tensors([shards()[network.rank]]), messages())


def reduce_scatter(network):
    return exchange.reduce_scatter(network, messages(), Sums((DTYPE,)), DTYPE)


def ring_gather(network):
    return exchange.ring_gather(network, shards(), 0)


def ring_scatter(network):
    return exchange.ring_scatter(network, shards())


@pytest.mark.parametrize(("chunk_bytes", "has_collectives"), [(0, True), (256, False)])
@pytest.mark.parametrize(
    ("build", "per_node"),
    [
        *((build, SIZE) for build in (all_to_all, all_gather, ring_gather, ring_scatter)),
        *((reduce_scatter, per_node) for per_node in (SIZE, 3, 4)),
    ],
)
def test_every_span_lies_where_its_sender_has_it(build, per_node, chunk_bytes, has_collectives):
    topology, sent, read = consecutive(SIZE, per_node), set(), set()
    for rank in range(SIZE):
        built = build(Network(rank, topology, chunk_bytes, has_collectives))
        for transfer in (step.transfer for step in built.steps if isinstance(step, Post)):
            if (remote := transfer.remote_offsets) is None:
                continue
            for peer, offset, nbytes in (span for chunk in transfer.sends for span in chunk):
                sent.add((rank, peer, offset, nbytes))
                assert offset + nbytes <= built.window_spec.nbytes
            for peer, offset, nbytes in (span for chunk in transfer.receives for span in chunk):
                read.add((peer, rank, offset + remote.get(peer, 0), nbytes))
    assert sent
    assert read == sent
