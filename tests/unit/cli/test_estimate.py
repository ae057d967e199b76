import json
import math

import pytest

from fp8comm.cli import main
from fp8comm.cli.bench import cost_model
from fp8comm.cli.bench.cost_model import MIB, Cluster

SHARE = 8.25 / 16


def two_by_two(inner_rate, kernel_rate=math.inf):
    """Each rank's share of the network is 1 MiB/s."""
    return Cluster(2, 2, 2 * MIB, inner_rate * MIB, kernel_rate * MIB, "gloo")


@pytest.mark.parametrize(
    "cluster, seconds",
    [
        (two_by_two(4), 6),
        (two_by_two(0.5), 12),
        (Cluster(4, 1, MIB, 1, 1), 12),
        (Cluster(1, 4, 1, MIB, 1), 12),
    ],
)
def test_the_ring_takes_the_time_of_its_slower_link(cluster, seconds):
    assert cost_model.ring(cluster, "reduce_scatter", 16 * MIB) == seconds
    assert cost_model.ring(cluster, "all_reduce", 16 * MIB) == 2 * seconds


@pytest.mark.parametrize(
    "inner_rate, within_nodes, allowed", [(4, None, 2.91), (1, "mxfp8", 1.45), (1, None, 0.75)]
)
def test_with_endless_rounds_only_the_bytes_count(monkeypatch, inner_rate, within_nodes, allowed):
    monkeypatch.setattr(cost_model, "_rounds", lambda *_: math.inf)
    case = two_by_two(inner_rate), "reduce_scatter", 16 * MIB
    speedup = cost_model.ring(*case) / cost_model.quantized(*case, "int8_cubic", within_nodes)
    assert round(speedup, 2) == allowed


def test_the_faster_stages_add_one_round():
    seconds = cost_model.quantized(two_by_two(1, 10), "reduce_scatter", 16 * MIB, "int8_cubic")
    kernels = (16 + 2 * 8 + 2 * 16 + 2 * 4 * SHARE + 4) / 10  # 16 MiB of float32 sums.
    assert seconds == pytest.approx(8 + (4 * SHARE + kernels) / 16)


def test_on_nccl_a_gather_is_a_ring_of_packed_bytes_between_its_kernels():
    cluster = two_by_two(4, 10)._replace(backend="nccl")
    seconds = cost_model.quantized(cluster, "all_gather", 16 * MIB, "int8_cubic")
    assert seconds == pytest.approx(6 * SHARE + (4 + 16) * (1 + SHARE) / 10)


def test_your_own_rates_give_one_row(tmp_path, capsys):
    cluster = "--nodes 2 --ranks-per-node 2 --rate 200mbit --inner-rate 0.1gbit --backend gloo"
    arguments = *cluster.split(), "--size", "16MiB", "--json", str(tmp_path / "out.json")
    assert main(["bench", "estimate", *arguments]) == 0
    (row,) = json.loads((tmp_path / "out.json").read_text())["results"]
    assert row["reduce_scatter"] == pytest.approx(6 / (8 + 4 * SHARE / 16), rel=1e-4)
    assert row["reduce_scatter_within_nodes"] == pytest.approx(6 / (8.25 * SHARE), rel=1e-4)
    assert "Estimates, not measurements" in capsys.readouterr().out
