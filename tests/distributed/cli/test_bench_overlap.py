"""`fp8comm bench overlap`: what it reports, not how fast anything is."""

import json
import sys

import pytest

from fp8comm.cli import main

pytestmark = pytest.mark.ranks(2)


def bench(*flags):
    return main(["bench", "overlap", "--tokens=64", "--hidden=64", "--seconds=0", *flags])


def test_every_method_is_measured_and_saved(tmp_path, device, rank):
    path = tmp_path / "overlap.json"
    assert bench(f"--device={device.type}", f"--json={path}") == 0
    assert path.exists() == (rank == 0)
    if rank == 0:
        results = json.loads(path.read_text())["results"]
        methods = ["ring_exchange", "bulk", "ring_exchange", "pipeline", "bulk"]
        assert [result["method"] for result in results] == methods
        assert all(result["ratio"] > 0 and result["inner"] >= 16 for result in results)


@pytest.mark.parametrize(
    ("flag", "cause"),
    [
        ("--tokens=63", "ranks that divide --tokens 63"),
        ("--num-splits=0", "--num-splits: '0' is outside 1 to 64"),
        ("--seconds=nan", "--seconds: 'nan' is outside 0 to 3600"),
    ],
)
def test_bad_settings_are_refused(flag, cause, capsys):
    with pytest.raises(SystemExit, match="2"):
        sys.exit(bench(flag))
    assert cause in capsys.readouterr().err
