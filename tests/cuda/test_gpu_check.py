"""launch/gpu_check.sh without a GPU: its runner on made-up stages, then the real ones."""

import importlib
import json
import os
import re
import subprocess
import sys
import tarfile

import pytest

from tests.cuda.toolkit import ROOT, find

TESTS = """
import os, time, pytest

@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    return request.param

@pytest.mark.parametrize("case", [0, 1])
def test_fails(case, device):
    assert case or os.environ["RANK"] == "0"

def test_crashes(device):
    if os.environ["RANK"] == "1":
        os._exit(1)

def test_passes(device):
    pass

def test_without_a_device():
    assert False
"""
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


@pytest.fixture
def running(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "launch/helpers/gpu_check")
    return importlib.import_module("running")


@pytest.fixture
def run(running, tmp_path, monkeypatch):
    """Runs stages in an empty folder; returns each one's result and note."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    for name in ("logs", "results"):
        (tmp_path / name).mkdir()

    def run(*stages, seconds=600):
        has_passed = running.run_stages(stages, seconds, tmp_path / "logs", tmp_path / "results")
        rows = summary(tmp_path / "results")
        assert has_passed == all(result == "passed" for result, _ in rows.values())
        return rows

    return run


def summary(folder):
    rows = (folder / "summary.txt").read_text().splitlines()[1:]
    matches = (re.fullmatch(r"(\w+) +(\D+?) +\d+ *(.*)", row) for row in rows)
    return {match[1]: (match[2], match[3]) for match in matches}


def archived(folder, name):
    with tarfile.open(folder / "logs.tar.gz") as archive:
        return archive.extractfile(f"logs/{name}").read().decode()


def pytest_stage(running, path, ranks=1):
    arguments = "-m", "pytest", "-v", "-p", "tests.resumable", "--on=cuda", path
    return running.Stage("tests", 1, arguments, ranks, is_pytest=True)


def test_a_failing_test_hides_no_other(running, run, tmp_path):
    (tmp_path / "test_it.py").write_text(TESTS)
    rows = run(pytest_stage(running, "test_it.py", ranks=2))
    note = "2 of 4 passed, 2 failed, first test_it.py::test_fails[cuda-0]"
    assert rows == {"tests": ("FAILED", note)}
    assert archived(tmp_path / "results", "tests.tests/passed").split() == [
        "test_it.py::test_passes[cuda]",
        "test_it.py::test_fails[cuda-1]",
    ]


@pytest.mark.parametrize("folder", ["tests/cuda/device", "tests/distributed/cuda"])
def test_gpu_only_tests_run_beside_a_module_that_cannot_be_imported(running, run, tmp_path, folder):
    (tmp_path / folder).mkdir(parents=True)
    (tmp_path / "pytest.ini").touch()
    (tmp_path / folder / "test_broken.py").write_text("import no_such_module")
    (tmp_path / folder / "test_new.py").write_text("def test_without_parameters(): pass")
    result, note = run(pytest_stage(running, folder))["tests"]
    assert result == "FAILED" and re.match("1 of 1 passed; .*1 error", note)


def test_a_hang_gives_each_ranks_traceback(running, run, tmp_path, monkeypatch):
    monkeypatch.setattr(running, "TRACEBACK_SECONDS", 2)
    monkeypatch.setattr(running, "HANG_SECONDS", 3)
    code = "import time\ndef stuck(): print('begun', flush=True); time.sleep(600)\nstuck()"
    rows = run(running.Stage("hangs", 1, ("-c", code), 2), running.Stage("next", 1, ("-c", "")))
    assert [result for result, _ in rows.values()] == ["HUNG", "passed"]
    log = archived(tmp_path / "results", "hangs.log")
    assert re.findall(r"Rank (\d) is at:\n.*\n.* in stuck", log) == ["0", "1"]


def test_a_slow_start_takes_only_its_own_stages_time(running, run, tmp_path):
    slow = running.Stage("slow", 1, ("-c", "import time; time.sleep(600)"))
    rows = run(slow, running.Stage("next", 59, ("-c", "print('done')")), seconds=60)
    assert rows == {"slow": ("OUT OF TIME", "Out of time."), "next": ("passed", "done")}
    assert sorted(os.listdir(tmp_path / "results")) == ["logs.tar.gz", "summary.txt"]


def test_nothing_runs_after_a_failed_build(running, run):
    build = running.Stage("build", 0, ("-c", "exit('no nvcc')"), is_prerequisite=True)
    rows = run(build, running.Stage("next", 1, ("-c", "")))
    assert rows == {"build": ("FAILED", "no nvcc"), "next": ("NOT RUN", "")}


def gpu_check(folder, *arguments, **variables):
    paths = {"PATH": f"{folder}:{os.environ['PATH']}", "PYTHONPATH": str(folder)}
    command = [ROOT / "launch/gpu_check.sh", *arguments]
    environment = os.environ | paths | {"PYTHON": sys.executable, "CUDA_HOME": ""} | variables
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)


def test_stages_name_files_that_exist(running):
    stages = importlib.import_module("stages").plan("cuda", ROOT, ROOT)
    words = [word.removeprefix("--ignore=") for stage in stages for word in stage.arguments]
    paths = [word for word in words if word.startswith(("tests/", "launch/"))]
    assert len(paths) > 20 and [path for path in paths if not (ROOT / path).exists()] == []


@pytest.mark.parametrize(
    ("share", "row"),
    [
        (
            0.92,
            ("passed", "0 of 2 are below 92%; the lowest is 92.0%, reduce fp8 in reduce_over_8"),
        ),
        (
            0.91,
            ("FAILED", "1 of 2 are below 92%; the lowest is 91.0%, reduce fp8 in reduce_over_8"),
        ),
        (None, ("FAILED", "no results of the stage reduce_over_8, which has to pass first")),
    ],
)
def test_every_kernel_must_reach_most_of_a_copys_bandwidth(run, tmp_path, share, row):
    (tmp_path / "launch").symlink_to(ROOT / "launch")
    for name, value in (("bandwidth", 0.99), ("reduce_over_8", share))[: 2 if share else 1]:
        result = {"kernel": "reduce", "format": "fp8", "share_of_copy_bandwidth": value}
        (tmp_path / f"{name}.json").write_text(json.dumps({"results": [result]}))
    stages = importlib.import_module("stages").plan("cuda", ROOT, tmp_path)
    assert run(*(stage for stage in stages if stage.name == "copy_share")) == {"copy_share": row}


def test_a_package_is_found_behind_a_helper(running, tmp_path):
    (tmp_path / "tests").mkdir()
    (tmp_path / "tests/helper.py").write_text("from transformers.models import llama")
    (tmp_path / "tests/test_a.py").write_text("from tests.helper import llama")
    (tmp_path / "tests/test_b.py").write_text("import torch")
    found = importlib.import_module("stages").importers(["transformers"], tmp_path, "tests")
    assert found == ["tests/test_a.py"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "selection",
    [["--stages", "demo,fsdp_step,doctor,reduce_over_8,stochastic,device_id,racecheck"], []],
    ids=["some", "all"],
)
def test_the_stages_run_and_a_failing_one_stops_nothing(tmp_path, selection):
    find("nvcc")
    (tmp_path / "sitecustomize.py").write_text(ONLY_TORCH_AND_PYTEST)
    (tmp_path / "first_test_only.py").write_text(FIRST_TEST_ONLY)
    (tmp_path / "compute-sanitizer").write_text(SANITIZER)
    (tmp_path / "compute-sanitizer").chmod(0o755)
    done = gpu_check(
        tmp_path,
        "my results",
        *selection,
        FP8COMM_CHECK_DEVICE="cpu",
        FP8COMM_CHECK_SECONDS="9000",
        PYTEST_PLUGINS="first_test_only",
    )
    folder = tmp_path / "my results"
    rows = summary(folder)
    assert list(rows)[:4] == ["gpu", "build", "demo", "fsdp_step"]
    assert [name for name in rows if rows[name][0] != "passed"] == ["racecheck"], done.stdout
    assert done.returncode == 1
    assert "1 hazard" in rows["racecheck"][1]
    assert "sm_90" in archived(folder, "doctor.log")
    assert json.loads(archived(folder, "reduce_over_8.json"))["settings"]["ranks"] == 8


def test_stages_can_be_selected(tmp_path):
    (tmp_path / "torch.py").write_text("raise SystemExit('no torch')")
    assert gpu_check(tmp_path, "--stages", "memcheck,demo", "out").returncode == 1
    assert list(summary(tmp_path / "out")) == ["gpu", "build", "demo", "memcheck"]


@pytest.mark.parametrize(
    ("arguments", "variables", "cause"),
    [
        (["--stages", "demo,kernel"], {}, "no stage 'kernel', only gpu, build"),
        ([], {"FP8COMM_CHECK_SECONDS": "8m"}, "whole number, not '8m'"),
        ([], {"FP8COMM_CHECK_DEVICE": "0"}, "cuda or cpu, not '0'"),
    ],
)
def test_a_bad_setting_is_named(tmp_path, arguments, variables, cause):
    done = gpu_check(tmp_path, *arguments, **variables)
    assert (done.returncode, done.stdout) == (2, "")
    assert cause in done.stderr
