"""Hooks that replace some of a framework's attributes, and put them back when they are removed."""

import contextlib
import importlib.metadata
from collections.abc import Mapping
from typing import Any

from fp8comm.formats import FormatLike
from fp8comm.parallel import GroupHooks


class PatchingHooks(GroupHooks):
    def __init__(self, asked: Mapping[str, FormatLike | None], call: str) -> None:
        super().__init__(asked, call)
        self._undo = contextlib.ExitStack()

    def _replace(self, owner: Any, name: str, value: Any) -> None:
        if name in vars(owner):
            self._undo.callback(setattr, owner, name, vars(owner)[name])
        else:
            self._undo.callback(delattr, owner, name)
        setattr(owner, name, value)

    def _uninstall(self) -> None:
        self._undo.close()


def require(package: str, known: str, seams: Mapping[str, bool]) -> None:
    """Refuse a version of `package` that lacks one of `seams`, which say whether each is there."""
    if missing := [name for name, is_there in seams.items() if not is_there]:
        try:
            version = importlib.metadata.version(package)
        except importlib.metadata.PackageNotFoundError:  # It runs from a checkout.
            version = "of this version"
        raise RuntimeError(
            f"fp8comm needs {', '.join(missing)}, which {package} {version} does not have. Nothing "
            f"was registered. Upgrade fp8comm, or use {package} {known}"
        )
