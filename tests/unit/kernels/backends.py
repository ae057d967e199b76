"""The implementations of the kernels that a device has."""

import contextlib
from typing import NamedTuple

import torch

import fp8comm
from fp8comm import _C


@contextlib.contextmanager
def instruction_set(name):
    previous = _C.cpu.instruction_set()
    _C.cpu.set_instruction_set(name)
    try:
        yield
    finally:
        _C.cpu.set_instruction_set(previous)


def native_builds(device):
    """A context to enter for each build of the native kernels, by name."""
    if device.type != "cpu":
        return {device.type: contextlib.nullcontext()}
    return {name: instruction_set(name) for name in _C.cpu.instruction_sets()}


def on_every_backend(device, compute):
    """Returns the tensors of `compute()`, on which the reference and each native build agree."""
    with fp8comm.use_backend("reference"):
        expected = [tensor.cpu() for tensor in compute()]
    for name, build in native_builds(device).items():
        with build:
            for actual, wanted in zip(compute(), expected, strict=True):
                assert_same_bits(actual.cpu(), wanted, name)
    return expected


class RoundTrip(NamedTuple):
    data: torch.Tensor
    scales: torch.Tensor
    values: torch.Tensor


def round_trip(x, fmt, device, dtype=None, **options):
    """Quantize and dequantize, on every backend."""
    x = x.to(device)

    def compute():
        q = fp8comm.quantize(x, fmt, **options)
        return q.data, q.scale_inv, q.dequantize(dtype)

    return RoundTrip(*on_every_backend(device, compute))


def assert_same_bits(actual, expected, label="actual"):
    """Zeros keep their sign and NaNs their place, but one NaN is as good as another."""
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    differs = _bits(actual) != _bits(expected)
    if differs.any():
        differs &= ~(actual.isnan() & expected.isnan())
    assert not differs.any(), (
        f"{label} has {actual[differs][:8].tolist()} for {expected[differs][:8].tolist()}, "
        f"at {differs.nonzero()[:8].tolist()}"
    )


def _bits(tensor):
    return tensor.view({1: torch.uint8, 2: torch.int16, 4: torch.int32}[tensor.itemsize])
