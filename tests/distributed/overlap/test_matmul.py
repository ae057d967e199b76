"""`all_gather_matmul` and `matmul_reduce_scatter`.

Operands are chosen so that every matmul is exact however it is split, and comparisons are too.
"""

import contextlib

import pytest
import torch
import torch.distributed as dist

import fp8comm
from fp8comm.runtime import communicator
from fp8comm.transport import GlooTransport
from tests.distributed import groups, oracle
from tests.distributed.oracle import FORMATS, assert_same

GATHERS = ["ring_exchange", "bulk"]
SCATTERS = ["ring_exchange", "pipeline", "bulk"]
ROW_BLOCKS = [
    "fp8_row",
    "fp8_block",
    "int8_block",
    "int8_cubic",
    "mxfp8",
    "mxfp4",
    "int6_hadamard",
    "exact",
]
LENGTHS = (5, 0, 19, 2)


def picker(rows, cols, dtype=torch.float32):
    """Each output is one input times a power of two."""
    weight = torch.zeros(rows, cols, dtype=dtype)
    columns = torch.arange(cols)
    weight[columns * 7 % rows, columns] = (2.0 ** (columns % 3)).to(dtype)
    return weight


def integers(rank, shape):
    return torch.randint(-9, 10, shape, generator=torch.Generator().manual_seed(rank)).float()


def operands(size, shape, cols):
    xs = [integers(rank, shape) for rank in range(size)]
    weights = [integers(10 + rank, (shape[-1], cols)) for rank in range(size)]
    return xs, weights, [x @ weight for x, weight in zip(xs, weights, strict=True)]


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr(GlooTransport, "chunk_bytes", 1024)


@pytest.mark.parametrize("method", GATHERS)
def test_gather_multiplies_each_shard_quantized_once(method, group, device, rank, size):
    for fmt, dtype in zip(FORMATS, oracle.DTYPES * 5, strict=False):
        xs = [oracle.values(peer, (3, LENGTHS[peer], 70), dtype) for peer in range(size)]
        weight = picker(70, 45, dtype)
        x, local_weight = xs[rank].to(device), weight.to(device)
        y = fp8comm.all_gather_matmul(x, local_weight, fmt, dim=1, method=method, group=group)
        assert_same(y, oracle.gathered(xs, fmt, dim=1) @ weight)


@pytest.mark.parametrize("method", SCATTERS)
def test_scatter_sends_the_values_of_reduce_scatter(method, group, device, rank, size):
    for shape, dim in [((37, 11), 0), ((2, 13, 11), 1), ((1, 11), 0), ((0, 11), 0)]:
        xs, weights, products = operands(size, shape, 150)
        x, weight = xs[rank].to(device), weights[rank].to(device)
        for fmt in ROW_BLOCKS if method == "pipeline" else FORMATS:
            y = fp8comm.matmul_reduce_scatter(x, weight, fmt, dim=dim, method=method, group=group)
            assert_same(y, oracle.scattered(products, fmt, rank, dim))


@pytest.mark.parametrize("num_splits", [1, 3, 64])
def test_pipeline_scales_each_part_by_itself(num_splits, device, rank, size):
    xs, weights, products = operands(size, (29, 11), 40)
    y = fp8comm.matmul_reduce_scatter(
        xs[rank].to(device), weights[rank].to(device), "fp8", num_splits=num_splits
    )
    terms = []
    for peer, product in enumerate(products):
        parts = oracle.pieces(product, size)[rank].chunk(num_splits)
        terms.append(torch.cat([p if peer == rank else oracle.decoded(p, "fp8") for p in parts]))
    assert_same(y, sum(terms))


@pytest.mark.ranks(2, 3)
@pytest.mark.parametrize(
    ("shape", "dim"), [((301, 96), 0), ((1, 290, 96), 1), ((7, 43, 96), 1), ((1, 4100), 0)]
)
def test_rings_in_chunks_give_the_same_values(shape, dim, small_chunks, device, rank, size):
    for fmt in ("mxfp8", "fp8", "fp8_tile", "nvfp4", "int4_hadamard", "exact"):
        xs, weight = oracle.everyone(size, shape, torch.float32), picker(shape[-1], 9)
        y = fp8comm.all_gather_matmul(xs[rank].to(device), weight.to(device), fmt, dim=dim)
        assert_same(y, oracle.gathered(xs, fmt, dim) @ weight)

        xs, weights, products = operands(size, (*shape[:-1], 5), shape[-1])
        x, weight = xs[rank].to(device), weights[rank].to(device)
        y = fp8comm.matmul_reduce_scatter(x, weight, fmt, dim=dim, method="ring_exchange")
        assert_same(y, oracle.scattered(products, fmt, rank, dim))


