"""The styles on single modules: layouts, what they send and save, and bad arguments."""

import itertools

import pytest
import torch
from torch import nn
from torch.distributed.tensor import (
    DTensor,
    Partial,
    Replicate,
    Shard,
    distribute_tensor,
    parallel,
)
from torch.distributed.tensor.parallel import parallelize_module

import fp8comm
from fp8comm.runtime.control import agreement
from tests.distributed import oracle
from tests.distributed.parallel.tp import models
from tests.distributed.parallel.tp.models import assert_close, results

pytestmark = pytest.mark.ranks(2, 3)
EXACT = {"activations": "exact", "grads": "exact"}
LAYOUTS = [Replicate(), Shard(0), Shard(1), Shard(2)]


def linear(device="cpu", features=(64, 38), bias=True):
    torch.manual_seed(0)
    return nn.Linear(*features, bias=bias).to(device)


def tensors(device="cpu", tokens=7):
    return [oracle.values(0, (4, tokens, n), torch.float32, n).to(device) for n in (64, 38)]


def passes(module, x, grad):
    y = module(x.requires_grad_())
    y.backward(grad)
    return results(module, x, y)


@pytest.mark.parametrize("overlap", ["off", "rings", "pipelines"])
@pytest.mark.parametrize("style", ["ColwiseParallel", "RowwiseParallel"])
def test_every_pair_of_layouts_equals_one_process(style, overlap, world, device):
    truth = passes(linear(), *tensors())
    options = {"overlap": models.OVERLAPS[overlap], "layer": "fc1" if style[0] == "C" else "fc2"}
    for before, after in itertools.product(LAYOUTS, LAYOUTS):
        layouts = {"input_layouts": before, "output_layouts": after, "use_local_output": False}
        module = linear(device)
        parallelize_module(module, world, getattr(fp8comm, style)(**layouts, **EXACT, **options))
        x, grad = (
            distribute_tensor(each, world, [layout], src_data_rank=None)
            for each, layout in zip(tensors(device), (before, after), strict=True)
        )
        assert module(x).placements == (after,)
        assert_close(passes(module, x, grad), truth)


@pytest.mark.parametrize("fmt", [fmt for fmt in oracle.FORMATS if fmt != "exact"])
def test_quantized_is_within_the_formats_error(fmt, world, device):
    # Each result of a single layer depends on one quantized collective.
    x, grad = tensors(tokens=37)
    once = oracle.relative_error(oracle.decoded(x, fmt), x)
    truth = passes(linear(bias=False), x.clone(), grad)
    for overlap, is_column in itertools.product(("off", "rings", "pipelines"), (True, False)):
        layouts = (Shard(1), Shard(2)) if is_column else (Shard(2), Shard(1))
        style = (fp8comm.ColwiseParallel if is_column else fp8comm.RowwiseParallel)(
            input_layouts=layouts[0],
            output_layouts=layouts[1],
            use_local_output=False,
            activations=fmt,
            grads=fmt,
            overlap=models.OVERLAPS[overlap],
            layer="fc1" if is_column else "fc2",
        )
        module = parallelize_module(linear(device, bias=False), world, style)
        shards = (
            distribute_tensor(each.to(device), world, [layout], src_data_rank=None)
            for each, layout in zip((x, grad), layouts, strict=True)
        )
        found = models.errors(passes(module, *shards), truth)
        assert all(once / 2 < error < 1.1 * once for error in found.values()), (once, found)


@pytest.mark.parametrize("style", ["ColwiseParallel", "RowwiseParallel"])
def test_parameters_and_gradients_are_those_of_torchs_style(style, world, device):
    ours, stock = linear(device, (48, 36)), linear(device, (48, 36))
    parallelize_module(ours, world, getattr(fp8comm, style)(input_layouts=Replicate(), **EXACT))
    parallelize_module(stock, world, getattr(parallel, style)(input_layouts=Replicate()))
    for module in (ours, stock):
        module(oracle.values(0, (48,), torch.float32).to(device)).square().sum().backward()
    assert ours.state_dict().keys() == stock.state_dict().keys()
    for mine, theirs in zip(ours.parameters(), stock.parameters(), strict=True):
        assert type(mine) is DTensor and mine.placements == theirs.placements
        assert mine.grad.placements == mine.placements
        oracle.assert_same(mine.to_local(), theirs.to_local())
        torch.testing.assert_close(mine.grad.full_tensor(), theirs.grad.full_tensor())


