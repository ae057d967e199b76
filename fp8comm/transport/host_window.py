"""Peer memory for CPU tensors: a `memfd`, which the peers open through `/proc`.

It has no name in any file system, so it goes with the last process that maps it. Only its owner
keeps it open. That shows the peers that the owner is alive, and still takes part.
"""

import contextlib
import functools
import mmap
import os
import secrets
import sys
import weakref
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from fp8comm import _C
from fp8comm.transport.window import Timeout, Window

# The file starts with a nonce. A line of signals for each sending rank follows, then the buffer.
_LINE_BYTES, _NONCE_BYTES = _C.Signals.line_bytes, 16


class _Offer(NamedTuple):
    namespaces: str
    path: str
    inode: int
    nonce: str

    def is_open(self) -> bool:
        with contextlib.suppress(OSError):
            return os.stat(self.path).st_ino == self.inode
        return False


class HostWindow(Window):
    def __init__(self, group: dist.ProcessGroup, device: torch.device, nbytes: int) -> None:
        if sys.platform != "linux":
            raise OSError("peer memory needs Linux")
        self._rank = group.rank()
        self._start = (_LINE_BYTES * (group.size() + 1) // mmap.PAGESIZE + 1) * mmap.PAGESIZE
        file = os.memfd_create("fp8comm", os.MFD_CLOEXEC)
        self._close = weakref.finalize(self, os.close, file)
        self._close.atexit = False  # A worker may still be finishing a job.
        os.fchmod(file, 0o600)
        os.ftruncate(file, self._start + nbytes)
        os.pwrite(file, nonce := secrets.token_bytes(_NONCE_BYTES), 0)
        self.memory = self._map(file)
        path = f"/proc/{os.getpid()}/fd/{file}"
        self.offer = _Offer(_namespaces(), path, os.fstat(file).st_ino, nonce.hex())

    def connect(self, offers: Mapping[int, Any], timeout: Timeout) -> None:
        offers = {rank: _Offer(*each) for rank, each in offers.items()}
        if any(each.namespaces != self.offer.namespaces for each in offers.values()):
            raise OSError("the node's ranks differ in their kernel, PID or network namespace")
        self.peers = {rank: self._open(each) for rank, each in offers.items() if rank != self._rank}
        buffers = {self._rank: self.memory, **self.peers}
        lines = {r: each.data_ptr() - self._start + _LINE_BYTES for r, each in buffers.items()}
        why_not = functools.partial(_why_not, self.offer, offers, timeout)
        self.signals = _C.Signals(self._rank, lines, why_not)

    def hang_up(self) -> None:
        self._close()

    def _open(self, offer: _Offer) -> torch.Tensor:
        with open(offer.path, "r+b", buffering=0) as file:
            if os.pread(file.fileno(), _NONCE_BYTES, 0).hex() != offer.nonce:
                raise OSError(f"{offer.path} is not the peer's memory")
            return self._map(file.fileno())

    def _map(self, file: int) -> torch.Tensor:
        path, nbytes = f"/proc/self/fd/{file}", os.fstat(file).st_size
        whole = torch.from_file(path, shared=True, size=nbytes, dtype=torch.uint8, device="cpu")
        return whole[self._start :]


def _why_not(
    own: _Offer, offers: Mapping[int, _Offer], timeout: Timeout, peer: int, waited: float
) -> str | None:
    if not own.is_open():
        return "an exchange on this process group was abandoned"
    if not offers[peer].is_open():
        return f"rank {peer} of the group has died, or has abandoned the exchange"
    if waited > timeout():
        return f"Timed out after waiting {timeout():g} s for rank {peer} of the group"
    return None


def _namespaces() -> str:
    """Ranks in other network namespaces stand for other hosts, whose links must carry the bytes."""
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return " ".join([boot, *(os.readlink(f"/proc/self/ns/{each}") for each in ("pid", "net"))])
