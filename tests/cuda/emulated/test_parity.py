"""The CUDA source against the reference, on each kind of GPU and in both orders of threads."""

import itertools
import random

import pytest
import torch

from fp8comm.formats import FORMAT_NAMES
from tests.cuda.launches import CPU, case_of, dense_table
from tests.unit.kernels.cases import (
    check,
    check_combinations,
    documented_combinations,
    random_case,
    variants,
)

# sm_80 converts FP8 in software, and sm_89 has the least shared memory.
GPUS = list(itertools.product((90, 80, 89), (False, True)))


@pytest.mark.parametrize("name", FORMAT_NAMES)
@pytest.mark.parametrize("kernel", ["pack", "unpack", "reduce"])
@pytest.mark.parametrize("seeds", [range(12), pytest.param(range(12, 96), marks=pytest.mark.slow)])
def test_random_launches(gpu, kernel, name, seeds):
    for seed in seeds:
        rng = random.Random(f"shim {kernel} {name} {seed}")
        gpu.capability, gpu.backwards = GPUS[seed % len(GPUS)]
        check(random_case(rng, kernel, rng.choice(variants(name))), CPU)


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
    check(case_of(kernel, dense_table(name, [shape], torch.float32, 2, addends=2, own=own)), CPU)


@pytest.mark.parametrize("step", [9, pytest.param(1, marks=pytest.mark.slow)])
def test_the_documented_combinations_of_element_rule_and_block(gpu, step):
    check_combinations(list(documented_combinations())[::step], CPU)
