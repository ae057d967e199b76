"""Which code runs, on how many threads, and in what state it leaves the process."""

import os
import re
import subprocess
import sys
import threading
import time
import types
import warnings
from pathlib import Path

import pytest
import torch

import fp8comm
from fp8comm import _C, kernels
from fp8comm.kernels import cuda, native, reference
from tests.unit.kernels.backends import assert_same_bits, instruction_set
from tests.unit.kernels.messages import Layout, as_packed, normal

FRESH_PROCESS = """
import os, pytest, torch, fp8comm
x = torch.empty(1 << 20)
with pytest.raises(ValueError, match="FP8COMM_ISA is 'sse9', but .* portable"):
    fp8comm.quantize(x, "mxfp8")
os.environ["FP8COMM_ISA"] = "portable"
for threads in (1, 3):
    torch.set_num_threads(threads)
    before = len(os.listdir("/proc/self/task"))
    fp8comm.quantize(x, "mxfp8")
    print(fp8comm._C.cpu.instruction_set(), len(os.listdir("/proc/self/task")) - before)
"""


def test_a_process_follows_fp8comm_isa_and_torchs_thread_count():
    environment = os.environ | {"FP8COMM_ISA": "sse9"}
    command = [sys.executable, "-c", FRESH_PROCESS]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    assert done.stdout.splitlines() == ["portable 0", f"portable {2 if _C.cpu.has_threads else 0}"]


def test_every_instruction_set_of_the_processor_is_built_and_the_best_comes_first():
    flags = set(Path("/proc/cpuinfo").read_text().split())
    needs = {
        "avx512": {"avx512f", "avx512bw", "avx512dq", "avx512vl"},
        "avx2": {"avx2", "bmi2", "f16c", "fma"},
        "portable": set(),
    }
    assert _C.cpu.instruction_sets() == [name for name in needs if needs[name] <= flags]
    with pytest.raises(ValueError, match="is 'neon', but"), instruction_set("neon"):
        pass


@pytest.mark.parametrize(("elements", "releases"), [(1 << 20, True), (1 << 10, False)])
def test_a_launch_releases_the_gil_unless_it_is_tiny(elements, releases):
    x = normal(1, elements)
    layout = Layout("mxfp8", x.shape, x.dtype)
    packed = as_packed(layout.pack(x))
    go, has_run = threading.Event(), threading.Event()
    other = threading.Thread(target=lambda: (go.wait(), has_run.set()))
    interval = sys.getswitchinterval()
    # Now the other thread runs only if this one gives the GIL up.
    sys.setswitchinterval(1000)
    try:
        other.start()
        go.set()
        deadline = time.monotonic() + (60 if releases else 0.1)
        while not has_run.is_set() and time.monotonic() < deadline:
            kernels.pack(layout.table, x, packed)
        assert has_run.is_set() == releases
    finally:
        sys.setswitchinterval(interval)
        other.join()


def test_flushing_subnormals_in_torch_changes_no_byte_and_stays_on():
    x = normal(8, 128) * 1e-39
    expected = fp8comm.quantize(x, "fp8_block").dequantize()
    assert expected.count_nonzero() > 1000
    assert torch.set_flush_denormal(True)
    try:
        actual, flushed = fp8comm.quantize(x, "fp8_block").dequantize(), x * 2
    finally:
        torch.set_flush_denormal(False)
    assert_same_bits(actual, expected)
    assert not flushed.any()


def test_use_backend_holds_in_every_thread_and_ends_with_its_block(monkeypatch):
    calls = []
    for backend in (native, reference):
        monkeypatch.setattr(backend, "pack", lambda *_, backend=backend: calls.append(backend))
    worker = threading.Thread(target=fp8comm.quantize, args=(normal(4), "mxfp8"))
    with pytest.raises(KeyError), fp8comm.use_backend("reference"):
        worker.start()
        worker.join()
        raise KeyError
    fp8comm.quantize(normal(4), "mxfp8")
    assert calls == [reference, native]


def test_without_cuda_kernels_a_cuda_tensor_takes_the_reference_with_one_warning(monkeypatch):
    monkeypatch.setattr(_C, "cuda", None)
    on_gpu = types.SimpleNamespace(is_cpu=False, device=torch.device("cuda", 0))
    cuda.is_built.cache_clear()
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            assert [kernels.backend(on_gpu) for _ in range(3)] == [reference] * 3
    finally:
        cuda.is_built.cache_clear()
    (warning,) = caught
    assert "FP8COMM_CUDA=1" in str(warning.message)


def asks_for_huge_pages(address):
    pattern = r"^(\w+)-(\w+) .*?^VmFlags:([^\n]*)"
    mappings = re.findall(pattern, Path("/proc/self/smaps").read_text(), re.M | re.S)
    return any(int(a, 16) <= address < int(b, 16) and " hg" in flags for a, b, flags in mappings)


@pytest.mark.parametrize("setting", ["", "0"])
def test_large_outputs_ask_for_huge_pages_unless_told_not_to(setting, monkeypatch):
    monkeypatch.setenv("FP8COMM_HUGE_PAGES", setting)
    # Larger than any free block that malloc might reuse, with the advice of its last owner.
    out = kernels.empty((1 << 30,), torch.uint8, torch.device("cpu"))
    expected = setting != "0" and Path("/sys/kernel/mm/transparent_hugepage").exists()
    assert asks_for_huge_pages(out.data_ptr() + out.nbytes // 2) == expected
