"""What setup.py and the scripts compile, seen through stand-ins for the compilers and the GPUs."""

import os
import re
import shutil
import subprocess
import sys
import time

import pytest
from setuptools.errors import CompileError, OptionError

from builder import architectures, objects
from tests.cuda.toolkit import ROOT

KNOWN = (75, 80, 86, 87, 89, 90, 100, 103, 110, 120, 121)
ALL = [80, 89, 90, 100, 120]
SOURCES = sorted(
    str(path.relative_to(ROOT)) for path in ROOT.glob("csrc/**/*") if path.suffix in (".cu", ".cpp")
)
# An object file holds its command, and the module all of those.
COMPILER = f"""
case "$*" in
*--version*) echo "release ${{RELEASE:-1}}"; exit ;;
--list-gpu-code) echo {" ".join(f"sm_{number}" for number in KNOWN)}; exit ;;
--help) echo sm_100f sm_120f; exit ;;
--dryrun*) exit ;;
esac
text="$*"
for word; do
    [ "$previous" = -c ] && echo "$word" >>"$CALLS"
    [ "$previous" = -o ] && output=$word
    case $word in *.o) [ -e "$word" ] && text="$text $(cat "$word")" ;; esac
    previous=$word
done
echo "$text" >"$output"
"""
NVIDIA_SMI = '[ -n "$GPUS" ] && printf "%s\\n" $GPUS || { echo "No devices were found"; exit 6; }'
PYTHON = f"""
case "$*" in
"-m pip "* | "-m pytest "*) echo "$*" >>"$CALLS"; ! echo "$*" | grep -qE -e "${{FAILING:-^$}}" ;;
"-c import torch"*) echo 0 ;;
*) exec {sys.executable} "$@" ;;
esac
"""
DRIVER = """
int cuInit(int flags) { return 0; }
int cuDeviceGetCount(int* count) { *count = 2; return 0; }
int cuDeviceGet(int* device, int index) { *device = index + 7; return 0; }
int cuDeviceGetAttribute(int* value, int name, int device) {
  *value = name == 75 ? (device == 7 ? 8 : 12) : name == 76 ? (device == 7 ? 6 : 0) : -1;
  return 0;
}
"""


