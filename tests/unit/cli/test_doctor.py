import re
import subprocess
import sys
import types

import pytest
import torch

import fp8comm
from fp8comm import _C
from fp8comm.cli import main
from fp8comm.cli.doctor import installation, selftest
from fp8comm.kernels import native


def test_a_sound_installation_passes():
    result = subprocess.run(
        [sys.executable, "-m", "fp8comm", "doctor"], capture_output=True, text=True, timeout=240
    )
    assert result.returncode == 0, result.stdout + result.stderr
    assert fp8comm.__version__ in result.stdout and torch.__version__ in result.stdout
    for name in _C.cpu.instruction_sets():
        assert re.search(rf"{name} kernels +270 cases equal", result.stdout)
    assert result.stdout.endswith("No faults.\n")


@pytest.mark.parametrize(
    "kernel, name, written",
    [
        ("pack", "quantize", lambda table, x, packed, options: packed.data),
        ("unpack", "dequantize", lambda table, packed, out: out),
        ("reduce", "reduce", lambda table, packed, own, out, factor, divisor: out),
    ],
)
def test_one_wrong_bit_on_one_instruction_set_is_a_fault(
    monkeypatch, capsys, kernel, name, written
):
    sound, chosen = getattr(native, kernel), _C.cpu.instruction_set()

    def faulty(table, *args):
        sound(table, *args)
        if table.format.name == "mxfp4" and _C.cpu.instruction_set() == "portable":
            written(table, *args).view(torch.uint8)[-1, -1] ^= 1

    monkeypatch.setattr(native, kernel, faulty)
    monkeypatch.setattr(selftest, "SHAPES", [(5, 301)])
    assert main(["doctor", "--device", "cpu"]) == 1
    report = capsys.readouterr().out
    assert re.search(rf"portable kernels +FAULT: .* first {name} mxfp4", report)
    assert report.endswith("Faults: portable kernels.\n")
    assert _C.cpu.instruction_set() == chosen


def test_a_kernel_that_raises_is_a_fault_and_no_traceback(monkeypatch, capsys):
    def broken(*_):
        raise RuntimeError("no kernel image")

    monkeypatch.setattr(native, "pack", broken)
    monkeypatch.setattr(selftest, "SHAPES", [(5, 301)])
    assert main(["doctor", "--device", "cpu"]) == 1
    assert "FAULT: RuntimeError: no kernel image" in capsys.readouterr().out


def test_ranks_that_cannot_meet_still_get_a_report(monkeypatch, capsys):
    def refuse(*_, **__):
        raise torch.distributed.DistStoreError("1/2 clients joined")

    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setattr(torch.distributed, "init_process_group", refuse)
    monkeypatch.setattr(selftest, "SHAPES", [(5, 301)])
    assert main(["doctor", "--device", "cpu"]) == 1
    report = capsys.readouterr().out
    assert "FAULT: 1/2 clients joined" in report and "135 cases equal" in report


@pytest.mark.parametrize(
    "driver, capability, subject, level, text",
    [
        (13000, (8, 0), "CUDA build", "", "sm_80, sm_100; runtime 13.1, driver 13.0"),
        (
            12080,
            (9, 0),
            "CUDA build",
            "FAULT",
            "driver 12.8: the runtime needs a driver for CUDA 13",
        ),
        (13000, (7, 5), "GPU", "FAULT", "sm_75, 16.00 GiB: older than"),
        (13000, (8, 6), "GPU", "", "sm_86"),
        (13000, (12, 0), "GPU", "FAULT", "only PTX fits, which needs a driver for CUDA 13.1"),
        (13010, (12, 0), "GPU", "", "through PTX"),
        (13010, (9, 0), "GPU", "FAULT", "no code for it; rebuild with FP8COMM_CUDA_ARCHS=90"),
        (None, (9, 0), "CUDA build", "WARNING", "slow reference"),
    ],
)
def test_the_build_is_compared_with_driver_and_gpu(
    monkeypatch, driver, capability, subject, level, text
):
    build = types.SimpleNamespace(
        runtime_version=lambda: 13010,
        driver_version=lambda: driver,
        architectures=lambda: [80, 100],
    )
    gpu = types.SimpleNamespace(
        name="X", major=capability[0], minor=capability[1], total_memory=16 << 30
    )
    monkeypatch.setattr(_C, "cuda", driver and build)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: gpu)
    findings = {each.subject: each for each in installation.describe([torch.device("cuda", 0)])}
    assert findings[subject].level == level and text in findings[subject].text
