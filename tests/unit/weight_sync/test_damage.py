"""A message that must not be applied is a ValueError that changes nothing."""

import json
import random
import struct
import zlib

import pytest
import torch

import fp8comm
from tests.unit.weight_sync.helpers import (
    assert_same,
    copied,
    normal,
    nudge,
    pair,
    resealed,
    sync,
    zeros_like,
)


@pytest.fixture
def state(device):
    state = {"sparse": normal(40, 50), "dense": normal(30), "count": torch.arange(3)}
    return {name: x.to(device) for name, x in state.items()}


def step(state, seed=0):
    nudge(state["sparse"], 0.03, seed, most=300), nudge(state["dense"], 1, seed)
    state["count"][0] += 1


def as_bytes(message):
    return message.cpu().numpy().tobytes()


def assert_refused(receiver, theirs, message, cause=None):
    before, at = copied(theirs), receiver.step
    with pytest.raises(ValueError, match=cause):
        receiver.apply(message)
    assert_same(theirs, before)
    assert receiver.step == at


def test_every_flipped_byte_and_every_other_length_is_refused(state):
    sender, receiver, theirs = pair(state)
    step(state)
    (message,), chance = map(as_bytes, sender.update()), random.Random(0)
    for at in range(len(message)):
        flipped = bytearray(message)
        flipped[at] ^= 1 << chance.randrange(8)
        assert_refused(receiver, theirs, flipped)
        assert_refused(receiver, theirs, message[:at], "truncated")
    assert_refused(receiver, theirs, message + bytes(4), "4 bytes after its end")
    receiver.apply(message)
    assert_same(theirs, state)


@pytest.mark.parametrize("is_full", [False, True])
def test_random_damage_under_a_fitting_head_is_refused_or_harmless(is_full, state):
    chance, refused = random.Random(1), 0
    sender, receiver, theirs = pair(state)
    for seed in range(6):
        step(state, seed)
        (message,) = map(as_bytes, sender.update(full=is_full))
        for _ in range(25):
            damaged, at = bytearray(message), chance.randrange(48, min(len(message), 500))
            run = chance.randbytes(chance.randint(1, 6))
            damaged[at : at + len(run) * chance.randint(0, 1)] = run
            before = copied(theirs)
            try:
                receiver.apply(resealed(damaged))
                break  # The bytes were the same, or padding.
            except ValueError:
                assert_same(theirs, before)
                refused += 1
        else:
            receiver.apply(message)
        assert_same(theirs, state)
    assert refused > 50


def described(text, parts=1, spans=0):
    """A full message with this description."""
    packed = zlib.compress(text.encode())
    packed += bytes(-len(packed) % 4)
    fields = struct.pack(
        "<4sHHI2Q5I4I", b"FP8W", 1, 0, 0, 7, 1, 0, 1, 0, 1, 1, len(packed), parts, spans, 0
    )
    return resealed(fields + packed + bytes(4 * (parts + spans)))


def part(**changed):
    fields = {"names": ["w"], "fmt": "exact", "options": {}, "dtype": "int8", "shape": [4]}
    fields |= {"plane": 0, "offset": [0], "size": [4], "start": 0, "length": 0}
    return json.dumps([list((fields | changed).values())])