@pytest.mark.parametrize("overlap", ["off", "defaults", "rings"])
def test_local_shards_may_have_any_lengths(overlap, mesh, device, rank, size):
    lengths = [0, 9, 4][:size]
    options = {"overlap": models.OVERLAPS[overlap], "layer": "qkv", **EXACT}
    style = fp8comm.ColwiseParallel(input_layouts=Shard(1), output_layouts=Replicate(), **options)
    module = parallelize_module(linear(device), mesh, style)
    x, grad = tensors(device, sum(lengths))
    actual = passes(module, x.split(lengths, 1)[rank].clone(), grad)
    truth = passes(linear(), *tensors(tokens=sum(lengths)))
    mine = truth.pop("input.grad").split(lengths, 1)[rank]
    torch.testing.assert_close(actual.pop("input.grad"), mine)
    assert_close(actual, truth)


def test_declared_even_shards_are_compared_only_once(world, device, monkeypatch, size):
    exchanges, exchange = [], agreement._gather_frames
    monkeypatch.setattr(agreement, "_gather_frames", lambda *a: exchanges.append(1) or exchange(*a))
    model = models.build(device)
    fp8comm.register_tp(model, world, models.sequence_plan(), **EXACT, agree=False)
    models.step(model, world, 13, Shard(1))
    assert exchanges
    exchanges.clear()
    assert_close(models.step(model, world, 23, Shard(1)), models.expected(23))
    assert not exchanges


def test_a_false_declaration_is_caught_at_the_first_call(world, device, rank):
    style = fp8comm.ColwiseParallel(input_layouts=Shard(0), agree=False, **EXACT)
    module = parallelize_module(linear(device), world, style)
    with pytest.raises(fp8comm.MismatchError, match=r"lengths along dim 0 are \[2, 3.*leave agree"):
        module(torch.ones(2 + rank, 64, device=device))


@pytest.mark.parametrize(
    ("shape", "dtype", "cause"),
    [
        ((2, 5, 63), torch.float32, "takes 64 features, but its input has shape"),
        ((3, 5, 64), torch.float32, "same shape, apart from dim 1"),
        ((2, 5, 64), torch.float16, "input is torch.float16, but the weight is torch.float32"),
        ((2, 5, 64), torch.float64, "must be float32, float16 or bfloat16"),
        ((2, 50, 64), torch.float32, "max_tokens=99; raise max_tokens"),
    ],
)
def test_one_ranks_bad_input_raises_on_all(shape, dtype, cause, world, device, rank, size):
    style = fp8comm.ColwiseParallel(
        input_layouts=Shard(1), buffers=fp8comm.Userbuffers(99), **EXACT
    )
    module, good = parallelize_module(linear(device), world, style), torch.ones(2, 5, 64)
    with pytest.raises(ValueError, match=cause):
        module((torch.ones(shape, dtype=dtype) if rank == 1 else good).to(device))
    assert module(good.to(device)).shape[:2] == (2, 5 * size)


def test_ranks_with_other_configurations_are_told(world, device, rank):
    overlap = {"fc2_fprop": {"num_splits": 2 + rank}}
    module = linear(device)
    parallelize_module(module, world, fp8comm.RowwiseParallel(overlap=overlap, layer="fc2"))
    with pytest.raises(fp8comm.MismatchError, match=r"pipeline in 2.*pipeline in 3"):
        module(torch.ones(5, module.weight.to_local().shape[1], device=device))


@pytest.mark.parametrize("saved_as", [None, "nvfp4"])
def test_only_the_quantized_shard_is_saved_and_gathered_again(saved_as, world, device, rank, size):
    overlap = {"fc1_dgrad": {"format": saved_as}}
    style = fp8comm.ColwiseParallel(
        input_layouts=Shard(0), activations="mxfp8", grads="mxfp4", overlap=overlap, layer="fc1"
    )
    module = parallelize_module(linear(device, (64, 36), bias=False), world, style)
    xs, saved = oracle.everyone(size, (16, 64), torch.float32), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        y = module(xs[rank].to(device))
    held = sum(each.untyped_storage().nbytes() for each in saved[1:])  # The first is the weight.
    assert held == fp8comm.quantize(xs[rank], saved_as or "mxfp8").nbytes

    grad = oracle.values(rank, y.shape, torch.float32)
    y.backward(grad.to(device))
    truth = grad.t() @ oracle.gathered(xs, saved_as or "mxfp8")
    assert oracle.relative_error(module.weight.grad.to_local(), truth) < 1e-6


