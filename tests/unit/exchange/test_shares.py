"""How an all-reduce divides gradients among many ranks."""

import pytest
import torch

from fp8comm import exchange, get_format
from fp8comm.exchange import Network, Post, Scaling, Sums, consecutive
from fp8comm.parallel import shares
from fp8comm.transport import ROOM_BYTES, Pattern
from tests.distributed import oracle
from tests.unit.exchange import simulation

DTYPE = torch.float32
LORA = [(8, 4096), (4096, 8)]


def divided(shapes, fmt, size):
    formats = [get_format(fmt if len(shape) > 1 else "exact") for shape in shapes]
    by_rows = [
        shares.by_rows(*gradient, DTYPE, size) for gradient in zip(formats, shapes, strict=True)
    ]
    return shares.in_one_buffer(shares.balanced(by_rows, size), size)


def average(network, parts):
    return exchange.all_reduce(
        network, parts, [DTYPE], Sums((DTYPE,), Scaling(1, network.size)), DTYPE
    )


def bytes_with_rooms(network, reduce):
    """What a rank sends, and what of that leaves its node, with a stamp's room for each peer."""
    sent, _, far, _ = reduce.traffic
    for transfer in (step.transfer for step in reduce.steps if isinstance(step, Post)):
        peers = {span.peer for chunk in transfer.sends for span in chunk}
        sent += ROOM_BYTES * len(peers)
        if transfer.pattern is Pattern.ALL_GATHER:  # A node's ranks share its ring's one exit.
            far += ROOM_BYTES * len(peers) / len(network.node)
        else:
            far += ROOM_BYTES * len(peers - {*network.node})
    return sent, far


@pytest.mark.parametrize("has_collectives", [True, False], ids=["nccl", "gloo"])
@pytest.mark.parametrize(
    ("ranks_per_node", "quantizes_nodes"), [(64, False), (8, False), (8, True)]
)
@pytest.mark.parametrize("fmt", ["int8_cubic", "mxfp8"])
def test_lora_on_64_ranks_sends_a_third_from_every_rank(
    fmt, ranks_per_node, quantizes_nodes, has_collectives
):
    # One adapter is the smallest bucket, in which the rooms weigh the most.
    parts, ring = divided(LORA, fmt, 64), 2 * 63 / 64 * 4 * 2 * 8 * 4096
    for rank in range(64):
        near = get_format(fmt) if quantizes_nodes else None
        network = Network(rank, consecutive(64, ranks_per_node), 0, has_collectives, near)
        sent, far = bytes_with_rooms(network, average(network, parts))
        # Within one of several nodes, a sum's first hop is quantized only on request.
        assert (sent if ranks_per_node == 64 or quantizes_nodes else 8 * far) <= 0.35 * ring


@pytest.mark.parametrize(("fmt", "cols"), [("fp8_row", 4096), ("mxfp8", 1000), ("nvfp4", 48)])
def test_ranks_take_turns_at_what_cannot_be_cut_finer(fmt, cols):
    parts = divided([(8, cols)] * 11, fmt, 64)
    totals = [sum(lengths) for lengths in zip(*(part.shares(64) for part in parts), strict=True)]
    assert max(totals) - min(totals) == 1
    assert all(
        part.row[0] % (part.format.block_cols or cols) == 0 or part.row == (cols,) for part in parts
    )
    assert [part.elements for part in parts] == [8 * cols] * 11


@pytest.mark.parametrize("rows", [4096, 11008, 32000])
def test_a_large_job_has_few_distinct_messages_and_little_padding(rows):
    reduce = average(
        Network(0, consecutive(512, 1)), divided([(4096,), (rows, 4096)], "mxfp8", 512)
    )
    assert len({slot.message for slot in reduce.stages[0].slots}) <= 17
    assert reduce.traffic.sent < 1.02 * 33 / 128 * reduce.traffic.plain


@pytest.mark.parametrize("ranks_per_node", [66, 6])
def test_every_element_gets_its_own_average(ranks_per_node):
    size, shapes = 66, [(64,), (8, 4224), (40,), (3, 200), (5, 384), (2, 200), (7,)]
    parts = divided(shapes, "mxfp8", size)
    assert all(part.first_longer is not None for part in parts)
    # These values and their sums are exact in the format, so no tolerance hides a wrong place.
    count = sum(part.elements for part in parts)
    truth = oracle.values(0, (count,), DTYPE).mul(2).round().clamp(-4, 4)
    inputs = [[truth * (0, 2, 0, 0, 4, 0)[rank % 6]] for rank in range(size)]
    networks = [Network(rank, consecutive(size, ranks_per_node)) for rank in range(size)]
    outs = [[torch.empty(count)] for _ in networks]
    simulation.run([average(network, parts) for network in networks], inputs, outs)
    for (out,) in outs:
        oracle.assert_same(out, truth)
