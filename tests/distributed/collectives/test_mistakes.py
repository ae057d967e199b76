"""A call in torch's order, or with another call's keywords, gets an error that says so."""

import pytest
import torch
import torch.distributed as dist

import fp8comm
from fp8comm import functional

pytestmark = pytest.mark.ranks(2)
F = "mxfp8"
MISTAKES = [
    (lambda x: fp8comm.all_to_all(x, x), "fmt is a tensor"),
    (lambda x: fp8comm.all_to_all(x, x, [2, 2], [2, 2]), "fmt is a tensor"),
    (lambda x: fp8comm.all_to_all(x, F, [2, 2]), "2 arguments by position"),
    (lambda x: fp8comm.all_to_all(x, F, input_splits=[2, 2]), "pass splits="),
    (lambda x: fp8comm.all_to_all(x, F, output_split_sizes=[2, 2]), "need no sizes"),
    (lambda x: fp8comm.all_gather([x, x], x), "fmt is a tensor"),
    (lambda x: fp8comm.reduce_scatter(x, [x, x]), "fmt is a tensor"),
    (lambda x: fp8comm.all_reduce(x, dist.ReduceOp.SUM), "as op="),
    (lambda x: fp8comm.all_gather(x, dist.group.WORLD), "as group="),
    (lambda x: functional.all_reduce(x, "sum"), "as op="),
    (lambda x: functional.all_to_all(x, [2, 2], [2, 2], dist.group.WORLD), "a list of sizes"),
    (lambda x: functional.all_to_all(x, F, splits=[2, 2]), "pass input_splits="),
    (lambda x: functional.all_to_all(x, F, input_split_sizes=[2, 2]), "pass input_splits="),
    (lambda x: functional.all_to_all(x, F, [2, 2], [2, 3]), "output_splits comes first"),
]


@pytest.mark.parametrize(("call", "words"), MISTAKES)
def test_the_error_names_the_mistake_and_the_group_stays_usable(call, words, device):
    x = torch.ones(4, 32, device=device)
    with pytest.raises((TypeError, ValueError, fp8comm.MismatchError), match=words):
        call(x)
    assert fp8comm.all_reduce(x, "exact").eq(dist.get_world_size()).all()