@pytest.mark.ranks(4)
def test_pipeline_sums_within_nodes_first(monkeypatch, group, device, rank, size):
    monkeypatch.setenv("FP8COMM_RANKS_PER_NODE", "2")
    xs, weights, products = operands(size, (23, 11), 64)
    with fp8comm.Userbuffers(23) as buffers:
        y = fp8comm.matmul_reduce_scatter(
            xs[rank].to(device), weights[rank].to(device), "mxfp8", buffers=buffers, group=group
        )
    assert_same(y, oracle.scattered(products, "mxfp8", rank, nodes=[[0, 1], [2, 3]]))


@pytest.mark.parametrize("method", GATHERS)
@pytest.mark.parametrize("dtype", oracle.DTYPES)
def test_shards_are_the_senders_bytes_and_dtype(method, dtype, group, device, rank, size):
    xs = [oracle.values(peer, (4 + peer, 40), dtype) for peer in range(size)]
    weights = [picker(40, 6, dtype), picker(40, 9, dtype)]
    with fp8comm.Userbuffers(32) as buffers:
        ys, shards = fp8comm.all_gather_matmul(
            fp8comm.quantize(xs[rank].to(device), "nvfp4"),
            [weight.to(device) for weight in weights],
            method=method,
            buffers=buffers,
            return_shards=True,
            group=group,
        )
        for shard, x in zip(shards, xs, strict=True):
            oracle.assert_same_storage(shard, oracle.quantized(x, "nvfp4"))
            (region,) = buffers._regions.values()
            assert shard.data.untyped_storage().data_ptr() == region.data_ptr()
    for y, weight in zip(ys, weights, strict=True):
        assert_same(y, oracle.gathered(xs, "nvfp4") @ weight)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("method", SCATTERS)
@pytest.mark.unchecked
def test_other_work_runs_while_the_exchange_is_under_way(method, rank):
    # Rank 1 joins only once rank 0 is inside `beside`, so a blocking exchange would never end.
    x, weight, signal = torch.ones(4, 8), torch.ones(8, 8), torch.zeros(1)
    calls = [fp8comm.matmul_reduce_scatter] + [fp8comm.all_gather_matmul] * (method in GATHERS)
    for call in calls:
        if rank == 1:
            dist.recv(signal, 0)
        beside = (lambda: dist.send(signal, 1)) if rank == 0 else None
        y = call(x, weight, "exact", method=method, beside=beside, agree=False)
        assert y.sum() == 512 // (2 if call is fp8comm.matmul_reduce_scatter else 1)


@pytest.mark.ranks(3)
@pytest.mark.parametrize(("per_node", "connecting"), [("1", "all-gather"), ("3", "all-to-all")])
def test_a_ring_step_is_one_batch_after_a_whole_group_collective(
    per_node, connecting, monkeypatch, device, rank
):
    """A ring across nodes connects the group itself, and one within a node its subgroup."""
    monkeypatch.setenv("FP8COMM_RANKS_PER_NODE", per_node)
    group = dist.new_group(backend="nccl" if device.type == "cuda" else "gloo")
    groups.set_up(group, device, "0", prefers_collectives=True)
    communicator(group).queue(device).peer_memory = None  # As on a GPU, where it is off.
    calls = []

    def spy(name, describe):
        original = getattr(dist, name)

        def call(*args, **kwargs):
            calls.append(describe(*args))
            return original(*args, **kwargs)

        monkeypatch.setattr(dist, name, call)

    gather = "all_gather_single" if hasattr(dist, "all_gather_single") else "all_gather_into_tensor"
    spy(gather, lambda *_: "all-gather")
    spy("all_to_all_single", lambda *_: "all-to-all")
    spy("batch_isend_irecv", lambda ops: {op.op.__name__: op.group_peer for op in ops})
    x, weight = torch.ones(6, 32, device=device), torch.ones(32, 4, device=device)
    options = {"method": "ring_exchange", "group": group, "agree": False}
    fp8comm.all_gather_matmul(x, weight, "mxfp8", **options)
    fp8comm.matmul_reduce_scatter(x, weight, "mxfp8", **options)
    near, far = ({"isend": (rank + step) % 3, "irecv": (rank - step) % 3} for step in (1, 2))
    assert calls == [connecting, near, near, near, far]


@pytest.mark.parametrize("method", SCATTERS)
def test_counters_show_the_bytes_saved(method, device, size):
    x, weight = torch.ones(16 * size, 128, device=device), torch.ones(128, 128, device=device)
    with fp8comm.count() as sent:
        fp8comm.matmul_reduce_scatter(x, weight, "mxfp8", method=method)
        fp8comm.all_gather_matmul(x[:16], weight, "mxfp8", method=GATHERS[method == "bulk"])
    rows = 2 * 16 * (size - 1)
    assert (sent.calls, sent.bytes_sent, sent.plain_bytes) == (2, rows * 132, rows * 512)


