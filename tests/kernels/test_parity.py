"""The native kernels against the reference, byte for byte, on launches drawn from fixed seeds."""

import random

import pytest

from fp8comm.formats import FORMAT_NAMES
from tests.kernels.cases import check, random_case, variants

KERNELS = ("pack", "unpack", "reduce")


@pytest.mark.parametrize("name", FORMAT_NAMES)
@pytest.mark.parametrize("kernel", KERNELS)
def test_native_writes_the_bytes_of_the_reference(kernel, name, device):
    formats = variants(name)
    for seed in range(48 if kernel == "pack" else 24):
        rng = random.Random(f"{kernel} {name} {seed}")
        check(random_case(rng, kernel, formats[seed % len(formats)]), device)
