import pytest
import torch
import torch.distributed as dist

import fp8comm
from fp8comm.runtime import communicator
from tests.distributed import oracle
from tests.distributed.oracle import DTYPES, FORMATS, assert_same, assert_same_storage

pytestmark = pytest.mark.ranks(3, 4, 6)

# Each rank's node.
LAYOUTS = {
    3: ["aab", "aba"],
    4: ["aabb", "abab", "abbb", "abcb"],
    6: ["aaabbb", "aabbcc", "abccba"],
}


def pytest_generate_tests(metafunc):
    if "nodes" in metafunc.fixturenames:
        marks = pytest.mark.ranks
        cases = [
            pytest.param(each, marks=marks(size)) for size, some in LAYOUTS.items() for each in some
        ]
        metafunc.parametrize("nodes", cases, indirect=True)


@pytest.fixture
def nodes(request, rank, monkeypatch):
    layout = request.param
    monkeypatch.setenv("FP8COMM_NODE", layout[rank])
    return [[r for r, at in enumerate(layout) if at == name] for name in dict.fromkeys(layout)]


def test_reduce_scatter_quantizes_node_sums_once(nodes, rank, size, device, group):
    for fmt in FORMATS:
        for shape, dim in [((13, 150), 0), ((2, 64), 0), ((35,), 0), ((3, 50), 1)]:
            inputs = oracle.everyone(size, shape)
            y = fp8comm.reduce_scatter(inputs[rank].to(device), fmt, dim=dim, op="avg", group=group)
            assert_same(y, oracle.scattered(inputs, fmt, rank, dim, "avg", nodes))


def test_all_reduce_is_the_same_on_all_ranks(nodes, rank, size, device, group):
    for fmt in FORMATS:
        for shape in [(7, 91), (2,)]:
            inputs = oracle.everyone(size, shape)
            x = fp8comm.all_reduce(inputs[rank].to(device, copy=True), fmt, group=group)
            assert_same(x, oracle.reduced(inputs, fmt, nodes=nodes))


def test_gathered_shards_are_forwarded_unchanged(nodes, rank, size, device, small_chunks):
    inputs = [oracle.values(r, (29 * (r % 3), 310), DTYPES[r % 3]) for r in range(size)]
    for fmt in ("mxfp8", "nvfp4"):
        out = torch.empty_like(torch.cat(inputs), device=device)
        g = fp8comm.all_gather(inputs[rank].to(device), fmt, out=out)
        assert_same(out, oracle.gathered(inputs, fmt))
        for shard, x in zip(g.shards, inputs, strict=True):
            assert_same_storage(shard, oracle.quantized(x, fmt))


def test_pipelined_plans_for_lists_of_mixed_dtypes(nodes, rank, size, device, group, small_chunks):
    formats, shapes = ["mxfp8", "exact", "nvfp4"], [(173, 260), (7,), (60001,)]
    inputs = [
        [oracle.values(r, shape, DTYPES[(r + i) % 2], i) for r in range(size)]
        for i, shape in enumerate(shapes)
    ]
    mine = [each[rank].to(device, copy=True) for each in inputs]
    results = fp8comm.ReduceScatterPlan(mine, formats, group=group)(mine)
    fp8comm.AllReducePlan(mine, formats, group=group)(mine)
    for y, x, each, fmt in zip(results, mine, inputs, formats, strict=True):
        assert_same(y, oracle.scattered(each, fmt, rank, nodes=nodes))
        assert_same(x, oracle.reduced(each, fmt, nodes=nodes, dtype=x.dtype))


def test_storages_are_summed_from_their_decoded_values(nodes, rank, size, device):
    sent = [oracle.quantized(x, "fp8") for x in oracle.everyone(size, (9, 40))]
    values = [each.dequantize(torch.float32) for each in sent]
    expected = oracle.scattered(values, "fp8", rank, nodes=nodes, dtype=torch.bfloat16)
    assert_same(fp8comm.reduce_scatter(sent[rank].to(device)), expected)


