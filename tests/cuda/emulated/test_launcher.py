"""fp8comm/kernels/cuda.py and the C++ launcher: streams, devices, captures and errors."""

import dataclasses
import gc
import threading
import weakref

import pytest
import torch

from fp8comm import _C, kernels
from fp8comm.kernels import Home, cuda
from tests.cuda.launches import CPU, case_of, dense_table, quantize
from tests.cuda.shim.plugin import Stream
from tests.unit.kernels.cases import check


def needing_an_upload():
    return case_of("pack", dense_table("mxfp8", [(1, 32), (2, 64)]))


def test_a_launch_takes_the_current_device_and_stream(gpu, fake_cuda):
    fake_cuda.current = Stream(0x7F0012345678, index=3)
    check(case_of("pack", dense_table("mxfp8", [(1, 32)])), CPU)
    assert (gpu.device, gpu.stream) == (3, 0x7F0012345678)


def test_a_green_context_stays_current(gpu):
    gpu.green_context = 1
    case = needing_an_upload()
    kernels.prepare(case.table, CPU)
    check(case, CPU)
    assert (gpu.launches, gpu.green_context) == (1, 1)


def test_a_table_is_not_uploaded_by_the_thread_whose_memory_may_be_a_graphs(fake_cuda):
    check(needing_an_upload(), CPU)
    (uploader,) = fake_cuda.allocating_threads
    assert uploader is not threading.current_thread()


@pytest.mark.parametrize("kernel", ["pack", "unpack", "reduce"])
def test_segments_and_peers_cost_one_launch(gpu, kernel):
    check(case_of(kernel, dense_table("mxfp8", [(1, 32)] * 20, peers=20)), CPU)
    assert gpu.launches == 1


def test_edges_cost_a_second_launch(gpu):
    check(case_of("pack", dense_table("mxfp8", [(1, 32), (3, 41)] * 3, peers=2)), CPU)
    assert gpu.launches == 2


def test_three_thousand_tensors_cost_four_launches(gpu):
    flat = dense_table("mxfp8", [(1, 32)] * 3000)
    table = dataclasses.replace(flat, homes=tuple(map(Home, range(3000))), prepared={})
    tensors = [torch.full((32,), 2.0 ** (i % 50), dtype=torch.bfloat16) for i in range(3000)]
    message = torch.zeros(table.extents.message, dtype=torch.uint8)
    gpu.last_blocks = 1
    quantize(table, tensors, message)
    assert gpu.launches == 4
    scales = [message[segment.scale_offset].item() for segment in table.segments[-4:]]
    assert scales == [127 - 8 + i % 50 for i in range(2996, 3000)]


@pytest.mark.parametrize("max_sms", [1, 3])
@pytest.mark.parametrize("name", ["fp8_tile", "nvfp4"])
@pytest.mark.parametrize("kernel", ["pack", "unpack", "reduce"])
def test_a_limited_launch_has_one_thread_block_for_each_sm(gpu, kernel, name, max_sms):
    table = dense_table(name, [(129, 384), (260, 131)], peers=2)
    case = case_of(kernel, dataclasses.replace(table, max_sms=max_sms))
    gpu.backwards = max_sms == 1
    check(case, CPU)
    assert gpu.most_blocks <= max_sms


@pytest.mark.parametrize(
    ("kernel", "name", "cols"),
    [("pack", "nvfp4", 32), ("pack", "fp8_row", 40000), ("unpack", "fp8", 8), ("reduce", "fp8", 8)],
)
def test_the_failure_of_any_runtime_call_is_raised(gpu, kernel, name, cols):
    case = case_of(kernel, dense_table(name, [(1, cols)]))
    case.run("native", CPU)
    assert gpu.launches > 0
    for call in range(gpu.calls):
        gpu.calls, gpu.failing_call = 0, call + 1
        with pytest.raises(RuntimeError, match=r"CUDA failed to .*: no kernel image.*doctor"):
            case.run("native", CPU)


def test_another_stream_waits_for_the_upload_and_keeps_it_alive(fake_cuda):
    case, first, second = needing_an_upload(), Stream(1), Stream(2)
    for fake_cuda.current in (first, second, first, second):
        check(case, CPU)
    assert (first.awaited, first.kept) == ([], [])
    assert (second.awaited, len(second.kept)) == ([first], 1)


def test_each_device_gets_its_own_upload(fake_cuda):
    case, other = needing_an_upload(), Stream(2, index=1)
    for fake_cuda.current in (Stream(1), other):
        check(case, CPU)
    assert other.awaited == []


def test_a_capture_cannot_upload_and_says_what_to_do(gpu, fake_cuda):
    fake_cuda.capturing = True
    with pytest.raises(RuntimeError, match="make the same call once before capturing"):
        needing_an_upload().run("native", CPU)
    assert gpu.launches == 0


def test_a_capture_needs_no_warm_up_for_one_segment(fake_cuda):
    fake_cuda.capturing = True
    check(case_of("pack", dense_table("mxfp8", [(1, 32)], peers=16)), CPU)


@pytest.mark.parametrize("captured", [False, True])
def test_an_upload_outlives_its_table_only_if_a_graph_has_it(fake_cuda, captured):
    case = needing_an_upload()
    kernels.prepare(case.table, CPU)
    fake_cuda.current, fake_cuda.capturing = Stream(2), captured
    check(case, CPU)
    assert len(fake_cuda.current.awaited) == (not captured)
    (image,) = (weakref.ref(x) for x in case.table.prepared.values() if type(x) is cuda._Image)
    del case
    gc.collect()
    assert (image() is not None) == captured


def test_a_build_without_cuda_warns_once(monkeypatch):
    monkeypatch.setattr(_C, "cuda", None)
    cuda.is_built.cache_clear()
    with pytest.warns(RuntimeWarning, match="built without CUDA.*FP8COMM_CUDA=1") as caught:
        assert [cuda.is_built(), cuda.is_built()] == [False, False]
    cuda.is_built.cache_clear()
    assert len(caught) == 1
