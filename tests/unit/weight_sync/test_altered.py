"""Something other than the receiver writes to its weights, or replaces them."""

import pytest
import torch
from torch import nn

import fp8comm
from fp8comm.kernels import changes
from fp8comm.kernels.changes import SPAN_WORDS
from tests.unit.weight_sync.helpers import (
    assert_same,
    copied,
    normal,
    nudge,
    pair,
    sync,
    zeros_like,
)


def steps_until_refused(sender, receiver, train=lambda: None):
    for step in range(1, 10):
        train()
        try:
            sync(sender, receiver)
        except ValueError as error:
            assert "w does not hold the values" in str(error)
            return step
    return None


@pytest.mark.parametrize("is_transposed", [False, True])
def test_one_flipped_bit_anywhere_is_refused_within_8_steps(is_transposed, device):
    state = {"w": normal(9 * 128 + 1, 256, device=device)}
    theirs = {"w": state["w"].t().contiguous().t() if is_transposed else state["w"].clone()}
    sender, receiver = fp8comm.WeightSender(state), fp8comm.WeightReceiver(theirs)

    def train():
        state["w"][::50, 3] += 1

    for row in range(0, len(state["w"]), 128):  # One in each span.
        sync(sender, receiver, full=True)
        assert_same(theirs, state)
        theirs["w"].view(torch.int16)[row, 200] ^= 1
        assert steps_until_refused(sender, receiver, train) in range(1, 9)


def test_a_step_reads_an_eighth_of_the_spans(monkeypatch):
    sender, receiver, _ = pair({"w": normal(16 * SPAN_WORDS)})
    check, audited = changes.check, []
    monkeypatch.setattr(changes, "check", lambda rows: audited.append(rows.audited) or check(rows))
    for _ in range(8):
        sync(sender, receiver)
    assert [marks.sum() for marks in audited] == [2] * 8 and sum(audited).tolist() == [1] * 16


@pytest.mark.parametrize("backend", ["native", "reference"])
def test_weights_that_nobody_altered_pass_through_sparse_and_whole_spans(backend, device):
    state = {"w": normal(40, 50), "zeros": torch.zeros(300), "wide": torch.arange(99)}
    state = {name: x.to(device) for name, x in state.items()}
    with fp8comm.use_backend(backend):
        sender, receiver, theirs = pair(state)
        for seed, share in enumerate([0.1, 1, 0, 0.1, 0.01]):
            for x in state.values():
                nudge(x, share, seed, most=200)
            state["w"][seed] = 0
            sync(sender, receiver)
        sync(sender, receiver)
    assert_same(theirs, state)


@pytest.mark.parametrize("steps_before", range(1, 9))
def test_a_zeroed_tensor_is_refused_at_once_even_if_it_was_nearly_blank(steps_before, device):
    state = {"w": torch.zeros(9 * SPAN_WORDS, dtype=torch.int8, device=device)}
    state["w"][5 * SPAN_WORDS] = 1
    sender, receiver, theirs = pair(state)
    for _ in range(steps_before):
        sync(sender, receiver)
    theirs["w"].zero_()
    assert steps_until_refused(sender, receiver) == 1


@pytest.mark.parametrize("holder", ["quantized", "copy"])
def test_zeroed_codes_are_refused_at_once(holder, device):
    state = {"w": normal(64, 64, device=device)}
    theirs = {"w": fp8comm.quantize(state["w"] * 0, "mxfp8")} if holder == "quantized" else None
    sender = fp8comm.WeightSender(state, fmt="mxfp8")
    sync(sender, receiver := fp8comm.WeightReceiver(theirs, device=device))
    dict(receiver.changed())["w"].quantized_storage.data.zero_()
    assert steps_until_refused(sender, receiver) == 1


@pytest.mark.parametrize("steps_before", [1, 2, 3])
def test_zeroed_decoded_weights_are_mended_at_once(steps_before, device):
    state = {name: normal(64, 64, seed=len(name), device=device) for name in ("frozen", "trained")}
    sender, theirs = fp8comm.WeightSender(state, fmt="mxfp8"), zeros_like(state)
    receiver = fp8comm.WeightReceiver(theirs)
    for step in range(steps_before + 1):
        for x in theirs.values() if step == steps_before else ():
            x.zero_()
        state["trained"][0] *= 2
        sync(sender, receiver)
        assert {name for name, _ in receiver.changed()} == ({"trained"} if step else set(state))
    assert_same(theirs, {n: fp8comm.quantize(x, "mxfp8").dequantize() for n, x in state.items()})


def test_one_altered_decoded_weight_is_mended_within_8_steps(device):
    state = {"w": normal(9 * 128, 256, device=device)}
    sender, theirs = fp8comm.WeightSender(state, fmt="fp8"), zeros_like(state)
    receiver = fp8comm.WeightReceiver(theirs)
    sync(sender, receiver), sync(sender, receiver)
    wanted = copied(theirs)
    theirs["w"][2 * 128, 7] += 1
    for _ in range(8):
        sync(sender, receiver)
    assert_same(theirs, wanted)


def test_a_step_reads_the_model_twice_however_many_messages_it_has():
    model, engine = (nn.Linear(128, 128, dtype=torch.bfloat16) for _ in range(2))
    sender, receiver = fp8comm.WeightSender(model, max_bytes=4096), fp8comm.WeightReceiver(engine)
    reads = []
    engine.register_state_dict_pre_hook(lambda *_: reads.append(1))
    assert len(sync(sender, receiver)) > 8 and len(reads) == 2
    assert_same(engine.state_dict(), model.state_dict())


def test_a_tensor_may_be_replaced_between_steps_but_not_within_one():
    sender, receiver, theirs = pair(state := {"w": normal(5000)}, max_bytes=4096)
    theirs["w"], state["w"] = theirs["w"].clone(), state["w"] + 1
    sync(sender, receiver)
    assert_same(theirs, state)
    state["w"] += 1
    first, *others = sender.update()
    receiver.apply(first)
    theirs["w"] = theirs["w"].clone()
    with pytest.raises(ValueError, match="replaced part-way through step 3"):
        for message in others:
            receiver.apply(message)
    assert not receiver.is_complete
    sync(sender, receiver, full=True)
    assert_same(theirs, state)


@pytest.mark.parametrize("how", ["audited", "replaced by the message", "another dtype"])
def test_a_receiver_that_finds_its_weights_altered_holds_no_step(how):
    state = {"w": normal(2 * SPAN_WORDS, dtype=torch.float32)}
    sender, receiver, theirs = pair(state)
    state["w"][-1] += 1
    if how == "another dtype":
        theirs["w"] = theirs["w"].bfloat16()
    else:
        theirs["w"][0 if how == "audited" else -1] += 2
    with pytest.raises(ValueError, match="altered here"):
        sync(sender, receiver)
    assert receiver.step is None and not receiver.is_complete
    for hand_out in (receiver.changed, receiver.state_dict):
        with pytest.raises(RuntimeError, match="were altered"):
            hand_out()
    sync(sender, receiver, full=True)
    assert receiver.step == 3
    assert_same(theirs, {"w": state["w"].to(theirs["w"].dtype)})
