import json
import sys

import pytest
import torch

from fp8comm.cli import main
from fp8comm.cli.bench import collectives, memory, report, timing


def test_launches_do_not_depend_on_the_world_size(tmp_path, monkeypatch):
    monkeypatch.setattr("fp8comm.cli.bench.timing.MIN_ROUNDS", 1)
    path = tmp_path / "plans.json"
    options = ["--ranks", "16", "24", "1024", "--seconds", "0", "--json", str(path)]
    assert main(["bench", "plans", *options]) == 0
    results = report.grouped(json.loads(path.read_text())["results"], "collective")
    assert list(results) == ["all_gather", "reduce_scatter", "all_reduce"]
    for pair, small, odd, large in results.values():
        assert pair["ranks"] == 2 and pair["times_stock"] > 0 and "times_stock" not in small
        assert 2 <= small["launches"] == odd["launches"] == large["launches"] < 8


def test_the_ddp_hook_is_timed_in_ddps_buckets(tmp_path, monkeypatch):
    monkeypatch.setattr("fp8comm.cli.bench.timing.MIN_ROUNDS", 1)
    path = tmp_path / "ddp.json"
    assert main(["bench", "ddp", "--ranks", "16", "--layers", "1", "--json", str(path)]) == 0
    results = json.loads(path.read_text())["results"]
    assert [(row["nodes"], row["buckets"]) for row in results] == [(16, 9), (2, 9)]
    assert all(row["bucket_seconds"] > 0 for row in results)


@pytest.mark.parametrize(
    "mxfp8, nvfp4, verdict",
    [
        (
            [0.5, 1.2, 1.8],
            [2, 0.9, 3],
            "mxfp8 wins from 2 B (1.80x at 3 B); nvfp4 wins from 3 B (3.00x at 3 B)",
        ),
        ([2, 2, 1.0], [2, 2, 2], "nvfp4 wins from 1 B (2.00x at 3 B); mxfp8 does not win"),
        ([0.5, 0.9, 1.0], [2, 2, 0.9], "no format wins"),
    ],
)
def test_a_format_wins_from_where_it_stays_ahead(mxfp8, nvfp4, verdict):
    speedups = {"exact": [1.1] * 3, "mxfp8": mxfp8, "nvfp4": nvfp4}
    results = [
        {"collective": "all_gather", "format": fmt, "size": size, "speedup": speedup}
        for fmt, sweep in speedups.items()
        for size, speedup in enumerate(sweep, start=1)
    ]
    (line,) = collectives.verdicts(results)
    assert line.endswith(f"baseline: {verdict}.")


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_the_memory_gauge_sees_what_is_freed_again_and_forgets_earlier_peaks(device):
    for mebibytes in (64, 16, 16):
        peak = memory.peak_bytes(device, lambda n=mebibytes: torch.ones(n << 18, device=device))
        assert peak / 2**20 == pytest.approx(mebibytes, abs=4)


@pytest.mark.parametrize(
    "arguments, message",
    [
        (["collectives"], "torchrun --nproc-per-node 2"),
        (["collectives", "--formats", "mxpf8"], "did you mean 'mxfp8'"),
        (["collectives", "--sizes", "many"], "not a size such as"),
        (["collectives", "--seconds", "nan"], "outside 0 to 3600"),
        (["estimate", "--rate", "0gbit"], "not a rate such as"),
        (["estimate", "--nodes", "1", "--ranks-per-node", "1"], "one rank sends nothing"),
        (["memory", "--sizes", "65GiB"], "outside 256 B to 64.00 GiB"),
        (["traffic", "--json", "no/such/file.json"], "no folder"),
        (["plans", "--ranks", "0"], "outside 1 to 16384"),
    ],
)
def test_bad_settings_exit_with_2_and_say_why(capsys, monkeypatch, arguments, message):
    monkeypatch.delenv("WORLD_SIZE", raising=False)
    with pytest.raises(SystemExit) as stop:
        sys.exit(main(["bench", *arguments]))
    assert stop.value.code == 2 and message in capsys.readouterr().err


def test_weights_are_timed_and_checked(tmp_path, monkeypatch, device):
    monkeypatch.setattr(timing, "SAMPLE_SECONDS", 1e-9)
    command = f"bench weights --device {device.type} --width 128 --layers 1 --seconds 0".split()
    assert main([*command, "--shares", "0.02", "1", "--json", str(tmp_path / "out.json")]) == 0
    few, _, whole, _ = json.loads((tmp_path / "out.json").read_text())["results"]
    assert 2 < few["bytes_per_change"] < 2.6 and 1 < whole["times_dense"] < 1.01
    monkeypatch.setattr("fp8comm.WeightReceiver.apply", lambda self, message: None)
    assert main(command) == 1
