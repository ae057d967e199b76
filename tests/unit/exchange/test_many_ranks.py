"""Values and traffic at 64 simulated ranks, on one node, on equal nodes and on ragged ones."""

import functools

import pytest
import torch

from fp8comm import exchange, get_format
from fp8comm.exchange import (
    Network,
    Scaling,
    Stretch,
    Sums,
    Topology,
    by_peer,
    slices,
    whole_tensors,
)
from fp8comm.wire import Descriptor
from tests.distributed import oracle
from tests.unit.exchange import simulation

SIZE = 64
RANKS = range(SIZE)
DTYPE = torch.bfloat16
TOPOLOGIES = {
    "one node": Topology([0] * SIZE),
    "8 nodes of 8": Topology([rank // 8 for rank in RANKS]),
    "ragged and interleaved": Topology([min(rank % 7, 4) if rank else 9 for rank in RANKS]),
}
TRANSPORTS = {"nccl": (0, True), "gloo, in chunks": (128, False)}


@pytest.fixture(params=TOPOLOGIES.values(), ids=TOPOLOGIES)
def topology(request):
    return request.param


@pytest.fixture(params=TRANSPORTS.values(), ids=TRANSPORTS)
def networks(request, topology):
    return [Network(rank, topology, *request.param) for rank in RANKS]


def described(fmt, tensors):
    return [Descriptor(get_format(fmt), tuple(x.shape), x.dtype) for x in tensors]


def run(exchanges, inputs, shapes):
    outs = [torch.empty(shape, dtype=DTYPE) for shape in shapes]
    sent = simulation.run(exchanges, inputs, [[out] for out in outs])
    assert [each.traffic.sent for each in exchanges] == [each.total() for each in sent]
    return outs, sent


def nodes_of(topology):
    return topology.nodes if topology.has_two_levels else None


def test_all_gather_of_uneven_shards(networks):
    inputs = [oracle.values(rank, (rank % 4, 70)) for rank in RANKS]
    shards, expected = described("nvfp4", inputs), oracle.gathered(inputs, "nvfp4")
    incoming = by_peer([slices(shards, 0, 0, DTYPE)])
    gathers = [exchange.all_gather(n, whole_tensors([shards[n.rank]]), incoming) for n in networks]
    outs, _ = run(gathers, [[x] for x in inputs], [expected.shape] * SIZE)
    for out in outs:
        oracle.assert_same(out, expected)


@pytest.mark.parametrize("fmt", ["mxfp8", "fp8"])
def test_reduce_scatter_with_short_and_empty_pieces(fmt, networks, topology):
    inputs = oracle.everyone(SIZE, (3 * SIZE - 7, 70))
    pieces = oracle.pieces(inputs[0], SIZE)
    messages = by_peer([slices(described(fmt, pieces), 0, 0, DTYPE)])
    scatters = [exchange.reduce_scatter(n, messages, Sums((DTYPE,)), DTYPE) for n in networks]
    outs, sent = run(scatters, [[x] for x in inputs], [piece.shape for piece in pieces])
    for rank in (0, 1, 9, 30, 61, 62, 63):
        expected = oracle.scattered(inputs, fmt, rank, nodes=nodes_of(topology))
        oracle.assert_same(outs[rank], expected)
    for rank, (scatter, to) in enumerate(zip(scatters, sent, strict=True)):
        far = sum(nbytes for peer, nbytes in to.items() if peer not in topology.neighbours(rank))
        assert scatter.traffic.between_nodes == far
    if topology is TOPOLOGIES["8 nodes of 8"]:
        assert max(map(len, sent)) == 7 + 7


def test_all_reduce(networks, topology):
    inputs = oracle.everyone(SIZE, (SIZE * 260 + 5,))
    parts, sums = (
        [Stretch(get_format("mxfp4"), 0, 0, len(inputs[0]))],
        Sums((DTYPE,), Scaling(1 / SIZE)),
    )
    reduces = [exchange.all_reduce(each, parts, [DTYPE], sums, DTYPE) for each in networks]
    outs, _ = run(reduces, [[x] for x in inputs], [inputs[0].shape] * SIZE)
    expected = averaged(topology)
    for out in outs:
        oracle.assert_same(out, expected)


@functools.cache
def averaged(topology):
    inputs = oracle.everyone(SIZE, (SIZE * 260 + 5,))
    return oracle.reduced(inputs, "mxfp4", op="avg", nodes=nodes_of(topology))


@pytest.mark.parametrize("transport", TRANSPORTS.values(), ids=TRANSPORTS)
def test_rings(transport):
    networks = [Network(rank, TOPOLOGIES["one node"], *transport) for rank in RANKS]
    inputs = oracle.everyone(SIZE, (2 * SIZE - 3, 96))
    pieces = [oracle.pieces(x, SIZE) for x in inputs]
    shards = described("mxfp8", pieces[0])
    scatters = [exchange.ring_scatter(network, shards) for network in networks]
    in_ring_order = [each[rank:] + each[:rank] for rank, each in enumerate(pieces)]
    sums, _ = run(scatters, in_ring_order, [shard.shape for shard in shards])
    for rank in (0, 17, 62, 63):
        oracle.assert_same(sums[rank], oracle.scattered(inputs, "mxfp8", rank))

    gathers = [exchange.ring_gather(network, shards, 0) for network in networks]
    outs, sent = run(gathers, [[each] for each in sums], [inputs[0].shape] * SIZE)
    oracle.assert_same(torch.stack(outs), oracle.gathered(sums, "mxfp8").expand(SIZE, -1, -1))
    assert [list(each) for each in sent] == [[(rank + 1) % SIZE] for rank in RANKS]
