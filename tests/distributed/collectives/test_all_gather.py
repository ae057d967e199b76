import pytest
import torch

import fp8comm
from tests.distributed import oracle
from tests.distributed.oracle import DTYPES, FORMATS, assert_same, assert_same_storage

every_format = pytest.mark.parametrize("fmt", FORMATS)


@every_format
def test_each_shard_is_its_senders_storage(fmt, rank, size, device, group):
    inputs = [oracle.values(r, (5 + r, 200), DTYPES[r % 3]) for r in range(size)]
    g = fp8comm.all_gather(inputs[rank].to(device), fmt, group=group)
    for shard, x in zip(g.shards, inputs, strict=True):
        assert_same_storage(shard, oracle.quantized(x, fmt))
        assert shard.dequantize().dtype == x.dtype
    assert g._dtype == g.dtype == torch.cat(inputs).dtype
    assert g.shape == torch.cat(inputs).shape
    assert_same(g.dequantize(), oracle.gathered(inputs, fmt))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_the_result_has_the_senders_dtype_unless_told_otherwise(dtype, rank, size, device):
    inputs = oracle.everyone(size, (4, 64), dtype)
    g = fp8comm.all_gather(inputs[rank].to(device), "nvfp4")
    assert_same(g.dequantize(), oracle.gathered(inputs, "nvfp4", dtype=dtype))
    for other in DTYPES:
        assert_same(g.dequantize(other), oracle.gathered(inputs, "nvfp4", dtype=other))


@every_format
@pytest.mark.parametrize("dim", [0, 1, -1])
def test_uneven_and_empty_shards_along_any_dim(fmt, dim, rank, size, device, group):
    def shape(r):
        lengths = [3, 5, 35]
        lengths[dim] = [19, 0, 33, 1][r]
        return lengths

    inputs = [oracle.values(r, shape(r)) for r in range(size)]
    expected = oracle.gathered(inputs, fmt, dim)
    out = torch.empty_like(expected, device=device)
    g = fp8comm.all_gather(inputs[rank].to(device), fmt, dim=dim, out=out, group=group)
    assert_same(out, expected)
    assert_same(g.dequantize(), expected)


@every_format
@pytest.mark.parametrize("shape", [(0,), (0, 8), (3, 0)], ids=str)
def test_nothing_at_all(fmt, shape, size, device, group):
    g = fp8comm.all_gather(torch.empty(shape, device=device), fmt, group=group)
    assert g.dequantize().shape == (shape[0] * size, *shape[1:])
    assert [shard.shape for shard in g.shards] == [shape] * size


def test_scalars_become_a_vector(rank, size, device, group):
    g = fp8comm.all_gather(torch.tensor(rank + 0.5, device=device), "fp8_block", group=group)
    assert_same(g.dequantize(), torch.arange(size) + 0.5)


@pytest.mark.parametrize(
    "view",
    [lambda x: x.t(), lambda x: x[:, ::2], lambda x: x[1:], lambda x: x[:1].expand(3, -1)],
    ids=["transposed", "stepped", "unaligned", "expanded"],
)
@pytest.mark.parametrize("fmt", ["mxfp8", "nvfp4", "exact"])
def test_views_as_input(view, fmt, rank, size, device, group):
    inputs = oracle.everyone(size, (37, 67))
    g = fp8comm.all_gather(view(inputs[rank].to(device)), fmt, group=group)
    assert_same(g.dequantize(), oracle.gathered([view(x) for x in inputs], fmt))


def test_a_strided_out_of_another_dtype_keeps_its_gaps(rank, size, device, group):
    inputs = oracle.everyone(size, (3, 40))
    whole = torch.full((3 * size, 80), 7.0, device=device)
    fp8comm.all_gather(inputs[rank].to(device), "fp8", out=whole[:, ::2], group=group)
    assert_same(whole[:, ::2], oracle.gathered(inputs, "fp8", dtype=torch.float32))
    assert (whole[:, 1::2] == 7).all()


@pytest.mark.parametrize("async_op", [False, True])
def test_an_input_inside_out(async_op, rank, size, device, group, small_chunks):
    inputs = oracle.everyone(size, (41, 256))
    out = torch.zeros(41 * size, 256, dtype=torch.bfloat16, device=device)
    # Another rank's place, which is overwritten with other values.
    x = out.chunk(size)[(rank + 1) % size].copy_(inputs[rank])
    result = fp8comm.all_gather(x, "mxfp8", out=out, group=group, async_op=async_op)
    if async_op:
        result.wait()
    assert_same(out, oracle.gathered(inputs, "mxfp8"))


@every_format
@pytest.mark.parametrize(
    ("shape", "dim"), [((20001,), 0), ((301, 75), 0), ((261, 45), 1), ((17, 16, 130), 1)], ids=str
)
def test_pipelining_changes_no_bit(fmt, shape, dim, rank, size, device, small_chunks):
    inputs = [x.narrow(dim, r, shape[dim] - r) for r, x in enumerate(oracle.everyone(size, shape))]
    expected = oracle.gathered(inputs, fmt, dim)
    out = torch.empty_like(expected, device=device)
    g = fp8comm.all_gather(inputs[rank].to(device), fmt, dim=dim, out=out)
    assert_same(out, expected)
    for shard, x in zip(g.shards, inputs, strict=True):
        assert_same_storage(shard, oracle.quantized(x, fmt))
    if (fmt, len(shape)) != ("fp8_row", 1):  # One block cannot be cut.
        small_chunks()


