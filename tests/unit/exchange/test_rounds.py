"""A sum in rounds has the values of one in a single round, and a bounded buffer."""

import random

import pytest
import torch

from fp8comm import exchange, get_format
from fp8comm.exchange import Network, Slot, Sums, Topology, Wait, by_peer, consecutive, slices
from fp8comm.exchange.message import shard_lengths
from fp8comm.kernels import NO_OPTIONS, PackOptions
from fp8comm.wire import Descriptor
from tests.distributed import oracle
from tests.unit.exchange import simulation

DTYPE = torch.bfloat16
TOPOLOGIES = ["aaa", "abc", "aabb", "abab", "aab", "abbbc", "aabbcc"]
SHAPES = [(720, 70), (132000,), (3, 40000), (5, 300, 48), (2, 2, 40000), (1,), (0, 8), (300, 130)]


def messages_of(size, tensors):
    """`tensors` holds each one's format, shape and dim."""
    pieces = []
    for index, (fmt, shape, dim) in enumerate(tensors):
        whole = Descriptor(get_format(fmt), shape, DTYPE)
        shards = [whole.with_length(dim, length) for length in shard_lengths(shape[dim], size)]
        pieces.append(slices(shards, dim, index, DTYPE))
    slots = by_peer(pieces)
    if len(tensors) == 1 and shape[dim] % size == 0:  # One message for all, as under FSDP.
        slots = [Slot(slots[0].message, slot.message.pieces[0].offset) for slot in slots]
    return slots


def random_case(seed):
    rng = random.Random(seed)
    topology = Topology(rng.choice(TOPOLOGIES))
    shapes = rng.sample(SHAPES, rng.choice([1, 1, 3]))
    tensors = [(rng.choice(oracle.FORMATS), shape, rng.randrange(len(shape))) for shape in shapes]
    lossy = [fmt for fmt in oracle.FORMATS if fmt != "exact"]
    near = rng.choice(lossy) if topology.has_two_levels and seed % 2 else None
    transport = rng.choice([(0, True), (4096, False)])
    networks = [
        Network(rank, topology, *transport, near and get_format(near))
        for rank in range(topology.size)
    ]
    return networks, tensors, near, rng.choice([2, 3, 7])


def run(networks, tensors, count, options=None):
    size, sums = len(networks), Sums((DTYPE,) * len(tensors))
    messages = messages_of(size, tensors)
    built = [exchange.reduce_scatter(n, messages, sums, DTYPE, count=count) for n in networks]
    inputs = [[oracle.values(rank, shape) for _, shape, _ in tensors] for rank in range(size)]
    outs = [
        [torch.empty(piece.descriptor.shape, dtype=DTYPE) for piece in slot.message.pieces]
        for slot in messages
    ]
    given = options and [options(scatter) for scatter in built]
    sent = simulation.run(built, inputs, outs, given)
    assert [scatter.traffic.sent for scatter in built] == [to.total() for to in sent]
    return built, outs, given


@pytest.mark.parametrize("seed", range(30))
def test_values_are_those_of_whole_pieces(seed):
    networks, tensors, near, count = random_case(seed)
    topology = networks[0].topology
    nodes = topology.nodes if topology.has_two_levels else None
    _, outs, _ = run(networks, tensors, count)
    for rank in (0, topology.size - 1):
        for out, (fmt, shape, dim) in zip(outs[rank], tensors, strict=True):
            inputs = oracle.everyone(topology.size, shape)
            oracle.assert_same(
                out, oracle.scattered(inputs, fmt, rank, dim, nodes=nodes, near=near)
            )


@pytest.mark.parametrize("seed", range(30, 50))
def test_random_bits_and_residuals_do_not_depend_on_the_rounds(seed):
    def options(scatter):
        return [
            PackOptions(
                key=None if rotates else torch.tensor([seed + index]),
                residual=torch.linspace(-0.1, 0.1, size),
                gain=torch.ones(1),
                overflowed=torch.zeros(1, dtype=torch.int32),
            )
            if size
            else NO_OPTIONS
            for index, size in enumerate(scatter.residual_sizes)
        ]

    networks, tensors, near, count = random_case(seed)
    rotates = "hadamard" in f"{tensors} {near}"
    whole, cut = (run(networks, tensors, rounds, options)[1:] for rounds in (1, count))
    torch.testing.assert_close(cut[0], whole[0], rtol=0, atol=0)
    for found, expected in zip(cut[1], whole[1], strict=True):
        residuals = ([stage.residual for stage in stages] for stages in (found, expected))
        torch.testing.assert_close(*residuals, rtol=0, atol=0)


@pytest.mark.parametrize("near", [None, "int8_cubic"])
@pytest.mark.parametrize("transport", [(0, True), (1 << 20, False)], ids=["nccl", "gloo"])
@pytest.mark.parametrize(
    "topology",
    [
        consecutive(2, 2),
        consecutive(8, 8),
        consecutive(8, 1),
        consecutive(4, 2),
        consecutive(16, 8),
        consecutive(9, 8),
    ],
    ids=repr,
)
def test_2_gib_need_at_most_256_mib(topology, transport, near):
    for shape, dim in [((1 << 30,), 0), ((1 << 17, 1 << 13), 0), ((2, 1 << 16, 1 << 13), 1)]:
        messages = messages_of(topology.size, [("int8_cubic", shape, dim)])
        for rank in (0, topology.size - 1):
            network = Network(rank, topology, *transport, near and get_format(near))
            built = exchange.reduce_scatter(network, messages, Sums((DTYPE,)), DTYPE)
            assert built.nbytes <= 256 << 20
            assert built.window_spec is None or built.window_spec.nbytes <= 256 << 20


def test_both_links_carry_a_round_while_the_kernels_work():
    network = Network(0, consecutive(4, 2), within_nodes=get_format("int8_cubic"))
    messages = messages_of(4, [("int8_cubic", (1 << 27,), 0)])
    steps = exchange.reduce_scatter(network, messages, Sums((DTYPE,)), DTYPE).steps
    in_flight, beside_kernels = set(), []
    for step in steps:
        if isinstance(step, exchange.Move):
            (in_flight.remove if isinstance(step, Wait) else in_flight.add)(step.transfer)
        else:
            beside_kernels.append(len({transfer.members for transfer in in_flight}))
    assert len(beside_kernels) == 4 * 8  # Four launches in each of eight rounds.
    assert beside_kernels.count(2) >= 4 * 6
