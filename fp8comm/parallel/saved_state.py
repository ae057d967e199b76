"""The state of hooks in a folder, with one file for each rank: `Hooks.save` and `Hooks.load`.

A rank keeps its earlier file until it knows that all have written the new one. A checkpoint may
also be overwritten while this folder is left alone. So each file holds digests of the weights with
which it was saved, and is loaded only beside those weights.
"""

import contextlib
import hashlib
import os
import posixpath
import re
import uuid
import zipfile
from typing import IO, TYPE_CHECKING, Any, NamedTuple

import fsspec
import torch
import torch.distributed as dist

from fp8comm import _text
from fp8comm.runtime import Agreeing, agreeing, communicator

if TYPE_CHECKING:
    from fp8comm.parallel.handle import Hooks

FOLDER = "fp8comm"
"""The folder's name in a framework's checkpoint."""
_DIGESTS, _SAVE = "digests of weights", "id of the save"
_OUR_FILE = re.compile(r"rank_\d+_of_(\d+)\.pt(\.earlier|\.part)?")
_SAMPLED_ELEMENTS = 4096


class Folder:
    """A folder on any file system that fsspec knows."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        if not isinstance(path, str | os.PathLike):
            raise TypeError(f"the folder is a path or a URL, but got {type(path).__name__}")
        self.path = os.fsdecode(path)
        if not self.path:
            raise ValueError('the folder\'s path is empty; the current one is "."')

    def write(self, name: str, record: dict[str, Any], keep_as: str | None) -> None:
        """Replace the file once the new one is whole. The old one is renamed to `keep_as`."""
        files, folder = fsspec.url_to_fs(self.path)
        files.makedirs(folder, exist_ok=True)
        path = posixpath.join(folder, name)
        with files.open(f"{path}.part", "wb") as file:
            torch.save(record, file)
            if getattr(files, "local_file", False):
                file.flush()
                os.fsync(file.fileno())
        if keep_as and files.exists(path):
            files.mv(path, posixpath.join(folder, keep_as))
        files.mv(f"{path}.part", path)

    def read(self, name: str) -> dict[str, Any] | None:
        """The file's record, or None if there is no such file."""
        if not self.has(name):
            return None
        files, folder = fsspec.url_to_fs(self.path)
        with files.open(posixpath.join(folder, name), "rb") as file:
            _verify_checksums(file)
            record = torch.load(file, map_location="cpu", weights_only=True)
        if not isinstance(record, dict) or not record:
            raise ValueError("it holds no state of hooks")
        return record

    def has(self, name: str) -> bool:
        files, folder = fsspec.url_to_fs(self.path)
        return files.exists(posixpath.join(folder, name))

    def names(self) -> list[str]:
        files, folder = fsspec.url_to_fs(self.path)
        paths = files.ls(folder, detail=False) if files.isdir(folder) else []
        return sorted(map(posixpath.basename, paths))

    def remove(self, name: str) -> None:
        """Removes the file if it is there, and the folder if it was the last."""
        files, folder = fsspec.url_to_fs(self.path)
        with contextlib.suppress(OSError):
            files.rm_file(posixpath.join(folder, name))
            if not files.ls(folder):  # Some file systems would remove all that it holds.
                files.rmdir(folder)


class _Found(NamedTuple):
    """A file that was saved with the model's present weights."""

    path: str
    is_earlier: bool
    record: dict[str, Any]


def keeps_state(hooks: "Hooks") -> bool:
    return not hooks._removed and (hooks._keeps_state or _has_choice(hooks))


def _has_choice(hooks: "Hooks") -> bool:
    return bool(hooks._choice and hooks._choice.free)


def save(hooks: "Hooks", folder: Folder, group: dist.ProcessGroup | None = None) -> None:
    """All ranks call it. They drop their earlier files once all have written the new ones."""
    with _agreeing(group, "saving fp8comm's state") as ranks:
        ids = ranks.share(uuid.uuid4().hex)
    with _agreeing(group, "saving fp8comm's state") as ranks:
        if keeps_state(hooks):
            # An earlier file is still there if the last save was cut off: it is then the whole one.
            _write(hooks, folder, ids[min(ids)], keep_earlier=folder.has(_earlier(hooks)))
        ranks.share(None)
    if not keeps_state(hooks):
        remove(hooks, folder)
    elif folder.has(_earlier(hooks)):
        folder.remove(_earlier(hooks))
    if not dist.is_initialized() or dist.get_rank() == min(ids):
        _remove_other_worlds(hooks, folder)


def save_without_waiting(hooks: "Hooks", folder: Folder) -> None:
    """For frameworks in which a rank may save alone. Each rank's earlier file stays."""
    if not keeps_state(hooks):
        remove(hooks, folder)
        return
    _write(hooks, folder, None, keep_earlier=False)
    size = hooks._world_size
    if {f"rank_{rank}_of_{size}.pt" for rank in range(size)} <= set(folder.names()):
        _remove_other_worlds(hooks, folder)


