"""`fp8comm run`, on the scripts in `unchanged/`."""

import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from fp8comm.cli import main
from tests.frameworks import ranks

ROOT, SCRIPTS = Path(__file__).parents[2], Path(__file__).with_name("unchanged")
RUN = ["-m", "fp8comm", "run"]
TRIAL = [*RUN, "--grads", "int8_cubic", "--trial-steps", "24"]
TWO_RANKS = [ranks.__file__, "2"]
ENVIRONMENT = os.environ | {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
ENVIRONMENT |= {"PYTHONPATH": f"{ROOT}{os.pathsep}{SCRIPTS}", "GLOO_SOCKET_IFNAME": "lo"}
ENVIRONMENT |= {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
INTROSPECTION = """
import atexit, os, pickle, signal, sys

class Local: pass

print(sys.argv, sys.path[0], __name__, __file__, __spec__ and __spec__.name, __package__)
print(signal.getsignal(signal.SIGTERM), signal.getsignal(signal.SIGINT), flush=True)
atexit.register(lambda: print(pickle.dumps(Local())))
exec(sys.argv[1])
"""


@pytest.fixture
def python(tmp_path):
    def run(*arguments, status=0):
        done = subprocess.run(
            [sys.executable, *map(str, arguments)],
            cwd=tmp_path,
            env=ENVIRONMENT,
            capture_output=True,
            text=True,
            timeout=300,
        )
        assert done.returncode == status, done.stdout + done.stderr
        return done

    return run


def assert_tried(done, model):
    assert done.stdout.count("fp8comm's trial of 24 steps") == 1, done.stdout + done.stderr
    assert "Speed-up: " in done.stdout and "stock with stock" not in done.stdout
    (line,) = re.findall(r"fp8comm run: .*", done.stderr)
    assert re.match(rf"fp8comm run: registered {model}, with .*grads int8_cubic; \d+ calls", line)


def test_a_plain_loop_is_registered_and_tried_and_keeps_its_arguments(python):
    arguments = ["24", "--trial", "--t", "-m", "--", "a b", "-h"]
    done = python(*TWO_RANKS, *TRIAL, "--weights", "mxfp8", SCRIPTS / "plain.py", *arguments)
    assert_tried(done, "Sequential")
    assert "with weights mxfp8 and grads" in done.stderr
    assert done.stdout.count(f"trained with {arguments}") == 2


@pytest.mark.parametrize(
    ("arguments", "error"),
    [
        (["--error-feedback", __file__], "would not save"),
        (["--weight-differences", "--trial", __file__], "would not save"),
        (["--grads", "int9", __file__], "int9"),
        (["--trial-steps", "3", __file__], "24 to 10000"),
        (["--trial"], "name a script"),
        (["missing.py"], "no script 'missing.py'"),
    ],
)
def test_bad_options_are_refused_before_the_script_starts(arguments, error, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["run", *arguments])
    assert error in capsys.readouterr().err


# A shell's background job, as this test may be, begins with SIGINT ignored.
INTERRUPTED = "signal.signal(2, signal.default_int_handler); signal.raise_signal(2)"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("target", "ending", "status"),
    [
        (["job/__main__.py"], "sys.exit(7)", 7),
        (["-m", "job"], "raise ValueError('mine')", 1),
        (["job"], INTERRUPTED, -signal.SIGINT),
    ],
    ids=["script", "module", "folder"],
)
def test_a_script_starts_and_ends_as_under_python(target, ending, status, python, tmp_path):
    (tmp_path / "job").mkdir()
    (tmp_path / "job/__main__.py").write_text(INTROSPECTION)
    stock, ours = (python(*start, *target, ending, status=status) for start in ([], RUN))
    assert ours.stdout == stock.stdout and "Local" in ours.stdout
    assert ours.stderr.endswith("".join(stock.stderr.splitlines(keepends=True)[-1:]))
    assert "fp8comm run: found no model" in ours.stderr


@pytest.mark.slow
def test_each_kind_of_model_is_registered_unless_the_script_has_other_plans(python):
    formats = ["--weights", "int8_cubic", "--grads", "int8_cubic"]
    done = python(*TWO_RANKS, *RUN, *formats, SCRIPTS / "many_models.py")
    assert re.findall(r"fp8comm run: (\w+ \w+)", done.stderr) == [
        *(hooked := ["left Hooked", "left HookedLate", "left Builtin"]),  # At once, and at the end.
        "registered EvaluatedAlone",
        "registered WithoutInput",
        "registered Replicated",
        "registered Compiled",
        "registered OnlyLayers",
        "left RegisteredBefore",
        "left RegisteredAfter",
        *hooked,
        "registered Subclassed",
    ]
    assert "another communication hook" in done.stderr


def test_a_checkpoint_does_not_replay_what_registering_computed(python):
    assert "registered Layer" in python(*TWO_RANKS, *RUN, SCRIPTS / "checkpointed.py").stderr


@pytest.mark.slow
def test_trainer_under_torchrun(python):
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    done = python(*torchrun, "--nproc-per-node", "2", *TRIAL, SCRIPTS / "with_trainer.py")
    assert_tried(done, "LlamaForCausalLM")


@pytest.mark.slow
@pytest.mark.parametrize(("wrap", "model"), [("ddp", "Regression"), ("fsdp", "Sequential")])
def test_lightning(wrap, model, python, monkeypatch):
    monkeypatch.setitem(ENVIRONMENT, "TORCHELASTIC_RUN_ID", "test")
    assert_tried(python(*TWO_RANKS, *TRIAL, SCRIPTS / "with_lightning.py", wrap), model)


@pytest.mark.slow
def test_ranks_that_the_script_starts_itself_all_stay_stock(python):
    done = python(*TRIAL, SCRIPTS / "with_lightning.py", "ddp")
    assert "left Regression alone: no launcher has started these 2 ranks" in done.stderr


@pytest.mark.slow
def test_a_module_under_accelerate_launch_that_ends_before_its_trial(python):
    launch = ["-m", "accelerate.commands.launch", "--multi_gpu", "--num_processes", "2"]
    launch += ["--main_process_ip", "127.0.0.1", "--main_process_port", ranks.free_port()]
    done = python(*launch, *RUN, "--grads", "mxfp8", "--trial", "-m", "plain", "22")
    assert "after 22 of 40 steps. On this rank alone" in done.stdout
    assert done.stdout.count("trained with ['22']") == 2 and "registered Sequential" in done.stderr


@pytest.mark.slow
def test_registering_within_a_forward_pass_has_no_fault_on_streams(python):
    checked = ["-m", "tests.cuda.checker", ROOT / "fp8comm/__main__.py", *TRIAL[2:]]
    job = [ROOT / "launch/helpers/gpu_check/stock_job.py", "--width", "32", "--steps", "24"]
    done = python(*TWO_RANKS, *checked, *job)
    assert_tried(done, "Transformer")
    assert done.stderr.count("found no fault") == 2
