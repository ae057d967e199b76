"""The scripts in launch/, as users run them."""

import contextlib
import importlib
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from fp8comm.cli.bench import corpus
from fp8comm.cli.bench.model import Transformer

LAUNCH = Path(__file__).parents[2] / "launch"
TINY = ["--width", "64", "--depth", "1", "--context", "16", "--batch", "2"]
ENVIRONMENT = os.environ | {
    "OMP_NUM_THREADS": "1",
    "CUDA_VISIBLE_DEVICES": "",
    "FP8COMM_SETUP": "0",
    "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
}
LOAD_WITHOUT_FP8COMM = """
import sys
sys.modules["fp8comm"] = None  # Any import of it now fails.
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
for folder in sys.argv[1:]:
    dcp_to_torch_save(folder, f"{folder}.pt")
"""


def run(*command):
    done = subprocess.run(command, env=ENVIRONMENT, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr[-4000:]
    return done


def on_ranks(ranks, *program):
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    return run(sys.executable, *launcher, f"--nproc-per-node={ranks}", *program)


def torchrun(script, *arguments, ranks=2):
    return on_ranks(ranks, LAUNCH / script, *arguments)


def bench(*arguments, ranks=2):
    return on_ranks(ranks, "-m", "fp8comm", "bench", *arguments)


def held_out_loss(done):
    return float(re.search(r"Held-out loss: (\S+)", done.stdout)[1])


@pytest.fixture
def script(monkeypatch):
    monkeypatch.syspath_prepend(LAUNCH)
    return importlib.import_module


@pytest.mark.parametrize("parallel", ["fsdp", pytest.param("ddp", marks=pytest.mark.slow)])
def test_a_checkpoint_resumes_bit_for_bit_and_loads_without_fp8comm(parallel, tmp_path, script):
    flags = [*TINY, "--parallel", parallel, "--grads", "nvfp4", "--error-feedback"]
    flags += ["--weights", "int4_hadamard", "--weight-differences"] * (parallel == "fsdp")
    flags += ["--stochastic-rounding", "--steps", "6", "--save-every", "3", "--resume"]
    whole, resumed = tmp_path / "whole", tmp_path / "resumed"
    first = torchrun("train.py", *flags, "--checkpoint", whole)
    shutil.copytree(whole, resumed)
    (resumed / "step-6" / ".metadata").unlink()  # As if the job had died while saving.
    second = torchrun("train.py", *flags, "--checkpoint", resumed)
    assert "0/6" in first.stderr and "0/6" not in second.stderr
    assert held_out_loss(first) == held_out_loss(second)

    run(sys.executable, "-c", LOAD_WITHOUT_FP8COMM, whole / "step-6", resumed / "step-6")
    one, other = (torch.load(folder / "step-6.pt") for folder in (whole, resumed))
    torch.testing.assert_close(one["model"], other["model"], rtol=0, atol=0)
    torch.testing.assert_close(
        *(each["optimizer"]["state"] for each in (one, other)), rtol=0, atol=0
    )
    assert set(one["fp8comm"][parallel]) == {"rank_0_of_2", "rank_1_of_2"}
    Transformer(64, 1, 16).load_state_dict(one["model"])


@pytest.mark.slow
def test_a_checkpoint_resumes_under_hsdp_at_another_world_size(tmp_path):
    flags = [*TINY, "--error-feedback", "--checkpoint", tmp_path, "--resume"]
    first = torchrun("train.py", *flags, "--steps", "20")
    hsdp = ["--replicas", "2", "--replica-format", "mxfp4"]
    second = torchrun("train.py", *flags, "--steps", "30", *hsdp, ranks=4)
    assert re.search(r"weight +int8_cubic .* int8_cubic .* mxfp4 ", second.stdout)
    assert "20/30" in second.stderr and "10/30" not in second.stderr
    assert held_out_loss(second) < held_out_loss(first)


@pytest.mark.slow
def test_a_hugging_face_model_trains_on_a_file(tmp_path):
    text = tmp_path / "my text.txt"
    text.write_text("The quick brown fox jumps over the lazy dog.\n" * 100)
    flags = ["--model", "distilbert/distilgpt2", "--text", text, "--context", "16", "--batch", "1"]
    done = torchrun("train.py", *flags, "--steps", "8", "--lr", "3e-4")
    assert re.search(r"transformer\.h\.5\.mlp\.c_fc\.weight +int8_cubic", done.stdout)
    assert held_out_loss(done) < 1


def test_the_demo_shows_every_format_and_both_runs():
    lines = run(LAUNCH / "demo.sh", *TINY, "--steps", "8").stdout.splitlines()
    rows = {cells[0]: cells[1:] for cells in (re.split(r" {2,}", line) for line in lines)}
    for name, ratio, error in [("exact", 1, 0), ("mxfp8", 0.52, 2.7), ("nvfp4", 0.28, 9.7)]:
        assert rows[name][0].endswith(f"({ratio:.2f}×)")
        assert float(rows[name][1].removesuffix("%")) == pytest.approx(error, rel=0.1)
    plain, quantized = map(float, rows["held-out loss"][:2])
    assert quantized == pytest.approx(plain, rel=0.005)
    assert float(rows["sent in a step"][2].removesuffix("%")) < -55
    assert "time of a step" in rows
    assert any(re.match(r"fp8comm on 2 .* native kernels", line) for line in lines)
    assert any("int8_cubic weights, int8_cubic grads" in line for line in lines)


@pytest.mark.slow
def test_the_convergence_study_runs(tmp_path):
    files = ["--results", tmp_path / "runs.json", "--plot", tmp_path / "loss.png"]
    files += ["--seeds", "0"]
    first, again = (torchrun("convergence.py", *TINY, "--steps", "2", *files) for _ in range(2))
    assert first.stdout == again.stdout and "2/2" not in again.stderr
    assert "nvfp4 gradients, error feedback" in first.stdout
    assert (tmp_path / "loss.png").stat().st_size


@pytest.mark.slow
def test_the_benchmark_of_an_fsdp_step_runs():
    assert re.search(r"exact +exact .* 1\.00x", bench("fsdp", "--width", "64").stdout)
    hsdp = bench("fsdp", "--width", "64", "--replicas", "2", "--memory")
    assert re.search(r"int8_cubic +int8_cubic +nvfp4 ", hsdp.stdout)


@pytest.mark.slow
def test_the_benchmark_of_activations_runs():
    shown = bench("activations", "--tokens", "512", "--width", "256", "--rounds", "1").stdout
    for work in ("functional.all_to_all", "QuantizedGroup", "PipelineStage"):
        assert re.search(rf"{work} +exact .* 0\.00%", shown)
        assert not re.search(rf"{work} +mxfp8 .* 0\.00%", shown)


@pytest.mark.parametrize(
    ("differences", "control", "message"),
    [(2.004, 2.03, None), (2.008, 2.03, r"end \+0.40% from stock"), (2.0, 2.004, "too blunt")],
)
def test_the_convergence_study_can_fail(differences, control, message, script):
    study = script("convergence")
    losses = {study.STOCK: 2.0, study.DIFFERENCES: differences, study.CONTROL: control}
    with pytest.raises(SystemExit, match=message) if message else contextlib.nullcontext():
        study.verdict({name: [{"held_out": loss}] for name, loss in losses.items()})


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--grads", "mxfp9"], "unknown format 'mxfp9'"),
        (["--steps", "0"], "expected a positive integer"),
        (["--replicas", "3"], "does not divide the 2 ranks"),
        (["--replica-format", "fp8"], "needs --replicas 2 or more"),
        (["--weights", "none", "--weight-differences"], "and a format for --weights"),
        (["--grads", "none", "--error-feedback"], "need a format for --grads"),
        (["--text", "missing.txt"], "missing.txt is not a file"),
        (["--resume"], "needs --checkpoint"),
        (["--checkpoint", "saved"], "already holds checkpoints; add --resume"),
    ],
)
def test_bad_flags_are_named(arguments, message, script, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.chdir(tmp_path)
    Path("saved/step-5").mkdir(parents=True)
    Path("saved/step-5/.metadata").touch()
    with pytest.raises(SystemExit):
        script("helpers.options").parse(arguments)
    assert message in capsys.readouterr().err


def test_a_text_gives_the_same_however_it_was_saved_or_names_the_cause(tmp_path):
    path, text = tmp_path / "text", "naïve café\n" * 30
    path.write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert corpus.read(path) == text
    with pytest.raises(ValueError, match="has 390 tokens, but a context of 64 needs 650"):
        corpus.Corpus(path, 64)
    path.write_text(text, encoding="utf-16")
    with pytest.raises(ValueError, match="is not UTF-8 text"):
        corpus.read(path)
    with pytest.raises(ValueError, match=r"cannot read the text .*missing"):
        corpus.read(tmp_path / "missing")


def test_a_sharded_trainer_keeps_an_inference_process_equal():
    done = bench("push", "--steps", "2", "--context", "16", ranks=3)
    shares = [float(each) for each in re.findall(r"^ *\d +([\d.]+)%", done.stdout, re.M)]
    assert "equal after every step" in done.stdout
    assert shares[0] == 100 and len(shares) == 3 and all(0 < each < 20 for each in shares[1:])
