"""`bench kernels` and the timing and reports under it. No test looks at a real time."""

import itertools
import json
import sys

import pytest
import torch

from fp8comm.cli import main
from fp8comm.cli.bench import kernel_baselines, kernels, timing
from fp8comm.formats import FORMAT_NAMES
from fp8comm.kernels import NO_OPTIONS, native


def test_calls_take_turns_and_short_ones_are_repeated(monkeypatch):
    log = []
    costs = {"a": 2.0**-9, "b": 2.0**-6}
    monkeypatch.setattr(timing.time, "perf_counter", lambda: sum(costs[name] for name in log))
    calls = {name: lambda name=name: log.append(name) for name in costs}
    a, b = timing.interleave(calls, torch.device("cpu"), seconds=0.06, min_rounds=2).values()
    assert "".join(log) == "aabb" + "aaab" + "baaa" + "aaab"
    assert (a.median, b.median, b.times(a)) == (costs["a"], costs["b"], 8)


def test_every_format_and_kernel_gets_a_row_and_a_record(bench, tmp_path, capsys):
    assert bench("reference", "--ranks", 3, "--json", tmp_path / "out.json") == 0
    results = json.loads((tmp_path / "out.json").read_text())["results"]
    expected = [[name, kernel] for name in FORMAT_NAMES for kernel in kernels.KERNELS]
    assert [[result["format"], result["kernel"]] for result in results] == expected
    assert all(result["reference_times_native"] > 0 for result in results)
    lines = [line.split()[:2] for line in capsys.readouterr().out.splitlines()]
    assert [line for line in lines if line in expected] == expected

    quantize, dequantize, reduce = (r for r in results if r["format"] == "mxfp8")
    for result, per_32 in (quantize, 64 + 33), (dequantize, 33 + 64), (reduce, 64 + 2 * 33 + 64):
        assert result["bytes_per_second"] * result["seconds"] == pytest.approx(1024 * per_32)


def test_narrow_rows_are_timed_against_wide_ones(bench, monkeypatch, tmp_path):
    widths, real = [], native.pack

    def takes_a_second_for_each_column(table, *arguments):
        widths.append(table.segments[0].cols)
        real(table, *arguments)

    monkeypatch.setattr(native, "pack", takes_a_second_for_each_column)
    ticks = itertools.count(step=1e-9)  # The copy must take some time too.
    monkeypatch.setattr(timing.time, "perf_counter", lambda: sum(widths) + next(ticks))
    arguments = ["--formats", "fp8_tile", "--kernels", "quantize", "--narrow", "3", "--json"]
    assert bench(*arguments, tmp_path / "out.json") == 0
    (result,) = json.loads((tmp_path / "out.json").read_text())["results"]
    assert result["narrow_times_wide"] == pytest.approx(3 / 256)
    with pytest.raises(ValueError, match="--narrow must be below the 8 columns, but is 8"):
        bench("--shape", 4, 8, "--narrow", 8)


@pytest.mark.parametrize("kernel", ["pack", "unpack", "reduce"])
def test_a_wrong_kernel_gets_no_figure_and_fails_the_run(kernel, bench, monkeypatch, capsys):
    real = getattr(native, kernel)

    def flips_a_bit(table, *arguments):
        real(table, *arguments)
        written = (
            arguments[1].data if kernel == "pack" else arguments[2 if kernel == "reduce" else 1]
        )
        written.view(torch.uint8)[-1, -2] ^= 1

    monkeypatch.setattr(native, kernel, flips_a_bit)
    assert bench("--formats", "mxfp8") == 1
    printed = capsys.readouterr()
    assert "of mxfp8 does not give the reference's bytes" in printed.err
    assert "mxfp8" not in printed.out


def test_a_wrong_baseline_is_left_out_with_its_reason(bench, monkeypatch, capsys):
    forgetful = kernel_baselines.Implementation(
        torch.zeros_like, torch.clone, lambda own, others: own
    )
    monkeypatch.setitem(kernel_baselines.BASELINES, "compiled", lambda fmt, x: forgetful)
    assert bench("compiled", "--formats", "mxfp8") == 0
    assert "No compiled baseline for mxfp8: WrongResult: its dequantize is off by 100" in (
        capsys.readouterr().out
    )


def test_stochastic_packing_is_checked_against_the_reference(bench, monkeypatch):
    arguments = "--stochastic", "--kernels", "quantize", "--formats", "mxfp8", "nvfp4"
    assert bench(*arguments) == 0
    real = native.pack
    monkeypatch.setattr(native, "pack", lambda *given: real(*given[:3], NO_OPTIONS))
    assert bench(*arguments) == 1


@pytest.mark.parametrize(
    "arguments",
    [
        "--shape 0 8",
        "--shape 65537 65536",
        "--ranks 1",
        "--threads 0",
        "--seconds nan",
        "--stochastic",
    ],
)
def test_bad_settings_are_refused_by_name(arguments, capsys):
    with pytest.raises(SystemExit, match="2"):
        sys.exit(main(["bench", "kernels", *arguments.split()]))
    assert arguments.split()[0] in capsys.readouterr().err.splitlines()[-1]


@pytest.mark.parametrize(
    ("option", "name", "message"),
    [("--json", "no/out.json", "no folder"), ("--json", "", "a folder"), ("--plot", "a.x", ".png")],
)
def test_a_bad_output_file_is_refused_before_measuring(
    option, name, message, bench, tmp_path, capsys
):
    with pytest.raises(SystemExit):
        bench(option, tmp_path / name)
    assert message in capsys.readouterr().err
