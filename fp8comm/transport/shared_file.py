"""Host memory that a node's ranks share: a `memfd`, which the peers open through `/proc`.

It has no name in any file system, so it goes with the last process that maps it.
"""

import contextlib
import mmap
import os
import secrets
import sys
import weakref
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

_NONCE_BYTES = 16


class Offer(NamedTuple):
    """What a peer needs to map the file."""

    namespaces: str
    path: str
    inode: int
    nonce: str

    def is_open(self) -> bool:
        """Whether its owner is alive, and has not closed it."""
        with contextlib.suppress(OSError):
            return os.stat(self.path).st_ino == self.inode
        return False


class SharedFile:
    """`memory` is `nbytes` of zeros, which start on a page. Mappings outlast `close()`."""

    def __init__(self, nbytes: int) -> None:
        if sys.platform != "linux":
            raise OSError("peer memory needs Linux")
        file = os.memfd_create("fp8comm", os.MFD_CLOEXEC)
        self.close = weakref.finalize(self, os.close, file)
        self.close.atexit = False  # A worker may still be finishing a job.
        os.fchmod(file, 0o600)
        os.ftruncate(file, mmap.PAGESIZE + nbytes)
        os.pwrite(file, nonce := secrets.token_bytes(_NONCE_BYTES), 0)
        self.memory = _map(file)
        path = f"/proc/{os.getpid()}/fd/{file}"
        self.offer = Offer(_namespaces(), path, os.fstat(file).st_ino, nonce.hex())

    def map_all(self, offers: Mapping[int, Sequence[Any]]) -> dict[int, torch.Tensor]:
        """The memory of every rank in `offers`, this one's included."""
        parsed = {rank: Offer(*offer) for rank, offer in offers.items()}
        if any(offer.namespaces != self.offer.namespaces for offer in parsed.values()):
            raise OSError("the node's ranks differ in their kernel, PID or network namespace")
        return {
            rank: self.memory if offer == self.offer else _open(offer)
            for rank, offer in parsed.items()
        }


def _open(offer: Offer) -> torch.Tensor:
    with open(offer.path, "r+b", buffering=0) as file:
        if os.pread(file.fileno(), _NONCE_BYTES, 0).hex() != offer.nonce:
            raise OSError(f"{offer.path} is not the peer's memory")
        return _map(file.fileno())


def _map(file: int) -> torch.Tensor:
    path, nbytes = f"/proc/self/fd/{file}", os.fstat(file).st_size
    whole = torch.from_file(path, shared=True, size=nbytes, dtype=torch.uint8, device="cpu")
    return whole[mmap.PAGESIZE :]  # The first page holds the nonce.


def _namespaces() -> str:
    """Ranks in other network namespaces stand for other hosts, whose links must carry the bytes."""
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return " ".join([boot, *(os.readlink(f"/proc/self/ns/{kind}") for kind in ("pid", "net"))])
