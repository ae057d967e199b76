"""The CUDA tools that these tests need. FP8COMM_CUDA=1 makes a missing one a failure."""

import os
import re
import shutil
import subprocess
import sysconfig
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def lacking(what):
    if os.environ.get("FP8COMM_CUDA") == "1":
        pytest.fail(f"FP8COMM_CUDA=1, but this test lacks {what}")
    pytest.skip(f"needs {what}")


def find(program):
    """A toolkit's program, looked for as setup.py does and then among PyPI's packages."""
    home = os.environ.get("CUDA_HOME")
    wheels = Path(sysconfig.get_path("platlib")).glob("nvidia/cu*/bin")
    for folder in (home and f"{home}/bin", os.environ["PATH"], "/usr/local/cuda/bin", *wheels):
        if folder and (path := shutil.which(program, path=folder)):
            return path
    return lacking(program)


def output_of(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout + done.stderr


def include_dirs():
    plan = output_of(find("nvcc"), "--dryrun", "-c", "-x", "cu", os.devnull)
    return re.findall(r'"-I([^"]+)"', plan)
