"""Real jobs on several nodes, whose bytes are counted by the kernel and not by the library."""

import json
import re

import pytest

MIB = 1 << 20
# A payload's bits, and its block's share of a scale. Rows have 1,024 elements.
BITS = {
    "fp8": 8,
    "fp8_row": 8 + 32 / 1024,
    "fp8_block": 8 + 32 / 128,
    "fp8_tile": 8 + 32 / 128**2,
    "int8_block": 8 + 32 / 128,
    "int8_cubic": 8 + 16 / 64,
    "mxfp8": 8 + 8 / 32,
    "mxfp4": 4 + 8 / 32,
    "nvfp4": 4 + 8 / 16,
    "nvfp4_tile": 4 + 8 / 16**2,
    "exact": 16,
}
# all_reduce flattens, so each piece is one row.
FLAT_BITS = BITS | {"fp8_row": 8, "fp8_tile": BITS["fp8_block"], "nvfp4_tile": BITS["nvfp4"]}
COLLECTIVES = ("all_gather", "reduce_scatter", "all_reduce")
JOB = """\
import sys
import torch.distributed as dist
from fp8comm.cli import main
dist.init_process_group("gloo")
status = main(["doctor", "--device", "cpu"]) or main(sys.argv[1:])
dist.destroy_process_group()
sys.exit(status)
"""


def measure(nodes, folder, ranks_per_node, formats):
    (folder / "job.py").write_text(JOB)
    result = nodes(
        *("--rate", "none", "--ranks-per-node", ranks_per_node, folder / "job.py"),
        *("bench", "traffic", "--device", "cpu", "--json", folder / "bytes.json"),
        *("--sizes", "8MiB", "--collectives", *COLLECTIVES, "--formats", *formats),
    )
    assert result.returncode == 0, result.stdout + result.stderr
    rows = json.loads((folder / "bytes.json").read_text())["results"]
    return result.stdout, {(row["collective"], row["format"]): row for row in rows}


@pytest.fixture(scope="module")
def two_ranks(nodes, tmp_path_factory):
    return measure(nodes, tmp_path_factory.mktemp("two"), 1, BITS)


@pytest.fixture(scope="module")
def two_by_two(nodes, tmp_path_factory):
    return measure(nodes, tmp_path_factory.mktemp("four"), 2, ["mxfp8", "nvfp4"])


@pytest.mark.parametrize("fmt", BITS)
@pytest.mark.parametrize("collective, tensors", list(zip(COLLECTIVES, (2, 1, 2), strict=True)))
def test_bytes_sent_are_within_2_percent_of_the_formats_size(two_ranks, collective, tensors, fmt):
    row = two_ranks[1][collective, fmt]
    size = tensors * 8 * MIB * (FLAT_BITS if collective == "all_reduce" else BITS)[fmt] / 16
    assert size <= row["interface_bytes"] <= 1.02 * size
    assert row["counted_bytes"] == pytest.approx(size, rel=1e-4)


@pytest.mark.parametrize("fmt, limit", [("mxfp8", 0.53), ("nvfp4", 0.30)])
@pytest.mark.parametrize("collective, ring_mib", list(zip(COLLECTIVES, (48, 12, 24), strict=True)))
def test_between_nodes_bytes_are_a_fraction_of_a_rings(
    two_by_two, collective, ring_mib, fmt, limit
):
    row = two_by_two[1][collective, fmt]
    assert row["ring_bytes"] == ring_mib * MIB
    assert row["interface_bytes"] <= limit * ring_mib * MIB
    assert row["counted_bytes"] <= row["interface_bytes"] <= 1.02 * row["counted_bytes"]


def test_the_doctor_sees_the_nodes(two_by_two):
    report = two_by_two[0]
    assert re.search(r"two levels\s+node 0: ranks 0-1\s+node 1: ranks 2-3\n", report)
    assert re.search(r"collectives +45 cases equal the reference", report)
    assert re.search(r"peer memory +in use within nodes", report)


@pytest.mark.slow
def test_with_an_inner_rate_the_benchmark_computes_the_ideal_ring(nodes, tmp_path):
    result = nodes(
        *("--rate", "2gbit", "--inner-rate", "500mbit", "--ranks-per-node", 2, "-m", "fp8comm"),
        *("bench", "collectives", "--device", "cpu", "--sizes", "1MiB", "--seconds", 0),
        *("--collectives", "reduce_scatter", "--formats", "mxfp8", "--json", tmp_path / "a.json"),
    )
    assert result.returncode == 0, result.stdout + result.stderr
    measured = json.loads((tmp_path / "a.json").read_text())
    cost, (stock, _, row) = measured["settings"]["cost of a byte"], measured["results"]
    assert 1 < cost < 1.05
    assert row["ring_seconds"] == pytest.approx(cost * 3 / 8 * MIB / (500e6 / 8), rel=1e-3)
    assert row["times_model"] == row["seconds"] / row["model_seconds"]
    assert "model_seconds" not in stock


def test_hsdp_sends_between_nodes_what_its_table_says(nodes, tmp_path):
    result = nodes(
        *("--rate", "none", "--ranks-per-node", 2, "-m", "fp8comm", "bench", "fsdp"),
        *("--device", "cpu", "--replicas", 2, "--width", 384, "--depth", 1, "--rounds", 1),
        *("--json", tmp_path / "step.json"),
    )
    assert result.returncode == 0, result.stdout + result.stderr
    _, *hooked = json.loads((tmp_path / "step.json").read_text())["results"]
    rows = {row["replicas"]: row for row in hooked}
    for row in hooked:
        assert row["table_bytes"] <= row["interface_bytes"] <= 1.03 * row["table_bytes"]
    assert rows["int8_cubic"]["interface_bytes"] <= 0.53 * rows["stock"]["interface_bytes"]
