"""Which of a stage's several outputs are quantized."""

import pytest
import torch
from torch import nn
from torch.distributed import pipelining

import fp8comm
from tests.distributed import oracle
from tests.distributed.oracle import assert_same

pytestmark = pytest.mark.ranks(2)
SHAPE = (4, 64)
KNOWS_GRADIENTS = torch.__version__ >= "2.12"
VALUES = {
    "hidden": oracle.values(0, SHAPE, torch.float32),
    "bias": oracle.values(1, SHAPE, torch.float32),
    "mask": torch.full(SHAPE, torch.finfo().min).triu(1),
    "positions": torch.arange(1000.0, 1064.0).repeat(4, 1),
}
VALUES["masked_bias"] = VALUES["bias"] + VALUES["mask"]
TRAINED = ("hidden", "bias", "masked_bias")
FORMATS = {"activations": "mxfp4", "grads": "nvfp4"}


class Source(nn.Module):
    def __init__(self, names):
        super().__init__()
        self.names = names
        self.values = nn.ParameterDict(
            {name: nn.Parameter(VALUES[name].clone(), name in TRAINED) for name in names}
        )

    def forward(self, _):
        return tuple(self.values[name].clone() for name in self.names)


class Sink(Source):
    """Notes what arrives. Each input's gradient is that input's true value."""

    def forward(self, *inputs):
        arrived = dict(zip(self.names, inputs, strict=True))
        self.seen = {name: x.detach().clone() for name, x in arrived.items()}
        return sum(x * self.values[name] * (name in TRAINED) for name, x in arrived.items())


def pipeline(names, rank, device, **formats):
    module = (Source, Sink)[rank](names).to(device)
    stage = fp8comm.PipelineStage(module, rank, 2, device, **formats)
    schedule = pipelining.ScheduleGPipe(stage, 1, lambda y, _: y.sum())

    def run(method):
        x = torch.zeros(SHAPE, device=device)
        getattr(schedule, method)(*[x] * (rank == 0), target=x)

    return module, run


def check(module, activations, grads=None):
    """The dicts give the format of each output that is not exact."""
    for name in module.names:
        if isinstance(module, Sink):
            fmt = activations.get(name)
            assert_same(module.seen[name], oracle.decoded(VALUES[name], fmt or "exact"))
        elif grads is not None and name in TRAINED:
            found = module.values[name].grad
            assert_same(found, oracle.decoded(VALUES[name], grads.get(name, "exact")))


@pytest.mark.parametrize(
    "names",
    [("hidden", "mask", "positions", "bias")]
    + [("positions", "mask", "hidden", "bias")] * KNOWS_GRADIENTS,
    ids="-".join,
)
def test_only_the_first_float_that_needs_a_gradient_is_quantized(names, rank, device):
    module, run = pipeline(names, rank, device, **FORMATS)
    run("step")
    check(module, {"hidden": "mxfp4"}, {"hidden": "nvfp4"})
    with torch.no_grad():
        run("eval")
    check(module, {"hidden": "mxfp4"})


def test_the_default_is_int8_cubic(rank, device):
    module, run = pipeline(("hidden", "mask", "positions"), rank, device)
    run("step")
    check(module, {"hidden": "int8_cubic"}, {"hidden": "int8_cubic"})


def test_without_gradients_the_first_float_is_quantized(rank, device):
    module, run = pipeline(("bias", "hidden", "mask", "positions"), rank, device, **FORMATS)
    with torch.no_grad():
        run("eval")
    check(module, {"bias": "mxfp4"})


if KNOWS_GRADIENTS:

    def test_a_frozen_stage_is_not_quantized_in_training(rank, device):
        module, run = pipeline(("mask", "hidden"), rank, device, **FORMATS)
        module.requires_grad_(rank == 1)
        run("step")
        check(module, {})


@pytest.mark.parametrize(
    "first, method, evidence",
    [
        ("mask", "eval", "only whole numbers"),
        ("positions", "eval", "only whole numbers"),
        ("masked_bias", "eval", "as an additive mask does"),
        ("masked_bias", "step", "as an additive mask does"),
    ],
)
def test_a_mask_in_the_place_of_the_activations_is_refused(
    first, method, evidence, rank, device, monkeypatch
):
    _, run = pipeline((first, "hidden"), rank, device)
    refusal = pytest.raises(ValueError, match=f"output 0, but that holds .*{evidence}")
    if rank == 1:  # It would wait for what is never sent.
        monkeypatch.setattr(fp8comm.PipelineStage, "get_fwd_recv_ops", lambda *_: 1 / 0)
        refusal = pytest.raises(ZeroDivisionError)
    with refusal, torch.set_grad_enabled(method == "step"):
        run(method)


def test_lists_name_a_format_for_each_output(rank, device):
    # The last stage has outputs of its own, and sends none.
    formats = {
        "activations": [None, "mxfp8", fp8comm.get_format("fp8", element="e5m2"), None],
        "grads": ["mxfp4", None, "nvfp4", "mxfp4"],
    }
    names = ("mask", "hidden", "bias", "positions")
    module, run = pipeline(names, rank, device, **formats if rank == 0 else {})
    run("step")
    check(module, dict(zip(names, formats["activations"], strict=True)), {"bias": "nvfp4"})


def test_a_list_that_does_not_fit_is_refused_on_all_ranks(rank, device):
    _, run = pipeline(("hidden", "mask"), rank, device, grads=["mxfp8"])
    with pytest.raises(fp8comm.MismatchError, match="stage 0 has 2 outputs, but grads= lists 1"):
        run("step")