def test_inf_stays_visible(nodes, rank, size, device):
    for fmt in FORMATS:
        x = oracle.values(rank, (size, 64)).to(device)
        if rank == 1:
            x[:, 9] = float("inf")
        assert not fp8comm.reduce_scatter(x, fmt)[0, 9].isfinite()


@pytest.mark.unchecked
def test_each_shard_and_each_sum_crosses_to_a_node_once(nodes, rank, size):
    x, piece_bytes = oracle.values(rank, (size, 512)), 512 + 16
    crossed = []
    for call, given in [(fp8comm.all_gather, x[:1]), (fp8comm.reduce_scatter, x)]:
        with fp8comm.count() as counted:
            call(given, "mxfp8")
        crossed.append(counted.bytes_between_nodes)
    total = torch.tensor(crossed)
    dist.all_reduce(total)
    assert total.tolist() == [size * (len(nodes) - 1) * piece_bytes] * 2


@pytest.mark.ranks(4, 6)
@pytest.mark.parametrize("way", ["argument", "variable"])
@pytest.mark.parametrize("agree", [True, False])
def test_overrides_beat_detection(way, agree, rank, size, device, monkeypatch):
    monkeypatch.setenv("FP8COMM_NODE", f"node{rank % 2}")
    options = {"ranks_per_node": 2} if way == "argument" else {}
    if way == "variable":
        monkeypatch.setenv("FP8COMM_RANKS_PER_NODE", "2")
    inputs, pairs = oracle.everyone(size, (12, 64)), [[r, r + 1] for r in range(0, size, 2)]
    y = fp8comm.reduce_scatter(inputs[rank].to(device), "mxfp4", agree=agree, **options)
    assert_same(y, oracle.scattered(inputs, "mxfp4", rank, nodes=pairs))


def test_without_agreement_the_topology_is_the_one_detected(nodes, rank, size, device, monkeypatch):
    monkeypatch.setattr(communicator(None), "detected", None)
    inputs = oracle.everyone(size, (12, 64))
    x = inputs[rank].to(device)
    fp8comm.reduce_scatter(x, "mxfp4")
    flat = fp8comm.reduce_scatter(x, "mxfp4", agree=False)
    assert_same(flat, oracle.scattered(inputs, "mxfp4", rank))
    assert fp8comm.detect_topology().nodes == tuple(map(tuple, nodes))
    y = fp8comm.reduce_scatter(x, "mxfp4", agree=False)
    assert_same(y, oracle.scattered(inputs, "mxfp4", rank, nodes=nodes))


@pytest.mark.ranks(4)
def test_a_flat_sum_over_unseen_nodes_warns(device, monkeypatch):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    with pytest.warns(UserWarning, match="detect_topology"):
        fp8comm.all_reduce(
            torch.ones(512, device=device), "mxfp8", agree=False, group=dist.new_group()
        )


@pytest.mark.ranks(4)
@pytest.mark.parametrize(
    "scale", [lambda: 1 / 448, fp8comm.DelayedScaling], ids=["static", "delayed"]
)
def test_a_scale_that_fits_one_rank_does_not_clip_the_nodes_sum(scale, device):
    x, scale = torch.ones(4, 64, device=device), scale()
    for _ in range(3):
        y = fp8comm.reduce_scatter(x, "fp8", scale=scale, ranks_per_node=2)
        torch.testing.assert_close(y, 4 * x[:1])


@pytest.mark.ranks(4)
def test_stochastic_rounding_averages_out(rank, size, device):
    inputs, pairs = oracle.everyone(size, (16, 128), torch.float32), [[0, 1], [2, 3]]
    x, rounding = inputs[rank].to(device), fp8comm.StochasticRounding(3)
    plan = fp8comm.ReduceScatterPlan(x, "mxfp4", rounding=rounding, ranks_per_node=2)
    mean = sum(plan(x).clone() for _ in range(100)) / 100
    truth = oracle.scattered(inputs, "exact", rank)
    nearest = oracle.relative_error(oracle.scattered(inputs, "mxfp4", rank, nodes=pairs), truth)
    assert oracle.relative_error(mean, truth) < nearest / 5
