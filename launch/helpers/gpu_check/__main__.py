"""Check this checkout on a GPU: build a copy of it, run the stages, and keep their results.

A later run with the same folder, sources and kind of GPU leaves out all that has passed.

environment:
  PYTHON=python3.12           the interpreter that has torch, pybind11 and pytest
  FP8COMM_CHECK_SECONDS=460   the time for all stages together
  FP8COMM_CHECK_DEVICE=cpu    rehearses the same commands without a GPU
"""

import argparse
import hashlib
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import running
import stages
from results import ARCHIVE, LOGS, SUMMARY, Results

ROOT = Path(__file__).resolve().parents[3]
SOURCES = ("setup.py", "pyproject.toml", "README.md", "builder", "csrc", "fp8comm")
SOURCES += ("docs", "launch", "tests")


def main() -> int:
    args = parse_arguments()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    end = time.monotonic() + args.seconds
    with tempfile.TemporaryDirectory() as scratch:
        copy = Path(scratch, "fp8comm")
        enter_copy(copy)
        sources = digest(copy)
        plan = stages.plan(args.device, copy, args.folder / LOGS)
        chosen = [
            stage
            for stage in plan
            if stage.is_prerequisite or not args.stages or stage.name in args.stages
        ]
        names, chosen_names = ([stage.name for stage in listed] for listed in (plan, chosen))
        results = Results(args.folder, names, chosen_names)
        gpu, *others = chosen
        try:
            if not running.run_stages([gpu], end, results):
                return 1
            description = (results.logs / "gpu.log").read_text().splitlines()[-1]
            results.resume(subject(sources, description), args.afresh)
            return 0 if running.run_stages(others, end, results) else 1
        except KeyboardInterrupt:
            return 130
        finally:
            print(f"\n{SUMMARY} and {ARCHIVE} are in {args.folder}\n\n{results.summary()}", end="")


def subject(sources: str, gpu_and_torch: str) -> dict[str, str]:
    """All that the results depend on. Cards of one model count as one: a cluster gives any."""
    driver = Path("/proc/driver/nvidia/version")
    nvcc = subprocess.getoutput("nvcc --version")
    settings = {name: value for name, value in os.environ.items() if name.startswith("FP8COMM_")}
    for name in ("FP8COMM_CHECK_SECONDS", "FP8COMM_BUILD_CACHE"):
        settings.pop(name, None)
    return {
        "sources": sources,
        "GPUs or torch": gpu_and_torch,
        "CUDA versions": nvcc + (driver.read_text() if driver.exists() else ""),
        "packages": f"{sys.version}, without {stages.absent_packages()}",
        "FP8COMM_ variables": str(sorted(settings.items())),
    }


def digest(folder: Path) -> str:
    total = hashlib.sha256()
    for path in sorted(folder.rglob("*")):
        if path.is_file() and "__pycache__" not in path.parts:
            total.update(f"{path.relative_to(folder)} {path.stat().st_size}\n".encode())
            total.update(path.read_bytes())
    return total.hexdigest()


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
        help=f"for {SUMMARY}, {ARCHIVE} and {LOGS} (default: build/gpu_check)",
    )
    parser.add_argument(
        "--stages",
        type=lambda text: text.split(","),
        metavar="NAME,NAME",
        help=f"of {', '.join(names)}; the first two always run (default: all)",
    )
    parser.add_argument("--afresh", action="store_true", help="discard the results in the folder")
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
        (args.folder / LOGS).mkdir(parents=True, exist_ok=True)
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
    if cache := os.environ.get("FP8COMM_BUILD_CACHE"):
        os.environ["FP8COMM_BUILD_CACHE"] = os.path.abspath(cache)
    elif os.access(ROOT, os.W_OK):
        os.environ["FP8COMM_BUILD_CACHE"] = str(ROOT / "build/objects")
    os.chdir(copy)
    toolkit = [f"{home}/bin"] if (home := os.environ.get("CUDA_HOME")) else []
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # Every process would compile its imports anew.
    os.environ.update(
        PATH=os.pathsep.join([*toolkit, os.environ["PATH"], "/usr/local/cuda/bin"]),
        PYTHONPATH=os.pathsep.join(filter(None, [str(copy), os.environ.get("PYTHONPATH")])),
        PYTHONUNBUFFERED="1",
        OMP_NUM_THREADS="1",
        FP8COMM_CUDA="1",
        FP8COMM_TEST_OFFLINE="1",
        HF_HUB_OFFLINE="1",
        PIP_NO_INDEX="1",
        PYTEST_DISABLE_PLUGIN_AUTOLOAD="1",
        GLOO_SOCKET_IFNAME="lo",
    )


sys.exit(main())
