"""The CUDA source against the reference, on each kind of GPU and in both orders of threads."""

import itertools
import random

import pytest
import torch

from fp8comm import kernels
from fp8comm.formats import FORMAT_NAMES, get_format
from fp8comm.kernels import Packed, PackOptions
from tests.cuda.launches import CPU, case_of, dense_table, quantize, with_residual
from tests.unit.kernels.backends import round_trip
from tests.unit.kernels.cases import (
    check,
    check_combinations,
    documented_combinations,
    every_value,
    random_case,
    variants,
)

# sm_80 converts FP8 in software, sm_89 has the least shared memory, and sm_100 converts FP4.
GPUS = list(itertools.product((90, 80, 89, 100), (False, True)))
QUANTIZING = [name for name in FORMAT_NAMES if not get_format(name).is_exact]


@pytest.mark.parametrize("name", FORMAT_NAMES)
@pytest.mark.parametrize("kernel", ["pack", "unpack", "reduce"])
@pytest.mark.parametrize("seeds", [range(12), pytest.param(range(12, 96), marks=pytest.mark.slow)])
def test_random_launches(gpu, kernel, name, seeds):
    for seed in seeds:
        rng = random.Random(f"shim {kernel} {name} {seed}")
        gpu.capability, gpu.backwards = GPUS[seed % len(GPUS)]
        check(random_case(rng, kernel, rng.choice(variants(name))), CPU)


@pytest.mark.parametrize("name", QUANTIZING)
@pytest.mark.parametrize("kernel", ["pack", "unpack", "reduce"])
@pytest.mark.parametrize("seeds", [range(8), pytest.param(range(8, 64), marks=pytest.mark.slow)])
def test_random_aligned_launches(gpu, kernel, name, seeds):
    for seed in seeds:
        rng = random.Random(f"aligned {kernel} {name} {seed}")
        gpu.capability, gpu.backwards = GPUS[seed % len(GPUS)]
        check(random_case(rng, kernel, rng.choice(variants(name)), 20_000, layout="aligned"), CPU)


@pytest.mark.parametrize("name", [name for name in QUANTIZING if not get_format(name).is_rotated])
@pytest.mark.parametrize("shift", [0, 1])
def test_only_a_misaligned_tensor_is_staged_in_shared_memory(gpu, name, shift):
    table = dense_table(name, [(3, 2048)], peers=2)
    summing = dense_table(name, [(3, 2048)], peers=2, own=1)
    x = torch.ones(2 * 3 * 2048 + 1, dtype=torch.bfloat16)[shift:]
    message, out = torch.zeros(table.extents.message, dtype=torch.uint8), torch.empty_like(x)
    packed = Packed(message, message, message)
    quantize(table, x, message)
    for launch in (
        lambda: kernels.reduce(summing, packed, x, out),
        lambda: kernels.unpack(table, packed, x),
    ):
        gpu.copies = 0
        launch()
        assert (gpu.copies > 0) == (shift > 0)
    for options in (PackOptions(), PackOptions(key=torch.tensor([7]))):
        gpu.copies = 0
        kernels.pack(table, x.new_ones(len(x) + 2)[2 * shift :], packed, options)
        assert (gpu.copies > 0) == (shift > 0)


@pytest.mark.parametrize("capability", [80, 100])
@pytest.mark.parametrize(
    ("name", "element"), [("fp8", "e4m3"), ("fp8", "e5m2"), ("mxfp4", "e2m1"), ("nvfp4", "e2m1")]
)
def test_every_float16_is_converted_as_by_the_reference(gpu, capability, name, element):
    gpu.capability = capability
    fmt = get_format(name, element=element) if name == "fp8" else get_format(name)
    scale = {"scale": torch.ones(1)} if name == "fp8" else {}
    round_trip(every_value(torch.float16).view(16, -1).T.contiguous(), fmt, CPU, **scale)


@pytest.mark.parametrize("capability", [80, 89])
@pytest.mark.parametrize(
    ("kernel", "name", "shape"),
    [
        ("pack", "fp8_tile", (129, 130)),
        ("pack", "fp8_row", (2, 16384)),
        ("pack", "fp8_row", (1, 32768)),
        ("reduce", "exact", (1, 10000)),
    ],
)
def test_launches_that_outgrow_a_smaller_shared_memory(gpu, capability, kernel, name, shape):
    gpu.capability, gpu.backwards = capability, True
    own = 1 if kernel == "reduce" else None
    case = case_of(kernel, dense_table(name, [shape], torch.float32, 2, own=own))
    check(with_residual(case) if kernel == "pack" else case, CPU)


@pytest.mark.parametrize("step", [9, pytest.param(1, marks=pytest.mark.slow)])
def test_the_documented_combinations_of_element_rule_and_block(gpu, step):
    check_combinations(list(documented_combinations())[::step], CPU)
