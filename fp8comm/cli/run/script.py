"""Runs a script or a module in this process, as `python` would have."""

import builtins
import importlib.machinery
import os
import pkgutil
import runpy
import sys
import types
from collections.abc import Sequence


def execute(target: str, arguments: Sequence[str], is_module: bool) -> None:
    # Unlike runpy's public functions, this leaves `__main__` in place for threads and `atexit`.
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    vars(main)["__builtins__"] = builtins
    sys.argv[:] = [target, *arguments]
    run_as_main = runpy._run_module_as_main  # type: ignore[attr-defined]
    path = os.path.abspath(target)
    if is_module:
        _search_first(os.getcwd())
        run_as_main(target)
    elif pkgutil.get_importer(path):  # A folder or a zip file.
        _search_first(path, is_needed=True)
        run_as_main("__main__", alter_argv=False)
    else:
        _search_first(os.path.dirname(os.path.realpath(path)))
        loader = importlib.machinery.SourceFileLoader("__main__", path)
        vars(main).update(__file__=path, __loader__=loader, __cached__=None)
        exec(loader.source_to_code(loader.get_data(path), path), vars(main))


def _search_first(folder: str, is_needed: bool = False) -> None:
    """Put `folder` in the place of what Python has put on the path for fp8comm's own start."""
    if not (sys.flags.isolated or getattr(sys.flags, "safe_path", False)):
        sys.path[0] = folder
    elif is_needed:
        sys.path.insert(0, folder)
