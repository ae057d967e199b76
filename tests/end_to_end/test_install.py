"""What pip installs from the last commit runs a two-rank job, away from the checkout."""

import subprocess
import sys
import venv
from pathlib import Path

import pytest
import torch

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


@pytest.mark.slow
@pytest.mark.parametrize("route", ["wheel", "git"])
def test_an_installed_package_runs_beside_the_users_torch(route, tmp_path):
    def run(*command):
        return subprocess.run(command, cwd=tmp_path, check=True, stdout=subprocess.PIPE, text=True)

    package = f"git+file://{ROOT}"
    if route == "wheel":
        run(sys.executable, "-m", "pip", "wheel", "-q", "--no-deps", package)
        (package,) = tmp_path.glob("*.whl")
    venv.create(tmp_path / "env", with_pip=True)
    (packages,) = tmp_path.glob("env/lib/*/site-packages")
    (packages / "users_torch.pth").write_text(str(Path(torch.__file__).parents[1]))
    python = tmp_path / "env/bin/python"
    run(python, "-m", "pip", "install", "-q", package)

    (tmp_path / "job.py").write_text(JOB)
    job = run(python, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2", "job.py")
    assert job.stdout.count(f"summed with torch from {torch.__file__}") == 2
    run(tmp_path / "env/bin/fp8comm", "doctor")