@pytest.mark.ranks(2, 3)
@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"weight": torch.ones(6, 8)}, r"pass weight\.t\(\)"),
        ({"weight": torch.ones(8, 6).half()}, "runs in the dtype"),
        ({"weight": torch.ones(8, 6, requires_grad=True)}, "autograd cannot follow"),
        ({"x": torch.ones(2, 2, 8)}, "same shape"),
        ({"x": torch.ones(4, 8).half(), "weight": torch.ones(8, 6).half()}, "same dtype"),
        ({"dim": -1}, "before the last"),
        ({"method": "ring"}, "did you mean 'ring_exchange'"),
        ({"method": "bulk"}, "same method"),
        ({"fmt": "fp8"}, "same format"),
        ({"beside": 3}, "must be a function"),
        ({"buffers": fp8comm.Userbuffers(64)}, "same max_tokens"),
    ],
)
@pytest.mark.parametrize("call", [fp8comm.all_gather_matmul, fp8comm.matmul_reduce_scatter])
def test_one_ranks_mistake_raises_on_all(call, change, cause, rank):
    good = {"x": torch.ones(4, 8), "weight": torch.ones(8, 6), "fmt": "exact"}
    with pytest.raises(fp8comm.MismatchError, match=cause):
        call(**(good | change if rank == 1 else good))
    assert call(**good).shape[1] == 6


@pytest.mark.ranks(1)
def test_methods_and_splits_that_do_not_fit_are_refused():
    x, weight = torch.ones(4, 8), torch.ones(8, 6)
    with pytest.raises(ValueError, match="pipeline splits a reduce-scatter"):
        fp8comm.all_gather_matmul(x, weight, "mxfp8", method="pipeline")
    with pytest.raises(ValueError, match="num_splits is for method pipeline"):
        fp8comm.matmul_reduce_scatter(x, weight, "mxfp8", method="bulk", num_splits=2)
    with pytest.raises(ValueError, match="num_splits must be 1 to 64, but is 0"):
        fp8comm.matmul_reduce_scatter(x, weight, "mxfp8", num_splits=0)


@pytest.mark.ranks(2, 3)
def test_an_error_in_other_work_leaves_the_group_and_buffers_usable(group, device, rank, size):
    xs, weight = oracle.everyone(size, (5, 32), torch.float32), picker(32, 8)
    arguments = (xs[rank].to(device), weight.to(device), "mxfp8")
    with fp8comm.Userbuffers(20) as buffers:
        with pytest.raises(ZeroDivisionError) if rank == 1 else contextlib.nullcontext():
            options = {"buffers": buffers, "group": group}
            fp8comm.all_gather_matmul(*arguments, **options, beside=lambda: 1 / (rank - 1))
        y = fp8comm.all_gather_matmul(*arguments, **options)
    assert_same(y, oracle.gathered(xs, "mxfp8") @ weight)


@pytest.mark.ranks(4)
def test_on_nccl_each_ring_step_is_launched_just_before_a_matmul(monkeypatch, device):
    group = dist.new_group(backend="nccl" if device.type == "cuda" else "gloo")
    groups.set_up(group, device, "0", prefers_collectives=True)
    launches, step, mm = [], dist.batch_isend_irecv, torch.mm
    monkeypatch.setattr(dist, "batch_isend_irecv", lambda ops: launches.append("step") or step(ops))
    monkeypatch.setattr(torch, "mm", lambda *a, **k: launches.append("mm") or mm(*a, **k))
    x, weight = torch.ones(6, 32, device=device), torch.ones(32, 4, device=device)
    fp8comm.all_gather_matmul(x, weight, "mxfp8", group=group)
    fp8comm.matmul_reduce_scatter(
        x.repeat(4, 1), weight, "fp8", method="ring_exchange", group=group
    )
    assert launches == ["step", "mm"] * 3 + ["mm"] + ["mm", "step"] * 3 + ["mm"]


@pytest.mark.parametrize("method", ["ring_exchange", "bulk"])
def test_an_input_without_features_gives_zeros(method, group, device, size, monkeypatch):
    monkeypatch.setattr(torch.Tensor, "new_empty", torch.Tensor.new_ones)
    x, weight = torch.ones(5, 0, device=device), torch.ones(0, 8, device=device)
    y = fp8comm.all_gather_matmul(x, weight, "mxfp8", method=method, group=group)
    assert y.shape == (5 * size, 8) and not y.any()
