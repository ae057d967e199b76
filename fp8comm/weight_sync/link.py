"""Carries a step's messages between the two sides, with `send` and `recv`.

Each receiver says which step it holds, each sender how many messages follow, and at the end each
receiver whether it took them. All go through their peers in ascending order, and through the
messages piece by piece, so that no cycle of ranks waits on NCCL.
"""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist

from fp8comm import _streams, collectives, runtime, storage
from fp8comm.formats import get_format
from fp8comm.runtime import Handle, MismatchError


class Link:
    def __init__(
        self, group: dist.ProcessGroup | None, peers: int | Iterable[int], name: str
    ) -> None:
        self._group, self._comm = group, runtime.communicator(group)
        given = list(peers) if isinstance(peers, Iterable) else [peers]
        ranks = {self._comm.group_rank(each, name) for each in given}
        if not given or len(ranks) < len(given) or self._comm.rank in ranks:
            raise ValueError(f"{name} must list other ranks, each once, but is {given}")
        self.peers, self.health = sorted(given), self._comm.health

    def tell(self, peers: Sequence[int], note: Any, error: Exception | None = None) -> None:
        text = json.dumps([note, error and runtime.refusal("", error).refusal]).encode()
        text += b" " * (-len(text) % 4)
        self.send(peers, [_streams.upload(text, self._comm.control_device)])

    def hear(self, peers: Sequence[int], operation: str) -> tuple[dict[int, Any], Exception | None]:
        """The notes of the peers that have not failed, and an error if any has."""
        notes = {peer: json.loads(_streams.download(self._receive(peer))) for peer in peers}
        errors = (
            MismatchError(f"{operation} failed on rank {peer}: {cause}")
            for peer, (_, cause) in notes.items()
            if cause
        )
        return {peer: note for peer, (note, cause) in notes.items() if not cause}, next(
            errors, None
        )

    def send(self, peers: Sequence[int], messages: Iterable[torch.Tensor]) -> None:
        """Each message travels while the next is made."""
        travelling: list[Handle[None]] = []
        for message in messages:
            stored = self._as_storage(message)
            for handle in travelling:
                handle.wait()
            travelling = [
                collectives.send(stored, peer, group=self._group, async_op=True) for peer in peers
            ]
        for handle in travelling:
            handle.wait()

    def receive(self, counts: Mapping[int, int]) -> Iterator[torch.Tensor]:
        """Each message travels while the last is applied."""
        arriving = None
        for piece in range(max(counts.values(), default=0)):
            for peer in (peer for peer, count in counts.items() if piece < count):
                arrived = arriving and arriving.wait()
                arriving = collectives.recv(peer, group=self._group, async_op=True)
                if arrived:
                    yield arrived.data
        if arriving:
            yield arriving.wait().data

    def _receive(self, peer: int) -> torch.Tensor:
        return collectives.recv(peer, group=self._group).data

    def _as_storage(self, message: torch.Tensor) -> storage.QuantizedTensorStorage:
        """`exact` moves bits, so any multiple of four bytes can pass for float32."""
        if message.device.type not in self._comm.backends or not self._comm.has_pairs(
            message.device
        ):
            message = message.to(self._comm.control_device)
        shape = (len(message) // 4,)
        return storage.build_storage(get_format("exact"), shape, torch.float32, message, None, None)
