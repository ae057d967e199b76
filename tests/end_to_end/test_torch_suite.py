"""PyTorch's own tests of the collectives and of DDP, through an `exact` group and `exact` hooks."""

import json
import os
import subprocess
import sys

import pytest

TEST_STOCKS_INTERNALS = {
    ("test_ddp_comm_hook_logging", "hooks"): "it expects DDP's log to name no hook",
    ("test_ddp_profiling_torch_profiler", "group"): "it counts the events named gloo:all_reduce",
    ("test_ddp_profiling_torch_profiler", "hooks"): "it counts the events named gloo:all_reduce",
}
LEAST_THROUGH_OUR_EXCHANGES = {"group": 60, "hooks": 40}


@pytest.mark.slow
def test_what_passes_on_stock_passes_through_fp8comm(tmp_path, pytestconfig):
    job = subprocess.run(
        [sys.executable, "-m", "tests.end_to_end.torch_suite", path := tmp_path / "outcomes.json"],
        cwd=pytestconfig.rootpath,
        env=os.environ | {"CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo"},
        capture_output=True,
        text=True,
        timeout=3600,
    )
    assert job.returncode == 0, job.stderr[-4000:]
    results = json.loads(path.read_text())
    faults = [
        f"{name} through {way}: {outcome['cause']}"
        for name, outcomes in results.items()
        for way, outcome in outcomes.items()
        if outcome["status"] == "failed"
        and outcomes["stock"]["status"] == "passed"
        and (name, way) not in TEST_STOCKS_INTERNALS
    ]
    assert not faults, "\n".join(faults)
    for way, least in LEAST_THROUGH_OUR_EXCHANGES.items():
        used = sum(bool(outcomes.get(way, {}).get("exchanges")) for outcomes in results.values())
        assert used >= least, f"only {used} tests ran an exchange through the {way}"
