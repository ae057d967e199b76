"""Renaming, FP8 as checkpoints hold it, and the counters."""

import pytest
import torch
from torch import nn

import fp8comm
from fp8comm.weight_sync.encoding import cut_into_messages
from fp8comm.weight_sync.layout import Box, Weight
from tests.unit.weight_sync.helpers import assert_same, fp8_checkpoint, normal, nudge, sync

FP8 = {"fmt": "fp8_tile", "scale_suffix": "_scale_inv"}


def received(model, **options):
    receiver = fp8comm.WeightReceiver()
    sync(fp8comm.WeightSender(model, **options), receiver)
    return receiver.state_dict()


@pytest.mark.parametrize("kind", [dict, lambda names: lambda name: names.get(name, name)])
def test_rename_swaps_keeps_and_drops_names(kind):
    state = {"a": normal(3), "b": normal(4), "same": normal(5), "note": "no tensor"}
    state["tied"] = state["a"]
    found = received(state, rename=kind({"a": "b", "b": "a", "tied": "c", "note": None}))
    assert_same(found, {"b": state["a"], "c": state["a"], "a": state["b"], "same": state["same"]})


def test_defaults_follow_the_models_names_and_options_the_new_ones():
    model = nn.Sequential(nn.Embedding(40, 32), nn.Linear(32, 32), nn.Linear(32, 32))
    options = {"weight_overrides": {"x2.weight": "exact"}, "rename": "x{}".format}
    found = received(model, fmt="mxfp8", **options)
    assert [n for n, x in found.items() if isinstance(x, fp8comm.QuantizedTensor)] == ["x1.weight"]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"rename": lambda name: "w"}, "maps both a and a_s to w"),
        ({"rename": {"a": "a_s"}}, "maps both a and a_s to a_s"),
        ({"rename": {"c": "d"}}, "rename has 'c', which the model lacks"),
        ({"rename": lambda name: None}, "drops every tensor"),
        ({"rename": len}, "gave 1 for a"),
        ({"rename": "a"}, "a function of a name, or a dict"),
        ({"merge_lora": True}, "needs the module"),
        ({"scale_suffix": True}, "None or text"),
        ({"scale_suffix": "_x"}, "does nothing without a format"),
        ({"scale_suffix": "_x", "fmt": "nvfp4"}, "but a is nvfp4"),
        ({"scale_suffix": "_s", "fmt": "fp8_tile"}, "makes a second a_s"),
    ],
)
def test_bad_options_are_refused(options, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        fp8comm.WeightSender({"a": normal(4, 32), "a_s": normal(4)}, **options)


def test_scale_suffix_gives_an_fp8_checkpoint(device):
    shapes = {"q.weight": (200, 300), "experts.up": (3, 70, 130), "experts.down": (2, 128, 70)}
    exact = {"lm_head.weight": (9, 9), "embed.weight": (9, 9), "conv": (8, 1, 4), "norm": (9,)}
    state = {name: normal(*shape, device=device) for name, shape in (shapes | exact).items()}
    sender = fp8comm.WeightSender(state, max_bytes=20_000, **FP8)
    receiver = fp8comm.WeightReceiver(device=device)
    for step in range(1, 3):
        state["experts.up"][1] *= 5
        state["q.weight"][199, 0] = 50**step
        sync(sender, receiver)
        assert_same(receiver.state_dict(), fp8_checkpoint(state, shapes))


def test_scale_suffix_takes_rows_scales_and_what_is_quantized_already():
    x, tile = normal(5, 200), fp8comm.quantize(normal(130, 9), "fp8_tile")
    found = received({"w": x, "q": tile}, fmt="fp8_row", scale_suffix="_scale")
    for name, wanted in (("w", fp8comm.quantize(x, "fp8_row")), ("q", tile)):
        assert torch.equal(found[name].view(torch.uint8), wanted.data)
        assert torch.equal(found[f"{name}_scale"], wanted.scale_inv)
    with pytest.raises(ValueError, match="span several of its matrices"):
        received({"experts": fp8comm.quantize(normal(2, 70, 9), "fp8_tile")}, **FP8)


@pytest.mark.slow
def test_a_large_step_begins_and_ends_with_a_small_message():
    state = {"w": torch.arange(12 << 20, dtype=torch.int32)}
    sender, receiver = fp8comm.WeightSender(state), fp8comm.WeightReceiver()
    first, *middle, last = map(len, sync(sender, receiver))
    assert max(first, last) <= 4 << 20 < middle[0] and len(middle) >= 4
    assert_same(receiver.state_dict(), state)


def test_each_of_several_senders_makes_fewer_messages():
    weight = Weight(("w",), fp8comm.get_format("exact"), torch.uint8, (128 << 20,))
    sizes = {}
    for senders in (1, 2):
        messages = cut_into_messages(weight.parts(Box.whole(weight.shape)), 30 << 20, senders)
        sizes[senders] = [round(part.length / 2**20) for (part,) in messages]
    assert sizes[2] == [4, 12, 30, 30, 30, 18, 4] and len(sizes[1]) > len(sizes[2])


def test_counters_describe_the_latest_step():
    state = {"w": normal(300, 300), "count": torch.arange(50, dtype=torch.int32)}
    sender, receiver = fp8comm.WeightSender(state, max_bytes=50_000), fp8comm.WeightReceiver()
    for step in range(1, 4):
        changed = nudge(state["w"], 0.01 * step, step)
        messages = sync(sender, receiver)
        for counters in (sender.counters, receiver.counters):
            assert (counters.step, counters.messages) == (step, len(messages))
            assert counters.changed_share == (changed / 90_050 if step > 1 else 1)
            assert counters.dense_share == sum(map(len, messages)) / 180_200
            assert f"{counters.changed_share:.2%} changed" in str(counters)
    assert list(sender.counters.seconds) == ["prepare", "find"]
    assert list(receiver.counters.seconds) == ["check", "write"]