def write_program(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{text}")
    path.chmod(0o755)


@pytest.fixture(autouse=True)
def machine(tmp_path, monkeypatch):
    """Has nvcc, no settings, and the GPUs that the variable GPUS lists."""
    for name in list(os.environ):
        if re.match("FP8COMM_|CUDA_|TORCH_CUDA|PYTHONPATH|LD.*SHARED", name):
            monkeypatch.delenv(name)
    programs = {"nvcc": COMPILER, "c++": COMPILER, "nvidia-smi": NVIDIA_SMI}
    for name, text in (programs | {"torchrun": "", "mpiexec": 'shift 2; exec "$@"'}).items():
        write_program(tmp_path / "bin" / name, text)
    # A driver that does not start, in front of any real one.
    build_driver(tmp_path, "int cuInit(int flags) { return 100; }")
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setattr(architectures, "_ask_driver", list)
    monkeypatch.setenv("PATH", str(tmp_path / "bin"), prepend=os.pathsep)
    monkeypatch.setenv("CALLS", str(tmp_path / "calls"))
    for name in ("CC", "CXX"):
        monkeypatch.setenv(name, str(tmp_path / "bin/c++"))


def build_driver(folder, source):
    command = ["gcc", "-shared", "-fPIC", "-x", "c", "-", "-o", folder / "libcuda.so.1"]
    subprocess.run(command, input=source, text=True, check=True)


class Checkout:
    def __init__(self, folder):
        self.root, self._calls = folder / "my checkout", folder / "calls"
        for name in ("builder", "csrc", "launch"):
            shutil.copytree(ROOT / name, self.root / name)
        (self.root / "fp8comm").mkdir()
        for name in ("setup.py", "pyproject.toml", "README.md", "fp8comm/_version.py"):
            shutil.copy(ROOT / name, self.root / name)
        write_program(self.root / ".venv/bin/python", PYTHON)
        (self.root / ".venv/.made").touch()

    def run(self, command, status=0, **variables):
        """Returns the sources that it compiled."""
        self._calls.write_text("")
        options = {"env": os.environ | variables, "capture_output": True, "text": True}
        done = subprocess.run(["bash", "-c", command], cwd=self.root, **options)
        self.output, self.calls = done.stdout + done.stderr, self._calls.read_text().splitlines()
        assert done.returncode == status, self.output
        return sorted(call for call in self.calls if call.startswith("csrc/"))

    def module(self):
        (path,) = self.root.glob("fp8comm/_C.*")
        return path.read_text()

    def targets(self):
        return set(re.findall(r",code=(\w+)", self.module()))


@pytest.fixture
def checkout(tmp_path):
    return Checkout(tmp_path)


def chosen(monkeypatch, known=KNOWN, **variables):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    return architectures.choose(known)[:2]


@pytest.mark.parametrize(
    ("text", "numbers", "with_ptx"),
    [
        ("8.0;9.0+PTX", [80, 90], [90]),
        ("8.0+PTX 12.0", [80, 120], [80, 120]),
        ("9.0a;9.0", [90], [90]),
        ("10.0a+PTX;12.0f", [100, 120], [100, 120]),
        ("Hopper", [90], [90]),
        ("Ampere+Tegra;Ada", [87, 89], [89]),
        ("Turing;Hopper", [80, 90], [80, 90]),
        ("5.2 6.0 6.1 7.0 7.2 7.5 8.0 8.6 8.7 9.0+PTX", [80, 86, 87, 90], [90]),
        ("7.5 9.0 10.1 13.0+PTX", [90, 100, 121], [121]),
        ("All", ALL, [120]),
        *((text, [89], [89]) for text in ("native", "", "7.0;7.5")),
    ],
)
def test_torchs_list_comes_before_the_visible_gpus(monkeypatch, text, numbers, with_ptx):
    assert chosen(monkeypatch, TORCH_CUDA_ARCH_LIST=text, GPUS="8.9") == (numbers, with_ptx)


def test_names_mean_what_they_mean_to_torch(monkeypatch):
    from torch.utils.cpp_extension import _get_cuda_arch_flags

    def flags(text):
        monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", text)
        return _get_cuda_arch_flags()

    for name, versions in architectures.TORCH_NAMES.items():
        assert flags(name) == flags(versions), name


@pytest.mark.parametrize(
    ("variables", "numbers"),
    [
        ({"GPUS": "9.0 9.0 8.6 7.5"}, [86, 90]),
        ({}, ALL),
        ({"GPUS": "7.5"}, ALL),
        ({"GPUS": "9.0", "CUDA_VISIBLE_DEVICES": ""}, ALL),
        ({"GPUS": "12.0", "known": (75, 80, 89, 90)}, [90]),
        ({"known": (75, 80, 89, 90)}, [80, 89, 90]),
        ({"GPUS": "9.0", "FP8COMM_CUDA_ARCHS": "120,80", "TORCH_CUDA_ARCH_LIST": "?"}, [80, 120]),
        ({"GPUS": "9.0", "FP8COMM_CUDA_ARCHS": "all"}, ALL),
    ],
)
def test_the_visible_gpus_come_before_all(monkeypatch, variables, numbers):
    assert chosen(monkeypatch, **variables) == (numbers, numbers[-1:])


def test_the_driver_is_asked_where_nvidia_smi_has_no_answer(tmp_path):
    build_driver(tmp_path, DRIVER)
    code = "from builder.architectures import visible_gpus; print(visible_gpus())"
    assert subprocess.check_output([sys.executable, "-c", code], cwd=ROOT) == b"[86, 120]\n"


@pytest.mark.parametrize(
    ("variables", "cause"),
    [
        ({"TORCH_CUDA_ARCH_LIST": "8.0;sm_90"}, "TORCH_CUDA_ARCH_LIST has 'sm_90'"),
        ({"FP8COMM_CUDA_ARCHS": "9.0"}, "for GPUs 9.0: nvcc knows 80 86"),
        ({"FP8COMM_CUDA_ARCHS": "75 90"}, "need sm_80 or later, but FP8COMM_CUDA_ARCHS has 75 90"),
        ({"known": (70, 75)}, "nvcc knows only 70 75"),
    ],
)
def test_a_bad_choice_is_named(monkeypatch, variables, cause):
    with pytest.raises(OptionError, match=cause):
        chosen(monkeypatch, **variables)


def test_without_a_gpu_the_demo_and_the_tests_compile_each_file_once(checkout):
    for_the_cpu = checkout.run("launch/demo.sh", TORCH_CUDA_ARCH_LIST="8.0 9.0")
    assert checkout.targets() == set()
    assert f"[{len(for_the_cpu)}/{len(for_the_cpu)}] csrc/" in checkout.output
    assert checkout.run("launch/test.sh --quick") == []
    assert any(call.endswith("-e .[test]") for call in checkout.calls)

    assert sorted(for_the_cpu + checkout.run("launch/test.sh")) == SOURCES
    assert checkout.targets() == {"sm_90", "compute_90"}
    assert "-compress-all" in checkout.module()
    assert checkout.run("launch/demo.sh") == checkout.calls == []
    assert "sm_90" in checkout.targets()

    assert checkout.run("launch/test.sh --slow") == [name for name in SOURCES if ".cu" in name]
    assert checkout.targets() == {"sm_80", "sm_89", "sm_90", "sm_100f", "sm_120f", "compute_120"}


def test_with_a_gpu_the_tests_use_the_demos_build(checkout):
    assert checkout.run("launch/demo.sh", GPUS="8.9") == SOURCES
    assert checkout.run("launch/test.sh", GPUS="8.9") == []
    assert checkout.targets() == {"sm_89", "compute_89"}
    checkout.run("launch/demo.sh", GPUS="8.9", FP8COMM_CUDA="0")
    assert checkout.targets() == set()


def test_compute_nodes_keep_the_build_of_their_login_node(checkout):
    assert checkout.run("source launch/setup.sh") == SOURCES
    checkout.run("source launch/setup.sh", GPUS="8.6 9.0")
    assert checkout.output == "" and len(checkout.targets()) == 6


def test_a_change_compiles_what_it_affects(checkout):
    build = f"{sys.executable} setup.py -q build_ext --inplace"
    (checkout.root / "csrc/cpu/inner.h").touch()
    (checkout.root / "csrc/cpu/outer.h").write_text('#include "inner.h"')
    (checkout.root / "csrc/cpu/new.cpp").write_text('#include "cpu/outer.h"')
    everything = checkout.run("source launch/setup.sh")
    (checkout.root / "csrc/cpu/inner.h").write_text("// changed")
    assert checkout.run("source launch/setup.sh") == ["csrc/cpu/new.cpp"]
    assert checkout.run(build, CPPFLAGS="-DNEW") == [name for name in everything if ".cpp" in name]
    assert checkout.run("source launch/setup.sh") == [] and "-DNEW" not in checkout.module()
    assert checkout.run(build, RELEASE="2") == everything


def test_keep_going_runs_every_stage_and_lists_those_that_failed(checkout):
    checkout.run("launch/test.sh", FP8COMM_CUDA="0")
    stages = sorted(call for call in checkout.calls if "pytest" in call)
    assert len(stages) == len(set(stages)) > 10
    failing = {"FP8COMM_CUDA": "0", "FAILING": "ranks 2 tests|-q tests/end_to_end"}
    checkout.run("launch/test.sh --keep-going", status=1, **failing)
    assert sorted(checkout.calls) == stages
    assert sorted(checkout.output.partition("== FAILED")[2].splitlines()[1:]) == [
        "2 rank(s) (exit status 1)",
        "one process: tests/end_to_end (exit status 1)",
    ]
    checkout.run("launch/test.sh", status=1, **failing)
    assert not any("--ranks 3" in call for call in checkout.calls)
    checkout.run("launch/test.sh", status=1, FP8COMM_CUDA="0", FAILING="-q tests/cuda")


@pytest.fixture
def compile_one(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.cu").touch()

    def compile_one(setting="", meanwhile=lambda: None):
        def run(folder):
            meanwhile()
            return shutil.copy("a.cu", folder)

        return objects.compile_all([objects.Compilation("a.cu", [setting], run)], 1)

    return compile_one


def test_a_long_compilation_shows_that_it_goes_on(compile_one, monkeypatch):
    lines = []
    monkeypatch.setattr(objects, "SILENT_SECONDS", 0.01)
    monkeypatch.setattr(objects, "_say", lines.append)

    def until_reported():
        for _ in range(3000):
            if lines[-1].endswith("still compiling a.cu"):
                return
            time.sleep(0.01)
        raise AssertionError(lines)

    compile_one(meanwhile=until_reported)
    assert lines[-1].endswith("[1/1] a.cu")


def test_the_cache_is_bounded_and_takes_nothing_that_changed_midway(compile_one, tmp_path):
    with pytest.raises(CompileError, match=r"a\.cu changed while it was compiled"):
        compile_one(meanwhile=lambda: (tmp_path / "a.cu").write_text("// changed"))
    assert list(tmp_path.rglob("*.o")) == []
    for setting in "abcdef":
        (last,) = compile_one(setting)
    assert len(list(tmp_path.rglob("*.o"))) == objects.KEPT_PER_SOURCE and os.path.exists(last)
