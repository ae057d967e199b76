"""hypothesis looks for a tensor or a launch on which the backends differ, and shrinks it."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from fp8comm.formats import DTYPES, FORMAT_NAMES
from tests.unit.kernels.backends import round_trip
from tests.unit.kernels.cases import check, random_case, variants

SHAPES = st.one_of(
    st.lists(st.integers(0, 9), max_size=4),
    st.tuples(st.integers(1, 20), st.integers(1, 300)),
    st.tuples(st.integers(127, 130), st.integers(120, 136)),
).map(tuple)


@st.composite
def tensors(draw):
    dtype, shape = draw(st.sampled_from(DTYPES)), draw(SHAPES)
    floats = st.floats(width=16 if dtype == torch.float16 else 32)
    chosen = torch.from_numpy(draw(arrays(np.float32, shape, elements=floats, fill=st.just(0.0))))
    # A few chosen values among many ordinary ones, which may be far larger or smaller.
    noise = torch.randn(shape, generator=torch.Generator().manual_seed(draw(st.integers(0, 99))))
    x = torch.where(chosen == 0, noise * 2.0 ** draw(st.integers(-150, 126)), chosen).to(dtype)
    return x.transpose(0, -1) if draw(st.booleans()) else x


@pytest.mark.parametrize("name", FORMAT_NAMES)
@settings(max_examples=40)
@given(x=tensors(), dtype=st.sampled_from(DTYPES), data=st.data())
def test_backends_agree_and_finite_values_stay_finite(name, device, x, dtype, data):
    fmt = data.draw(st.sampled_from(variants(name)))
    values = round_trip(x, fmt, device, dtype).values
    assert values.shape == x.shape
    if fmt.nonfinite == "zero" or x.isfinite().all():
        assert values.isfinite().all()
    else:
        assert not values[~x.isfinite()].isfinite().any()


@pytest.mark.parametrize("kernel", ["pack", "unpack", "reduce"])
@settings(max_examples=60)
@given(rng=st.randoms(use_true_random=False), name=st.sampled_from(FORMAT_NAMES))
def test_backends_agree_on_any_table(kernel, device, rng, name):
    check(random_case(rng, kernel, rng.choice(variants(name)), max_elements=10_000), device)
