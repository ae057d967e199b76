"""Tensors without memory: none of their pointers may reach native code, which would crash."""

import pytest
import torch
from torch._subclasses import FakeTensor, FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing._internal.two_tensor import TwoTensor

import fp8comm
from fp8comm import _C, kernels, quantize
from tests.unit.kernels.messages import Layout, as_packed
from tests.unit.storage.helpers import assert_same_storage, every_format, values

STAND_INS = {
    "fake": lambda x: FakeTensorMode().from_tensor(x),
    "functional": torch._to_functional_tensor,
    "wrapper": lambda x: TwoTensor(x, x),
    "zero": lambda x: torch._efficientzerotensor(x.shape, dtype=x.dtype),
}


@pytest.fixture
def no_launch(monkeypatch):
    monkeypatch.setattr(_C.cpu, "run", lambda *_: pytest.fail("native code was called"))


@every_format
@pytest.mark.parametrize("made", ["inside", "before"])
def test_under_fake_tensor_mode_results_have_the_real_ones_shapes(fmt, made, request):
    x = values(6, 200)
    real = quantize(x, fmt)
    request.getfixturevalue("no_launch")
    with FakeTensorMode(allow_non_fake_inputs=True):
        fake = quantize(torch.empty_like(x) if made == "inside" else x, fmt)
        decoded = (fake if made == "inside" else real).dequantize()
    assert isinstance(fake.data, FakeTensor) and isinstance(decoded, FakeTensor)
    assert (fake.nbytes, fake.scale_inv.shape) == (real.nbytes, real.scale_inv.shape)
    assert (decoded.shape, decoded.dtype) == (x.shape, x.dtype)


def test_fake_tensor_mode_changes_no_real_output_or_state():
    x, rounding = values(6, 200), fp8comm.StochasticRounding()
    doubled, q, out = 2 * x, quantize(x, "fp8"), torch.zeros_like(x)
    with FakeTensorMode(allow_non_fake_inputs=True):
        quantize(doubled, "fp8", out=q, rounding=rounding)
        q.dequantize(out=out)
    assert_same_storage(q, quantize(x, "fp8"))
    assert not out.any() and rounding.state_dict()["calls"] == 0


def test_fake_values_cannot_fill_real_memory(no_launch):
    with FakeTensorMode():
        x = torch.empty(4, 32)
        q = quantize(x, "mxfp8")
    for call in (lambda: quantize(x, "mxfp8"), q.dequantize):
        with pytest.raises(TypeError, match="has no memory"):
            call()
    with pytest.raises(ValueError, match="has no bytes"):
        fp8comm.serialize(q)


def test_a_trace_is_refused_since_its_graph_would_lack_the_kernel(no_launch):
    with pytest.raises(TypeError, match="is a FakeTensor"):
        make_fx(lambda x: quantize(x, "mxfp8").data, tracing_mode="fake")(torch.ones(4, 32))


@pytest.mark.parametrize("transform", [torch.func.functionalize, torch.func.vmap, torch.func.grad])
def test_function_transforms_are_refused(transform, no_launch):
    with pytest.raises(TypeError, match="no memory of its own"):
        transform(lambda x: quantize(x, "mxfp8").dequantize().sum())(torch.ones(4, 32))


@pytest.mark.parametrize("kind", STAND_INS)
@pytest.mark.parametrize("which", ["tensor", "message"])
def test_every_kernel_refuses_a_stand_in(kind, which, no_launch):
    layout = Layout("nvfp4", (4, 32), torch.float32)
    buffers = {"tensor": torch.ones(5, 32), "message": torch.zeros(256, dtype=torch.uint8)}
    buffers[which] = STAND_INS[kind](buffers[which])
    # A view of a stand-in has a pointer that is not null.
    table, x, packed = layout.table, buffers["tensor"][1:], as_packed(buffers["message"][16:])
    for launch in (
        lambda: kernels.amax(table, x, packed),
        lambda: kernels.pack(table, x, packed),
        lambda: kernels.unpack(table, packed, x),
        lambda: kernels.reduce(table, packed, x, x),
    ):
        with pytest.raises(TypeError, match="has no memory"):
            launch()


def test_only_real_memory_is_given_huge_pages(monkeypatch):
    advised = []
    monkeypatch.setattr(_C.cpu, "advise_huge_pages", lambda *span: advised.append(span))

    def allocate(*_):
        return kernels.empty((8 << 20,), torch.uint8, torch.device("cpu"))

    with FakeTensorMode():
        allocate()
    torch.func.functionalize(allocate)(torch.ones(1))
    real = allocate()
    assert advised == [(real.data_ptr(), real.nbytes)]