@pytest.mark.parametrize(("wgrad", "gathers"), [(None, 1), ("exact", 2)])
def test_the_weight_gradient_gathers_again_only_in_another_format(wgrad, gathers, world, size):
    overlap = {"fc2_wgrad": {"format": wgrad}}
    style = fp8comm.RowwiseParallel(
        output_layouts=Shard(0), grads="mxfp8", overlap=overlap, layer="fc2"
    )
    module = parallelize_module(linear(world.device_type, (36, 64)), world, style)
    x = oracle.values(1, (4 * size, 36 // size), torch.float32)
    grads = oracle.everyone(size, (4, 64), torch.float32)
    y = module(x.to(models.device_of(world)).requires_grad_())
    with fp8comm.count() as sent:
        y.backward(grads[world.get_local_rank()].to(y.device))
    assert sent.calls == gathers
    truth = oracle.gathered(grads, wgrad or "mxfp8").t() @ x
    assert oracle.relative_error(module.weight.grad.to_local(), truth) < 1e-6


@pytest.mark.parametrize("frozen", ["weight", "bias", "attention", "norm"])
def test_frozen_parameters_get_no_gradient(frozen, world, device):
    model = models.build(device)
    fp8comm.register_tp(model, world, models.sequence_plan(), **EXACT, overlap={})
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(frozen not in name)
    actual = models.step(model, world, 13, Shard(1))
    assert_close(actual, {k: v for k, v in models.expected(13).items() if frozen not in k})
    assert all((p.grad is None) == (frozen in name) for name, p in model.named_parameters())


def test_an_output_can_be_changed_in_place(world, device):
    for style in (fp8comm.ColwiseParallel, fp8comm.RowwiseParallel):
        layouts = {"input_layouts": Replicate(), "output_layouts": Replicate()}
        model = nn.Sequential(linear(device), nn.ReLU(inplace=True))
        parallelize_module(model[0], world, style(**layouts, **EXACT))
        truth = passes(nn.Sequential(linear(), nn.ReLU()), *tensors())
        assert_close(passes(model, *tensors(device)), truth)


def test_a_result_that_torch_is_still_reducing_is_waited_for(world, device, size):
    module = parallelize_module(
        linear(device),
        world,
        fp8comm.ColwiseParallel(input_layouts=Shard(1), output_layouts=Replicate(), **EXACT),
    )
    x, _ = tensors(device)
    pending = DTensor.from_local(x, world, [Partial()]).redistribute(
        placements=[Shard(1)], async_op=True
    )
    assert oracle.relative_error(module(pending), linear()(x.cpu() * size)) < 1e-6


class Doubled(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


@pytest.mark.parametrize(
    ("make", "x", "cause"),
    [
        (lambda: nn.Embedding(12, 6), torch.arange(12), "Embedding is not an nn.Linear"),
        (lambda: Doubled(12, 6), torch.ones(12), "Doubled has a forward of its own"),
    ],
)
def test_other_modules_get_torchs_style_and_a_warning(make, x, cause, world, device):
    torch.manual_seed(0)
    module = make().to(device)
    truth = module(x.to(device))
    with pytest.warns(UserWarning, match=cause):
        parallelize_module(
            module, world, fp8comm.RowwiseParallel(input_layouts=Replicate(), **EXACT)
        )
    torch.testing.assert_close(module(x.to(device)), truth)


@pytest.mark.ranks(1)
@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"activations": "mxfp9"}, "did you mean"),
        ({"overlap": {}}, "needs layer='qkv' or 'fc1'"),
        ({"layer": "fc2"}, "is 'qkv' or 'fc1', not 'fc2'"),
        ({"layer": "qvk"}, "did you mean 'qkv'"),
        ({"buffers": 4096}, "buffers must be Userbuffers"),
        ({"input_layout": Shard(1)}, "input_layout"),
    ],
)
def test_bad_arguments_are_refused(options, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        fp8comm.ColwiseParallel(**options)
