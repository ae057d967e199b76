"""Finds the CUDA toolkit, and compiles with its nvcc."""

import os
import re
import shutil
import subprocess
from pathlib import Path

from setuptools.errors import CompileError, OptionError, PlatformError

from builder.architectures import Targets

FLAGS = [
    "-std=c++17",
    "-O3",
    "-fmad=false",
    "--expt-relaxed-constexpr",
    "--threads=0",
    "-Icsrc",
    "-Xcompiler=-fPIC,-fvisibility=hidden,-ffp-contract=off",
    "-Xfatbin=-compress-all",
]


class Toolkit:
    """A CUDA toolkit, as its nvcc describes it: nvcc's own path may be a wrapper's."""

    def __init__(self, nvcc: str) -> None:
        self.nvcc = nvcc
        self.version = self._ask("--version")
        plan = self._ask("--dryrun", "-c", "-x", "cu", os.devnull)
        self.include_dirs = re.findall(r'"-I([^"]+)"', plan)
        library_dirs = re.findall(r'"-L([^"]+)"', plan)
        # PyPI's toolkit has lib/ where its nvcc names lib64/.
        self.library_dirs = library_dirs + [d[:-2] for d in library_dirs if d.endswith("lib64")]
        self.architectures = set(map(int, re.findall(r"sm_(\d+)", self._ask("--list-gpu-code"))))

    @classmethod
    def find(cls) -> "Toolkit | None":
        wanted = os.environ.get("FP8COMM_CUDA", "")
        if wanted not in ("", "0", "1"):
            raise OptionError(f"FP8COMM_CUDA is 0, 1 or unset, but got {wanted!r}")
        if wanted == "0":
            return None
        home = os.environ.get("CUDA_HOME")
        for candidate in (home and f"{home}/bin/nvcc", "nvcc", "/usr/local/cuda/bin/nvcc"):
            if candidate and (nvcc := shutil.which(candidate)):
                return cls(nvcc)
        if wanted == "1":
            raise PlatformError(
                "FP8COMM_CUDA=1, but there is no nvcc in $CUDA_HOME/bin, on PATH or in "
                "/usr/local/cuda/bin; set CUDA_HOME to a CUDA toolkit"
            )
        return None

    def flags(self, targets: Targets) -> list[str]:
        # Only a family's target, such as 100f, has the instructions that convert FP4.
        families = set(map(int, re.findall(r"sm_(\d+)f", self._ask("--help"))))
        names = [f"{number}{'f' * (number in families)}" for number in targets.architectures]
        code = [f"-gencode=arch=compute_{name},code=sm_{name}" for name in names]
        ptx = [f"-gencode=arch=compute_{name},code=compute_{name}" for name in targets.with_ptx]
        return FLAGS + code + ptx

    def compile(self, source: str, flags: list[str], folder: str) -> str:
        """Returns the path of the object file, in `folder`."""
        output = str(Path(folder, "device.o"))
        command = [self.nvcc, *flags, "-c", source, "-o", output]
        if subprocess.run(command).returncode:
            raise CompileError(f"{' '.join(command)} failed; FP8COMM_CUDA=0 builds without CUDA")
        return output

    def _ask(self, *arguments: str) -> str:
        reply = subprocess.run([self.nvcc, *arguments], capture_output=True, text=True)
        if reply.returncode:
            raise PlatformError(
                f"{self.nvcc} does not work ({reply.stderr.strip()}); "
                "FP8COMM_CUDA=0 builds without CUDA"
            )
        return reply.stdout + reply.stderr
