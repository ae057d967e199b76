"""`QuantizedGroup` under torch.distributed's own calls."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as funcol
from torch.utils._pytree import tree_map_only

import fp8comm
from tests.distributed import oracle
from tests.distributed.oracle import assert_same

pytestmark = [
    pytest.mark.ranks(2, 3),
    pytest.mark.filterwarnings("ignore:.*is deprecated:FutureWarning"),
]
FORMATS = {
    "all_reduce": "mxfp8",
    "reduce_scatter": "nvfp4",
    "all_gather": "int6_hadamard",
    "all_to_all": "mxfp4",
}
SHAPE = (24, 80)
either_way = pytest.mark.parametrize("async_op", [False, True], ids=["blocking", "async"])


@pytest.fixture
def ours():
    return fp8comm.QuantizedGroup(**FORMATS, during="always", min_bytes=1024)


def flat(size, shape=SHAPE, dtype=torch.bfloat16, seed=0):
    return [each.flatten() for each in oracle.everyone(size, shape, dtype, seed)]


def finish(work, async_op):
    if async_op:
        assert isinstance(work, dist.Work)
        work.wait()


@either_way
@pytest.mark.parametrize("op", ["sum", "avg"])
def test_all_reduce(op, async_op, ours, rank, size, device):
    inputs = oracle.everyone(size, SHAPE)
    x = inputs[rank].to(device, copy=True)
    finish(dist.all_reduce(x, getattr(dist.ReduceOp, op.upper()), ours, async_op), async_op)
    assert_same(x, oracle.reduced(inputs, "mxfp8", op))
    assert ours.counters.stock_bytes == 0 < ours.counters.bytes_sent < 0.55 * 2 * x.nbytes


@either_way
@pytest.mark.parametrize("form", ["tensor", "list", "in place"])
def test_all_gather(form, async_op, ours, rank, size, device):
    inputs = flat(size)
    out = torch.cat(inputs).to(device) * 0
    x = out.chunk(size)[rank].copy_(inputs[rank]) if form == "in place" else inputs[rank].to(device)
    if form == "list":
        finish(dist.all_gather([*out.chunk(size)], x, ours, async_op), async_op)
    else:
        finish(dist.all_gather_into_tensor(out, x, ours, async_op), async_op)
    assert_same(out, oracle.gathered(inputs, "int6_hadamard"))


@either_way
@pytest.mark.parametrize("form", ["tensor", "list", "in place"])
def test_reduce_scatter(form, async_op, ours, rank, size, device):
    inputs, options = flat(size), {"group": ours, "async_op": async_op}
    x = inputs[rank].to(device, copy=True)
    out = x.chunk(size)[rank] if form == "in place" else x.new_empty(len(x) // size)
    if form == "list":
        finish(dist.reduce_scatter(out, [*x.chunk(size)], **options), async_op)
    else:
        finish(dist.reduce_scatter_tensor(out, x, **options), async_op)
    assert_same(out, oracle.scattered(inputs, "nvfp4", rank))


@either_way
@pytest.mark.parametrize("form", ["tensor", "list"])
def test_each_pair_of_an_all_to_all_decides_by_its_own_piece(
    form, async_op, ours, rank, size, device
):
    def piece(src, dst):
        return oracle.values(src * size + dst, ((0, 9, 1, 20)[(src + 2 * dst) % 4], 80))

    sent, received = [piece(rank, r) for r in range(size)], [piece(r, rank) for r in range(size)]
    splits = [*map(len, received)], [*map(len, sent)]
    x, out = torch.cat(sent).to(device), torch.cat(received).to(device) * 0
    if form == "list":
        work = dist.all_to_all([*out.split(splits[0])], [*x.split(splits[1])], ours, async_op)
    else:
        work = dist.all_to_all_single(out, x, *splits, ours, async_op)
    finish(work, async_op)
    for found, each in zip(out.split(splits[0]), received, strict=True):
        assert_same(
            found.flatten(), oracle.gathered([each.flatten()], ("exact", "mxfp4")[len(each) > 1])
        )


def test_a_future_holds_the_result(ours, rank, size, device):
    inputs = oracle.everyone(size, SHAPE)
    work = dist.all_reduce(inputs[rank].to(device, copy=True), group=ours, async_op=True)
    doubled = work.get_future().then(lambda future: 2 * future.value()[0])
    assert_same(doubled.wait(), 2 * oracle.reduced(inputs, "mxfp8"))


@pytest.mark.parametrize(
    ("dtype", "shape", "op"),
    [
        (torch.float32, (), "SUM"),
        (torch.float32, (255,), "SUM"),
        (torch.int64, SHAPE, "SUM"),
        (torch.float64, SHAPE, "SUM"),
        (torch.float32, SHAPE, "MAX"),
    ],
    ids=["a loss", "just too small", "integers", "float64", "MAX"],
)
def test_it_passes_through_bit_for_bit(dtype, shape, op, ours, rank, size, device):
    x = (oracle.values(rank, shape, torch.float64) * 1000).to(device, dtype)
    results = [x.clone(), x.clone()]
    for result, group in zip(results, (ours, None), strict=True):
        dist.all_reduce(result, getattr(dist.ReduceOp, op), group)
    assert_same(*results)
    assert ours.counters.bytes_sent == 0
    assert ours.counters.stock_bytes == pytest.approx(2 * x.nbytes * (size - 1) / size, abs=1)


def test_one_element_is_never_quantized(device, size):
    ours = fp8comm.QuantizedGroup(all_reduce="mxfp4", min_bytes=0)
    dist.all_reduce(count := torch.tensor([1025.0], device=device), group=ours)
    assert count.item() == 1025 * size


@pytest.mark.parametrize("operation", ["all_reduce", "all_gather", "reduce_scatter", "all_to_all"])
def test_a_functional_collectives_result_is_like_a_plain_tensor(
    operation, ours, rank, size, device
):
    def outcome(x):
        out = x.new_zeros(len(x) * (size if operation == "all_gather" else 1))
        if operation == "all_reduce":
            dist.all_reduce(out := x, group=ours)
        elif operation == "all_gather":
            dist.all_gather_into_tensor(out, x, ours)
        elif operation == "reduce_scatter":
            dist.reduce_scatter_tensor(out := out[: len(x) // size], x, group=ours)
        else:
            dist.all_to_all_single(out, x, group=ours)
        return out + 0

    pending = [funcol.all_reduce(flat(size)[rank].to(device), "sum", ours.inner) for _ in range(2)]
    # Only one rank has a wrapper, and all must still decide alike.
    assert_same(outcome(pending[0].wait() if rank else pending[0]), outcome(pending[1].wait()))
    assert (ours.counters.calls, ours.counters.stock_bytes) == (2, 0)


@pytest.mark.unchecked  # The checker knows only plain tensors.
def test_other_wrapper_tensors_are_left_to_torch(ours, rank, size, device):
    class Boxed(torch.Tensor):
        def __new__(cls, x):
            made = cls._make_wrapper_subclass(cls, x.shape, dtype=x.dtype, device=x.device)
            made.x = x
            return made

        @classmethod
        def __torch_dispatch__(cls, op, types, args, kwargs=None):
            return op(*tree_map_only(cls, lambda boxed: boxed.x, args), **kwargs or {})

    x = flat(size)[rank].to(device)
    dist.all_reduce(found := Boxed(x.clone()), group=ours)
    dist.all_reduce(x)
    assert_same(found.x, x)


def test_operations_without_a_format_pass_through(rank, size, device):
    ours = fp8comm.QuantizedGroup(all_to_all="mxfp4", min_bytes=0)
    inputs = flat(size)
    x, out = inputs[rank].to(device, copy=True), torch.cat(inputs).to(device) * 0
    dist.all_gather_into_tensor(out, x, ours)
    dist.broadcast(x, 1, ours)
    assert_same(out, torch.cat(inputs))
    assert_same(x, inputs[1])
    assert ours.counters.stock_bytes == x.nbytes * (size - 1) * (1 + (rank == 1))


@pytest.mark.unchecked
def test_objects_barriers_and_ranks_work(ours, rank, size):
    found = [None] * size
    dist.all_gather_object(found, {"rank": rank}, ours)
    dist.barrier(ours)
    assert found == [{"rank": each} for each in range(size)]
    assert dist.get_process_group_ranks(ours) == [*range(size)]
    assert dist.get_backend(ours) == dist.get_backend()


@pytest.mark.parametrize("names_device", [False, True])
@either_way
def test_coalesced_calls_are_one_exchange(async_op, names_device, ours, rank, size, device):
    inputs = [flat(size), flat(size, (6,)), flat(size, (30, 80), seed=1)]
    tensors = [each[rank].to(device, copy=True) for each in inputs]
    with dist._coalescing_manager(ours, device if names_device else None, async_op) as manager:
        for each in tensors:
            dist.all_reduce(each, group=ours)
    manager.wait()
    assert ours.counters.calls == 1
    assert_same(tensors[0], oracle.reduced(inputs[0], "mxfp8"))
    assert_same(tensors[2], oracle.reduced(inputs[2], "mxfp8"))
    dist.all_reduce(small := inputs[1][rank].to(device, copy=True))
    assert_same(tensors[1], small)


def test_the_librarys_own_calls_are_not_quantized_twice(ours, rank, size, device):
    inputs = oracle.everyone(size, SHAPE)
    gathered = fp8comm.all_gather(inputs[rank].to(device), "exact", group=ours)
    assert_same(gathered.dequantize(), torch.cat(inputs))


@pytest.mark.ranks(3)
def test_a_subgroup_keeps_its_global_ranks(rank, device):
    inner = dist.new_group([1, 2])
    if rank:
        ours, inputs = fp8comm.QuantizedGroup(inner, all_reduce="mxfp8", min_bytes=0), flat(3)
        x = inputs[rank].to(device, copy=True)
        dist.all_reduce(total := x.clone(), group=ours)
        dist.broadcast(x, 2, ours)
        assert_same(total, oracle.reduced(inputs[1:], "mxfp8"))
        assert_same(x, inputs[2])


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"all_reduce": "fp8"}, "all_reduce"),
        ({"min_bytes": 5}, "min_bytes"),
        ({"min_bytes": -1}, "an integer of 0 or more"),
        ({"all_gather": "fp9"}, "unknown format 'fp9'"),
        ({"all_gather": "mxfp8"}, "all_gather=mxfp8 needs during="),
        ({"during": "forward"}, 'during must be a module or "always"'),
        ({"during": torch.nn.Identity()}, "the same during"),
    ],
    ids=range(7),
)
def test_one_ranks_options_are_refused_on_all(options, cause, rank):
    with pytest.raises(fp8comm.MismatchError, match=cause):
        fp8comm.QuantizedGroup(**options if rank == 1 else {})
