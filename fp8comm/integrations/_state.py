"""The state of hooks in a framework's checkpoint: a folder with one file for each rank.

A framework may overwrite a checkpoint and leave that folder alone. So each file also holds digests
of the weights with which it was saved, and is loaded only beside those weights.
"""

import contextlib
import hashlib
import posixpath
from typing import Any

import fsspec
import torch
import torch.distributed as dist

from fp8comm import _text
from fp8comm.parallel import Hooks
from fp8comm.runtime import agreeing, communicator

FOLDER = "fp8comm"
_DIGESTS = "digests of weights"
_SAMPLED_ELEMENTS = 4096


class Folder:
    """A folder on any file system that fsspec knows."""

    def __init__(self, path: str) -> None:
        self.path = path

    def write(self, name: str, record: dict[str, Any]) -> None:
        files, folder = fsspec.url_to_fs(self.path)
        files.makedirs(folder, exist_ok=True)
        path = posixpath.join(folder, name)
        with files.open(f"{path}.part", "wb") as file:
            torch.save(record, file)
        files.mv(f"{path}.part", path)

    def read(self, name: str) -> dict[str, Any] | None:
        """The file's record, or None if there is no such file."""
        files, path = fsspec.url_to_fs(f"{self.path}/{name}")
        if not files.exists(path):
            return None
        with files.open(path, "rb") as file:
            return torch.load(file, map_location="cpu", weights_only=True)

    def names(self) -> list[str]:
        files, folder = fsspec.url_to_fs(self.path)
        paths = files.ls(folder, detail=False) if files.isdir(folder) else []
        return sorted(map(posixpath.basename, paths))

    def remove(self, name: str) -> None:
        """Removes the file if it is there, and the folder if it was the last."""
        files, folder = fsspec.url_to_fs(self.path)
        with contextlib.suppress(OSError):
            files.rm_file(posixpath.join(folder, name))
            files.rmdir(folder)


def keeps_state(hooks: Hooks) -> bool:
    return not hooks._removed and hooks._keeps_state


def save(hooks: Hooks, folder: Folder) -> None:
    """Write this rank's file, if the hooks keep any state. No rank waits for another."""
    if not keeps_state(hooks):
        remove(hooks, folder)
        return
    folder.write(_file(hooks), {**hooks.state_dict(), _DIGESTS: _digests(hooks)})
    if not dist.is_initialized() or dist.get_rank() == 0:
        # These belong to an older checkpoint of the same name, from another world size.
        for name in folder.names():
            if name.startswith("rank_") and f"_of_{hooks._world_size}." not in name:
                folder.remove(name)


def load(hooks: Hooks, folder: Folder, without_digests: Folder | None) -> None:
    """All ranks call it, once the weights are loaded. If one has no state that fits, all warn.

    `without_digests` is where the state would be if a release that wrote no digests had saved it.
    """
    comms = [communicator(None)] if dist.is_initialized() else []
    with agreeing(comms, "loading fp8comm's state") as ranks:
        causes = ranks.share(_try_loading(hooks, folder, without_digests))
    if failed := [rank for rank, cause in causes.items() if cause]:
        _text.warn(
            f"fp8comm: on {_text.ranks(failed)}, {causes[failed[0]]}. Training goes on without "
            "that state, and so not bit for bit"
        )


def remove(hooks: Hooks, folder: Folder) -> None:
    """Each rank removes its own file, and the last one the folder."""
    folder.remove(_file(hooks))


def _file(hooks: Hooks) -> str:
    return f"{hooks._key}.pt"


def _digests(hooks: Hooks) -> dict[str, str]:
    """A digest of each trainable weight, from evenly spaced elements of this rank's part."""
    digests = {}
    for name, weight in hooks._trainable_weights().items():
        flat = weight.detach().flatten()
        sample = flat[:: len(flat) // _SAMPLED_ELEMENTS | 1]
        # A weight may be a tensor subclass, such as torchao's, which numpy cannot read.
        dtype = torch.promote_types(sample.dtype, torch.float64)
        wide = torch.empty(len(sample), dtype=dtype, device="cpu")
        wide.copy_(sample)
        digests[name] = hashlib.sha256(wide.numpy().tobytes()).hexdigest()[:16]
    return digests


def _try_loading(hooks: Hooks, folder: Folder, without_digests: Folder | None) -> str | None:
    """Load this rank's state. Returns None, or why that failed."""
    name = _file(hooks)
    path = f"{folder.path}/{name}"
    try:
        record = folder.read(name)
        if record and _DIGESTS in record:
            saved, now = record.pop(_DIGESTS), _digests(hooks)
            if other := [key for key in saved if key in now and now[key] != saved[key]]:
                cause = f"{path} is left from another checkpoint, whose {other[0]} had other values"
                return cause if keeps_state(hooks) else None
        elif not (record and without_digests):
            path = f"{(without_digests or folder).path}/{name}"
            record = without_digests.read(name) if without_digests else None
            if not record or _DIGESTS in record:  # With digests, it is another model's.
                return _why_missing(hooks, folder) if keeps_state(hooks) else None
        hooks.load_state_dict(record)
    except Exception as error:
        return f"{path} cannot be loaded: {error}"
    return None


def _why_missing(hooks: Hooks, folder: Folder) -> str:
    others = folder.names()
    if others and not any(f"_of_{hooks._world_size}." in other for other in others):
        return f"the state in {folder.path} is for another world size, as {others[0]} shows"
    return f"the checkpoint has no state, which would be {folder.path}/{_file(hooks)}"
