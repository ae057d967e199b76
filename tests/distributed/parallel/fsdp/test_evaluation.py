"""Outside a training step, a model's `parameters()` are its true weights."""

import threading

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor
from torch.utils.checkpoint import checkpoint

import fp8comm
from fp8comm import _streams
from fp8comm.runtime import communicator
from tests.distributed.parallel.fsdp import models
from tests.distributed.parallel.fsdp.models import Language, assert_same

pytestmark = pytest.mark.ranks(2)
KEPT = {"reshard_after_forward": False}


def hooked(device, wrapping=None, **options):
    return models.hooked("fsdp", models.seeded(Language), device, wrapping, **options)


def weights(model):
    """What this rank holds of each parameter, be it sharded or not."""
    return {
        name: (held.to_local() if isinstance(held, DTensor) else held).detach().cpu().clone()
        for name, held in model.named_parameters()
    }


def without_gradients(model, device):
    with torch.no_grad():
        models.loss_of(model, device)


def in_inference_mode(model, device):
    with torch.inference_mode():
        models.loss_of(model, device)


def in_eval_mode(model, device):
    models.loss_of(model.eval(), device)
    model.train()


def after_a_forward_pass_that_was_dropped(model, device):
    models.loss_of(model, device)
    without_gradients(model, device)


def unsharded_by_hand(model, device):
    for unit in (model, *model.blocks):
        unit.unshard()


def unsharded_in_the_background(model, device):
    with torch.no_grad():
        for pending in [unit.unshard(async_op=True) for unit in (model, *model.blocks)]:
            pending.wait()


LOOKS = [without_gradients, in_inference_mode, in_eval_mode, unsharded_by_hand]
LOOKS += [after_a_forward_pass_that_was_dropped, unsharded_in_the_background]


@pytest.mark.parametrize(
    ("wrapping", "options"),
    [
        pytest.param({}, {}, id="the root stays"),
        pytest.param(KEPT, {"weight_differences": True}, id="all stay"),
        pytest.param({"reshard_after_forward": 2}, {}, id="to 2", marks=pytest.mark.ranks(4)),
    ],
)
def test_parameters_are_stocks_afterwards_and_training_is_not_altered(wrapping, options, device):
    model, _ = hooked(device, wrapping, weights="mxfp4", **options)
    stock = models.shard(models.seeded(Language), device, **wrapping)
    expected = models.backward(model, device)
    for look in LOOKS:
        models.backward(stock, device)
        look(model, device)
        look(stock, device)
        assert_same(weights(model), weights(stock))
        assert_same(models.backward(model, device), expected)


def test_a_frozen_model_needs_no_eval_mode(device):
    model, _ = hooked(device)
    true = models.whole(model.requires_grad_(False).head.weight)
    models.loss_of(model, device)
    assert_same(models.whole(model.head.weight), true)


def test_only_what_stays_is_gathered_exactly_and_only_once(device):
    model, hooks = hooked(device)
    for _ in range(3):
        without_gradients(model, device)
    rows = [row for row in hooks.rows() if row.side == "weights"]
    in_blocks = [row for row in rows if row.name.startswith("blocks")]
    assert hooks.counters.bytes_sent == 3 * sum(row.bytes_sent for row in in_blocks)
    assert hooks.counters.stock_bytes == sum(r.plain_bytes for r in rows if r not in in_blocks)


@pytest.mark.parametrize("look", [without_gradients, unsharded_by_hand])
def test_a_pending_backward_pass_has_its_forward_weights(look, device):
    model, _ = hooked(device, weights="mxfp4")
    expected = models.backward(model, device)
    loss = models.loss_of(model, device)
    look(model, device)
    loss.backward()
    assert_same(models.take_gradients(model), expected)


def test_a_prefetch_for_training_is_quantized_and_used(device):
    model, hooks = hooked(device, KEPT)
    model.unshard(async_op=True).wait()
    models.loss_of(model, device)
    assert (hooks.counters.calls, hooks.counters.stock_bytes) == (3, 0)


def test_a_prefetch_takes_the_shards_as_they_are_at_its_call(device):
    results = []
    for overwrites in (False, True):
        model, _ = hooked(device, KEPT)
        shards, gate = [held.to_local() for held in model.parameters()], threading.Event()
        if not _streams.has_streams(device):  # Holds back the thread that packs.
            communicator(None).queue(device).start(gate.wait)
        pending = model.unshard(async_op=True)
        for shard in shards * overwrites:
            shard.detach().zero_()
        gate.set()
        pending.wait()
        results.append(
            {n: p.detach() for n, p in model.named_parameters() if type(p) is not DTensor}
        )
    assert results[0]
    assert_same(*results)


def test_a_reentrant_checkpoint_is_no_evaluation(device):
    model, hooks = hooked(device, KEPT)
    for block in model.blocks:
        block._call_impl = lambda x, call=block._call_impl: checkpoint(call, x, use_reentrant=True)
    models.backward(model, device)
    assert hooks.counters.stock_bytes == 0


def test_training_in_eval_mode_is_right_and_says_what_it_costs(device):
    model = models.shard(models.seeded(Language), device, group=dist.new_group(), **KEPT).eval()
    expected = models.backward(model, device)
    fp8comm.register_fsdp(model, grads=None)
    with pytest.warns(UserWarning, match=r"call model\.train\(\)"):
        assert_same(models.backward(model, device), expected)
