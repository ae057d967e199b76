"""Makes each operation wait until its peers have issued theirs, and finds those that never will.

NCCL blocks the host like that whenever it connects two ranks, and its kernels do so always. Each
rank appends its operations to a file that all can read, so each can see a cycle of waits. So ranks
that start the operations of two communicators in different orders are found too.
"""

import atexit
import collections
import functools
import json
import shutil
import tempfile
import time
from pathlib import Path

import torch.distributed as dist

from tests.cuda.checker import faults

_MAX_PAUSE_SECONDS = 0.002


@functools.cache
def _job():
    """This rank, the number of ranks and a folder that they share. It outlives their group."""
    mine = tempfile.mkdtemp(prefix="stream-checker-")
    atexit.register(shutil.rmtree, mine, ignore_errors=True)
    store = dist.distributed_c10d._get_default_store()
    folder = store.compare_set("stream checker", "", mine).decode()
    return dist.get_rank(), dist.get_world_size(), Path(folder)


def has_job():
    return _job.cache_info().currsize or (dist.is_initialized() and dist.get_backend() != "fake")


class Rendezvous:
    """One stretch of a program, which all ranks know by the same `name`."""

    def __init__(self, name):
        self.rank, self.size, folder = _job()
        self.folder = folder / name
        self.folder.mkdir(exist_ok=True)
        self._logs = [_Log(self.folder / f"rank{rank}") for rank in range(self.size)]
        self._counts = collections.Counter()
        self._has_left = False
        self.owed = []
        """What must have been offered by the end, though nobody waits for it."""

    def next_key(self, channel):
        """NCCL has no tags: on each channel, it pairs operations by their order."""
        self._counts[channel] += 1
        return f"{channel} {self._counts[channel]}"

    def meet(self, title, offers, needs):
        """Publish `offers`, a value by key, and return the value of each (rank, key) in `needs`."""
        if self._has_left:
            faults.refuse("hang", f"{title} comes after an operation that never ends")
        title = f"{title} at {faults.show(faults.place())}"
        self._logs[self.rank].append(title, offers, needs)
        pause = 0.0
        while True:
            for log in self._logs:
                log.read()
            if not self._awaited_by(self.rank):
                return [self._logs[rank].offers[key] for rank, key in needs]
            if cycle := self._cycle_from([self.rank]):
                self.refuse("; ".join(f"rank {r} is in {self._logs[r].title}" for r in cycle))
            time.sleep(pause)
            pause = min(pause + 0.0001, _MAX_PAUSE_SECONDS)

    def refuse(self, text):
        self.leave(f"a hang ({text})")
        faults.refuse("hang", text)

    def leave(self, reason):
        """Issue nothing more. To the others, this rank then waits for itself."""
        if not self._has_left:
            self._has_left = True
            self._logs[self.rank].append(reason, {}, [(self.rank, "never")])

    def end(self):
        if not self._has_left:
            self.meet("no operation, having ended", {"end": 0}, [(r, "end") for r in self.ranks])
            for rank, key in self.owed:
                if key not in self._logs[rank].offers:
                    faults.report("stale signal", f"rank {rank} has never {key}")

    @property
    def ranks(self):
        return range(self.size)

    def close(self):
        for log in self._logs:
            log.file.close()

    def _awaited_by(self, rank):
        needs = self._logs[rank].needs
        return sorted({peer for peer, key in needs if key not in self._logs[peer].offers})

    def _cycle_from(self, path):
        # Logs only grow, so a cycle among the parts that have been read is there for good.
        for peer in self._awaited_by(path[-1]):
            if cycle := path if peer in path else self._cycle_from([*path, peer]):
                return cycle
        return None


class _Log:
    """All that a rank has offered, and what its last operation needs."""

    def __init__(self, path):
        self.file = open(path, "a+b", buffering=0)  # noqa: SIM115
        self.title, self.offers, self.needs = "", {}, []
        self._position = 0

    def append(self, title, offers, needs):
        self.file.write(json.dumps([title, offers, needs]).encode() + b"\n")

    def read(self):
        self.file.seek(self._position)
        *lines, _unfinished = self.file.read().split(b"\n")
        for line in lines:
            self._position += len(line) + 1
            self.title, offers, self.needs = json.loads(line)
            self.offers.update(offers)
