"""Installs a framework in an environment of its own, and runs scripts there on CPU ranks.

The compiled module does not link torch, so the checkout serves any torch on this Python.
Environments are kept in .venv-frameworks, or in $FP8COMM_ENVIRONMENTS.
"""

import contextlib
import dataclasses
import fcntl
import functools
import importlib.metadata
import os
import shutil
import signal
import subprocess
import sys
import sysconfig
import tempfile
import venv
from pathlib import Path

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib  # pytest brings it.

ROOT = Path(__file__).parents[2]
SETTINGS = {
    "CUDA_VISIBLE_DEVICES": "",
    "DO_NOT_TRACK": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "OMP_NUM_THREADS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
    "WANDB_MODE": "disabled",
}
UNSHARE = ["unshare", "--map-root-user", "--net"]


@dataclasses.dataclass(frozen=True)
class Environment:
    """Packages that are installed on first use, and again whenever these fields change.

    Args:
        name: Its folder.
        requirements: Pinned, and installed with their dependencies.
        without_dependencies: Pinned, and installed with --no-deps.
        borrows_torch: Install no torch. This interpreter's packages follow the environment's own.
    """

    name: str
    requirements: tuple[str, ...] = ()
    without_dependencies: tuple[str, ...] = ()
    borrows_torch: bool = True

    @functools.cached_property
    def python(self):
        """The environment's interpreter. A failed install fails the test."""
        home = Path(os.environ.get("FP8COMM_ENVIRONMENTS", ROOT / ".venv-frameworks"))
        home.mkdir(parents=True, exist_ok=True)
        folder, description = home / self.name, f"{self!r}\n{sys.version}\n{self._borrowed()}"
        with open(home / f"{self.name}.lock", "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            installed = folder / "installed.txt"
            if not installed.exists() or installed.read_text() != description:
                self._install(folder)
                installed.write_text(description)
        return folder / "bin/python"

    def run(self, *arguments, ranks=1, cwd=None, env=None, timeout=600, online=False):
        """Run `python ARGUMENTS` on each rank, with torchrun's variables, and return the output.

        The first rank that fails ends the others, and fails the test. Unless it is `online`, the
        job has a network namespace where Linux allows one, so `loopback_bytes` counts it alone.
        """
        launcher = [self.python, Path(__file__).with_name("ranks.py"), ranks, *arguments]
        if not online and _can_unshare():
            launcher = [*UNSHARE, *launcher]
        with tempfile.TemporaryDirectory() as scratch, tempfile.TemporaryFile() as log:
            _write_metadata(Path(scratch))
            paths = ROOT, scratch, ROOT / "tests/startup"
            variables = os.environ | SETTINGS | {"PYTHONPATH": os.pathsep.join(map(str, paths))}
            variables["PATH"] = f"{self.python.parent}{os.pathsep}{variables['PATH']}"
            variables.pop("PYTHONDONTWRITEBYTECODE", None)
            job = subprocess.Popen(
                list(map(str, launcher)),
                cwd=cwd or scratch,
                env=variables | (env or {}),
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
            try:
                status = job.wait(timeout)
            except subprocess.TimeoutExpired:
                status = f"none after {timeout} s"
            finally:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(job.pid, signal.SIGKILL)
                job.wait()
            log.seek(0)
            output = log.read().decode(errors="replace")
        assert status == 0, f"exit status: {status}\n{output[-12000:]}"
        return output

    def _borrowed(self):
        if not self.borrows_torch:
            return []
        torch = importlib.metadata.distribution("torch").locate_file("")
        return list(dict.fromkeys([sysconfig.get_path("purelib"), str(torch)]))

    def _install(self, folder):
        shutil.rmtree(folder, ignore_errors=True)
        venv.create(folder, symlinks=True)
        install = [sys.executable, "-m", "uv", "pip", "install", "--python", folder / "bin/python"]
        if self.borrows_torch:
            (packages,) = folder.glob("lib/python*/site-packages")
            (packages / "borrowed.pth").write_text("\n".join(self._borrowed()))
            (folder / "excluded.txt").write_text("torch")
            install += ["--excludes", folder / "excluded.txt"]
        for flags, names in ([], self.requirements), (["--no-deps"], self.without_dependencies):
            if names:
                job = subprocess.run([*install, *flags, *names], capture_output=True, text=True)
                assert job.returncode == 0, f"could not install {names}:\n{job.stderr[-4000:]}"


@functools.cache
def _can_unshare():
    if not shutil.which(UNSHARE[0]):
        return False
    return subprocess.run([*UNSHARE, "true"], capture_output=True).returncode == 0


def _write_metadata(folder):
    """Describe the checkout as an installed package, so that its entry points are found."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    version = importlib.metadata.version("fp8comm")
    (info := folder / f"fp8comm-{version}.dist-info").mkdir()
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: fp8comm\nVersion: {version}\n")
    with open(info / "entry_points.txt", "w") as file:
        for group, points in project.get("entry-points", {}).items():
            file.write(f"[{group}]\n")
            file.writelines(f"{name} = {target}\n" for name, target in points.items())