@every_format
@pytest.mark.parametrize("wrap", [lambda q: q, fp8comm.QuantizedTensor], ids=["storage", "tensor"])
def test_what_is_already_quantized_travels_unchanged(fmt, wrap, rank, size, device, group):
    sent = [
        oracle.quantized(oracle.values(r, (3 + r, 50), DTYPES[r % 3]), fmt) for r in range(size)
    ]
    g = fp8comm.all_gather(wrap(sent[rank].to(device)), group=group)
    for shard, original in zip(g.shards, sent, strict=True):
        assert_same_storage(shard, original)


@every_format
def test_with_a_shared_scale_merging_equals_quantizing_the_whole(fmt, rank, size, device, group):
    inputs = [oracle.values(r, (0 if r == 2 else 128, 48)) * 10.0**r for r in range(size)]
    g = fp8comm.all_gather(inputs[rank].to(device), fmt, shared_scale=True, group=group)
    assert_same_storage(g.merge(), oracle.quantized(torch.cat(inputs), fmt))


@pytest.mark.ranks(2, 3)
@pytest.mark.parametrize(("fmt", "dim", "cause"), [("fp8", 0, "scale"), ("mxfp8", 1, "block")])
def test_merging_that_cannot_be_exact_says_why(fmt, dim, cause, rank, device):
    g = fp8comm.all_gather(oracle.values(rank, (4, 40)).to(device), fmt, dim=dim)
    with pytest.raises(fp8comm.SeamError, match=cause):
        g.merge()


def test_a_static_scale_is_each_senders_own(rank, size, device, group):
    inputs = oracle.everyone(size, (4, 64))
    g = fp8comm.all_gather(inputs[rank].to(device), "fp8", scale=0.01 * (rank + 1), group=group)
    for r, shard in enumerate(g.shards):
        assert_same_storage(shard, oracle.quantized(inputs[r], "fp8", scale=0.01 * (r + 1)))


def test_delayed_scaling_steps_as_it_does_in_quantize(rank, size, device, group, small_chunks):
    mine, states = fp8comm.DelayedScaling(), [fp8comm.DelayedScaling() for _ in range(size)]
    for step in range(3):
        inputs = [x * 3**step for x in oracle.everyone(size, (43, 256), seed=step)]
        g = fp8comm.all_gather(inputs[rank].to(device), "fp8", scale=mine, group=group)
        for shard, x, state in zip(g.shards, inputs, states, strict=True):
            assert_same_storage(shard, oracle.quantized(x, "fp8", scale=state))


@pytest.mark.ranks(2, 3)
def test_stochastic_rounding_differs_by_rank_and_by_call(size, device, group):
    x, rounding = oracle.values(0, (8, 128)).to(device), fp8comm.StochasticRounding(7)
    calls = [fp8comm.all_gather(x, "mxfp4", rounding=rounding, group=group) for _ in range(2)]
    payloads = {bytes(shard.data.cpu().numpy()) for g in calls for shard in g.shards}
    assert len(payloads) == 2 * size


def test_a_list_of_different_shapes_dtypes_and_formats(rank, size, device, group):
    formats, dims = ["mxfp8", "nvfp4", "exact", "fp8", "mxfp8"], [0, 1, 0, 0, 0]
    shapes = [(3, 33), (2, 17), (5,), (0, 4), (7,)]
    inputs = [
        [x * 1000.0 ** (i % 2) for x in oracle.everyone(size, shape, DTYPES[i % 3], seed=i)]
        for i, shape in enumerate(shapes)
    ]
    expected = [oracle.gathered(*each) for each in zip(inputs, formats, dims, strict=True)]
    outs = [torch.empty_like(each, device=device) for each in expected]
    with fp8comm.count() as counted:
        mine = [each[rank].to(device) for each in inputs]
        results = fp8comm.all_gather(mine, formats, dim=dims, out=outs, group=group)
    assert counted.calls == 1
    for g, out, wanted in zip(results, outs, expected, strict=True):
        assert_same(g.dequantize(), wanted)
        assert_same(out, wanted)


def test_handles_can_be_waited_on_in_any_order_and_twice(rank, size, device, group):
    inputs = [oracle.everyone(size, (2 + i, 64), seed=i) for i in range(4)]
    handles = [
        fp8comm.all_gather(each[rank].to(device), "mxfp8", group=group, async_op=True, agree=False)
        for each in inputs
    ]
    for i in range(4):
        i = (rank - i) % 4
        assert handles[i].wait() is handles[i].wait()
        assert_same(handles[i].wait().dequantize(), oracle.gathered(inputs[i], "mxfp8"))


def test_a_parameter_and_inference_mode_are_fine(rank, size, device):
    inputs = oracle.everyone(size, (4, 64))
    expected = oracle.gathered(inputs, "mxfp8")
    g = fp8comm.all_gather(torch.nn.Parameter(inputs[rank].to(device)), "mxfp8")
    assert_same(g.dequantize(), expected)
    with torch.inference_mode():
        out = torch.empty_like(expected, device=device)
        fp8comm.all_gather(inputs[rank].to(device).clone(), "mxfp8", out=out, async_op=True).wait()
    assert_same(out, expected)
