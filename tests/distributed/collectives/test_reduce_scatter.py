import pytest
import torch
import torch.distributed as dist

import fp8comm
from tests.distributed import oracle
from tests.distributed.oracle import DTYPES, FORMATS, assert_same

every_format = pytest.mark.parametrize("fmt", FORMATS)


@every_format
@pytest.mark.parametrize(
    ("shape", "dim"),
    [((13, 200), 0), ((2, 64), 0), ((35,), 0), ((3, 7, 40), 1), ((5, 75), -1), ((0, 4), 0)],
    ids=str,
)
def test_it_equals_the_single_process_sum(fmt, shape, dim, rank, size, device, group):
    inputs = oracle.everyone(size, shape)
    x = inputs[rank].to(device, copy=True)
    y = fp8comm.reduce_scatter(x, fmt, dim=dim, group=group)
    assert_same(y, oracle.scattered(inputs, fmt, rank, dim))
    assert_same(x, inputs[rank])


@pytest.mark.parametrize(
    ("op", "name"),
    [
        ("sum", "sum"),
        ("avg", "avg"),
        ("AVG", "avg"),
        (dist.ReduceOp.SUM, "sum"),
        (dist.ReduceOp.AVG, "avg"),
        (dist.ReduceOp(dist.ReduceOp.AVG), "avg"),
    ],
    ids=range(6),
)
def test_ops_as_strings_and_as_reduce_ops(op, name, rank, size, device):
    inputs = oracle.everyone(size, (12, 64), torch.float32)
    y = fp8comm.reduce_scatter(inputs[rank].to(device), "mxfp8", op=op)
    assert_same(y, oracle.scattered(inputs, "mxfp8", rank, op=name))


def test_a_premultiplied_sum_scales_in_float32(rank, size, device):
    inputs = oracle.everyone(size, (12, 64), torch.float32)
    y = fp8comm.reduce_scatter(inputs[rank].to(device), "fp8", op=dist._make_nccl_premul_sum(0.3))
    assert_same(y, oracle.scattered(inputs, "fp8", rank) * 0.3)


@every_format
def test_mixed_dtypes_promote(fmt, rank, size, device, group):
    inputs = [oracle.values(r, (9, 50), DTYPES[r % 2]) for r in range(size)]
    y = fp8comm.reduce_scatter(inputs[rank].to(device), fmt, group=group)
    assert y.dtype == torch.cat(inputs).dtype
    assert_same(y, oracle.scattered(inputs, fmt, rank))


@every_format
def test_ranks_whose_magnitudes_differ_by_100_each(fmt, rank, size, device):
    inputs = [x * 100.0**r for r, x in enumerate(oracle.everyone(size, (8, 128), torch.float32))]
    y = fp8comm.reduce_scatter(inputs[rank].to(device), fmt)
    assert_same(y, oracle.scattered(inputs, fmt, rank))


@pytest.mark.parametrize(
    "view",
    [lambda x: x.t(), lambda x: x[:, ::2], lambda x: x[1:]],
    ids=["transposed", "stepped", "unaligned"],
)
@pytest.mark.parametrize("fmt", ["mxfp8", "nvfp4", "exact"])
def test_views_as_input(view, fmt, rank, size, device, group):
    inputs = oracle.everyone(size, (37, 67))
    y = fp8comm.reduce_scatter(view(inputs[rank].to(device)), fmt, group=group)
    assert_same(y, oracle.scattered([view(x) for x in inputs], fmt, rank))


def test_a_strided_float32_out_is_rounded_once(rank, size, device, group):
    inputs = oracle.everyone(size, (3 * size, 40))
    whole = torch.full((3, 80), 7.0, device=device)
    out = whole[:, ::2]
    assert fp8comm.reduce_scatter(inputs[rank].to(device), "fp8", out=out, group=group) is out
    assert_same(out, oracle.scattered(inputs, "fp8", rank, dtype=torch.float32))
    assert (whole[:, 1::2] == 7).all()


@pytest.mark.parametrize("shift", [0, 1], ids=["own piece", "another piece"])
def test_an_out_inside_the_input(shift, rank, size, device, group, small_chunks):
    inputs = oracle.everyone(size, (41 * size, 256))
    x = inputs[rank].to(device, copy=True)
    out = x.chunk(size)[(rank + shift) % size]
    fp8comm.reduce_scatter(x, "mxfp8", out=out, group=group)
    assert_same(out, oracle.scattered(inputs, "mxfp8", rank))


@every_format
@pytest.mark.parametrize(
    ("shape", "dim"), [((40001,), 0), ((601, 75), 0), ((261, 95), 1), ((65, 23, 70), 1)], ids=str
)
def test_pipelining_changes_no_bit(fmt, shape, dim, rank, size, device, small_chunks):
    inputs = oracle.everyone(size, shape)
    y = fp8comm.reduce_scatter(inputs[rank].to(device), fmt, dim=dim)
    assert_same(y, oracle.scattered(inputs, fmt, rank, dim))
    if (fmt, len(shape)) != ("fp8_row", 1):  # One block cannot be cut.
        small_chunks()


@every_format
def test_a_storage_is_not_quantized_again(fmt, rank, size, device, group):
    sent = [oracle.quantized(x, fmt) for x in oracle.everyone(size, (128 * size, 40))]
    values = [each.dequantize(torch.float32) for each in sent]
    expected = oracle.scattered(values, "exact", rank, dtype=torch.bfloat16)
    for x in (sent[rank].to(device), fp8comm.QuantizedTensor(sent[rank].to(device))):
        assert_same(fp8comm.reduce_scatter(x, group=group), expected)


