"""On the CPU a reduce-scatter runs beside the backward pass, and no one sees it unfinished."""

import datetime
import time

import pytest
import torch
import torch.distributed as dist

from fp8comm.parallel.fsdp.background import BackgroundSums
from tests.distributed.parallel.fsdp import models
from tests.distributed.parallel.fsdp.test_against_stock import policy

pytestmark = [pytest.mark.ranks(2), pytest.mark.unchecked]
CPU = torch.device("cpu")
PRECISIONS = {
    "float32": {},
    "cast afterwards": policy(torch.bfloat16),
    "divided afterwards": policy(torch.float16),
}


def hooked(options=PRECISIONS["cast afterwards"]):
    # No gather in the backward pass, which would wait for the reductions before it.
    wrapping = {"group": dist.new_group(backend="gloo"), "reshard_after_forward": False, **options}
    model = models.seeded(models.Language, depth=3)
    return models.hooked("fsdp", model, CPU, wrapping, weights="mxfp8", grads="mxfp8")[0]


def during_backward_of(block, action):
    def watch(module, args, output):
        output.register_hook(lambda gradient: action())

    return block.fc1.register_forward_hook(watch)


def delay_the_peer(model, rank):
    """So that rank 0 goes on while the last block's reduction has not finished."""
    if rank == 1:
        during_backward_of(model.blocks[2], lambda: time.sleep(0.05))


def local_gradients(module):
    return [parameter.grad.to_local().clone() for parameter in module.parameters()]


def without_background(monkeypatch, run):
    with monkeypatch.context() as patch:
        patch.setattr(BackgroundSums, "suits", staticmethod(lambda unit: False))
        return run()


def test_the_backward_pass_goes_on_before_a_peer_has_sent_its_gradients(rank):
    model, store = hooked(), dist.distributed_c10d._get_default_store()
    key = f"went on {model.head.weight.device_mesh.get_group().group_name}"
    if rank == 0:
        during_backward_of(model.blocks[1], lambda: store.set(key, "yes"))
    else:
        patience = datetime.timedelta(seconds=30)
        during_backward_of(model.blocks[2], lambda: store.wait([key], patience))
    models.loss_of(model, CPU).backward()
    assert {type(parameter.grad.to_local()) for parameter in model.parameters()} == {torch.Tensor}
    for parameter in model.parameters():  # Or torch.compile could not trace an optimizer.
        assert parameter.grad.storage_offset() == parameter.grad.to_local().storage_offset()


@pytest.mark.parametrize("options", PRECISIONS.values(), ids=PRECISIONS)
def test_gradients_can_be_read_and_changed_during_the_backward_pass(options, rank, monkeypatch):
    def run():
        model, seen = hooked(options), []

        def read_and_change():
            last = model.blocks[2]
            seen.append(last.fc1.weight.grad.to_local().double())
            last.fc1.weight.grad.mul_(3)
            seen.append(local_gradients(last))

        delay_the_peer(model, rank)
        during_backward_of(model.blocks[1], read_and_change)
        for step in range(2):  # The second step adds to the first's gradients.
            models.loss_of(model, CPU, step).backward()
        return seen, local_gradients(model)

    models.assert_same(run(), without_background(monkeypatch, run))


def test_a_backward_pass_that_fails_leaves_the_finished_gradients(rank, monkeypatch):
    def fail():
        raise FloatingPointError

    def run():
        model = hooked()
        delay_the_peer(model, rank)
        during_backward_of(model.blocks[1], fail)
        with pytest.raises(FloatingPointError):
            models.loss_of(model, CPU).backward()
        last = model.blocks[2].parameters()
        return [torch.tensor(parameter.grad.to_local().numpy()) for parameter in last]

    models.assert_same(run(), without_background(monkeypatch, run))


def test_a_users_hooks_get_plain_tensors():
    model, kinds = hooked(), []
    model.blocks[2].set_all_reduce_hook(lambda sums: kinds.append(type(sums)))
    model.blocks[1].fc1.weight.register_post_accumulate_grad_hook(
        lambda parameter: kinds.append(type(parameter.grad.to_local()))
    )
    models.loss_of(model, CPU).backward()
    assert kinds == [torch.Tensor] * 2


def test_an_unfinished_gradient_converts_to_numpy_and_to_a_list(rank):
    def read():
        weight, bias = (parameter.grad.to_local() for parameter in last.parameters())
        seen.extend([torch.tensor(weight.numpy()), torch.tensor(bias.tolist())])

    model, seen = hooked(PRECISIONS["float32"]), []
    last = model.blocks[2].fc1
    delay_the_peer(model, rank)
    during_backward_of(model.blocks[1], read)
    models.loss_of(model, CPU).backward()
    models.assert_same(seen, [parameter.grad.to_local() for parameter in last.parameters()])
