"""Plain collectives record no gradient, and say so where that would stop training."""

import warnings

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
def test_an_intermediate_result_gets_one_warning_and_a_leaf_none(call, device):
    group, leaf = dist.new_group(), torch.ones(8, 64, device=device, requires_grad=True)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        call(leaf, group)
        hidden = leaf * 2
        with torch.no_grad():
            call(hidden, group)
        assert not caught
        call(leaf * 2, group)
        call(leaf * 2, group)
    (warning,) = caught
    assert "fp8comm.functional" in str(warning.message)
    assert warning.filename == __file__


def test_broadcast_warns_before_it_overwrites_the_senders_parameter(rank, device):
    group, values = dist.new_group(), oracle.values(rank, (8, 64), torch.float32)
    parameter = torch.nn.Parameter(values.to(device, copy=True))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        fp8comm.broadcast(torch.nn.Parameter(parameter.detach().clone()), 0, "exact", group=group)
        with pytest.raises((UserWarning, fp8comm.MismatchError)[rank], match="trainable parameter"):
            fp8comm.broadcast(parameter, 0, "mxfp8", group=group)
    oracle.assert_same(parameter, values)
