"""nvcc's own sm_90 code, interpreted: its bytes, and how many instructions it executes.

`python -m tests.cuda.shim.build -s tests/cuda/emulated/test_interpreted.py -k element` prints them.
"""

import ctypes
import dataclasses
import functools
import os
import random

import pytest
import torch

from fp8comm import _C
from fp8comm.formats import FORMAT_NAMES
from tests.cuda import cubes
from tests.cuda.launches import CPU, case_of, dense_table
from tests.cuda.sass import grid, listing
from tests.cuda.toolkit import output_of
from tests.unit.kernels.bases import with_bases
from tests.unit.kernels.cases import GUARD, check, random_case, variants

pytestmark = pytest.mark.skipif(
    _C.cuda.runtime_version() != 13000, reason="the interpreter knows CUDA 13.0's instructions"
)
QUICK = ("fp8_row", "mxfp8", "nvfp4", "int6_hadamard", "int8_cubic")  # All take minutes.
Runner = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 6)


@functools.cache
def machine_code():
    if ".sm_90." not in listing.cuobjdump("--list-elf"):
        pytest.skip("this build is for other GPUs")
    return listing.disassemble(90)


@functools.cache
def shim_symbols():
    """By their distance from `shim_state`."""
    rows = output_of("nm", "--defined-only", os.environ["FP8COMM_SHIM"]).splitlines()
    addresses = {name: int(address, 16) for address, _, name in map(str.split, rows)}
    return {address - addresses["shim_state"]: name for name, address in addresses.items()}


@pytest.fixture
def issued(gpu):
    """Hands the shim's launches to the interpreter. Lists the instructions that each issued."""
    counts, errors, texts = [], [], machine_code()

    @Runner
    def runner(kernel, across, down, threads, arguments, shared_bytes):
        try:
            name = listing.short_name(shim_symbols()[kernel - ctypes.addressof(gpu)])
            off_by = gpu.log2_error * 2.0**-20, gpu.exp2_error * 2.0**-20
            launch = grid.Launch((across, down), threads, arguments, shared_bytes, *off_by)
            counts.append(grid.run(listing.parse(texts[name]), launch))
        except Exception as error:  # It cannot pass through the launcher.
            errors.append(error)

    gpu.runner = ctypes.cast(runner, ctypes.c_void_p).value
    yield counts
    if errors:
        raise errors[0]
    assert counts


@pytest.mark.parametrize(
    ("kernel", "name", "most"),
    [
        ("pack", "mxfp8", 9),
        ("pack", "nvfp4", 17),
        ("unpack", "mxfp8", 8),
        ("reduce", "mxfp8", 48),
        ("reduce", "nvfp4", 52),
        ("stochastic pack", "mxfp8", 42),
        ("pack", "int8_cubic", 22),
        ("unpack", "int8_cubic", 11),
        ("reduce", "int8_cubic", 62),
        ("stochastic pack", "int8_cubic", 50),
        *((kernel, f"int{bits}_hadamard", 26) for kernel in ("pack", "unpack") for bits in "2468"),
    ],
)
def test_instructions_for_each_element(issued, kernel, name, most):
    rows, cols = 4, 2048
    peers = {"peers": 8, "own": 0} if kernel.endswith("reduce") else {}
    case = case_of(kernel.split()[-1], dense_table(name, [(rows, cols)], **peers))
    case.divisor = 8.0
    if kernel == "stochastic pack":
        case.buffers["key"] = torch.arange(8 + 2 * GUARD, dtype=torch.uint8)
    check(case, CPU)
    # The last launch only: nvfp4's amax is a kernel of its own.
    count = issued[-1] * 32 / (rows * cols)
    print(f"\n{kernel} {name}: {count:.1f} instructions for each element")
    assert count <= most


@pytest.mark.parametrize("is_stochastic", [False, True], ids=["nearest", "stochastic"])
@pytest.mark.parametrize("kernel", cubes.KERNELS)
def test_no_allowed_error_of_a_cubic_root_changes_a_code(issued, gpu, kernel, is_stochastic):
    case = cubes.near_every_boundary(kernel, is_stochastic)
    for gpu.log2_error, gpu.exp2_error in (cubes.ERRORS[0], cubes.ERRORS[-1]):
        check(case, CPU)


@pytest.mark.parametrize(
    "name", [it if it in QUICK else pytest.param(it, marks=pytest.mark.slow) for it in FORMAT_NAMES]
)
@pytest.mark.parametrize("kernel", ["pack", "unpack", "reduce"])
@pytest.mark.parametrize("seeds", [range(2), pytest.param(range(2, 12), marks=pytest.mark.slow)])
def test_random_launches(issued, kernel, name, seeds):
    for seed in seeds:
        rng = random.Random(f"interpreted {kernel} {name} {seed}")
        layout = ("aligned", "any")[seed % 2]
        check(random_case(rng, kernel, rng.choice(variants(name)), 1000, layout=layout), CPU)


@pytest.mark.parametrize("name", ["int4_hadamard", "int8_cubic", "exact"])
@pytest.mark.parametrize("kernel", ["pack", "unpack"])
def test_launches_with_bases(issued, kernel, name):
    rng = random.Random(f"interpreted bases {kernel} {name}")
    case = with_bases(case_of(kernel, dense_table(name, [(2, 192), (1, 70)])), rng)
    case.buffers["flags"][GUARD:][:2] = torch.tensor([1, 0])
    case.table = dataclasses.replace(case.table, flags_index=4)
    case.buffers["base"] = case.buffers["tensor"].roll(2)
    check(case, CPU)
