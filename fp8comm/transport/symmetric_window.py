"""Peer memory for CUDA tensors, on torch's symmetric memory.

A signal and a wait are one-thread kernels on the current stream. A wait that times out ends the
CUDA context, so that is how a dead or late peer shows.
"""

import secrets
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from fp8comm import _torch_private
from fp8comm._streams import StreamOrder
from fp8comm.transport.window import Timeout, Window


class SymmetricWindow(Window):
    def __init__(self, group: dist.ProcessGroup, device: torch.device, nbytes: int) -> None:
        self._rank, self._store = group.rank(), group.get_group_store()
        # Not from torch's pool, whose tensors share their signals.
        self.memory = _torch_private.symmetric_memory().empty_strided_p2p(
            (nbytes,), (1,), torch.uint8, device
        )
        self.offer, self.order = secrets.token_hex(16), StreamOrder(device)

    def connect(self, offers: Mapping[int, Any], timeout: Timeout) -> None:
        places = {rank: place for place, rank in enumerate(offers)}
        name = f"fp8comm-window-{next(iter(offers.values()))}"
        self._node = _torch_private.named_ranks(name, self._store, places[self._rank], len(offers))
        handle = _torch_private.symmetric_memory().rendezvous(self.memory, name)
        self.signals = _Signals(handle, places, timeout)
        self.peers = {
            peer: handle.get_buffer(place, self.memory.shape, torch.uint8)
            for peer, place in places.items()
            if peer != self._rank
        }


class _Signals(NamedTuple):
    handle: Any
    places: Mapping[int, int]
    timeout: Timeout

    def put(self, peer: int, channel: int) -> None:
        self.handle.put_signal(self.places[peer], channel, round(1000 * self.timeout()))

    def take(self, peer: int, channel: int) -> None:
        self.handle.wait_signal(self.places[peer], channel, round(1000 * self.timeout()))
