"""Check this checkout on a GPU: build a copy of it, run the stages, and keep their results.

environment:
  PYTHON=python3.12           the interpreter that has torch, pybind11 and pytest
  FP8COMM_CHECK_SECONDS=460   the time for all stages together
  FP8COMM_CHECK_DEVICE=cpu    rehearses the same commands without a GPU
"""

import argparse
import os
import re
import shutil
import signal
import sys
import tempfile
from pathlib import Path

import running
import stages

ROOT = Path(__file__).resolve().parents[3]
SOURCES = ("setup.py", "pyproject.toml", "README.md", "builder", "csrc", "fp8comm")
SOURCES += ("docs", "launch", "tests")


def main() -> int:
    args = parse_arguments()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with tempfile.TemporaryDirectory() as scratch:
        copy, logs = Path(scratch, "fp8comm"), Path(scratch, "logs")
        logs.mkdir()
        enter_copy(copy)
        chosen = [
            stage
            for stage in stages.plan(args.device, copy, logs)
            if stage.is_prerequisite or not args.stages or stage.name in args.stages
        ]
        try:
            has_passed = running.run_stages(chosen, args.seconds, logs, args.folder)
        except KeyboardInterrupt:
            return 130
    return 0 if has_passed else 1


def parse_arguments() -> argparse.Namespace:
    names = [stage.name for stage in stages.plan("cuda", ROOT, Path())]
    parser = argparse.ArgumentParser(
        "launch/gpu_check.sh",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument(
        "folder",
        nargs="?",
        type=Path,
        default=ROOT / "build/gpu_check",
        help=f"for {running.SUMMARY} and {running.ARCHIVE} (default: build/gpu_check)",
    )
    parser.add_argument(
        "--stages",
        type=lambda text: text.split(","),
        metavar="NAME,NAME",
        help=f"of {', '.join(names)}; the first two always run (default: all)",
    )
    args = parser.parse_args()
    seconds = os.environ.get("FP8COMM_CHECK_SECONDS") or "460"
    args.device = os.environ.get("FP8COMM_CHECK_DEVICE") or "cuda"
    if unknown := [name for name in args.stages or () if name not in names]:
        parser.error(f"there is no stage {unknown[0]!r}, only {', '.join(names)}")
    if not re.fullmatch("[1-9][0-9]{0,8}", seconds):
        parser.error(f"FP8COMM_CHECK_SECONDS must be a positive whole number, not {seconds!r}")
    if args.device not in ("cuda", "cpu"):
        parser.error(f"FP8COMM_CHECK_DEVICE must be cuda or cpu, not {args.device!r}")
    args.seconds, args.folder = int(seconds), args.folder.resolve()
    try:
        args.folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        parser.error(f"cannot keep the results: {error}")
    return args


def enter_copy(copy: Path) -> None:
    """Copy the sources, and set this process up so that its children use the copy."""
    copy.mkdir()
    for name in SOURCES:
        if (ROOT / name).is_dir():
            shutil.copytree(ROOT / name, copy / name, ignore=shutil.ignore_patterns("*.so"))
        else:
            shutil.copy(ROOT / name, copy)
    os.chdir(copy)
    toolkit = [f"{home}/bin"] if (home := os.environ.get("CUDA_HOME")) else []
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # Every process would compile its imports anew.
    os.environ.update(
        PATH=os.pathsep.join([*toolkit, os.environ["PATH"], "/usr/local/cuda/bin"]),
        PYTHONPATH=os.pathsep.join(filter(None, [str(copy), os.environ.get("PYTHONPATH")])),
        PYTHONUNBUFFERED="1",
        OMP_NUM_THREADS="1",
        FP8COMM_CUDA="1",
        PYTEST_DISABLE_PLUGIN_AUTOLOAD="1",
        GLOO_SOCKET_IFNAME="lo",
    )


sys.exit(main())
