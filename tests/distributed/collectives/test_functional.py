import pytest
import torch
import torch.distributed as dist
from torch.utils.checkpoint import checkpoint

import fp8comm
from fp8comm import functional
from tests.distributed import oracle
from tests.distributed.oracle import assert_same

E5M2 = fp8comm.get_format("mxfp8", element="e5m2")
shapes = pytest.mark.parametrize(
    ("shape", "dim"), [((12, 40), 0), ((2, 40), 0), ((3, 35), -1)], ids=str
)


@shapes
def test_a_gathers_backward_is_a_reduce_scatter(shape, dim, rank, size, device, group):
    shards, grads = oracle.pieces(oracle.values(0, shape), size, dim), oracle.everyone(size, shape)
    x = shards[rank].to(device, copy=True).requires_grad_()
    y = functional.all_gather(x, "nvfp4", grads=E5M2, dim=dim, length=shape[dim], group=group)
    y.backward(grads[rank].to(device))
    assert_same(y, oracle.gathered(shards, "nvfp4", dim))
    assert_same(x.grad, oracle.scattered(grads, E5M2, rank, dim))


@shapes
@pytest.mark.parametrize("op", ["sum", dist.ReduceOp.AVG], ids=["sum", "avg"])
def test_a_reduce_scatters_backward_is_a_gather(shape, dim, op, rank, size, device, group):
    inputs, grads = oracle.everyone(size, shape), oracle.pieces(oracle.values(0, shape), size, dim)
    x = inputs[rank].to(device, copy=True).requires_grad_()
    y = functional.reduce_scatter(x, "mxfp4", op=op, dim=dim, group=group)
    y.backward(grads[rank].to(device))
    assert_same(y, oracle.scattered(inputs, "mxfp4", rank, dim, "sum" if op == "sum" else "avg"))
    assert_same(x.grad, oracle.gathered(grads, "mxfp4", dim) / (1 if op == "sum" else size))


@pytest.mark.parametrize("op", ["sum", "avg"])
def test_an_all_reduces_backward_is_an_all_reduce(op, rank, size, device, group):
    inputs, grads = (oracle.everyone(size, (40, 9), seed=seed) for seed in (0, 1))
    x = inputs[rank].to(device, copy=True).requires_grad_()
    y = functional.all_reduce(x, "mxfp4", op, grads=E5M2, group=group)
    y.backward(grads[rank].to(device))
    assert_same(x, inputs[rank])
    assert_same(y, oracle.reduced(inputs, "mxfp4", op))
    assert_same(x.grad, oracle.reduced(grads, E5M2, op))


@pytest.mark.parametrize("fmt", ["mxfp8", "nvfp4", "int4_hadamard"])
@pytest.mark.parametrize(
    "rows",
    [lambda src, dst: 3, lambda src, dst: (2 * src + 3 * dst) % 4, lambda src, dst: 5 * (dst == 0)],
    ids=["even", "uneven", "all to one"],
)
def test_an_all_to_alls_backward_returns_each_row(rows, fmt, rank, size, device, group):
    def piece(src, dst, seed):
        return oracle.values(src * size + dst, (rows(src, dst), 2, 70), seed=seed)

    sent, received = ([piece(*pair, 0) for pair in pairs] for pairs in directions(rank, size))
    returning, returned = ([piece(*pair, 1) for pair in pairs] for pairs in directions(rank, size))
    splits = [len(each) for each in received], [len(each) for each in sent]
    x = torch.cat(sent).to(device).requires_grad_()
    y = functional.all_to_all(x, fmt, *splits * (rows(0, 0) != 3), grads=E5M2, group=group)
    y.backward(torch.cat(returned).to(device))
    assert_same(y, oracle.gathered(received, fmt))
    assert_same(x.grad, oracle.gathered(returning, E5M2))


def directions(rank, size):
    return [(rank, peer) for peer in range(size)], [(peer, rank) for peer in range(size)]


def experts(x, counts):
    """Its sizes depend on data, as those of a mixture of experts do."""
    received, sent = counts.tolist()
    y = functional.all_to_all(x, "mxfp8", received, sent, grads=E5M2).relu()
    return functional.all_reduce(functional.all_to_all(y, "fp8", sent, received), "mxfp8", "avg")


