"""Sums in rounds, their first hop in a format, and the subgroups that they run on."""

import hashlib

import pytest
import torch
import torch.distributed as dist

import fp8comm
from fp8comm.exchange import Post, rounds
from fp8comm.runtime import communicator
from fp8comm.runtime.cache import Cache
from tests.distributed import groups, oracle
from tests.distributed.oracle import assert_same

pytestmark = pytest.mark.ranks(3, 4)

SHAPE = (96, 192)


@pytest.fixture
def in_rounds(monkeypatch, group):
    """Small tensors take many rounds. The test fails if none did."""
    overlapped, post = [], Post.run
    monkeypatch.setattr(rounds, "MAX_SCRATCH_BYTES", 1 << 14)
    monkeypatch.setattr(communicator(group), "cache", Cache())
    monkeypatch.setattr(
        Post,
        "run",
        lambda step, run: overlapped.append(step.transfer.round) or post(step, run),
    )
    yield
    assert any(overlapped)


@pytest.fixture
def pairs(size):
    return [list(range(first, min(first + 2, size))) for first in range(0, size, 2)]


@pytest.mark.ranks(2, 3)
def test_a_sum_on_one_node(in_rounds, rank, size, device, group):
    inputs = oracle.everyone(size, SHAPE)
    x = inputs[rank].to(device, copy=True)
    expected = oracle.scattered(inputs, "int8_cubic", rank)
    plan = fp8comm.ReduceScatterPlan(x, "int8_cubic", group=group)
    assert_same(plan(x, async_op=True).wait(), expected)
    assert_same(plan(x, out=x.chunk(size)[rank]), expected)


@pytest.mark.ranks(2, 3)
def test_a_large_sum_of_a_storage_and_plain_tensors(rank, size, device, group, monkeypatch):
    monkeypatch.setattr(rounds, "MAX_SCRATCH_BYTES", 1 << 14)
    monkeypatch.setattr(communicator(group), "cache", Cache())
    # These values are in the format already, so quantizing them again changes nothing.
    sent = [oracle.quantized(x, "mxfp8") for x in oracle.everyone(size, SHAPE, torch.float32)]
    values = [stored.dequantize() for stored in sent]
    x = (values if rank else sent)[rank].to(device)
    y = fp8comm.reduce_scatter(x, "mxfp8", group=group)
    assert_same(y, oracle.scattered(values, "exact", rank))


@pytest.mark.parametrize("near", [None, "int8_cubic"])
def test_sums_across_nodes(near, in_rounds, pairs, rank, size, device, group):
    inputs, vectors = oracle.everyone(size, SHAPE), oracle.everyone(size, (40,))
    options = {"within_nodes": near, "ranks_per_node": 2, "group": group}
    mine = [inputs[rank].to(device, copy=True), vectors[rank].to(device)]
    plan = fp8comm.ReduceScatterPlan(mine, ["mxfp4", "exact"], op="avg", **options)
    matrix, vector = plan(mine, async_op=True).wait()
    assert_same(matrix, oracle.scattered(inputs, "mxfp4", rank, op="avg", nodes=pairs, near=near))
    assert_same(vector, oracle.scattered(vectors, "exact", rank, op="avg", nodes=pairs))
    fp8comm.all_reduce(mine[0], "mxfp8", **options)
    assert_same(mine[0], oracle.reduced(inputs, "mxfp8", nodes=pairs, near=near))


def test_within_one_node_the_format_has_no_effect(rank, size, device):
    inputs = oracle.everyone(size, SHAPE)
    y = fp8comm.reduce_scatter(inputs[rank].to(device), "mxfp8", within_nodes="mxfp4")
    assert_same(y, oracle.scattered(inputs, "mxfp8", rank))


@pytest.mark.ranks(4)
@pytest.mark.unchecked
@pytest.mark.parametrize("option", ["rounding", "error_feedback"])
def test_the_first_hops_error_averages_out(option, pairs, rank, size, device):
    inputs = oracle.everyone(size, (16, 128), torch.float32)
    x, truth = inputs[rank].to(device), oracle.scattered(inputs, "exact", rank)
    state = fp8comm.StochasticRounding(3) if option == "rounding" else fp8comm.ErrorFeedback()
    options = {"within_nodes": "mxfp4", "ranks_per_node": 2, option: state}
    plan = fp8comm.ReduceScatterPlan(x, "int8_cubic", **options)
    mean = sum(plan(x).clone() for _ in range(100)) / 100
    nearest = oracle.scattered(inputs, "int8_cubic", rank, nodes=pairs, near="mxfp4")
    assert oracle.relative_error(mean, truth) < oracle.relative_error(nearest, truth) / 5


