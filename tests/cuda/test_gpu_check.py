"""launch/gpu_check.sh without a GPU: its runner on made-up stages, then the real ones."""

import importlib
import json
import os
import re
import shutil
import subprocess
import sys
import tarfile
import time

import pytest

from tests.cuda.toolkit import ROOT, find
from tests.telling import FIRST_FORMAT, PARITY, most_telling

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
COUNTED_TESTS = """
import os, pathlib, signal, time, pytest

@pytest.mark.parametrize("device", ["cuda"])
@pytest.mark.parametrize("case", "abcd")
def test_it(case, device):
    with open("ran", "a") as file:
        file.write(case)
    if case == os.environ.get("KILL"):
        while "2 of 4 passed" not in pathlib.Path("results/summary.txt").read_text():
            time.sleep(0.05)
        os.kill(os.getppid(), signal.SIGKILL)
        os._exit(1)
    if case == os.environ.get("SKIP"):
        pytest.skip()
    assert case != os.environ.get("FAIL")
"""
RUN_ONE_STAGE = """
import pathlib, sys, time, results, running
kept = results.Results(pathlib.Path("results"), ["tests"], ["tests"])
kept.resume({"sources": "same"})
stage = running.Stage("tests", 1, sys.argv[1:], is_pytest=True)
running.run_stages([stage], time.monotonic() + 600, kept)
"""
STAND_IN_TORCH = """
import os, types
__version__ = "2.13.0"
cuda = types.SimpleNamespace(
    init=lambda: None,
    device_count=lambda: 1,
    get_device_name=lambda index: os.environ["GPU"],
    get_device_capability=lambda index: (9, 0),
)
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
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")

    def run(*stages, seconds=600):
        names = [stage.name for stage in stages]
        results = importlib.import_module("results").Results(tmp_path / "results", names, names)
        results.resume({"sources": "same"})
        has_passed = running.run_stages(stages, time.monotonic() + seconds, results)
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


def test_a_killed_run_has_written_its_results_and_the_next_goes_on(running, run, tmp_path):
    (tmp_path / "test_it.py").write_text(COUNTED_TESTS)
    stage = pytest_stage(running, "test_it.py")
    variables = {"KILL": "c", "PYTHONPATH": f"{ROOT}:{os.path.dirname(running.__file__)}"}
    command = [sys.executable, "-c", RUN_ONE_STAGE, *stage.arguments]
    assert subprocess.run(command, env=os.environ | variables, timeout=300).returncode == -9
    assert summary(tmp_path / "results") == {"tests": ("UNFINISHED", "2 of 4 passed")}
    for _ in range(2):
        assert run(stage) == {"tests": ("passed", "4 of 4 passed")}
        assert (tmp_path / "ran").read_text() == "abc" + "cd"


def test_a_failed_test_is_tried_again_and_a_skipped_one_has_not_passed(
    running, run, tmp_path, monkeypatch
):
    (tmp_path / "test_it.py").write_text(COUNTED_TESTS)
    stage = pytest_stage(running, "test_it.py")
    monkeypatch.setenv("SKIP", "a")
    monkeypatch.setenv("FAIL", "d")
    note = "2 of 4 passed, 1 skipped, 1 failed, first test_it.py::test_it[d-cuda]"
    assert run(stage) == run(stage) == {"tests": ("FAILED", note)}
    monkeypatch.delenv("FAIL")
    assert run(stage) == {"tests": ("passed", "3 of 4 passed, 1 skipped")}
    assert (tmp_path / "ran").read_text() == "abcd" + "d" + "d"


def test_a_failure_outside_the_tests_is_not_forgotten(running, run, tmp_path):
    (tmp_path / "test_it.py").write_text(COUNTED_TESTS)
    fails_after_a_test = "sh", "-c", '"$@" && ! test -e ran', "sh"
    stage = pytest_stage(running, "test_it.py")._replace(wrapper=fails_after_a_test)
    for _ in range(2):
        assert run(stage)["tests"][0] == "FAILED"
        (tmp_path / "ran").unlink()


def test_tests_under_a_sanitizer_count_only_once_it_has_given_its_verdict(running, run, tmp_path):
    (tmp_path / "test_it.py").write_text(COUNTED_TESTS)
    stages = importlib.import_module("stages").plan("cuda", ROOT, ROOT)
    assert [stage.name for stage in stages if stage.reports_at_exit] == ["memcheck", "racecheck"]
    unfinished = tmp_path / "results/stage_logs/tests.tests"
    run(running.Stage("tests", 1, ("-c", "exit(1)")))
    unfinished.mkdir()
    (unfinished / "passed").write_text("test_it.py::test_it[a-cuda]\n")
    run(pytest_stage(running, "test_it.py")._replace(reports_at_exit=True))
    assert (tmp_path / "ran").read_text() == "abcd"


def test_the_default_formats_bytes_come_first_and_a_test_gets_one_case():
    options = "tests/unit/kernels/test_options.py::test_residual"
    shapes = "tests/cuda/test_geometry.py::test_rows"
    tests = [f"{shapes}[1]", f"{shapes}[4096]", "tests/unit/storage/test_tensor.py::test_copies"]
    tests += [f"{test}[{name}]" for test in (options, PARITY) for name in ("fp8", FIRST_FORMAT)]
    tests += [f"{options}[nvfp4]", "tests/unit/kernels/test_large.py::test_offsets"]
    assert most_telling(tests) == [
        f"{PARITY}[{FIRST_FORMAT}]",
        f"{options}[{FIRST_FORMAT}]",
        f"{PARITY}[fp8]",
        f"{shapes}[4096]",
    ]


def test_offline_the_tests_of_transformer_engine_start_no_pip(tmp_path, monkeypatch):
    from tests.unit.storage import engine

    monkeypatch.setenv("FP8COMM_TEST_OFFLINE", "1")
    monkeypatch.setenv("FP8COMM_CUDA", "1")
    monkeypatch.setattr(engine, "IS_REAL", False)
    monkeypatch.delattr(subprocess, "Popen")
    with pytest.raises(pytest.skip.Exception), engine.loaded(tmp_path, "2.15.0"):
        pass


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
    assert sorted(os.listdir(tmp_path / "results")) == ["logs.tar.gz", "stage_logs", "summary.txt"]


def test_nothing_runs_after_a_failed_build(running, run):
    build = running.Stage("build", 0, ("-c", "exit('no nvcc')"), is_prerequisite=True)
    rows = run(build, running.Stage("next", 1, ("-c", "")))
    assert rows == {"build": ("FAILED", "no nvcc"), "next": ("NOT RUN", "")}


def gpu_check(folder, *arguments, root=ROOT, **variables):
    paths = {"PATH": f"{folder}:{os.environ['PATH']}", "PYTHONPATH": str(folder)}
    command = [root / "launch/gpu_check.sh", *arguments]
    environment = os.environ | paths | {"PYTHON": sys.executable, "CUDA_HOME": ""} | variables
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)


def test_only_results_for_the_same_sources_and_gpu_are_kept(tmp_path):
    root, ran = tmp_path / "checkout", tmp_path / "ran"
    for name in ("builder", "csrc", "docs", "fp8comm", "tests/distributed"):
        (root / name).mkdir(parents=True)
    shutil.copytree(ROOT / "launch", root / "launch")
    for name in (
        "setup.py",
        "pyproject.toml",
        "README.md",
        "csrc/kernel.cu",
        "fp8comm/__init__.py",
    ):
        (root / name).touch()
    for name, path in {"demo": "launch/demo.py", "activations": "fp8comm/__main__.py"}.items():
        code = f"import os; print({name!r}, file=open({str(ran)!r}, 'a'))\n"
        code += "assert os.environ['FP8COMM_TEST_OFFLINE'] and os.environ['PIP_NO_INDEX']"
        (root / path).write_text(code)
    (tmp_path / "torch.py").write_text(STAND_IN_TORCH)

    def stages_run(*arguments, gpu="H100"):
        ran.write_text("")
        done = gpu_check(tmp_path, "out", "--stages", *arguments, root=root, GPU=gpu)
        assert done.returncode == 0, done.stdout + done.stderr
        return set(ran.read_text().split()), list(summary(tmp_path / "out"))[2:]

    both = ["demo", "activations"]
    assert stages_run("demo") == ({"demo"}, ["demo"])
    assert gpu_check(tmp_path, "out", root=root).returncode == 1  # No GPU, and nothing is lost.
    assert stages_run("demo,activations") == ({"activations"}, both)
    assert stages_run("demo") == (set(), both)
    assert stages_run("demo", "--afresh") == ({"demo"}, ["demo"])
    assert stages_run("demo", gpu="H200") == ({"demo"}, ["demo"])
    (root / "csrc/kernel.cu").write_text("// changed")
    assert stages_run("demo", gpu="H200") == ({"demo"}, ["demo"])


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
def test_the_stages_run_and_a_failing_one_stops_nothing(tmp_path):
    find("nvcc")
    usual = (ROOT / "tests/startup/sitecustomize.py").read_text()
    (tmp_path / "sitecustomize.py").write_text(usual + ONLY_TORCH_AND_PYTEST)
    (tmp_path / "first_test_only.py").write_text(FIRST_TEST_ONLY)
    (tmp_path / "compute-sanitizer").write_text(SANITIZER)
    (tmp_path / "compute-sanitizer").chmod(0o755)
    done = gpu_check(
        tmp_path,
        "my results",
        FP8COMM_CHECK_DEVICE="cpu",
        FP8COMM_CHECK_SECONDS="9000",
        PYTEST_PLUGINS="first_test_only",
    )
    folder = tmp_path / "my results"
    rows = summary(folder)
    assert list(rows)[:7] == ["gpu", "build", "demo", "auto", "choosing", "run", "trial"]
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
