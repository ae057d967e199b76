"""The native kernels against the reference, byte for byte, on launches drawn from fixed seeds."""

import random

import pytest
import torch

import fp8comm
from fp8comm.formats import DTYPES, FORMAT_NAMES
from tests.unit.kernels.backends import (
    assert_same_bits,
    native_builds,
    on_every_backend,
    round_trip,
)
from tests.unit.kernels.cases import check, random_case, variants
from tests.unit.kernels.messages import Layout, normal

KERNELS = ("pack", "unpack", "reduce")


@pytest.mark.parametrize("name", FORMAT_NAMES)
@pytest.mark.parametrize("kernel", KERNELS)
def test_native_writes_the_bytes_of_the_reference(kernel, name, device):
    formats = variants(name)
    for seed in range(48 if kernel == "pack" else 24):
        rng = random.Random(f"{kernel} {name} {seed}")
        check(random_case(rng, kernel, formats[seed % len(formats)]), device)


@pytest.mark.parametrize("name", FORMAT_NAMES)
@pytest.mark.parametrize("kernel", KERNELS)
def test_thousands_of_rows_shorter_than_a_block(kernel, name, device):
    for cols in (*range(1, 10), 15, 17, 27, 33, 65):
        rng = random.Random(f"short {kernel} {name} {cols}")
        check(random_case(rng, kernel, rng.choice(variants(name)), 9000, cols), device)


@pytest.mark.parametrize("neighbour", [0.0, torch.nan, -torch.inf])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_the_amax_of_a_long_row_is_found_wherever_it_lies(dtype, neighbour, device):
    x = normal(1, 140_001, dtype=dtype).to(device)
    for place in (*range(0, x.numel(), 8191), x.numel() - 1):
        peaked = x.clone()
        peaked[0, place], peaked[0, place - 1] = -77, neighbour
        for name, build in native_builds(device).items():
            with build:
                assert fp8comm.quantize(peaked, "nvfp4").amax == 77, (name, place)


@pytest.mark.parametrize("name", FORMAT_NAMES)
@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.slow
def test_many_more_and_larger_launches(kernel, name, device):
    formats = variants(name)
    for seed in range(200):
        rng = random.Random(f"more {kernel} {name} {seed}")
        size = 600_000 if seed % 20 == 0 else 20_000
        check(random_case(rng, kernel, formats[seed % len(formats)], size), device)


@pytest.fixture
def set_threads():
    previous = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(previous)


@pytest.mark.parametrize("shape", [(259, 1601), (1, 400_001), (128, 4096)])
@pytest.mark.parametrize("name", FORMAT_NAMES)
def test_a_launch_shared_among_threads_writes_the_same_bytes(name, shape, device, set_threads):
    x = normal(*shape, dtype=torch.bfloat16).to(device)
    x[-1, -1], x[0, 5] = 300, torch.inf
    layout = Layout(name, shape, x.dtype)

    def compute():
        message = layout.pack(x)
        total = layout.reduce([message, None], x, torch.empty_like(x))
        return message, layout.unpack(message, x.dtype), total

    set_threads(1)
    expected = on_every_backend(device, compute)
    set_threads(3)
    for actual, wanted in zip(compute(), expected, strict=True):
        assert_same_bits(actual.cpu(), wanted)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("name", FORMAT_NAMES)
def test_views_that_start_off_a_vector_boundary(name, dtype, device):
    x = normal(17, 256, dtype=dtype).to(device)
    expected = round_trip(x, name, device)
    for shift in (1, 3):
        memory = torch.zeros(x.numel() + 8, dtype=dtype, device=device)
        view = memory[shift : shift + x.numel()].view(x.shape)

        def compute(view=view):
            q = fp8comm.quantize(view.copy_(x), name)
            return q.data, q.scale_inv, q.dequantize(out=view).clone()

        for actual, wanted in zip(on_every_backend(device, compute), expected, strict=True):
            assert_same_bits(actual, wanted)
        assert not memory[:shift].any() and not memory[shift + x.numel() :].any()
