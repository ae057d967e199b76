"""Plain collectives record no gradient, and refuse what would harm training."""

import pytest
import torch
import torch.distributed as dist

import fp8comm
from tests.distributed import oracle

pytestmark = pytest.mark.ranks(2)

CALLS = {
    "all_gather": lambda x, group: fp8comm.all_gather(x, "mxfp8", group=group),
    "a list": lambda x, group: fp8comm.all_gather([x.detach(), x], "mxfp8", group=group),
    "all_to_all": lambda x, group: fp8comm.all_to_all(x, "mxfp8", group=group),
    "reduce_scatter": lambda x, group: fp8comm.reduce_scatter(x, "mxfp8", group=group),
    "all_reduce": lambda x, group: fp8comm.all_reduce(x, "mxfp8", group=group),
    "a plan": lambda x, group: fp8comm.AllGatherPlan(x.detach(), "mxfp8", group=group)(x),
}


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_an_intermediate_result_is_refused_and_a_leaf_is_not(call, device):
    group, leaf = dist.new_group(), torch.ones(8, 64, device=device, requires_grad=True)
    hidden = leaf * 2
    with pytest.raises(ValueError, match=r"would not train; use fp8comm\.functional"):
        call(hidden, group)
    assert hidden.eq(2).all()
    call(leaf, group)
    with torch.no_grad():
        call(hidden, group)


def test_broadcast_does_not_overwrite_the_senders_parameter_unasked(rank, device):
    inputs = oracle.everyone(2, (8, 64), dtype=torch.float32)
    parameter = torch.nn.Parameter(inputs[rank].to(device, copy=True))
    with pytest.raises(fp8comm.MismatchError, match="trainable parameter"):
        fp8comm.broadcast(parameter, 0, "mxfp8")
    oracle.assert_same(parameter, inputs[rank])
    fp8comm.broadcast(parameter, 0, "exact")
    oracle.assert_same(parameter, inputs[0])
    fp8comm.broadcast(parameter.detach(), 0, "mxfp8")
    oracle.assert_same(parameter, oracle.gathered(inputs[:1], "mxfp8"))
