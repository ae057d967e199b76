import json

import pytest

from fp8comm.cli import main
from fp8comm.cli.doctor import selftest
from fp8comm.kernels import native
from fp8comm.runtime import communicator

pytestmark = pytest.mark.ranks(3)

ALL = ("--collectives", "all_gather", "reduce_scatter", "all_reduce")


@pytest.fixture
def command(device, capsys, monkeypatch):
    # The commands detect the topology, which other tests must not inherit.
    monkeypatch.setattr(communicator(None), "detected", None)

    def run(*arguments):
        status = main([*map(str, arguments), "--device", device.type])
        return status, capsys.readouterr()

    return run


@pytest.fixture
def wrong_sums_on_rank_1(monkeypatch, rank):
    sound = native.reduce

    def faulty(table, packed, own, out, *scaling):
        sound(table, packed, own, out, *scaling)
        if table.format.name == "mxfp8":
            out.view(-1)[0] += 1000

    if rank == 1:
        monkeypatch.setattr(native, "reduce", faulty)


def test_the_doctor_passes_on_unequal_nodes(command, monkeypatch, rank):
    monkeypatch.setenv("FP8COMM_NODE", "ab"[rank % 2])
    monkeypatch.setattr(selftest, "backends", lambda gpus: [])
    status, output = command("doctor")
    assert status == 0
    if rank == 0:
        assert "node 0: ranks 0, 2" in output.out and "45 cases equal" in output.out
    else:
        assert output.out == ""


def test_the_doctor_says_why_peer_memory_is_not_used(command, device, monkeypatch, rank):
    monkeypatch.setattr(selftest, "backends", lambda gpus: [])
    monkeypatch.setattr(selftest, "collectives", lambda world: {})
    if memory := communicator(None).queue(device).peer_memory:
        monkeypatch.setattr(memory, "obstacle", "on rank 1, no /proc")
    status, output = command("doctor")
    expected = "not used: on rank 1, no /proc" if memory else "needs FP8COMM_PEER_MEMORY=1"
    assert status == 0 and (expected in output.out) == (rank == 0)


def test_a_fault_on_one_rank_fails_the_doctor_on_all(
    command, monkeypatch, wrong_sums_on_rank_1, rank
):
    monkeypatch.setattr(selftest, "backends", lambda gpus: [])
    status, output = command("doctor")
    assert status == 1
    if rank == 0:
        assert "FAULT: rank 1: 2 of 45 cases differ" in output.out
        assert "first reduce_scatter in mxfp8" in output.out


@pytest.mark.parametrize("options", [(), ("--unplanned",)])
def test_the_sweep_reports_every_case(command, tmp_path, rank, options):
    files = ("--json", tmp_path / "a.json", *(("--plot", tmp_path / "a.png") if options else ()))
    status, output = command(
        "bench",
        "collectives",
        *ALL,
        "--sizes",
        "6k",
        "--formats",
        "nvfp4",
        "--seconds",
        0,
        *files,
        *options,
        "--no-mpi",
    )
    assert status == 0
    if rank:
        assert not list(tmp_path.iterdir())
        return
    rows = json.loads((tmp_path / "a.json").read_text())["results"]
    assert [row["format"] for row in rows] == ["stock", "exact", "nvfp4"] * 3
    assert [0.05 < row["error"] < 0.15 for row in rows] == [False, False, True] * 3
    for row, total, bus in zip(rows[::3], (18432, 6144, 6144), (12288, 4096, 8192), strict=True):
        assert row["algorithm_bandwidth"] * row["seconds"] == pytest.approx(total)
        assert row["bus_bandwidth"] * row["seconds"] == pytest.approx(bus)
    assert output.out.splitlines()[-1].startswith("all_reduce on this link")
    assert not options or (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")


def test_a_wrong_output_on_one_rank_stops_the_sweep_on_all(command, wrong_sums_on_rank_1):
    status, output = command(
        *("bench", "collectives", "--collectives", "reduce_scatter", "--formats", "mxfp8"),
        *("--sizes", "6k", "--seconds", 0),
    )
    assert status == 1 and output.out == ""
    assert "reduce_scatter of 6.00 KiB in mxfp8 gave a wrong output" in output.err


def test_the_memory_benchmark_counts_bytes_both_ways(command, tmp_path, rank):
    status, _ = command(
        *("bench", "memory", "--collectives", "all_gather", "--formats", "mxfp8"),
        *("--sizes", "384k", "768k", "--seconds", 0, "--json", tmp_path / "a.json"),
    )
    assert status == 0
    if rank == 0:
        rows = json.loads((tmp_path / "a.json").read_text())["results"]
        assert [row["packed_bytes"] for row in rows] == [4 * 198 << 10, 4 * 396 << 10] * 2
