"""Compiles in parallel, shows progress, and keeps the object files for later builds.

An object file is named by a hash of all that went into it, and not by time or path, since pip
builds in a new environment every time.
"""

import hashlib
import os
import re
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, ThreadPoolExecutor, wait
from pathlib import Path
from typing import NamedTuple

from setuptools.errors import CompileError

KEPT_PER_SOURCE = 4
SILENT_SECONDS = 15


class Compilation(NamedTuple):
    source: str
    settings: Sequence[str]
    """All else that decides the result: the compiler's version, its flags, libraries' versions."""
    run: Callable[[str], str]
    """Compiles into the folder that it is given, and returns the object file's path."""


def compile_all(compilations: Sequence[Compilation], workers: int) -> list[str]:
    """Returns the object files. Compilations start in the order given."""
    paths = [_cached_path(compilation) for compilation in compilations]
    missing = [pair for pair in zip(compilations, paths, strict=True) if not pair[1].exists()]
    _say(f"Compiling {len(missing)} of {len(paths)} files; the others are up to date")
    start, pool = time.monotonic(), ThreadPoolExecutor(workers)
    try:
        pending = {pool.submit(_compile, *pair): pair[0].source for pair in missing}
        while pending:
            done, _ = wait(pending, SILENT_SECONDS, FIRST_COMPLETED)
            clock = f"{time.monotonic() - start:4.0f} s"
            for future in done:
                future.result()
                source = pending.pop(future)
                _say(f"{clock}  [{len(missing) - len(pending)}/{len(missing)}] {source}")
            if not done:
                busy = [source for future, source in pending.items() if future.running()]
                _say(f"{clock}  still compiling {', '.join(busy)}")
    finally:
        pool.shutdown(cancel_futures=True)
    for path in paths:
        _drop_least_used_beside(path)
    return list(map(str, paths))


def with_headers(source: str) -> list[Path]:
    """The source, and every file of csrc that it includes, directly or not."""
    found = [Path(source)]
    for path in found:
        for name in re.findall(rb'^\s*#\s*include\s*["<](.+?)[">]', path.read_bytes(), re.M):
            for folder in (path.parent, "csrc"):
                header = Path(os.path.normpath(Path(folder, name.decode())))
                if header.is_file() and header not in found:
                    found.append(header)
    return found


def digest(paths: Sequence[Path], settings: Sequence[str] = ()) -> str:
    contents = [(path.as_posix(), path.read_bytes()) for path in paths]
    return hashlib.sha256(repr((contents, list(settings))).encode()).hexdigest()[:32]


def _cached_path(compilation: Compilation) -> Path:
    cache = os.environ.get("FP8COMM_BUILD_CACHE") or "build/objects"
    name = digest(with_headers(compilation.source), compilation.settings)
    return Path(cache, compilation.source, f"{name}.o")


def _compile(compilation: Compilation, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        output = compilation.run(folder)
        if _cached_path(compilation) != path:
            # Keeping it would give later builds code that does not match their sources.
            raise CompileError(f"{compilation.source} changed while it was compiled; build again")
        os.replace(output, path)  # Never half a file, even if the build is interrupted.


def _drop_least_used_beside(path: Path) -> None:
    path.touch()
    others = sorted(set(path.parent.glob("*.o")) - {path}, key=os.path.getmtime, reverse=True)
    for other in others[KEPT_PER_SOURCE - 1 :]:
        other.unlink(missing_ok=True)


def _say(text: str) -> None:
    print(text, flush=True)
