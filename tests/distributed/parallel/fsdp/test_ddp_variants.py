"""DDP models whose buckets are not simply all of their parameters, and other ways to wrap them."""

import gc
import weakref

import pytest
import torch
from torch import nn
from torch.distributed._composable import replicate
from torch.nn.parallel import DistributedDataParallel

import fp8comm
from tests.distributed import oracle
from tests.distributed.groups import by_hand
from tests.distributed.parallel.fsdp import models

pytestmark = pytest.mark.ranks(2)


class Nested(nn.Module):
    def __init__(self):
        super().__init__()
        self.bias = nn.Parameter(torch.zeros(64))
        self.first, self.second = nn.Linear(64, 64, bias=False), nn.Linear(64, 64, bias=False)

    def forward(self, gradient):
        return ((self.first.weight + self.second.weight) * gradient).sum() + self.bias.sum()


def gradients(model, rank, device):
    model(oracle.values(rank, (64, 64), torch.float32).to(device)).backward()
    return {name.removeprefix("module."): each.grad for name, each in model.named_parameters()}


def averaged(fmt):
    inputs = oracle.everyone(2, (64, 64), torch.float32)
    return oracle.reduced(inputs, fmt, op="avg")


def assert_table_is_true(hooks):
    assert hooks.counters.bytes_sent == sum(row.bytes_sent for row in hooks.rows() if row.format)


@pytest.mark.parametrize("fmt", ["int2_hadamard", "int6_hadamard"])
def test_rotated_formats(fmt, rank, device):
    model = models.replicate(Nested(), device)
    hooks = fp8comm.register_ddp(model, grads=fmt)
    oracle.assert_same(gradients(model, rank, device)["first.weight"], averaged(fmt))
    assert_table_is_true(hooks)


def test_of_a_ddp_that_wraps_another_the_outer_is_registered(rank, device):
    model = models.replicate(models.replicate(Nested(), device), device)
    hooks = fp8comm.register_ddp(model, grads="exact")
    oracle.assert_same(gradients(model, rank, device)["module.first.weight"], averaged("exact"))
    assert hooks.counters.calls == 1


def test_ignored_parameters_are_those_that_ddp_leaves_out_of_its_buckets(rank, device):
    model = Nested()
    ignored = ["bias", "second.weight"]  # DDP does not ignore a top-level name.
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, ignored)
    model = models.replicate(model, device)
    hooks = fp8comm.register_ddp(model)
    found = gradients(model, rank, device)
    oracle.assert_same(found["first.weight"], averaged("mxfp8"))
    oracle.assert_same(found["second.weight"], oracle.values(rank, (64, 64), torch.float32))
    assert "second.weight" not in str(hooks)
    assert_table_is_true(hooks)


@pytest.mark.parametrize("names", [["bias"], ["bias", "second.weight"]], ids=len)
@pytest.mark.filterwarnings("ignore:register_ddp. the gradients of second.weight stay stock")
@pytest.mark.unchecked  # torch never waits for its delayed all-reduce.
def test_delayed_parameters_leave_the_others_quantized(names, rank):
    model = Nested()
    delayed = [(name, model.get_parameter(name)) for name in names]
    model = DistributedDataParallel(
        model, delay_all_reduce_named_params=delayed, param_to_hook_all_reduce=model.first.weight
    )
    hooks = fp8comm.register_ddp(model)
    oracle.assert_same(gradients(model, rank, "cpu")["first.weight"], averaged("mxfp8"))
    assert (models.formats(hooks, "grads")["second.weight"] == "stock") == (len(names) == 2)
    left = sum(row.bytes_sent for row in hooks.rows() if not row.format)
    # DDP puts a top-level parameter into a bucket all the same, and that is its row.
    assert left == sum(each.nbytes for name, each in delayed if "." in name)
    assert_table_is_true(hooks)


def test_a_model_whose_every_all_reduce_is_delayed_stays_stock_and_says_so():
    model = nn.Sequential(nn.Linear(64, 64))
    model[0].bias.requires_grad_(False)
    model = DistributedDataParallel(
        model,
        delay_all_reduce_named_params=[("0.weight", model[0].weight)],
        param_to_hook_all_reduce=model[0].weight,
    )
    with pytest.warns(UserWarning, match="their all-reduce is delayed"):
        hooks = fp8comm.register_ddp(model)
    assert [row.format for row in hooks.rows()] == [None]


@pytest.mark.parametrize("has_run", [False, True])
def test_the_composable_replicate(has_run, rank, device):
    model = replicate(Nested().to(device))
    if has_run:
        gradients(model, rank, device)
        model.zero_grad()
    hooks = fp8comm.register_ddp(model, grad_overrides={"second.*": "nvfp4"})
    found = gradients(model, rank, device)
    oracle.assert_same(found["first.weight"], averaged("mxfp8"))
    oracle.assert_same(found["second.weight"], averaged("nvfp4"))
    assert_table_is_true(hooks)


def test_a_group_built_by_hand(rank):
    model = DistributedDataParallel(Nested(), process_group=by_hand(rank, 2))
    fp8comm.register_ddp(model)
    oracle.assert_same(gradients(model, rank, "cpu")["first.weight"], averaged("mxfp8"))


@pytest.mark.unchecked  # DDP reads a result that the checker has let go of.
@pytest.mark.ranks(2, 3)
@pytest.mark.parametrize("state", ["active", "removed", "static graph"])
def test_join_can_divide_by_the_ranks_that_still_have_input(state, rank, size, device):
    options = {"bucket_cap_mb": 0.001, "static_graph": state == "static graph"}
    model = models.replicate(models.Probe(a=(8, 64), b=(8, 64), c=(7,)), device, **options)
    hooks = fp8comm.register_ddp(model, grads="mxfp8")
    if state == "removed":
        hooks.remove()
    ones = {name: torch.ones(held.shape) for name, held in model.module.named_parameters()}
    with model.join(divide_by_initial_world_size=False):
        given = {name: one * 6 * (rank + 1) for name, one in ones.items()}
        found = [models.probe(model, given, device) for _ in range(2 + rank)]
    for step, gradients in enumerate(found):
        mean = 6 * (max(step - 1, 0) + 1 + size) / 2
        models.assert_same(gradients, {name: one * mean for name, one in ones.items()})


def test_a_model_that_leads_back_to_its_wrapper_is_freed(rank, device):
    model = DistributedDataParallel(Nested().to(device))
    model.module.first.trainer = [model]
    fp8comm.register(model, grads="int8_cubic")
    gradients(model, rank, device)
    freed, model = weakref.ref(model), None
    gc.collect()
    assert freed() is None
