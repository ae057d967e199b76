"""One torch.distributed call for each transfer, which is what NCCL wants.

On CUDA the call only enqueues, and the current stream orders what follows behind it.
"""

from collections.abc import Sequence

import torch
import torch.distributed as dist

from fp8comm import _torch_private
from fp8comm.transport.base import Pattern, Span, Transfer, Transport


class CollectiveTransport(Transport):
    has_collectives = True

    def __init__(self, group: dist.ProcessGroup, device: torch.device, has_pairs: bool) -> None:
        """`has_pairs` is whether the backend can send this device's tensors point to point."""
        super().__init__(group, device)
        self._rank, self._size, self._has_pairs = group.rank(), group.size(), has_pairs
        self._is_connected = False

    def send(self, posted: tuple[Transfer, torch.Tensor], chunk: int) -> None:
        transfer, buffer = posted
        group, pattern = self.group, transfer.pattern
        (sends,), (receives,) = transfer.sends, transfer.receives
        if self._size == 1:
            return
        if pattern is Pattern.ALL_GATHER and sends:
            start = sends[0].offset - self._rank * sends[0].nbytes
            self._all_gather(buffer.narrow(0, start, self._size * sends[0].nbytes))
        elif pattern is Pattern.BROADCAST and (sends or receives):
            root = self._rank if sends else receives[0].peer
            dist.broadcast(_bytes(buffer, (sends or receives)[0]), group=group, group_src=root)
        elif pattern is Pattern.ALL_TO_ALL or (pattern is Pattern.SPARSE and not self._has_pairs):
            self._all_to_all(transfer, buffer)
        elif pattern is Pattern.SPARSE:
            if not self._is_connected:
                # NCCL connects a group in its first call, which every rank must then take part in.
                self._all_gather(buffer.new_zeros(16 * self._size))
            self._batch(transfer, buffer)
        elif pattern is Pattern.PAIRS:
            self._batch(transfer, buffer)
        elif pattern is Pattern.ONE_WAY:
            for span in sends:
                dist.send(_bytes(buffer, span), group=group, tag=transfer.tag, group_dst=span.peer)
            for span in receives:
                dist.recv(_bytes(buffer, span), group=group, tag=transfer.tag, group_src=span.peer)

    def _all_gather(self, slots: torch.Tensor) -> None:
        # torch 2.13 renamed it, and warns about the old name.
        gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
        nbytes = slots.numel() // self._size
        gather(slots, slots.narrow(0, self._rank * nbytes, nbytes), group=self.group)
        self._is_connected = True

    def _all_to_all(self, transfer: Transfer, buffer: torch.Tensor) -> None:
        if "splits" not in transfer.prepared:
            sides = (transfer.receives[0], transfer.sends[0])
            transfer.prepared["splits"] = [_splits(spans, self._size) for spans in sides]
        (incoming, receives), (outgoing, sends) = transfer.prepared["splits"]
        group = self.group
        dist.all_to_all_single(buffer[incoming], buffer[outgoing], receives, sends, group=group)

    def _batch(self, transfer: Transfer, buffer: torch.Tensor) -> None:
        # Unbatched, every rank's receive would wait for a send that is queued behind it.
        batch = [
            _torch_private.p2p_op(op, _bytes(buffer, span), self.group, span.peer, transfer.tag)
            for op, chunks in ((dist.irecv, transfer.receives), (dist.isend, transfer.sends))
            for span in chunks[0]
        ]
        for work in dist.batch_isend_irecv(batch) if batch else ():
            work.wait()


def _bytes(buffer: torch.Tensor, span: Span) -> torch.Tensor:
    return buffer.narrow(0, span.offset, span.nbytes)


def _splits(spans: Sequence[Span], size: int) -> tuple[slice, list[int]]:
    """The part of the buffer that `spans` cover, and each rank's share of it."""
    splits = [0] * size
    for span in spans:
        splits[span.peer] += span.nbytes
    start = spans[0].offset if spans else 0
    return slice(start, start + sum(splits)), splits
