"""`all_gather_matmul` and the styles, with quantized weights."""

import contextlib
import warnings

import pytest
import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Replicate, Shard, parallel
from torch.distributed.tensor.parallel import parallelize_module

import fp8comm
from fp8comm import _torch_private
from fp8comm.overlap import scaled
from fp8comm.transport import GlooTransport
from tests.distributed import oracle


@pytest.fixture(autouse=True)
def products(monkeypatch):
    """The rows of each scaled matmul but the trial ones."""
    rows, stock = [], _torch_private.scaled_mm

    def counted(a, b, *rest):
        rows.extend([len(a.codes)] * (a.codes.shape[1] not in (256, 512)))
        return stock(a, b, *rest)

    monkeypatch.setattr(_torch_private, "scaled_mm", counted)
    monkeypatch.setattr(scaled, "_warned", set())
    monkeypatch.setattr(GlooTransport, "chunk_bytes", 2048)
    return rows


@contextlib.contextmanager
def decoding_warnings():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield (said := [])
    said += [str(each.message) for each in caught if "decodes its quantized" in str(each.message)]


def is_scaled(fmt, device, dtype=torch.bfloat16):
    return scaled._has_kernel(*[fp8comm.get_format(fmt)] * 2, dtype, device)


def assert_close(found, expected):
    assert found.shape == expected.shape
    assert oracle.relative_error(found, expected) < 2**-7


@pytest.mark.parametrize("method", ["ring_exchange", "bulk"])
@pytest.mark.parametrize("form", ["fp8", "fp8_row", "fp8_block", "mxfp8", "nvfp4", "int8_block"])
def test_it_multiplies_the_bytes_or_says_once_that_it_decodes(
    form, method, group, device, rank, size, products
):
    xs = [oracle.values(r, (2, 20 * (r != 1) + 2 * r * (r != 1), 128)) for r in range(size)]
    weight, options = oracle.values(9, (48, 128)), {"dim": 1, "method": method, "group": group}
    stored = fp8comm.quantize(weight.to(device), form)
    with decoding_warnings() as said:
        for given in (stored.t(), fp8comm.QuantizedTensor(stored).t()):
            y = fp8comm.all_gather_matmul(xs[rank].to(device), given, form, **options)
            assert_close(
                y, oracle.gathered(xs, form, 1, torch.float32) @ oracle.decoded(weight, form).t()
            )
    tokens = 2 * sum(x.shape[1] for x in xs)
    assert (sum(products), len(said)) == ((2 * tokens, 0) if is_scaled(form, device) else (0, 1))


@pytest.mark.parametrize("form", ["fp8", "mxfp8"])
def test_a_list_mixes_plain_weights_and_either_copy(form, device, rank, size):
    xs, w = oracle.everyone(size, (16, 64)), oracle.values(9, (64, 32))
    weights = [
        w.to(device),
        *(fp8comm.quantize(w.to(device), form, columnwise=c) for c in (True, False)),
    ]
    with decoding_warnings() as said:
        ys = fp8comm.all_gather_matmul(fp8comm.quantize(xs[rank].to(device), form), weights)
    decoded = [w.float(), oracle.decoded(w.t(), form).t(), oracle.decoded(w, form)]
    for y, each in zip(ys, decoded, strict=True):
        assert_close(y, oracle.gathered(xs, form, dtype=torch.float32) @ each)
    assert any("run along N" in each for each in said) == (form == "mxfp8")


@pytest.mark.ranks(2)
def test_a_weight_that_does_not_fit_is_refused_on_all_ranks(device, rank):
    x = torch.ones(4, 64, device=device)
    weight = fp8comm.quantize(torch.ones(32, 64, device=device), "fp8")
    with pytest.raises(fp8comm.MismatchError, match=r"on rank 1.*pass weight.t\(\)"):
        fp8comm.all_gather_matmul(x, weight if rank else weight.t(), "fp8")


@pytest.mark.ranks(2)
@pytest.mark.parametrize("overlap", [None, {}])
@pytest.mark.parametrize("form", ["fp8", "mxfp8"])
def test_a_style_quantizes_its_weight_for_the_forward_pass_alone(
    form, overlap, device, rank, products
):
    mesh, xs = (
        DeviceMesh.from_group(torch.distributed.group.WORLD, device.type),
        oracle.everyone(2, (16, 64)),
    )
    results = []
    for opts_in in (False, True):
        torch.manual_seed(0)
        layer = torch.nn.Linear(64, 64, dtype=torch.bfloat16)
        weight, bias = (each.detach().chunk(2)[rank] for each in layer.parameters())
        options = {
            "activations": form,
            "overlap": overlap,
            "layer": "fc1",
            "scaled_matmul": opts_in,
        }
        parallelize_module(
            layer.to(device), mesh, fp8comm.ColwiseParallel(input_layouts=Shard(0), **options)
        )
        x = xs[rank].to(device).clone().requires_grad_()
        with decoding_warnings():
            (y := layer(x)).backward(oracle.values(rank, y.shape).to(device))
        results.append([x.grad, *(each.grad.to_local() for each in layer.parameters())])
    gathered = oracle.gathered(xs, form, dtype=torch.float32)
    assert_close(y.detach(), gathered @ oracle.decoded(weight, form).t() + bias)
    assert sum(products) == 32 * is_scaled(form, device)
    for plain, opted in zip(*results, strict=True):
        oracle.assert_same(opted, plain)


@pytest.mark.ranks(2)
@pytest.mark.unchecked
def test_a_compiled_block_shares_one_gather_and_still_sees_its_input(device, rank):
    class Block(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.up = torch.nn.Linear(64, 128, bias=False)

        def forward(self, x):
            return self.up(x) + x

    torch.manual_seed(0)
    mesh, xs = (
        DeviceMesh.from_group(torch.distributed.group.WORLD, device.type),
        oracle.everyone(2, (16, 64), torch.float32),
    )
    model = torch.nn.Sequential(Block().to(device))
    weight = model[0].up.weight.detach().chunk(2)[rank].cpu()
    prepare = parallel.PrepareModuleInput(
        input_layouts=Shard(0), desired_input_layouts=Replicate(), use_local_output=True
    )
    plan = {"0": prepare, "0.up": parallel.ColwiseParallel()}
    fp8comm.register_tp(model, mesh, plan, activations="fp8", scaled_matmul=True)
    gathered = oracle.gathered(xs, "fp8")
    for run in (model, torch.compile(model, backend="aot_eager", fullgraph=True)):
        assert_close(
            run(xs[rank].to(device)).detach(),
            gathered @ oracle.decoded(weight, "fp8").t() + gathered,
        )
    with pytest.raises(ValueError, match="give their format"):
        fp8comm.ColwiseParallel(scaled_matmul=True)
