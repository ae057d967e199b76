"""An installed package runs a two-rank job, away from the checkout."""

import os
import re
import subprocess
import sys
import venv
import zipfile
from pathlib import Path

import pytest
import torch

from tests.cuda.toolkit import find

ROOT = Path(__file__).parents[2]
JOB = """
import sys, torch, torch.distributed as dist, fp8comm
assert fp8comm.__file__.startswith(sys.prefix), fp8comm.__file__
dist.init_process_group("gloo")
x = torch.full((4, 64), dist.get_rank() + 1.0, dtype=torch.float16)
assert torch.equal(fp8comm.all_reduce(x, "mxfp8"), torch.full_like(x, 3))
print(f"summed with torch from {torch.__file__}")  # One write, or the ranks mix their words.
dist.destroy_process_group()
"""
THREADS = """
import os, fp8comm, torch
x = torch.empty(4096, 4096)
before = len(os.listdir("/proc/self/task"))
torch.set_num_threads(3)
x.fill_(1)  # Starts torch's threads.
with_torch = len(os.listdir("/proc/self/task"))
fp8comm.quantize(x, "mxfp8")
assert fp8comm._C.cpu.has_threads and before < with_torch == len(os.listdir("/proc/self/task"))
print(*{line.split()[-1] for line in open("/proc/self/maps") if "libgomp" in line})
"""


@pytest.fixture
def run(tmp_path):
    """Runs a command beside `env`, a new environment that borrows our torch."""
    venv.create(tmp_path / "env", with_pip=True)
    (packages,) = tmp_path.glob("env/lib/*/site-packages")
    (packages / "users_torch.pth").write_text(str(Path(torch.__file__).parents[1]))
    variables = {"FP8COMM_BUILD_CACHE": str(ROOT / "build/objects"), **os.environ}
    variables |= {"PYTHON": sys.executable, "PYTHONPATH": "", "OMP_NUM_THREADS": "1"}

    def run(*command):
        done = subprocess.run(command, cwd=tmp_path, env=variables, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout + done.stderr

    return run


def use_the_package(run, folder):
    """Returns what the doctor says."""
    (folder / "job.py").write_text(JOB)
    torchrun = "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"
    job = run("env/bin/python", *torchrun, "--nproc-per-node=2", "job.py")
    assert job.count(f"summed with torch from {torch.__file__}") == 2
    return run("env/bin/fp8comm", "doctor")


@pytest.mark.slow
def test_pip_installs_the_last_commit_and_an_extra_compiles_nothing(run, tmp_path):
    run("env/bin/pip", "install", "-q", f"git+file://{ROOT}")
    use_the_package(run, tmp_path)
    again = "-v", "--no-deps", "--force-reinstall", "--no-cache-dir"
    assert "Compiling 0 of" in run(
        "env/bin/pip", "install", *again, f"fp8comm[plot] @ git+file://localhost{ROOT}"
    )


@pytest.mark.slow
def test_the_manylinux_wheel_has_every_architecture_and_shares_torchs_threads(run, tmp_path):
    find("nvcc")
    run(ROOT / "launch/wheel.sh", "my wheels")
    (wheel,) = tmp_path.glob("my wheels/fp8comm-*-manylinux_*.whl")
    with zipfile.ZipFile(wheel) as archive:
        (module,) = [file for file in archive.infolist() if re.search(r"\.so\b", file.filename)]
    assert module.file_size < 10_000_000

    run("env/bin/pip", "install", "-q", wheel)
    assert "sm_80, sm_89, sm_90, sm_100, sm_120;" in use_the_package(run, tmp_path)
    (openmp,) = run("env/bin/python", "-c", THREADS).split()
    assert Path(openmp).parent.samefile(Path(torch.__file__).parent / "lib")