@pytest.mark.ranks(4)
def test_a_callers_scale_is_for_the_hop_between_nodes(device):
    x = torch.ones(4, 64, device=device)
    y = fp8comm.reduce_scatter(x, "fp8", scale=1 / 448, within_nodes="mxfp8", ranks_per_node=2)
    torch.testing.assert_close(y, 4 * x[:1])


@pytest.mark.ranks(4)
def test_the_counters_see_both_hops(rank, device):
    x, sent = oracle.values(rank, (4, 512)).to(device), []
    for near in (None, "mxfp8"):
        with fp8comm.count() as counted:
            fp8comm.reduce_scatter(x, "mxfp8", within_nodes=near, ranks_per_node=2)
        sent.append((counted.bytes_sent, counted.bytes_between_nodes))
    assert sent == [(2 * 1024 + 528, 528), (3 * 528, 528)]


@pytest.mark.ranks(3)
@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"within_nodes": "mxfp8"}, "same within_nodes"),
        ({"within_nodes": "int9"}, "unknown format"),
        (
            {"within_nodes": "int4_hadamard", "rounding": fp8comm.StochasticRounding(0)},
            "cannot round stochastically",
        ),
    ],
)
def test_a_wrong_format_on_one_rank_raises_on_all(options, cause, rank, device):
    with pytest.raises(fp8comm.MismatchError, match=cause):
        fp8comm.reduce_scatter(torch.ones(64, device=device), "mxfp8", **options if rank else {})


def digest_of_three_steps(rank, device, group):
    """Of the sums and the residual, with stochastic rounding. No value comes from a generator."""
    shapes, formats = [(90, 67), (13,), (8200,)], ["mxfp4", "exact", "int8_block"]
    feedback, digest = fp8comm.ErrorFeedback(), hashlib.sha256()
    options = {"rounding": fp8comm.StochasticRounding(7), "error_feedback": feedback}
    for step in range(3):
        whole = [torch.arange(torch.Size(shape).numel()).view(shape) for shape in shapes]
        xs = [((n * (37 + rank + step) % 251 - 125) / 64).to(device, torch.bfloat16) for n in whole]
        sums = fp8comm.reduce_scatter(xs, formats, ranks_per_node=2, group=group, **options)
        for tensor in (*sums, feedback.state_dict()["residual"]):
            digest.update(tensor.float().cpu().numpy().tobytes())
    return digest.hexdigest()[:12]


@pytest.mark.ranks(4)
def test_an_exact_first_hop_gives_the_bits_that_were_released(in_rounds, rank, device, group):
    released = ["ce82d3ed6fc8", "147ee7dbebef", "113c90ff3caf", "25b4fb09388a"]  # From b79f0fc.
    assert digest_of_three_steps(rank, device, group) == released[rank]


def nccl_style(device, peer_memory):
    made = dist.new_group(backend="nccl" if device.type == "cuda" else "gloo")
    return groups.set_up(made, device, peer_memory, prefers_collectives=True)


@pytest.mark.ranks(4)
def test_subgroups_are_built_once_and_destroyed_with_their_group(rank, device):
    group, x = nccl_style(device, "0"), torch.ones(256, device=device)
    for per_node in (2, None, 2):
        y = fp8comm.reduce_scatter(x, "mxfp8", ranks_per_node=per_node, group=group)
        assert_same(y, 4 * x[:64])
    fp8comm.QuantizedGroup(group, all_reduce="mxfp8")  # It too watches for the group's end.
    node, counterparts = (rank & 2, rank | 1), (rank & 1, rank | 2)
    assert list(groups.subgroups(group)) == [node, counterparts, (0, 1, 2, 3)]
    dist.destroy_process_group(group)
    assert not groups.subgroups(group)


@pytest.mark.ranks(4)
def test_with_peer_memory_a_node_needs_no_subgroup(rank, device):
    group, x = nccl_style(device, "1"), torch.ones(256, device=device)
    fp8comm.ReduceScatterPlan(x, "mxfp8", ranks_per_node=2, group=group)(x)
    assert list(groups.subgroups(group)) == [(rank & 1, rank | 2)]
    dist.destroy_process_group(group)


@pytest.mark.ranks(3)
def test_only_the_groups_members_build_them(rank, device):
    group = dist.new_group([0, 2], backend="nccl" if device.type == "cuda" else "gloo")
    if rank != 1:
        groups.set_up(group, device, "0", prefers_collectives=True)
        fp8comm.reduce_scatter(torch.ones(64, device=device), "mxfp8", group=group)
        assert list(groups.subgroups(group)) == [(0, 1)]
    later, x = dist.new_group(), torch.ones(1, device=device)  # torch's numbering still agrees.
    dist.all_reduce(x, group=later)
    assert x.item() == 3
