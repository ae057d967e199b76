"""A sender and a receiver in one process."""

import copy
from pathlib import Path

import pytest
import torch
from torch import nn

import fp8comm
from fp8comm.formats import FORMAT_NAMES
from tests.unit.weight_sync.helpers import (
    assert_same,
    copied,
    normal,
    nudge,
    pair,
    raw,
    sync,
    zeros_like,
)

SAMPLES = Path(__file__).parent / "samples"


class Net(nn.Module):
    def __init__(self, is_tied=True):
        super().__init__()
        self.embed, self.hidden = nn.Embedding(300, 64), nn.Linear(64, 64)
        self.norm, self.head = nn.BatchNorm1d(64), nn.Linear(64, 300, bias=False)
        self.register_buffer("private", torch.rand(3), persistent=False)
        if is_tied:
            self.head.weight = self.embed.weight

    def forward(self, tokens):
        return self.head(self.norm(self.hidden(self.embed(tokens))))


def as_bfloat16(model):
    return copy.deepcopy(model).bfloat16().state_dict()


def nbytes(messages):
    return sum(map(len, messages))


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def test_the_receiver_follows_training_in_place_and_the_model_is_untouched(device):
    model, engine = Net().to(device), Net().to(device, torch.bfloat16)
    optimizer, address = torch.optim.AdamW(model.parameters(), 1e-5), engine.embed.weight.data_ptr()
    sender, receiver = fp8comm.WeightSender(model), fp8comm.WeightReceiver(engine)
    assert (receiver.step, receiver.is_complete) == (None, False)
    for step in range(1, 6):
        model(torch.randint(300, (16,), device=device)).square().mean().backward()
        optimizer.step()
        before, version = copied(model.state_dict()), model.embed.weight._version
        sent = nbytes(sync(sender, receiver))
        assert_same(engine.state_dict(), as_bfloat16(model))
        assert_same(model.state_dict(), before)
        assert model.embed.weight._version == version and receiver.step == sender.step == step
        assert sent < (1.02 if step == 1 else 0.1) * sender.nbytes
    assert engine.norm.num_batches_tracked == 5 and engine.embed.weight.data_ptr() == address
    assert sender.nbytes == 2 * (300 * 64 + 64 * 64 + 5 * 64) + 16


def test_autograd_notices_the_write():
    sender, receiver, theirs = pair(state := {"w": normal(9)})
    loss = theirs["w"].requires_grad_().square().sum()
    state["w"] += 1
    sync(sender, receiver)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("backend", ["native", "reference"])
def test_every_dtype_shape_and_stride_keeps_its_bits(backend, device):
    def make(seed):
        noise = torch.randint(256, (3, 5, 32), generator=torch.Generator().manual_seed(seed))
        noise = noise.to(device, torch.uint8)
        dtypes = torch.bfloat16, torch.float16, torch.float32, torch.float64, torch.complex128
        dtypes += torch.int8, torch.int64, torch.uint16, torch.float8_e4m3fn
        state = {str(each): noise.clone().view(each).permute(2, 0, 1) for each in dtypes}
        state |= {"bool": noise > 99, "empty": noise[:0].float(), "scalar": noise.sum()}
        return state | {"odd": noise.view(torch.int16).view(-1)[1:], "näme\n": noise[..., ::2] + 0}

    with fp8comm.use_backend(backend):
        sender, receiver, theirs = pair(state := make(0))
        assert_same(theirs, state)
        state.update(make(1))
        sync(sender, receiver)
        assert_same(theirs, state)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_nan_and_negative_zero_survive_and_are_sent_once(dtype, device):
    state, theirs = (
        {"w": torch.zeros(999, dtype=dtype, device=device)},
        {"w": normal(999).to(device)},
    )
    sender, receiver = fp8comm.WeightSender(state), fp8comm.WeightReceiver(theirs)
    sync(sender, receiver)
    unchanged = nbytes(sync(sender, receiver))
    state["w"][[1, 998]], state["w"][2] = torch.nan, -0.0
    sync(sender, receiver)
    assert theirs["w"].isnan().nonzero().view(-1).tolist() == [1, 998] and theirs["w"][2].signbit()
    assert nbytes(sync(sender, receiver)) == unchanged


@pytest.mark.parametrize("share", [0.002, 0.005, 0.02])
def test_a_change_costs_at_most_2_6_bytes(share):
    sender, receiver, theirs = pair(state := {f"layers.{i}.w": normal(576, 576) for i in range(6)})
    changed = sum(nudge(x, share, seed, most=127) for seed, x in enumerate(state.values()))
    assert nbytes(sync(sender, receiver)) <= 2.6 * changed
    assert_same(theirs, state)


