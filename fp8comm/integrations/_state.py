"""The state of hooks in a framework's checkpoint: a folder with one file for each rank."""

import contextlib
import posixpath

import fsspec
import torch
import torch.distributed as dist

from fp8comm import _text
from fp8comm.parallel import Hooks

FOLDER = "fp8comm"


def save(hooks: Hooks, folder: str) -> None:
    """No rank waits for another."""
    files, folder = fsspec.url_to_fs(folder)
    files.makedirs(folder, exist_ok=True)
    path = posixpath.join(folder, f"{hooks._key}.pt")
    with files.open(f"{path}.part", "wb") as file:
        torch.save(hooks.state_dict(), file)
    files.mv(f"{path}.part", path)
    if not dist.is_initialized() or dist.get_rank() == 0:
        # These belong to an older checkpoint of the same name, from another world size.
        for other in files.ls(folder, detail=False):
            name = posixpath.basename(other)
            if name.startswith("rank_") and f"_of_{hooks._world_size}." not in name:
                files.rm_file(other)


def load(hooks: Hooks, folder: str) -> None:
    """All ranks call it. Where a state is missing or does not fit, all of them warn and go on."""
    causes = [_try_loading(hooks, folder)]
    if dist.is_initialized():
        causes *= dist.get_world_size()
        dist.all_gather_object(causes, causes[0])
    if failed := [rank for rank, cause in enumerate(causes) if cause]:
        hooks.refresh()  # Ranks must agree on whether the next gather restores a copy.
        _text.warn(
            f"fp8comm: on {_text.ranks(failed)}, {causes[failed[0]]}. Training goes on without "
            "that state, and so not bit for bit"
        )


def remove(hooks: Hooks, folder: str) -> None:
    """Each rank removes its own file, and the last one the folder."""
    files, folder = fsspec.url_to_fs(folder)
    with contextlib.suppress(OSError):
        files.rm_file(posixpath.join(folder, f"{hooks._key}.pt"))
        files.rmdir(folder)


def _try_loading(hooks: Hooks, folder: str) -> str | None:
    """Returns what went wrong."""
    files, place = fsspec.url_to_fs(folder)
    path = posixpath.join(place, f"{hooks._key}.pt")
    try:
        if files.exists(path):
            with files.open(path, "rb") as file:
                hooks.load_state_dict(torch.load(file, map_location="cpu", weights_only=True))
            return None
        if list(hooks.state_dict()[hooks._key]) == ["version"]:
            return None  # These hooks keep nothing.
        names = files.ls(place, detail=False) if files.isdir(place) else []
        others = sorted(map(posixpath.basename, names))
    except Exception as error:
        return f"{path} cannot be loaded: {error}"
    if others and not any(f"_of_{hooks._world_size}." in each for each in others):
        return f"the state in {folder} is for another world size, as {others[0]} shows"
    return f"the checkpoint has no state, which would be {path}"
