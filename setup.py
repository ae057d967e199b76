"""Builds fp8comm._C: the CPU kernels, and the CUDA kernels where there is a CUDA toolkit.

FP8COMM_CUDA=0 skips CUDA and FP8COMM_CUDA=1 demands it. FP8COMM_CUDA_ARCHS="80 90" picks the GPUs.
"""

import os
import re
import shutil
import subprocess
import sysconfig
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pybind11
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError, LinkError, OptionError, PlatformError

CUDA_ARCHS = ("80", "89", "90", "100", "120")

# Every backend gives the same bytes, so nothing may fuse or reorder float operations. Assuming that
# they do not trap changes no value, and lets the compiler vectorise loops with conditions.
HOST_FLAGS = [
    "-std=c++17",
    "-O3",
    "-g0",
    "-fvisibility=hidden",
    "-fno-fast-math",
    "-ffp-contract=off",
    "-fno-trapping-math",
]
NVCC_FLAGS = [
    "-std=c++17",
    "-O3",
    "-fmad=false",
    "--expt-relaxed-constexpr",
    "--threads=0",
    "-Icsrc",
    "-Xcompiler=-fPIC,-fvisibility=hidden,-ffp-contract=off",
]
X86_FLAGS = {
    "csrc/cpu/avx2.cpp": ["-mavx2", "-mf16c", "-mfma", "-mbmi2"],
    "csrc/cpu/avx512.cpp": ["-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl", "-mbmi2"],
}


def files(*patterns: str) -> list[str]:
    return sorted(path.as_posix() for pattern in patterns for path in Path().glob(pattern))


class Toolkit:
    """A CUDA toolkit, as its nvcc describes it: nvcc's own path may be a wrapper's."""

    def __init__(self, nvcc: str) -> None:
        self.nvcc = nvcc
        plan = self._ask("--dryrun", "-c", "-x", "cu", os.devnull)
        self.include_dirs = re.findall(r'"-I([^"]+)"', plan)
        library_dirs = re.findall(r'"-L([^"]+)"', plan)
        # PyPI's toolkit has lib/ where its nvcc names lib64/.
        self.library_dirs = library_dirs + [d[:-2] for d in library_dirs if d.endswith("lib64")]
        self.archs = self._choose_archs(re.findall(r"sm_(\d+)", self._ask("--list-gpu-code")))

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

    def compile(self, source: str, folder: str) -> str:
        output = Path(folder, source + ".o")
        output.parent.mkdir(parents=True, exist_ok=True)
        # Only a family's target, such as 100f, has the instructions that convert FP4.
        families = re.findall(r"sm_(\d+)f", self._ask("--help"))
        names = [arch + "f" if arch in families else arch for arch in self.archs]
        targets = [f"-gencode=arch=compute_{name},code=sm_{name}" for name in names]
        ptx = f"-gencode=arch=compute_{self.archs[-1]},code=compute_{self.archs[-1]}"
        command = [self.nvcc, *NVCC_FLAGS, *targets, ptx, "-c", source, "-o", str(output)]
        print(*command, flush=True)
        if subprocess.run(command).returncode:
            raise CompileError(f"nvcc failed on {source}; FP8COMM_CUDA=0 builds without CUDA")
        return str(output)

    def _choose_archs(self, known: list[str]) -> list[str]:
        asked = os.environ.get("FP8COMM_CUDA_ARCHS", "").replace(",", " ").replace(";", " ").split()
        archs = asked or [arch for arch in CUDA_ARCHS if arch in known]
        if not archs or not set(archs) <= set(known):
            raise OptionError(
                f"cannot build for GPUs {' '.join(asked or CUDA_ARCHS)}: {self.nvcc} knows "
                f"{' '.join(known)}; set FP8COMM_CUDA_ARCHS, or FP8COMM_CUDA=0 to skip CUDA"
            )
        if min(map(int, archs)) < int(CUDA_ARCHS[0]):
            raise OptionError(
                f"the CUDA kernels need sm_{CUDA_ARCHS[0]} or later, but FP8COMM_CUDA_ARCHS has "
                f"{' '.join(archs)}; older GPUs can use FP8COMM_CUDA=0 and the PyTorch reference"
            )
        return sorted(set(archs), key=int)

    def _ask(self, *arguments: str) -> str:
        reply = subprocess.run([self.nvcc, *arguments], capture_output=True, text=True)
        if reply.returncode:
            raise PlatformError(
                f"{self.nvcc} does not work ({reply.stderr.strip()}); "
                "FP8COMM_CUDA=0 builds without CUDA"
            )
        return reply.stdout + reply.stderr


class BuildKernels(build_ext):
    """Compiles in parallel, and each file with its own compiler and instruction set."""

    def build_extension(self, ext: Extension) -> None:
        toolkit = Toolkit.find()
        openmp = ["-fopenmp"] if self._has_openmp() else []
        sources, flags = files("csrc/*.cpp", "csrc/cpu/*.cpp"), HOST_FLAGS + openmp
        includes = ["csrc", pybind11.get_include()]
        if sysconfig.get_platform().endswith("x86_64"):
            flags.append("-DFP8COMM_WITH_AVX")
        else:
            sources = [source for source in sources if source not in X86_FLAGS]
        if toolkit:
            sources = files("csrc/cuda/*.cu", "csrc/cuda/*.cpp") + sources
            flags.append("-DFP8COMM_WITH_CUDA")
            includes += toolkit.include_dirs

        def build(source: str) -> str:
            if toolkit and source.endswith(".cu"):
                return toolkit.compile(source, self.build_temp)
            extra = flags + X86_FLAGS.get(source, [])
            return self.compiler.compile(
                [source], self.build_temp, include_dirs=includes, extra_postargs=extra
            )[0]

        # Always rebuild: the result depends on the environment as well as on the files.
        self.compiler.force = True
        with ThreadPoolExecutor(self.parallel or os.cpu_count()) as pool:
            objects = list(pool.map(build, sources))
        self.compiler.link_shared_object(
            objects,
            self.get_ext_fullpath(ext.name),
            libraries=["cudart_static", "dl", "rt", "pthread"] if toolkit else [],
            library_dirs=toolkit.library_dirs if toolkit else [],
            # Our copy of the CUDA runtime stays private, beside the one that torch loads.
            extra_postargs=openmp + (["-Wl,--exclude-libs,ALL"] if toolkit else []),
            target_lang="c++",
        )

    def _has_openmp(self) -> bool:
        with tempfile.TemporaryDirectory() as folder:
            probe = Path(folder, "openmp.cpp")
            probe.write_text("#include <omp.h>\nint main() { return omp_get_max_threads(); }\n")
            try:
                objects = self.compiler.compile([str(probe)], folder, extra_postargs=["-fopenmp"])
                self.compiler.link_executable(
                    objects, "openmp", folder, extra_postargs=["-fopenmp"], target_lang="c++"
                )
            except (CompileError, LinkError):
                self.warn("this compiler has no OpenMP, so the CPU kernels will use one thread")
                return False
        return True


setup(
    ext_modules=[
        Extension(
            "fp8comm._C",
            sources=files("csrc/**/*.cpp"),
            depends=files("csrc/**/*.h", "csrc/**/*.cuh", "csrc/**/*.cu"),
        )
    ],
    cmdclass={"build_ext": BuildKernels},
)
