"""Executes the CUDA source on the host. Each test here is a whole pytest run under sanitizers."""

import pytest

from tests.cuda.planted import plant
from tests.cuda.shim.build import Shim


@pytest.fixture(scope="module")
def shim(tmp_path_factory):
    return Shim(tmp_path_factory.mktemp("shim"))


def test_the_kernels_pass_on_the_shim(shim):
    others = "tests/cuda/test_geometry.py", "tests/unit/kernels/test_lists.py"
    others += ("tests/unit/kernels/test_operands.py", "tests/unit/kernels/test_changes.py")
    others += ("tests/unit/kernels/test_cubic.py", "tests/unit/weight_sync/test_damage.py")
    others += ("tests/unit/kernels/test_differences.py",)
    assert shim.pytest("-q", "tests/cuda/emulated", *others) == 0


@pytest.mark.slow
def test_the_kernels_pass_longer_tests_on_the_shim(shim):
    assert shim.pytest("-q", "--slow", "-m", "slow", "tests/cuda/emulated") == 0


def test_the_shim_catches_planted_bugs(shim, tmp_path):
    plant(tmp_path / "csrc")
    assert shim.pytest("-q", "tests/cuda/emulated/planted_bugs.py", csrc=tmp_path / "csrc") == 0
