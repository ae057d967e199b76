"""Stands in for torch's symmetric memory, and finds races between ranks.

The memory is a shared file. Signals go through the ranks' logs, so that one which never comes is a
reported hang. Each signal tells the peer which of its bytes this rank has read since the last one,
and after which of its signals. The owner checks each as a read by a stream of its own.
"""

import itertools
import os
import tempfile
import weakref

import torch
from torch.distributed.distributed_c10d import _resolve_process_group
from torch.utils._python_dispatch import _disable_current_modes

from tests.cuda.checker import faults, graphs, memory, nccl, streams
from tests.cuda.checker.memory import Access, Strided

_MAX_CHANNELS = 32
_files = weakref.WeakValueDictionary()


class SymmetricMemory:
    @staticmethod
    def get_backend(device):
        return "CUDA"

    @staticmethod
    def empty_strided_p2p(size, stride, dtype, device):
        streams.host_waits(streams.current(), "allocating symmetric memory")
        file = tempfile.TemporaryFile()  # noqa: SIM115
        path = f"/proc/{os.getpid()}/fd/{file.fileno()}"
        os.truncate(path, size[0])
        _files[path] = tensor = _map(path, size[0])
        weakref.finalize(tensor, file.close)
        return tensor

    @staticmethod
    def rendezvous(tensor, group_name):
        group = _resolve_process_group(group_name)
        store, path = group.get_group_store(), next(p for p, t in _files.items() if t is tensor)
        store.set(str(group.rank()), f"{torch.distributed.get_rank()} {path} {len(tensor)}")
        members = [store.get(str(place)).decode().split() for place in range(group.size())]
        if len({nbytes for *_, nbytes in members}) > 1:
            faults.refuse("unsupported", "symmetric memory must have one size on all ranks")
        return Handle(group_name, tensor, members)


class Handle:
    def __init__(self, name, tensor, members):
        self._name, self._block = name, memory.block_of(tensor.untyped_storage())
        self._peers = [_Peer(int(rank)) for rank, *_ in members]
        self._paths = [path for _, path, _ in members]

    def get_buffer(self, rank, sizes, dtype):
        tensor = _map(self._paths[rank], sizes[0])
        memory.block_of(tensor.untyped_storage()).add = self._peers[rank].note
        return tensor

    @graphs.replayed
    def put_signal(self, dst_rank, channel, timeout_ms):
        peer, stream, meeting = self._peers[dst_rank], streams.current(), nccl.meeting()
        key = self._next_key(meeting, meeting.rank, peer.rank, channel)
        route, count = key.rsplit(" ", 1)
        needs = [(peer.rank, f"taken {route} {int(count) - 1}")] * (int(count) > 1)
        meeting.meet("put_signal", {}, needs)
        stream.enqueue()
        peer.clocks[number := next(_numbers)] = dict(stream.clock)
        reads, peer.reads = peer.reads, []
        told = [(*read, stream.follows(reader, tick)) for reader, tick, *read in reads]
        meeting.meet("put_signal", {f"put {key}": [number, told]}, [])
        meeting.owed.append((peer.rank, f"taken {key}"))

    @graphs.replayed
    def wait_signal(self, src_rank, channel, timeout_ms):
        peer, stream, meeting = self._peers[src_rank], streams.current(), nccl.meeting()
        key = self._next_key(meeting, peer.rank, meeting.rank, channel)
        ((number, reads),) = meeting.meet("wait_signal", {}, [(peer.rank, f"put {key}")])
        meeting.meet("wait_signal", {f"taken {key}": 0}, [])
        for offset, parts, here, after, is_over in reads:
            reader = streams.Stream()
            for each in after:
                reader.follow(peer.clocks.get(each, {}))
            parts = tuple(Strided(at, n, tuple(map(tuple, steps))) for at, n, steps in parts)
            self._block.check(Access(reader, "read", offset, parts), here)
            # A read that the signal comes after is over for just those who follow this wait.
            self._block.remember(Access(stream if is_over else reader, "read", offset, parts), here)
        peer.taken = [*peer.taken[-_MAX_CHANNELS:], (stream, stream.enqueue(), number)]

    def _next_key(self, meeting, sender, receiver, channel):
        assert 0 <= channel < _MAX_CHANNELS
        # As torch does from 2.12 on, for its profiler. It raises for a group without a backend.
        assert _resolve_process_group(self._name).group_name == self._name
        return meeting.next_key(f"{self._name} from {sender} to {receiver} on {channel}")


_numbers = itertools.count()


class _Peer:
    def __init__(self, rank):
        self.rank = rank
        self.clocks = {}
        """What each of our signals to it came after."""
        self.taken, self.reads = [], []

    def note(self, access, here):
        if access.verb != "read":
            faults.refuse("race", f"a peer's memory is written at {faults.show(here)}")
        reader = access.stream
        after = [number for stream, tick, number in self.taken if reader.follows(stream, tick)]
        self.reads.append((reader, reader.enqueue(), access.offset, access.parts, here, after))


def _map(path, nbytes):
    with _disable_current_modes():
        tensor = torch.from_file(path, shared=True, size=nbytes, dtype=torch.uint8)
    memory.block_of(tensor.untyped_storage())
    return tensor
