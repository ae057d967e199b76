"""Peer memory for CPU tensors: a shared file, with signals that sleep on a futex."""

import functools
import mmap
from collections.abc import Mapping
from typing import Any

import torch.distributed as dist

from fp8comm import _C
from fp8comm.transport.journal import Journal
from fp8comm.transport.shared_file import SharedFile
from fp8comm.transport.window import Timeout, Window


class HostWindow(Window):
    def __init__(self, group: dist.ProcessGroup, nbytes: int, journal: Journal) -> None:
        self._rank, self._journal = group.rank(), journal
        # The stamp and the signals come first, and the buffer starts on the next page.
        header = _C.Signals.line_bytes * (group.size() + 1)
        self._start = (header // mmap.PAGESIZE + 1) * mmap.PAGESIZE
        self._file = SharedFile(self._start + nbytes)
        self.memory = self._file.memory[self._start :]
        self.offer = self._file.offer, journal.offer

    def connect(self, offers: Mapping[int, Any], timeout: Timeout) -> None:
        files = self._file.map_all({rank: offer for rank, (offer, _) in offers.items()})
        self._journal.connect({rank: offer for rank, (_, offer) in offers.items()})
        self.peers = {r: file[self._start :] for r, file in files.items() if r != self._rank}
        headers = {rank: file.data_ptr() for rank, file in files.items()}
        why_not = functools.partial(_why_not, self._journal, timeout)
        self.signals = _C.Signals(self._rank, headers, why_not)

    def withdraw_offer(self) -> None:
        self._file.close()


def _why_not(journal: Journal, timeout: Timeout, peer: int, waited: float) -> str | None:
    if cause := journal.why_not(peer):
        return cause
    if waited > timeout():
        return f"Timed out after waiting {timeout():g} s for rank {peer} of the group"
    return None
