"""A plain `pytest` says which tests it did not run."""

import subprocess
import sys


def left_out(root, *arguments):
    command = [sys.executable, "-m", "pytest", "-q", "--collect-only", *arguments]
    output = subprocess.run(command, cwd=root, capture_output=True, text=True).stdout
    return [line for line in output.splitlines() if line.startswith("Left out")]


def test_slow_and_distributed_tests_are_named(pytestconfig):
    paths = "tests/distributed", "tests/end_to_end/test_install.py"
    assert left_out(pytestconfig.rootpath, *paths) == [
        "Left out: 2 slow tests. --slow runs them.",
        "Left out: tests/distributed needs ranks. launch/test.sh runs it.",
    ]
    assert left_out(pytestconfig.rootpath, paths[1], "--slow") == []
