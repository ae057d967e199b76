"""Builds fp8comm._C on the shim, and runs pytest on it under ASan and UBSan.

`python -m tests.cuda.shim.build tests/unit/storage` runs those tests on the CUDA source.
"""

import os
import subprocess
import sys
import sysconfig
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pybind11

from tests.cuda.toolkit import ROOT, include_dirs, output_of

SHIM = Path(__file__).parent
SANITIZE = ("-fsanitize=address,undefined,float-cast-overflow", "-fno-sanitize-recover=all")
# Every access becomes a call, which memory.cpp intercepts.
INSTRUMENT = (*SANITIZE, "--param=asan-instrumentation-with-call-threshold=0", "-O1", "-g1")
WRAP = [f"-Wl,--wrap=__asan_{kind}{n}" for kind in ("load", "store") for n in (1, 2, 4, 8, 16, "N")]


class Shim:
    def __init__(self, folder):
        self._folder, self._built = folder, None
        self._flags = ["-std=c++17", "-fPIC", "-fvisibility=hidden", "-ffp-contract=off"]
        self._flags += ["-fno-strict-aliasing", f"-I{SHIM}"]
        for path in (*include_dirs(), pybind11.get_include(), sysconfig.get_path("include")):
            self._flags.append(f"-isystem{path}")
        flags = {"bindings": ["-O0"], "host": [*SANITIZE, "-O1", "-g1"]}
        flags |= {name: ["-O2"] for name in ("memory", "runtime", "threads")}
        with ThreadPoolExecutor() as pool:
            self._objects = list(pool.map(lambda name: self._compile(name, *flags[name]), flags))

    def pytest(self, *arguments, csrc=ROOT / "csrc"):
        """Build the kernels in `csrc` and test them. Returns pytest's exit status."""
        module = self._folder / "_C.so"
        if csrc != self._built:
            kernels = self._compile("kernels", *INSTRUMENT, csrc=csrc)
            output_of("g++", "-shared", *SANITIZE, *WRAP, kernels, *self._objects, "-o", module)
            self._built = csrc
        # ASan must be loaded first, and must find the C++ library's `throw` when it starts.
        preload = [output_of("g++", f"-print-file-name=lib{n}.so") for n in ("asan", "stdc++")]
        environment = os.environ | {
            "FP8COMM_SHIM": str(module),
            "LD_PRELOAD": " ".join(path.strip() for path in preload),
            "ASAN_OPTIONS": "detect_leaks=0:malloc_context_size=0:quarantine_size_mb=16",
            "OMP_NUM_THREADS": "1",
            "CUDA_VISIBLE_DEVICES": "",
        }
        # A sanitizer's report would be lost in pytest's usual capture.
        command = [sys.executable, "-m", "pytest", "-p", "tests.cuda.shim.plugin", "--capture=sys"]
        command += ["-p", "no:cacheprovider", *arguments]
        return subprocess.run(command, cwd=ROOT, env=environment).returncode

    def _compile(self, name, *flags, csrc=ROOT / "csrc"):
        output = self._folder / f"{name}.o"
        output_of(
            "g++", *self._flags, *flags, f"-I{csrc}", "-c", SHIM / f"{name}.cpp", "-o", output
        )
        return output


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        sys.exit(Shim(Path(temporary)).pytest(*sys.argv[1:]))
