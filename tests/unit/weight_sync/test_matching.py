"""Which of the receiver's tensors each of the sender's reaches."""

from pathlib import Path

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import fp8comm
from fp8comm.weight_sync.model import ModelView
from tests.unit.weight_sync.helpers import assert_same, normal, nudge, sync

VIEWS = {
    "transposed": lambda x: {"a": x, "b": x.t()},
    "flat": lambda x: {"a": x, "b": x.view(-1)},
    "fused": lambda x: {"qkv": x, "q": x[:10], "v": x[-10:]},
    "staggered": lambda x: {"a": x[:40, ::2], "b": x[20:, ::3]},
    "other dtype": lambda x: {"a": x, "b": x.view(torch.int32)},
}


@pytest.mark.parametrize("max_bytes", [4096, 1 << 20])
@pytest.mark.parametrize("views", VIEWS)
def test_tensors_that_overlap_get_each_change_once(views, max_bytes, device):
    x, y = normal(64, 48, device=device), normal(64, 48, seed=1, device=device)
    state, theirs = VIEWS[views](x), VIEWS[views](y)
    sender = fp8comm.WeightSender(state, max_bytes=max_bytes)
    receiver = fp8comm.WeightReceiver(theirs)
    for seed, share in enumerate([0, 0.05, 0, 1, 0.05]):
        nudge(x, share, seed)
        sync(sender, receiver)
        assert_same(theirs, state)
        assert receiver.step == seed + 1


def test_tensors_that_overlap_only_here_are_refused_once_their_values_differ(device):
    x = normal(64, 48, device=device)
    state, theirs = {"a": x, "b": x.t().clone()}, VIEWS["transposed"](x * 0)
    sender, receiver = fp8comm.WeightSender(state), fp8comm.WeightReceiver(theirs)
    sync(sender, receiver)
    state["b"][3, 5] += 1
    with pytest.raises(ValueError, match="a shares memory with another tensor here"):
        sync(sender, receiver)
    assert not receiver.is_complete
    state["a"][5, 3] += 1
    sync(sender, receiver, full=True)
    assert_same(theirs, state)


def test_views_of_one_buffer_that_share_no_element_need_no_copy(device):
    x = normal(8, 8, device=device)
    views = {"left": x[:4, :4], "right": x[:4, 4:], "even": x[4:, ::2], "odd": x[4:, 1::2]}
    assert not ModelView(views).overlapping
    assert ModelView(views | {"corner": x[3:5, 0]}).overlapping == {"left", "even", "corner"}


def test_a_conjugate_view_is_not_taken_for_a_tied_tensor():
    x, receiver = torch.tensor([1 + 2j, 3j]), fp8comm.WeightReceiver()
    sync(fp8comm.WeightSender(state := {"x": x, "conjugate": x.conj()}), receiver)
    assert_same(dict(receiver.changed()), state)


@pytest.mark.parametrize("theirs", [{"w": normal(5000)}, {}], ids=["others", "none"])
def test_no_name_in_common_is_refused_without_strict_too(theirs):
    sender = fp8comm.WeightSender({"base_model.w": normal(5000)}, max_bytes=4096)
    receiver = fp8comm.WeightReceiver(theirs, strict=False)
    with pytest.raises(ValueError, match=r"no name in common.*the sender 'base_model\.w'"):
        sync(sender, receiver)
    assert not receiver.is_complete


def net():
    return nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)).bfloat16()


def wrapped(model):
    model[0] = checkpoint_wrapper(model[0])
    return nn.ModuleDict(
        {"module": nn.ModuleDict({"_orig_mod": model})}
    )  # As DDP of torch.compile.


def test_a_dict_of_named_parameters_loses_the_wrappers_parts_on_either_side():
    model, engines = net(), [net(), net()]
    wanted, theirs = model.state_dict(), [engine.state_dict() for engine in engines]
    receivers = [None, engines[0], dict(wrapped(engines[1]).named_parameters())]
    receivers = list(map(fp8comm.WeightReceiver, receivers))
    sync(fp8comm.WeightSender(dict(wrapped(model).named_parameters())), *receivers)
    for found in (*theirs, *(dict(receiver.changed()) for receiver in receivers)):
        assert_same(found, wanted)


@pytest.mark.parametrize("dict_side", ["sender", "receiver"])
def test_a_model_whose_only_child_is_called_module_still_matches_its_dict(dict_side):
    model, engine = (nn.ModuleDict({"module": net()}) for _ in range(2))
    sender = fp8comm.WeightSender(model.state_dict() if dict_side == "sender" else model)
    sync(sender, fp8comm.WeightReceiver(engine.state_dict() if dict_side == "receiver" else engine))
    assert_same(engine.state_dict(), model.state_dict())


def test_a_stored_message_with_the_wrappers_parts_in_its_names_applies():
    theirs = {"module.0._checkpoint_wrapped_module.w": torch.zeros(3, dtype=torch.bfloat16)}
    message = (Path(__file__).parent / "samples" / "v1-wrapped.fp8w").read_bytes()
    fp8comm.WeightReceiver(theirs).apply(message)
    assert [x.tolist() for x in theirs.values()] == [[1, 2, 3]]


def test_two_tensors_whose_names_differ_only_in_wrappers_are_refused():
    with pytest.raises(ValueError, match=r"a\._orig_mod\.w is a second a\.w"):
        fp8comm.WeightSender({"a.w": normal(3), "a._orig_mod.w": normal(3)})