@pytest.mark.parametrize("share", [0.3, 0.5, 0.9, 1])
def test_no_step_takes_over_1_01_times_the_dense_bytes(share):
    sender, receiver, theirs = pair(state := {"w": normal(300, 200), "b": normal(200)})
    for x in state.values():
        nudge(x, share, most=30_000)
    for is_full in (False, True):
        assert nbytes(sync(sender, receiver, full=is_full)) <= 1.01 * 2 * 301 * 200
        assert_same(theirs, state)


@pytest.mark.parametrize("max_bytes", [4096, 5001, 70_000, 200_000])
def test_messages_are_bounded(max_bytes):
    state = {"w": normal(100_001), "wide": torch.arange(3001)}
    state |= {f"{i}" * (i + 1): normal(i, seed=i) for i in range(150)}
    sender, receiver, theirs = pair(state, max_bytes=max_bytes)
    state["w"].neg_(), state["wide"].neg_()
    for is_full in (False, True):
        assert max_bytes / 2 < max(map(len, sync(sender, receiver, full=is_full))) <= max_bytes
        assert_same(theirs, state)


def test_an_unfinished_step_makes_the_next_one_full():
    sender, receiver, theirs = pair(state := {"w": normal(9000)}, max_bytes=4096)
    nudge(state["w"], 0.01)
    unfinished = sender.update()
    receiver.apply(next(unfinished))
    with pytest.raises(RuntimeError, match="no whole step"):
        receiver.changed()
    assert nbytes(sync(sender, receiver)) > 18_000 and receiver.step == 3
    assert_same(theirs, state)
    with pytest.raises(RuntimeError, match="a later one has started"):
        next(unfinished)


def test_weights_that_change_before_the_last_message_are_not_sent_as_one_step():
    sender, receiver, theirs = pair(state := {"w": normal(9000)}, max_bytes=4096)
    receiver.apply(next(messages := sender.update()))
    state["w"] += 1
    with pytest.raises(RuntimeError, match="w has changed since step 2 began"):
        next(messages)
    sync(sender, receiver)
    assert_same(theirs, state)


def test_a_copy_yields_what_changed_under_every_name(device):
    model, receiver = Net().to(device), fp8comm.WeightReceiver(device=device)
    sync(sender := fp8comm.WeightSender(torch.compile(model), reference_device="cpu"), receiver)
    assert_same(dict(receiver.changed()), as_bfloat16(model))
    assert not list(receiver.changed())
    for weight in (model.embed.weight, model.hidden.bias):
        weight.data[0] += 1
        sync(sender, receiver)
    names = "embed.weight", "head.weight", "hidden.bias"
    assert_same(dict(receiver.changed()), {name: as_bfloat16(model)[name] for name in names})
    assert_same(receiver.state_dict(), as_bfloat16(model))


def test_tied_weights_reach_untied_ones_but_not_the_reverse():
    model, engine = Net(), Net(is_tied=False).bfloat16()
    sender, receiver = fp8comm.WeightSender(model.state_dict()), fp8comm.WeightReceiver(engine)
    for seed in range(2):
        nudge(model.embed.weight, 0.1, seed, most=2**17)
        sync(sender, receiver)
        assert_same(engine.state_dict(), as_bfloat16(model))
    with pytest.raises(ValueError, match="one tensor here, but two on the sender"):
        sync(fp8comm.WeightSender(engine), fp8comm.WeightReceiver(model.bfloat16()))


def test_without_strict_each_side_may_have_more():
    state, theirs = {"a": normal(5), "b": normal(900)}, {"a": normal(5, seed=1), "c": normal(2)}
    sender, receiver = fp8comm.WeightSender(state), fp8comm.WeightReceiver(theirs, strict=False)
    for _ in range(2):
        state["a"] += 1
        state["b"][7] += 1
        sync(sender, receiver)
        assert_same(theirs, {"a": state["a"], "c": normal(2)})


def test_a_function_chooses_dtypes_and_inference_tensors_are_written():
    state = {"w": torch.randn(40), "router": torch.randn(4), "double": torch.randn(3).double()}
    with torch.inference_mode():
        theirs = zeros_like(state | {name: state[name].half() for name in ("w", "double")})
        sender = fp8comm.WeightSender(state, lambda name: None if name == "router" else torch.half)
    sync(sender, fp8comm.WeightReceiver(theirs))
    assert_same(theirs, {name: x.to(theirs[name].dtype) for name, x in state.items()})


