"""The tests of changes once more, on the CPU's kernels, which are built with sanitizers too."""

import pytest

from fp8comm import _C
from tests.unit.kernels.test_changes import *  # noqa: F403
from tests.unit.weight_sync.test_damage import *  # noqa: F403


@pytest.fixture(autouse=True)
def _on_the_host(monkeypatch):
    monkeypatch.setattr(_C.cpu, "run_job", _C.cpu.run_on_host)