def load(
    hooks: "Hooks",
    folder: Folder,
    without_digests: Folder | None,
    group: dist.ProcessGroup | None = None,
) -> bool:
    """All ranks call it, once the weights are loaded. If one has no state that fits, all warn.

    `without_digests` is where the state would be if a release that wrote no digests had saved it.
    Returns whether training continues bit for bit.
    """
    found, cause = _find(hooks, folder, without_digests)
    with _agreeing(group, "loading fp8comm's state") as ranks:
        notes = ranks.share((list(found), cause))
    causes = {rank: theirs for rank, (_, theirs) in notes.items()}
    offers = [ids for ids, _ in notes.values() if ids]
    if offers and not any(causes.values()):
        common = [save_id for save_id in offers[0] if all(save_id in ids for ids in offers)]
        if found and common:
            cause = _try_loading(hooks, folder, found[common[0]])
        elif found:
            cause = f"the ranks' files in {folder.path} are from different saves"
        with _agreeing(group, "loading fp8comm's state") as ranks:
            causes = ranks.share(cause)
        if hooks._choice and _has_choice(hooks):
            hooks._choice.share_restored()
            hooks._follow_choice()
    if failed := [rank for rank, cause in causes.items() if cause]:
        _text.warn(
            f"fp8comm: on {_text.ranks(failed)}, {causes[failed[0]]}. Training goes on without "
            "that state, and so not bit for bit"
        )
    return not failed


def checked_folder(path: str | os.PathLike[str], group: dist.ProcessGroup | None) -> Folder:
    """All ranks call it, and all raise if one has a bad path."""
    with _agreeing(group, "the folder of fp8comm's state") as ranks:
        folder = Folder(path)
        ranks.share(None)
    return folder


def remove(hooks: "Hooks", folder: Folder) -> None:
    """Each rank removes its own files, and the last one the folder."""
    for name in (f"{_latest(hooks)}.part", _earlier(hooks)):
        if folder.has(name):
            folder.remove(name)
    folder.remove(_latest(hooks))


def _agreeing(group: dist.ProcessGroup | None, operation: str) -> Agreeing:
    has_peers = group is not None or dist.is_initialized()
    return agreeing([communicator(group)] if has_peers else [], operation)


def _latest(hooks: "Hooks") -> str:
    return f"{hooks._key}.pt"


def _earlier(hooks: "Hooks") -> str:
    return f"{hooks._key}.pt.earlier"


def _write(hooks: "Hooks", folder: Folder, save_id: str | None, keep_earlier: bool) -> None:
    # If the hooks were loaded from here, they know better which of the two files is worth keeping.
    keep_earlier = hooks._loaded_earlier.pop(folder.path, keep_earlier)
    record = {**hooks.state_dict(), _DIGESTS: _digests(hooks), _SAVE: save_id}
    folder.write(_latest(hooks), record, None if keep_earlier else _earlier(hooks))


def _remove_other_worlds(hooks: "Hooks", folder: Folder) -> None:
    """Remove what is left of an older checkpoint of the same name, from another world size."""
    for name in folder.names():
        if (ours := _OUR_FILE.fullmatch(name)) and int(ours[1]) != hooks._world_size:
            folder.remove(name)


def _verify_checksums(file: IO[bytes]) -> None:
    """`torch.save` writes a zip file with checksums, but `torch.load` does not look at them."""
    with zipfile.ZipFile(file) as archive:
        # They are all zero after `torch.serialization.set_crc32_options(False)`.
        if any(entry.CRC for entry in archive.infolist()) and (damaged := archive.testzip()):
            raise ValueError(f"the checksum of its part {damaged} is wrong")
    file.seek(0)


def _digests(hooks: "Hooks") -> dict[str, str]:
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


def _find(
    hooks: "Hooks", folder: Folder, without_digests: Folder | None
) -> tuple[dict[str | None, _Found], str | None]:
    """This rank's files that fit, by their save's id and newest first; or why there are none."""
    found: dict[str | None, _Found] = {}
    causes: list[str] = []
    places = [(folder, _latest(hooks)), (folder, _earlier(hooks))]
    if without_digests and without_digests.path != folder.path:
        places.append((without_digests, _latest(hooks)))
    for place, name in places:
        path = f"{place.path}/{name}"
        try:
            record = place.read(name)
            if not record or (place is not folder and (_DIGESTS in record or causes)):
                continue  # In the old place, a file with digests is another model's.
            if _DIGESTS not in record and not without_digests:
                continue
            if not (other := _other_weight(hooks, record.pop(_DIGESTS, {}))):
                save_id = record.pop(_SAVE, None)
                found.setdefault(save_id, _Found(path, name == _earlier(hooks), record))
            elif keeps_state(hooks):
                causes.append(
                    f"{path} is left from another checkpoint, whose {other} had other values, "
                    "or the model's weights have not been loaded yet"
                )
        except Exception as error:
            causes.append(f"{path} cannot be loaded: {error}")
        if None in found:  # Without an id, only the digests tell two saves apart.
            break
    if not (found or causes) and keeps_state(hooks):
        causes.append(_why_missing(hooks, folder))
    return found, causes[0] if causes and not found else None


def _other_weight(hooks: "Hooks", saved: dict[str, str]) -> str | None:
    """The name of a weight that has changed since the digests were saved."""
    now = _digests(hooks)
    return next((name for name in saved if name in now and now[name] != saved[name]), None)


def _try_loading(hooks: "Hooks", folder: Folder, found: _Found) -> str | None:
    """Load this rank's state. Returns None, or why that failed."""
    try:
        hooks.load_state_dict(found.record)
    except Exception as error:
        return f"{found.path} cannot be loaded: {error}"
    hooks._loaded_earlier[folder.path] = found.is_earlier
    return None


def _why_missing(hooks: "Hooks", folder: Folder) -> str:
    try:
        others = [ours for ours in map(_OUR_FILE.fullmatch, folder.names()) if ours]
    except OSError as error:
        return f"{folder.path} cannot be listed: {error}"
    if others and all(int(other[1]) != hooks._world_size for other in others):
        return f"the state in {folder.path} is for another world size, as {others[0][0]} shows"
    return f"the checkpoint has no state, which would be {folder.path}/{_latest(hooks)}"