@pytest.mark.parametrize("fmt", FORMAT_NAMES[:-1])
def test_a_format_arrives_as_its_storage_or_its_values(fmt, device):
    state = {"w": torch.randn(2, 70, 131), "bias": torch.randn(70), "spared": torch.randn(4, 4)}
    state = {name: x.to(device) for name, x in state.items()}
    plain = zeros_like({name: x.half() for name, x in state.items()})
    stored = copied(plain) | {"w": fp8comm.QuantizedTensor(fp8comm.quantize(plain["w"], fmt))}
    receivers = *map(fp8comm.WeightReceiver, (plain, stored)), fp8comm.WeightReceiver(device=device)
    options = {"weight_overrides": {"sp*": "exact"}, "max_bytes": 4096}
    sender = fp8comm.WeightSender(state, torch.float16, fmt, **options)
    for _ in range(3):
        state["w"][0, ::9, ::7] *= 1.3
        sync(sender, *receivers)
        wanted = fp8comm.quantize(state["w"].half(), fmt)
        assert_same(
            plain, {name: x.half() for name, x in state.items()} | {"w": wanted.dequantize()}
        )
        for found in (stored["w"], dict(receivers[2].changed())["w"]):
            assert torch.equal(fp8comm.serialize(found), fp8comm.serialize(wanted))


def test_quantized_weights_travel_as_they_are():
    model, engine = (nn.Sequential(nn.Linear(64, 8, dtype=torch.bfloat16)) for _ in range(2))
    fp8comm.quantize_linear_weights(model, "nvfp4")
    sync(fp8comm.WeightSender(model), fp8comm.WeightReceiver(engine))
    assert torch.equal(raw(engine[0].weight), raw(model[0].weight.dequantize()))
    fp8comm.quantize_linear_weights(engine, "mxfp8")
    with pytest.raises(ValueError, match="the message has row-wise nvfp4"):
        sync(fp8comm.WeightSender(model), fp8comm.WeightReceiver(engine))


def test_stored_messages_of_version_1_open():
    receiver = fp8comm.WeightReceiver()
    for step in (1, 2):
        receiver.apply((SAMPLES / f"v1-step-{step}.fp8w").read_bytes())
    found, w = dict(receiver.changed()), torch.arange(600.0).bfloat16()
    w[[3, 520]] = torch.tensor([3.03125, -1.0]).bfloat16()
    assert_same({name: found[name] for name in ("w", "n")}, {"w": w, "n": torch.tensor(2)})
    assert found["q"].dequantize().tolist() == [[6, -3], [247 / 512, 247 / 256]]


@pytest.mark.parametrize(
    ("model", "options", "error", "cause"),
    [
        ([], {}, TypeError, "a module or a state dict"),
        ({1: torch.ones(1)}, {}, TypeError, "must be strings"),
        ({"step": 3}, {}, TypeError, "step must be a torch.Tensor"),
        ({"w": torch.ones(2).to_sparse()}, {}, TypeError, "w must be dense"),
        (nn.Linear(2, 2, device="meta"), {}, ValueError, "weight is on the meta device"),
        ({"w": torch.ones(1).expand(2**40)}, {}, ValueError, "past the limit"),
        ({"w" * 5000: torch.ones(1)}, {"max_bytes": 4096}, ValueError, "too much for a message"),
        (nn.Linear(2, 2), {"dtype": torch.int8}, TypeError, "dtype is bfloat16"),
        (nn.Linear(2, 2), {"dtype": "mxfp8"}, TypeError, "dtype is bfloat16"),
        (nn.Linear(2, 2), {"dtype": torch.float64, "fmt": "fp8"}, ValueError, "fp8 cannot hold"),
        (nn.Linear(2, 2), {"fmt": "mxfp9"}, ValueError, "unknown format"),
        (nn.Linear(2, 2), {"max_bytes": 2**31}, ValueError, "4 KiB to 1 GiB"),
        (nn.Linear(2, 2), {"reference_device": "meta"}, ValueError, "None or 'cpu'"),
    ],
)
def test_a_bad_argument_is_named(model, options, error, cause):
    with pytest.raises(error, match=cause):
        fp8comm.WeightSender(model, **options)


def test_a_model_that_changed_shape_loses_no_step():
    sender, receiver, theirs = pair(state := {"w": normal(6)})
    kept, state["w"] = state["w"], normal(7)
    with pytest.raises(ValueError, match="make a new WeightSender"):
        sender.update()
    state["w"] = kept + 1
    sync(sender, receiver)
    assert_same(theirs, state)


def test_what_cannot_be_written_in_place_is_refused():
    with pytest.raises(ValueError, match="expanded or a negated view"):
        sync(
            fp8comm.WeightSender({"w": normal(4)}),
            fp8comm.WeightReceiver({"w": normal(1).expand(4)}),
        )
    model = nn.Linear(2, 2)
    model.register_state_dict_post_hook(
        lambda _, state, *rest: state.update(bias=state["bias"] + 0)
    )
    with pytest.raises(ValueError, match="makes a new bias"):
        fp8comm.WeightReceiver(model)
