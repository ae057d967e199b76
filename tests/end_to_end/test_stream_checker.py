"""The stream checker on whole scripts."""

import re
import subprocess
import sys

from tests.end_to_end.test_launch import ENVIRONMENT, LAUNCH, TINY

RACE = """
import torch

x = torch.zeros(4)
with torch.cuda.stream(torch.cuda.Stream()):
    x.add_(1)
"""


def python(*arguments):
    return subprocess.run(
        [sys.executable, *arguments],
        cwd=LAUNCH.parent,
        env=ENVIRONMENT,
        capture_output=True,
        text=True,
        timeout=600,
    )


def test_the_demo_has_no_fault():
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    demo = [LAUNCH / "demo.py", *TINY, "--steps", "4"]
    done = python(*torchrun, "--nproc-per-node", "2", "-m", "tests.cuda.checker", *demo)
    assert done.returncode == 0, done.stderr
    assert "held-out loss" in done.stdout
    counts = re.findall(r"found no fault in (\d+) NCCL operations", done.stderr)
    assert len(counts) == 2 and all(int(count) > 100 for count in counts)


def test_a_fault_fails_the_script_and_names_both_lines(tmp_path):
    (tmp_path / "race.py").write_text(RACE)
    done = python("-m", "tests.cuda.checker", tmp_path / "race.py")
    assert done.returncode == 1
    assert re.search(r"race: the write at \S+race.py:6 .* the write at \S+race.py:4", done.stderr)