@pytest.mark.parametrize(
    ("message", "cause"),
    [
        (described(part(shape=[2**20, 2**20], offset=[0, 0], size=[1, 1])), "limit of 256.00 GiB"),
        (described(part(shape=[2**70])), "past the limits"),
        (described(part(shape=[1] * 65)), "past the limits"),
        (
            described(part(shape=[2**31], size=[2**31], length=2**31), spans=2**16),
            "limit of 1.00 GiB",
        ),
        (described(part(shape=[2**37], size=[2**37], length=2**37)), "contradicts itself"),
        (described(" " * 2**23 + "[]"), "limit of 4.00 MiB"),
        (described("[" * 100_000), "not valid"),
        (described(part(offset=[1])), "lies outside"),
        (described(part(offset=[-1])), "past the limits"),
        (described(part(start=3, length=2), spans=1), "lies outside"),
        (described(part(plane=1)), "no plane 1"),
        (described(part(dtype="load")), "the dtype load"),
        (described(part(dtype=[])), "not valid"),
        (described(part(fmt="mxfp8")), "mxfp8 cannot hold"),
        (described(part(fmt="fp9")), "unknown format"),
        (described(part(options=[])), "not valid"),
        (described(part(names=[])), "has the names"),
        (described(part(size=[4.0])), "a list of int"),
        (described(part(length=4), spans=1), "impossible number"),
        (b"FP8W\2\0" + bytes(58), "newer version 2"),
        (b"\x80\x04pickle", "not a WeightSender's message"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_a_description_is_checked_before_anything_is_allocated(message, cause, monkeypatch):
    monkeypatch.setattr(torch, "empty", None)
    assert_refused(fp8comm.WeightReceiver(), {}, message, cause)


def test_that_description_is_otherwise_valid():
    receiver = fp8comm.WeightReceiver()
    receiver.apply(described(part()))
    assert [(name, x.shape) for name, x in receiver.changed()] == [("w", (4,))]


def test_a_message_past_the_limit_is_not_read():
    huge = torch.zeros(1, dtype=torch.uint8).expand(2**30 + 1)
    assert_refused(fp8comm.WeightReceiver(), {}, huge, "past the limit")


def test_repeated_skipped_and_reordered_messages_are_refused(state):
    state["large"] = normal(6000, device=state["dense"].device)
    sender, theirs = fp8comm.WeightSender(state, max_bytes=4096), zeros_like(state)
    receiver, messages = fp8comm.WeightReceiver(theirs), []
    for seed in range(3):
        step(state, seed)
        messages += sender.update()
    assert len(messages) >= 12
    for index, message in enumerate(messages):
        for other in messages[:index]:
            assert_refused(receiver, theirs, other, "repeated or late")
        for other in messages[index + 1 :]:
            assert_refused(receiver, theirs, other, "does not follow|never applied")
        receiver.apply(message)
        assert receiver.is_complete == ((index + 1) % (len(messages) // 3) == 0)
    assert_same(theirs, state)


def test_another_sender_takes_over_only_with_a_full_step(state):
    sender, receiver, theirs = pair(state)
    (late,) = sync(sender, receiver, full=True)
    other = fp8comm.WeightSender(state)
    list(other.update())
    assert_refused(receiver, theirs, next(other.update()), "another WeightSender")
    step(state)
    sync(other, receiver, full=True)
    assert_same(theirs, state)
    assert_refused(receiver, theirs, late, "repeated or late: its WeightSender was replaced")
    assert_refused(receiver, theirs, next(sender.update()), "another WeightSender")
    for seed, is_full in enumerate([True, False]):
        step(state, seed)
        sync(sender, receiver, full=is_full)
        assert_same(theirs, state)
    assert receiver.step == sender.step == 5


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda s: s | {"sparse": s["sparse"].t()}, r"shape \(50, 40\)"),
        (lambda s: s | {"dense": s["dense"].half()}, "the sender's dtype="),
        (lambda s: s | {"extra": s["dense"] + 1}, "'extra', which the model lacks"),
        (lambda s: {"sparse": s["sparse"]}, r"the sender has no 'count' \(and 1 more\)"),
    ],
)
def test_another_models_message_is_refused(change, cause, state):
    _, receiver, theirs = pair(state)
    step(state)
    assert_refused(
        receiver, theirs, next(fp8comm.WeightSender(change(state), None).update()), cause
    )


@pytest.mark.parametrize("name", ["sparse", "dense", "count"])
def test_altered_weights_are_refused_until_a_full_step(name, state):
    sender, receiver, theirs = pair(state)
    step(state)
    theirs[name].view(-1)[(theirs[name] != state[name]).view(-1).nonzero()[-1]] += 2
    before = copied(theirs)
    with pytest.raises(ValueError, match=f"{name} does not hold the values"):
        sync(sender, receiver)
    assert_same(theirs, before)
    assert receiver.step is None
    sync(sender, receiver, full=True)
    assert_same(theirs, state)
