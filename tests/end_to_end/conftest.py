import os
import subprocess
import sys

import pytest


@pytest.fixture(scope="session")
def nodes_script(pytestconfig):
    return str(pytestconfig.rootpath / "launch/nodes.sh")


@pytest.fixture(scope="session")
def nodes(nodes_script):
    """Runs launch/nodes.sh. Tests that take it are skipped where it cannot make namespaces."""
    probe = subprocess.run([nodes_script, "--check"], capture_output=True, text=True)
    if probe.returncode == 69:
        pytest.skip(probe.stderr)
    assert probe.returncode == 0, probe.stderr

    def run(*arguments, python=sys.executable):
        return subprocess.run(
            [nodes_script, *map(str, arguments)],
            env={**os.environ, "PYTHON": str(python)},
            capture_output=True,
            text=True,
            timeout=240,
        )

    return run
