"""What grows with the number of tensors and of calls, on a rank of the `fake` backend."""

import gc
import sys
import tracemalloc

import pytest
import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore

import fp8comm


@pytest.fixture(autouse=True)
def _world():
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=2)
    yield
    dist.destroy_process_group()


def test_layouts_of_changing_shapes_stay_within_their_bound(monkeypatch):
    limit = 2 << 20
    monkeypatch.setattr("fp8comm.runtime.cache.MAX_BYTES", limit)
    pool = [torch.ones(64 + length) for length in range(100)]
    fp8comm.all_reduce(pool, "exact")
    tracemalloc.start()
    try:
        for step in range(20):
            fp8comm.all_reduce(pool[step:] + pool[:step], "exact")
        gc.collect()
        kept, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert limit / 8 < kept < limit


@pytest.mark.parametrize("dtype", [None, torch.float16])
def test_decoding_one_gathered_tensor_does_not_walk_the_others(dtype):
    def lines_run(count):
        first, second, *_ = fp8comm.all_gather([torch.ones(2, 64)] * count, "mxfp8")
        first.dequantize(dtype)
        events = []

        def trace(frame, event, argument):
            events.append(event)
            return trace

        sys.settrace(trace)
        try:
            second.dequantize(dtype)
        finally:
            sys.settrace(None)
        return len(events)

    assert lines_run(200) == lines_run(2)
