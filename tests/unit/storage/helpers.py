import io
import math

import pytest
import torch

import fp8comm
from fp8comm.formats import FORMAT_NAMES

DTYPES = (torch.float32, torch.float16, torch.bfloat16)
ROTATED = tuple(name for name in FORMAT_NAMES if name.endswith("hadamard"))
STOCHASTIC = tuple(name for name in FORMAT_NAMES if name not in ("exact", *ROTATED))
VARIANTS = (
    fp8comm.get_format("fp8", element="e5m2", pow2=True),
    fp8comm.get_format("fp8_block", pow2=False),
    fp8comm.get_format("mxfp8", element="e5m2", scale_rounding="floor", nonfinite="zero"),
)
FORMATS = (*map(fp8comm.get_format, FORMAT_NAMES), *VARIANTS)

every_format = pytest.mark.parametrize("fmt", FORMATS, ids=str)
every_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=str)


def values(*shape, dtype=torch.bfloat16, device="cpu", seed=0):
    """Random values whose magnitude drifts, so that neighbouring blocks get different scales."""
    count = math.prod(shape)
    noise = torch.randn(count, generator=torch.Generator().manual_seed(seed))
    return (noise * 2 ** (4 * torch.sin(torch.arange(count) / 37))).view(shape).to(device, dtype)


def assert_equal(actual, expected):
    assert type(actual) is torch.Tensor
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


def assert_same_storage(actual, expected):
    assert type(actual) is type(expected)
    assert (actual.format, actual.shape) == (expected.format, expected.shape)
    assert actual._dtype == expected._dtype
    assert_equal(actual.data, expected.data)
    assert_equal(actual.scale_inv, expected.scale_inv)
    if expected.format.stores_amax:
        assert_equal(actual.amax, expected.amax)


def saved(obj):
    file = io.BytesIO()
    torch.save(obj, file)
    return file.getvalue()


def reloaded(obj, weights_only=True, **options):
    return torch.load(io.BytesIO(saved(obj)), weights_only=weights_only, **options)
