import warnings

import pytest
import torch
import torch.distributed as dist

import fp8comm
from tests.distributed import oracle

pytestmark = pytest.mark.ranks(2, 3)
MXFP8_BYTES, BFLOAT16_BYTES = 4096 + 128, 8192  # Of 4096 elements.


@pytest.mark.parametrize(
    ("call", "pieces", "trips"),
    [
        (fp8comm.all_gather, lambda size: 1, 1),
        (fp8comm.reduce_scatter, lambda size: size, 1),
        (fp8comm.all_to_all, lambda size: size, 1),
        (fp8comm.all_reduce, lambda size: size, 2),
    ],
    ids=["all_gather", "reduce_scatter", "all_to_all", "all_reduce"],
)
def test_counters_compare_with_the_plain_collective(call, pieces, trips, rank, size, device, group):
    before = fp8comm.counters()
    with fp8comm.count() as counted:
        call(oracle.values(rank, (pieces(size), 4096)).to(device), "mxfp8", group=group)
    fp8comm.all_gather(torch.ones(0, device=device), "exact")
    assert counted.calls == 1
    assert counted.bytes_sent == counted.bytes_within_nodes == trips * (size - 1) * MXFP8_BYTES
    assert counted.plain_bytes == trips * (size - 1) * BFLOAT16_BYTES
    assert "(0.52×)" in str(counted)
    assert fp8comm.counters().bytes_sent - before.bytes_sent == counted.bytes_sent


def test_the_error_is_measured_on_request(rank, device):
    x = oracle.values(rank, (16, 256), torch.float32)
    with fp8comm.count(error=True) as measured, fp8comm.count() as unmeasured:
        fp8comm.all_gather(x.to(device), "nvfp4")
    assert unmeasured.relative_error is None
    expected = oracle.relative_error(oracle.decoded(x, "nvfp4"), x)
    assert measured.relative_error == pytest.approx(expected, rel=1e-4)


def test_the_profiler_shows_named_ranges(device):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        fp8comm.all_reduce(torch.ones(512, device=device), "mxfp8")
    names = {event.name for event in profile.events()}
    assert names >= {
        f"fp8comm::{each}" for each in ["all_reduce", "agree", "pack", "reduce", "unpack"]
    }


def test_a_shape_that_does_not_shrink_warns_once(device):
    group = dist.new_group()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        fp8comm.all_gather(oracle.values(0, (64, 64)).to(device), "mxfp8", group=group)
        assert not caught
        for _ in range(2):
            fp8comm.all_gather(oracle.values(0, (64, 1)).to(device), "mxfp8", group=group)
    (warning,) = caught
    assert "does not shrink a piece of shape (64, 1)" in str(warning.message)
    assert warning.filename == __file__
