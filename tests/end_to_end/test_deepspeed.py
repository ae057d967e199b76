import importlib.util
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

PARAMETERS, STEPS = 2 * 256 * 512 + 512 + 256, 20


# It is in no extra: once it is installed, accelerate and transformers import it.
@pytest.mark.skipif(not importlib.util.find_spec("deepspeed"), reason="pip install deepspeed")
@pytest.mark.slow
def test_zero_2_trains_through_a_quantized_group():
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    job = subprocess.run(
        [sys.executable, *torchrun, "--nproc-per-node=2", Path(__file__).with_name("zero.py")],
        env=os.environ | {"DS_ACCELERATOR": "cpu"},
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert job.returncode == 0, job.stderr[-4000:]
    results = json.loads(re.search("RESULTS (.*)", job.stdout)[1])
    print(results)
    assert results["plain_bytes"] == STEPS * 4 * PARAMETERS
    assert results["bytes_sent"] == pytest.approx(results["plain_bytes"] * 8.25 / 32, rel=0.001)
    assert results["stock"][-1] < results["stock"][0] / 2
    assert results["stock"] != results["quantized"] == pytest.approx(results["stock"], rel=0.005)