@pytest.mark.ranks(2, 3)
def test_a_storage_cut_inside_a_block_is_quantized_again_with_a_warning(rank, size, device):
    sent = [oracle.quantized(x, "mxfp8") for x in oracle.everyone(size, (4, 50))]
    with pytest.warns(UserWarning, match="quantized a second time"):
        y = fp8comm.reduce_scatter(sent[rank].to(device), dim=1)
    values = [each.dequantize(torch.float32) for each in sent]
    assert_same(y, oracle.scattered(values, "mxfp8", rank, dim=1, dtype=torch.bfloat16))


def test_a_list_keeps_tiny_values_apart_from_huge_ones(rank, size, device, group):
    formats, dims = ["mxfp8", "mxfp8", "exact", "nvfp4", "fp8"], [0, 0, 0, 1, 0]
    shapes, magnitudes = [(37,), (41,), (5,), (3, 50), (2, 9)], [1e12, 1e-12, 1, 1, 1]
    dtypes = [torch.bfloat16, torch.bfloat16, torch.float32, torch.float16, torch.float32]
    inputs = [
        [x * magnitude for x in oracle.everyone(size, shape, dtype)]
        for shape, magnitude, dtype in zip(shapes, magnitudes, dtypes, strict=True)
    ]
    mine = [each[rank].to(device) for each in inputs]
    results = fp8comm.reduce_scatter(mine, formats, dim=dims, group=group)
    for y, each, fmt, dim in zip(results, inputs, formats, dims, strict=True):
        assert_same(y, oracle.scattered(each, fmt, rank, dim))


@every_format
@pytest.mark.parametrize("bad", [float("inf"), float("-inf"), float("nan")])
def test_a_nonfinite_value_reaches_its_owner(fmt, bad, rank, size, device):
    x = oracle.values(rank, (2 * size, 64)).to(device)
    if rank == size - 1:
        x[1::2, 37] = bad
    assert not fp8comm.reduce_scatter(x, fmt, op="avg")[1, 37].isfinite()


@every_format
def test_inf_on_one_rank_makes_the_owners_grad_scaler_skip_the_step(fmt, rank, size, device):
    weight = torch.nn.Parameter(torch.ones(1, 64, device=device))
    optimizer, scaler = torch.optim.SGD([weight], lr=1.0), torch.amp.GradScaler(device.type)
    gradient = scaler.scale(torch.ones(size, 64, device=device))
    if rank == size - 1:
        gradient[0, 5] = float("inf")
    weight.grad = fp8comm.reduce_scatter(gradient, fmt)
    scaler.step(optimizer)
    assert (weight == 1).all() == (rank == 0)


@pytest.mark.parametrize("name", ["mxfp8", "nvfp4", "exact"])
def test_the_zero_policy_drops_nonfinite_values_in_every_piece(name, rank, size, device):
    inputs = oracle.everyone(size, (size, 64))
    x = inputs[rank].to(device, copy=True)
    x[:, rank] = float("nan")
    for r, each in enumerate(inputs):
        each[:, r] = 0
    y = fp8comm.reduce_scatter(x, fp8comm.get_format(name, nonfinite="zero"))
    assert_same(y, oracle.scattered(inputs, name, rank))


@pytest.mark.ranks(2, 3, 4)
def test_a_sum_overflows_only_if_its_result_does(size, device):
    x = torch.full((size, 32), 57344.0, dtype=torch.float16, device=device)
    assert fp8comm.reduce_scatter(x, "mxfp8").isinf().all()
    assert_same(fp8comm.reduce_scatter(x, "mxfp8", op="avg"), x[:1])


@pytest.mark.ranks(2, 3, 4, 6, 8)
@pytest.mark.parametrize("fmt", FORMATS[:-1])
def test_error_stays_below_one_quantization_and_runs_repeat(fmt, rank, size, device):
    inputs = [oracle.values(0, (32 * size, 256), torch.float32, seed=r) for r in range(size)]
    mine = [x.chunk(size)[rank] for x in inputs]
    truth = torch.stack(mine).double().sum(0)
    once = torch.stack([oracle.decoded(x, fmt) for x in mine])
    first, second = (fp8comm.reduce_scatter(inputs[rank].to(device), fmt) for _ in range(2))
    assert_same(first, second)
    assert oracle.relative_error(first, truth) < oracle.relative_error(once, torch.stack(mine))


@pytest.mark.ranks(2, 3)
def test_stochastic_rounding_averages_out(rank, size, device):
    inputs = oracle.everyone(size, (4 * size, 128), torch.float32)
    truth, rounding = oracle.scattered(inputs, "exact", rank), fp8comm.StochasticRounding(3)
    plan = fp8comm.ReduceScatterPlan(inputs[rank].to(device), "mxfp4", rounding=rounding)
    mean = sum(plan(inputs[rank].to(device)).clone() for _ in range(100)) / 100
    nearest = oracle.relative_error(oracle.scattered(inputs, "mxfp4", rank), truth)
    assert oracle.relative_error(mean, truth) < nearest / 5


@pytest.mark.ranks(2)
def test_without_agreement_out_may_be_an_uneven_piece(rank, device, group):
    x, out = torch.ones(3, 32, device=device), torch.empty(2 - rank, 32, device=device)
    fp8comm.reduce_scatter(x, "mxfp8", out=out, agree=False, group=group)
    assert_same(out, torch.full((2 - rank, 32), 2.0))
    with pytest.raises(fp8comm.MismatchError, match=rf"on rank {rank}: out must have shape"):
        fp8comm.reduce_scatter(x, "mxfp8", out=torch.empty_like(x), agree=False, group=group)
