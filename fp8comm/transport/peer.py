"""The protocol by which the ranks of a node exchange through each other's memory.

A rank's window mirrors its run's buffer, or is that buffer. For each chunk of a transfer:

1. The sender puts the bytes and the stamp in its window, and signals the chunk's channel.
2. The receiver takes that signal, checks the stamp, and reads the sender's window.
3. After its last read, the receiver signals `DONE`. The sender's transfer ends when it has taken
   that from all its readers.

So between transfers nobody reads a window and no signal is set. Nothing is left for a later call or
for `wait()` to do, a window can be replaced, and a CUDA graph can be replayed.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from fp8comm import kernels
from fp8comm.formats import get_format
from fp8comm.transport.base import Transfer, Transport
from fp8comm.transport.stamps import UNNAMED, Purpose, diverged
from fp8comm.transport.window import Window

DONE, FIRST_CHUNK = 0, 1


class Copying(NamedTuple):
    """How a GPU reads a peer's memory: by copy engines, or by kernels."""

    use_ce: bool | None = None
    """True for copy engines, False for kernels. By default, kernels unless the bytes are kept."""
    num_sm: int = 0
    """The most SMs for those kernels; 0 is all."""


class PeerTransport(Transport):
    """Moves bytes through `window`, and hands transfers that leave the node to `backend`."""

    def __init__(self, backend: Transport, window: Window, copying: Copying = Copying()) -> None:  # noqa: B008
        super().__init__(backend.group, backend.device)
        self.has_collectives, self._rank = backend.has_collectives, backend.group.rank()
        self._backend, self.window, self.copying = backend, window, copying
        self._pull: Any = torch.Tensor.copy_
        if copying.use_ce is False:
            self._pull = functools.partial(_copy_by_kernel, copying.num_sm)

    def scratch(self, nbytes: int) -> torch.Tensor:
        memory = self.window.memory
        return memory if nbytes <= memory.numel() else self.allocate(nbytes)

    def post(self, transfer: Transfer, buffer: torch.Tensor, purpose: Purpose = UNNAMED) -> Any:
        if transfer.remote_offsets is None:
            return None, self._backend.post(transfer, buffer, purpose), 0, purpose
        if "peer" not in transfer.prepared:
            transfer.prepared["peer"] = _script(transfer, self._rank)
        stamp = (transfer.stamp or 0) ^ purpose.stamp
        if not transfer.round:  # Later rounds keep that stamp, which peers may be reading.
            self.window.signals.sign(stamp)
        if journal := self._backend.journal:
            journal.ring.note(stamp)
            journal.purpose = purpose
        return transfer.prepared["peer"], buffer, stamp, purpose

    def send(self, posted: Any, chunk: int) -> None:
        (script, buffer, *_), window = posted, self.window
        if script is None:
            self._backend.send(buffer, chunk)
            return
        if buffer is not window.memory:
            for start, end in script.sent[chunk]:
                window.memory[start:end].copy_(buffer[start:end])
        for peer in script.readers[chunk]:
            window.signals.put(peer, script.channel + chunk)

    def wait(self, posted: Any, chunk: int) -> None:
        (script, buffer, stamp, purpose), window = posted, self.window
        if script is None:
            self._backend.wait(buffer, chunk)
            return
        for peer, remote, spans in script.sources[chunk]:
            window.signals.take(peer, script.channel + chunk)
            if not chunk and window.signals.stranger([peer], stamp) is not None:
                raise RuntimeError(diverged(purpose, peer))
            for start, end in spans:
                self._pull(buffer[start:end], window.peers[peer][start + remote : end + remote])
            # At once: the peer's transfer may have fewer chunks, and be waiting for this.
            if chunk == script.last_chunks[peer]:
                window.signals.put(peer, DONE)
        for peer in script.readers[0] if chunk == len(script.sources) - 1 else ():
            window.signals.take(peer, DONE)

    def acquire_peers(self, posted: Any, chunk: int) -> None:
        """Like `wait`, but the chunk is left in the peers' windows, until `release_peers`."""
        script, _, stamp, purpose = posted
        for peer, *_ in script.sources[chunk]:
            self.window.signals.take(peer, script.channel + chunk)
        stranger = None if chunk else self.window.signals.stranger([*script.last_chunks], stamp)
        if stranger is not None:
            raise RuntimeError(diverged(purpose, stranger))

    def release_peers(self, posted: Any) -> None:
        for peer in posted[0].last_chunks:
            self.window.signals.put(peer, DONE)
        for peer in posted[0].readers[0]:
            self.window.signals.take(peer, DONE)


Ranges = list[tuple[int, int]]


class _Script(NamedTuple):
    """A transfer's spans by chunk and peer. Peers start at rank + 1, which spreads the reads."""

    sent: list[Ranges]
    readers: list[list[int]]
    sources: list[list[tuple[int, int, Ranges]]]
    """By chunk: a peer, its remote offset, and the ranges of the buffer that its bytes go to."""
    last_chunks: dict[int, int]
    channel: int
    """The first chunk's signal channel. Rounds have one chunk each, and alternate between two."""


def _script(transfer: Transfer, rank: int) -> _Script:
    def by_peer(spans: Sequence[Any]) -> dict[int, Ranges]:
        ranges: dict[int, Ranges] = {}
        for peer, offset, nbytes in sorted(spans, key=lambda span: (span.peer < rank, span)):
            ranges.setdefault(peer, []).append((offset, offset + nbytes))
        return ranges

    sends, receives = (list(map(by_peer, side)) for side in (transfer.sends, transfer.receives))
    offsets = transfer.remote_offsets or {}
    return _Script(
        [sorted({span for spans in chunk.values() for span in spans}) for chunk in sends],
        [list(chunk) for chunk in sends],
        [[(p, offsets.get(p, 0), spans) for p, spans in chunk.items()] for chunk in receives],
        {peer: index for index, chunk in enumerate(receives) for peer in chunk},
        FIRST_CHUNK + (transfer.round or 0) % 2,
    )


def _copy_by_kernel(max_sms: int, local: torch.Tensor, remote: torch.Tensor) -> None:
    kernels.unpack(_raw_copy(local.numel(), max_sms), kernels.Packed(remote, None, None), local)


@functools.lru_cache(maxsize=1024)
def _raw_copy(nbytes: int, max_sms: int) -> kernels.Table:
    segments = (kernels.Segment(rows=1, cols=nbytes, rows_per_run=1),)
    return kernels.Table(get_format("exact"), torch.uint8, torch.uint8, segments, max_sms=max_sms)
