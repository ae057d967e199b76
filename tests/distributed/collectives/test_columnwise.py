"""Gathers of both copies, and the three matmuls of a layer from them."""

import pytest
import torch

import fp8comm
from fp8comm import _torch_private
from fp8comm.overlap import scaled
from tests.distributed import oracle
from tests.distributed.oracle import assert_same, assert_same_storage


def transposed(x, fmt):
    return oracle.quantized(x.flatten(0, -2).t(), fmt)


@pytest.mark.parametrize("fmt", [each for each in oracle.FORMATS if each != "fp8_row"])
def test_the_merged_copy_equals_quantizing_the_transposed_whole(fmt, group, device, rank, size):
    xs = [oracle.values(r, (128 if r < size - 1 else 37, 45), torch.float16) for r in range(size)]
    g = fp8comm.all_gather(
        xs[rank].to(device), fmt, columnwise=True, shared_scale=True, group=group
    )
    assert_same_storage(g.merge(), oracle.quantized(torch.cat(xs), fmt))
    assert_same_storage(g.merge().columnwise, transposed(torch.cat(xs), fmt))


@pytest.mark.parametrize("fmt", ["mxfp8", "nvfp4", "fp8_tile"])
@pytest.mark.parametrize("dim", [0, 1, 2])
def test_a_plan_merges_along_any_dim(fmt, dim, device, rank, size, small_chunks):
    x = torch.empty(2, 128, 128, dtype=torch.bfloat16, device=device)
    plan = fp8comm.AllGatherPlan(x, fmt, dim=dim, columnwise=True, shared_scale=True)
    for seed in (1, 2):
        xs = oracle.everyone(size, x.shape, seed=seed)
        out = torch.cat(xs, dim).to(device)
        merged = plan(xs[rank].to(device), out=out, async_op=True).wait().merge()
        assert_same_storage(merged.columnwise, transposed(torch.cat(xs, dim), fmt))
        assert_same(out, merged.dequantize())
    small_chunks()


@pytest.mark.ranks(2, 3)
@pytest.mark.parametrize("fmt", ["mxfp8", "int8_cubic", "fp8_row", "int4_hadamard"])
def test_shards_that_meet_inside_a_block_decode_and_merge_names_the_seam(fmt, device, rank, size):
    xs = [oracle.values(r, (5 * r + 7, 64), oracle.DTYPES[r]) for r in range(size)]
    g = fp8comm.all_gather(xs[rank].to(device), fmt, columnwise=True)
    assert_same(g.dequantize(), oracle.gathered(xs, fmt))
    for shard, x in zip(g.shards, xs, strict=True):
        assert_same_storage(shard.columnwise, transposed(x, fmt))
    with pytest.raises(fp8comm.SeamError, match=r"column-wise copies.*the seam at 7"):
        g.merge()


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("fmt", "copies"), [("fp8", 1), ("nvfp4_tile", 1), ("fp8_tile", 1), ("mxfp8", 2)]
)
def test_one_exchange_sends_equal_codes_once(fmt, copies, device, rank):
    x, counts = oracle.values(rank, (128, 128)).to(device), []
    for columnwise in (False, True):
        with fp8comm.count() as counted:
            g = fp8comm.all_gather(x, fmt, columnwise=columnwise)
        counts.append((counted.calls, counted.bytes_sent, counted.plain_bytes))
    assert counts[1] == (1, copies * counts[0][1], counts[0][2])
    assert_same_storage(g.shards[1].columnwise, transposed(oracle.values(1, (128, 128)), fmt))


@pytest.mark.parametrize("fmt", ["nvfp4", "fp8"])
def test_a_list_of_storages_and_tensors_keeps_what_each_has(fmt, group, device, rank, size):
    xs = [oracle.values(r, (32 * (r != 1), 48)) for r in range(size)]
    x = xs[rank].to(device)
    both = fp8comm.quantize(x, fmt, columnwise=True)
    only_columns = fp8comm.quantize(x.t(), fmt).t()
    given = [x, fp8comm.QuantizedTensor(both), only_columns]
    plain, stored, columns = fp8comm.all_gather(given, fmt, group=group)
    for r, each in enumerate(xs):
        assert plain.shards[r].columnwise is None
        assert_same_storage(stored.shards[r], oracle.quantized(each, fmt))
        for g in (stored, columns):
            assert_same_storage(g.shards[r].columnwise, transposed(each, fmt))
    assert_same(columns.dequantize(), oracle.gathered([each.t() for each in xs], fmt, 1).t())
    assert fp8comm.all_gather(both, columnwise=False, group=group).shards[0].columnwise is None


def test_stochastic_rounding_gives_what_quantize_does(device, rank):
    x, options = oracle.values(rank, (40, 64)).to(device), {"columnwise": True}
    g = fp8comm.all_gather([x, x], "nvfp4", rounding=fp8comm.StochasticRounding(), **options)
    rounding = fp8comm.StochasticRounding()
    for each in g:
        expected = fp8comm.quantize(x, "nvfp4", rounding=rounding, **options)
        assert_same_storage(each.shards[rank].columnwise, expected.columnwise)


@pytest.mark.ranks(2)
def test_refusals_reach_all_ranks(device, rank):
    x = torch.ones(32, 32, device=device)
    rows = fp8comm.quantize(x, "mxfp8")
    for call, cause in [
        (lambda: fp8comm.all_gather(x, "mxfp8", columnwise=rank == 0), "same columnwise"),
        (
            lambda: fp8comm.all_gather(rows if rank else x, "mxfp8", columnwise=True),
            "no column-wise",
        ),
        (lambda: fp8comm.all_gather(rows.t(), columnwise=False), "only a column-wise"),
        (lambda: fp8comm.all_gather(rows.t(), out=x.repeat(2, 1)), "in place of out="),
        (lambda: fp8comm.reduce_scatter(rows.t() if rank else rows), "only all_gather sends"),
    ]:
        with pytest.raises(fp8comm.MismatchError, match=cause):
            call()
    plan = fp8comm.AllGatherPlan(fp8comm.quantize(x, "mxfp8", columnwise=True))
    with pytest.raises(ValueError, match="no column-wise"):
        plan(rows)


@pytest.mark.ranks(2)
@pytest.mark.unchecked
def test_a_layers_three_matmuls_match_the_decoded_ones(device, rank):
    formats = map(fp8comm.get_format, ["fp8", "fp8_block", "mxfp8", "mxfp4", "nvfp4"])
    usable = [each for each in formats if scaled._has_kernel(each, each, torch.bfloat16, device)]
    assert usable or torch.cuda.get_device_capability(device) < (8, 9)
    for fmt in usable:
        shapes = [(128, 512), (256 - 128 * rank, 512), (128, 384)]
        shards = [oracle.values(rank, shape).to(device) for shape in shapes]
        gathered = fp8comm.all_gather(shards, fmt, columnwise=True, shared_scale=True)
        x, weight, grad = (each.merge() for each in gathered)
        for a, b in [(x, weight), (grad, weight.columnwise), (grad.columnwise, x.columnwise)]:
            found = _torch_private.scaled_mm(*scaled.operands(a, b), torch.bfloat16)
            expected = a.dequantize(torch.float32) @ b.dequantize(torch.float32).t()
            assert oracle.relative_error(found, expected.cpu()) < 2**-8