@pytest.mark.ranks(2)
@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_one_graph_dispatches_any_number_of_tokens(backend, rank, device):
    torch.compiler.reset()
    compiled = torch.compile(experts, fullgraph=True, backend=backend)
    for step, table in enumerate([[[2, 4], [3, 3]], [[6, 0], [6, 0]], [[1, 5], [0, 6]]]):
        counts, results = torch.tensor(table), []
        for function in (compiled, experts):
            x = oracle.values(rank, (6, 64), torch.float32).to(device).requires_grad_()
            with torch.compiler.set_stance("fail_on_recompile" if step else "default"):
                y = function(x, torch.stack((counts[:, rank], counts[rank])))
            y.backward(oracle.values(rank, (6, 64), torch.float32, seed=1).to(device))
            results.append(torch.stack((y, x.grad)))
        assert_same(*results)


def block(x, weight, length, group):
    whole = functional.all_gather(x, "mxfp8", grads=E5M2, length=length, group=group)
    return functional.reduce_scatter((whole @ weight).relu(), E5M2, grads="fp8", group=group) * 2


def checkpointed(*arguments):
    return checkpoint(block, *arguments, use_reentrant=False)


def outcome(function, length, device, group=None):
    rank, size = dist.get_rank(), dist.get_world_size()
    x = oracle.pieces(oracle.values(0, (length, 32), torch.float32), size)[rank]
    # Integers times MXFP8 values add up exactly, in whatever order a compiler chooses.
    weight = oracle.values(rank, (32, 48), torch.float32, seed=1).round()
    x, weight = (each.to(device, copy=True).requires_grad_() for each in (x, weight))
    y = function(x, weight, length, group)
    y.sum().backward()
    return y, x.grad, weight.grad


@pytest.mark.ranks(1, 2, 3)
def test_activation_checkpointing_changes_nothing(device):
    for ours, plain in zip(
        outcome(checkpointed, 7, device), outcome(block, 7, device), strict=True
    ):
        assert_same(ours, plain)


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("function", "backend"),
    [(block, "inductor"), (block, "aot_eager"), (checkpointed, "aot_eager")],
    ids=["inductor", "aot", "aot checkpointed"],
)
def test_one_compiled_graph_equals_eager(function, backend, device):
    torch.compiler.reset()
    compiled = torch.compile(function, fullgraph=True, backend=backend)
    group = dist.group.WORLD if function is checkpointed else None
    # The second length makes the shapes dynamic; the third leaves rank 1 with nothing.
    for length in (1,) if backend == "inductor" else (8, 7, 1):
        eager = outcome(block, length, device)
        for ours, plain in zip(outcome(compiled, length, device, group), eager, strict=True):
            assert_same(ours, plain)


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda x: functional.all_gather(x, "fp8", grads="fp9"), "unknown format 'fp9'"),
        (lambda x: functional.all_gather(x, "fp8", length=3), "a length of 3 over 2 ranks"),
        (lambda x: functional.all_gather(x.double(), "fp8"), "float64"),
        (lambda x: functional.reduce_scatter(x, 8), "a name or a Format"),
        (lambda x: functional.reduce_scatter(x, "fp8", op="max"), "'sum' or 'avg'"),
        (lambda x: functional.reduce_scatter(x, "fp8", dim=2), "dim 2 is out of range"),
        (lambda x: functional.all_reduce(x, "fp8", "max"), "'sum' or 'avg'"),
        (lambda x: functional.all_reduce(x.long(), "fp8"), "int64"),
        (lambda x: functional.all_to_all(x[:3], "fp8"), "3 rows do not split evenly"),
        (lambda x: functional.all_to_all(x, "fp8", [2, 2], [2, 3]), "input_splits .* add up to 4"),
        (lambda x: functional.all_to_all(x, "fp8", [3, 3], [2, 2]), "the 2 rows .* sends itself"),
        (lambda x: functional.all_to_all(x, "fp8", torch.tensor([2, 2])), "use .tolist"),
    ],
    ids=range(12),
)
def test_bad_input_is_refused_before_anything_is_sent(call, cause, device):
    with pytest.raises((TypeError, ValueError), match=cause):
        call(torch.ones(4, 32, device=device))
