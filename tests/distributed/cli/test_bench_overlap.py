"""`fp8comm bench overlap`: what it reports, not how fast anything is."""

import argparse
import json

import pytest

from fp8comm.cli.bench import overlap

pytestmark = pytest.mark.ranks(2)


def bench(*flags):
    parser = argparse.ArgumentParser()
    overlap.add_arguments(parser)
    return overlap.run(parser.parse_args(["--tokens=64", "--hidden=64", "--seconds=0", *flags]))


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
        ("--num-splits=0", "--num-splits must be 1 to 64"),
        ("--seconds=nan", "--seconds must be 0 to 3600"),
    ],
)
def test_bad_settings_are_refused(flag, cause):
    with pytest.raises(ValueError, match=cause):
        bench(flag)
