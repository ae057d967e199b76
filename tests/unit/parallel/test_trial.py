import random
import resource
import time
from unittest import mock

import pytest
import torch

from fp8comm._torch_private import observing
from fp8comm.parallel.trial import memory, verdict


@pytest.mark.parametrize(("stock", "quantized"), [(2, 2), (3, 2), (5, 4)])
def test_the_interval_holds_the_true_ratio_19_times_in_20(stock, quantized):
    noise, held = random.Random(0), 0
    for _ in range(1000):
        times = [noise.lognormvariate(0, 0.1) for _ in range(stock + quantized)]
        found = verdict.estimate([1.5 * each for each in times[:stock]], times[stock:])
        held += found.low < 1.5 < found.high
    assert 930 < held < 970


@pytest.mark.parametrize(
    ("quantized", "words"),
    [
        ([0.74, 0.75, 0.76], "Faster: fp8comm takes 25% off"),
        ([1.19, 1.2, 1.21], "Slower: fp8comm adds 20%"),
        ([0.99, 1.0, 1.01], "hidden behind computation"),
        ([0.985, 0.985, 0.985], "hidden behind computation"),
        ([0.6, 0.8, 1.1], "beyond the noise"),
    ],
)
def test_the_verdict_claims_only_what_the_times_show(quantized, words):
    assert words in verdict.in_words(verdict.estimate([1.0] * 4, quantized), has_quantized=True)


@pytest.mark.parametrize(
    ("saved_alone", "words"),
    [(0.2, "200.0 ms a pass, but they were hidden"), (0.005, "too little of a step")],
)
def test_the_collectives_own_times_tell_hidden_from_small(saved_alone, words):
    found = verdict.estimate([1.0] * 4, [0.99, 1.0, 1.01])
    assert words in verdict.in_words(found, True, saved_alone)


def test_a_steps_peak_is_found_below_an_earlier_one_which_stays():
    torch.ones(96 << 20, dtype=torch.uint8)
    earlier, peaks = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, []
    for nbytes in (0, 48 << 20):
        with memory.measuring_peak(torch.device("cpu"), peaks.append):
            held = torch.ones(nbytes, dtype=torch.uint8)
            time.sleep(0.2)
            del held
    assert peaks[1] > peaks[0] + (40 << 20)
    assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >= earlier


@pytest.mark.parametrize(
    ("user_records", "limit", "expected"), [(False, 6, [140]), (False, 5, []), (True, 6, [])]
)
def test_on_a_gpu_the_peak_comes_from_the_allocators_trace(
    user_records, limit, expected, monkeypatch
):
    monkeypatch.setattr(observing, "_MAX_TRACED", limit)
    trace = [("alloc", 30), ("segment_alloc", 999), ("free_requested", 50), ("free_completed", 50)]
    trace = [{"action": action, "size": size} for action, size in [*trace, ("alloc", 60)]]
    recorder, peaks = mock.create_autospec(torch.cuda.memory._record_memory_history), []
    monkeypatch.setattr(torch.cuda.memory, "_record_memory_history", recorder)
    monkeypatch.setattr(torch.cuda.memory, "_snapshot", lambda _: {"device_traces": [[], trace]})
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda _: 100)
    monkeypatch.setattr(torch.cuda, "get_allocator_backend", lambda: "native")
    monkeypatch.setattr(torch._C, "_cuda_isHistoryEnabled", lambda: user_records, raising=False)
    with memory.measuring_peak(torch.device("cuda", 1), peaks.append):
        pass
    switches = [call.args[0] for call in recorder.call_args_list]
    assert (peaks, switches) == (expected, [] if user_records else ["all", None])
    assert user_records or recorder.call_args_list[0].kwargs["max_entries"] == limit
