"""Builds fp8comm._C: the CPU kernels, and the CUDA kernels where there is a CUDA toolkit.

docs/start.md lists the variables that choose the toolkit and the GPUs.
"""

import functools
import itertools
import os
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

import pybind11
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError, LinkError

sys.path.insert(0, str(Path(__file__).resolve().parent))  # pip leaves it out.

from builder import architectures, objects
from builder.toolkit import Toolkit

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
X86_FLAGS = {
    "csrc/cpu/avx2.cpp": ["-mavx2", "-mf16c", "-mfma", "-mbmi2"],
    "csrc/cpu/avx512.cpp": ["-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl", "-mbmi2"],
}


def files(*patterns: str) -> list[str]:
    return sorted(path.as_posix() for pattern in patterns for path in Path().glob(pattern))


def usable_cores() -> int:
    """A batch job or a container may be given only a few of the machine's."""
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def version_of(*program: str) -> str:
    """Empty if the program is missing, which compiling then reports."""
    try:
        return subprocess.run([*program, "--version"], capture_output=True, text=True).stdout
    except OSError:
        return ""


class BuildKernels(build_ext):
    """Compiles each file with its own compiler and instruction set."""

    def run(self) -> None:
        # launch/setup.sh builds the module itself, since pip would hide the progress.
        if not (self.editable_mode and os.environ.get("_FP8COMM_SKIP_BUILD")):
            super().run()

    def build_extension(self, ext: Extension) -> None:
        toolkit = Toolkit.find()
        openmp = ["-fopenmp"] if self._has_openmp() else []
        sources, flags = files("csrc/*.cpp", "csrc/cpu/*.cpp"), HOST_FLAGS + openmp
        if sysconfig.get_platform().endswith("x86_64"):
            flags.append("-DFP8COMM_WITH_AVX")
        else:
            sources = [source for source in sources if source not in X86_FLAGS]
        compilations = [self._for_host(name, flags + X86_FLAGS.get(name, [])) for name in sources]
        if toolkit:
            # nvcc takes longest, so it starts first.
            compilations = self._for_cuda(toolkit, flags) + compilations
        else:
            print("Building fp8comm for the CPU, without CUDA", flush=True)

        self.compiler.force = True  # An old object file can be new to the module.
        self.compiler.link_shared_object(
            objects.compile_all(compilations, self.parallel or usable_cores()),
            self.get_ext_fullpath(ext.name),
            libraries=["cudart_static", "dl", "rt", "pthread"] if toolkit else [],
            library_dirs=toolkit.library_dirs if toolkit else [],
            # Our copy of the CUDA runtime stays private, beside the one that torch loads.
            extra_postargs=openmp + (["-Wl,--exclude-libs,ALL"] if toolkit else []),
            target_lang="c++",
        )

    def _for_host(
        self, source: str, flags: list[str], toolkit: Toolkit | None = None
    ) -> objects.Compilation:
        includes = ["csrc", pybind11.get_include(), *(toolkit.include_dirs if toolkit else ())]
        settings = [*self._host_compiler, *flags, toolkit.version if toolkit else ""]
        if any(b"<pybind11/" in path.read_bytes() for path in objects.with_headers(source)):
            settings += [pybind11.__version__, sys.version, sysconfig.get_config_var("SOABI")]

        def run(folder: str) -> str:
            options = {"include_dirs": includes, "extra_postargs": flags}
            return self.compiler.compile([source], folder, **options)[0]

        return objects.Compilation(source, settings, run)

    def _for_cuda(self, toolkit: Toolkit, host_flags: list[str]) -> list[objects.Compilation]:
        targets = architectures.choose(toolkit.architectures)
        print(f"Building fp8comm for the CPU and {targets}", flush=True)
        flags = toolkit.flags(targets)
        # nvcc reads further flags from variables, and runs the gcc on PATH.
        variables = [f"{name}={value}" for name, value in os.environ.items() if "NVCC_" in name]
        settings = [toolkit.version, version_of("gcc"), *flags, *sorted(variables)]
        return [
            objects.Compilation(source, settings, functools.partial(toolkit.compile, source, flags))
            for source in files("csrc/cuda/*.cu")
        ] + [self._for_host(source, host_flags, toolkit) for source in files("csrc/cuda/*.cpp")]

    @functools.cached_property
    def _host_compiler(self) -> list[str]:
        """Its version, and its command with the flags from Python and the environment."""
        command = getattr(self.compiler, "compiler_so_cxx", self.compiler.compiler_so)
        program = itertools.takewhile(lambda word: not word.startswith("-"), command)
        macros = repr(self.compiler.macros)
        return [version_of(*program), sysconfig.get_platform(), *command, macros]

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
