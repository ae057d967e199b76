"""launch/gpu_check.sh, rehearsed on the CPU with a stand-in for compute-sanitizer."""

import json
import os
import re
import subprocess
import sys

import pytest

from tests.cuda.toolkit import ROOT, find

STAGES = [
    "gpu",
    "build",
    "doctor",
    "kernels",
    "bandwidth",
    "memcheck",
    "racecheck",
    "collectives",
    "training",
    "three_ranks",
]

ONLY_TORCH_AND_PYTEST = """
import sys
absent = "hypothesis ml_dtypes torchao transformers matplotlib mpi4py pytest_mpi"
sys.modules.update(dict.fromkeys(absent.split()))
"""
FIRST_TEST_ONLY = """
def pytest_collection_finish(session):
    del session.items[1:]
"""
SANITIZER = """#!/bin/sh
while [ "$1" != --tool ]; do shift; done
[ "$2" = racecheck ] && echo "RACECHECK SUMMARY: 1 hazard" && exit 1
shift 2 && exec "$@"
"""


def gpu_check(folder, *arguments, **variables):
    paths = {"PATH": f"{folder}:{os.environ['PATH']}", "PYTHONPATH": str(folder)}
    command = [ROOT / "launch/gpu_check.sh", *arguments]
    environment = os.environ | paths | variables
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)


def table_of(done):
    rows = done.stdout.splitlines()[-len(STAGES) :]
    return dict(re.match(r"(\w+) +(\D+?) +\d", row).groups() for row in rows)


def script(path, text):
    path.write_text(text)
    path.chmod(0o755)


def test_every_stage_runs_and_a_failing_one_stops_nothing(tmp_path):
    find("nvcc")
    (tmp_path / "sitecustomize.py").write_text(ONLY_TORCH_AND_PYTEST)
    (tmp_path / "first_test_only.py").write_text(FIRST_TEST_ONLY)
    script(tmp_path / "compute-sanitizer", SANITIZER)
    done = gpu_check(
        tmp_path,
        "my logs",
        PYTHON=sys.executable,
        FP8COMM_CHECK_DEVICE="cpu",
        FP8COMM_CHECK_SECONDS="3000",
        PYTEST_PLUGINS="first_test_only",
        CUDA_HOME="",
    )
    assert table_of(done) == dict.fromkeys(STAGES, "passed") | {"racecheck": "FAILED"}, done.stdout
    assert done.returncode == 1
    assert "1 hazard" in (tmp_path / "my logs/table.txt").read_text()
    assert "sm_90" in (tmp_path / "my logs/doctor.log").read_text()
    assert json.loads((tmp_path / "my logs/bandwidth.json").read_text())


@pytest.mark.parametrize(
    ("action", "result", "status"), [("true", "passed", 0), ("sleep 60", "OUT OF TIME", 1)]
)
def test_the_exit_status_and_the_time_limit(tmp_path, action, result, status):
    for name in ("python3", "compute-sanitizer"):
        script(tmp_path / name, f"#!/bin/sh\nexec {action}\n")
    done = gpu_check(tmp_path, "logs", PYTHON="python3", FP8COMM_CHECK_SECONDS="1", CUDA_HOME="")
    assert (table_of(done), done.returncode) == (dict.fromkeys(STAGES, result), status)


@pytest.mark.parametrize(
    ("arguments", "variables"),
    [(["--help"], {}), ([], {"FP8COMM_CHECK_SECONDS": "8m"}), ([], {"FP8COMM_CHECK_DEVICE": "0"})],
)
def test_a_bad_setting_shows_the_usage(tmp_path, arguments, variables):
    done = gpu_check(tmp_path, *arguments, **variables)
    assert (done.returncode, done.stdout) == (2, "")
    assert "FP8COMM_CHECK_SECONDS=460" in done.stderr
