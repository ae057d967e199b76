"""Peer memory for CUDA tensors, on torch's symmetric memory.

A signal and a wait are one-thread kernels on the current stream. A wait that times out ends the
CUDA context, so that is how a dead or late peer shows. So does the kernel that checks a stamp.
"""

import secrets
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from fp8comm import _torch_private
from fp8comm._streams import StreamOrder
from fp8comm._torch_private.symmetric import NamedRanks
from fp8comm.transport import stamps
from fp8comm.transport.window import Timeout, Window


class SymmetricWindow(Window):
    def __init__(self, group: dist.ProcessGroup, device: torch.device, nbytes: int) -> None:
        self._rank, self._store = group.rank(), group.get_group_store()
        # The others lack these signals or their channels, and NVSHMEM's allocation is a collective.
        if (backend := _torch_private.symmetric_memory().get_backend(device)) != "CUDA":
            raise RuntimeError(
                f"torch's symmetric memory has the backend {backend}, and peer memory needs CUDA, "
                "its default; leave set_backend and TORCH_SYMMMEM alone"
            )
        # Not from torch's pool, whose tensors share their signals.
        self._whole = _torch_private.symmetric_memory().empty_strided_p2p(
            (nbytes + stamps.ROOM_BYTES,), (1,), torch.uint8, device
        )
        self.memory = self._whole[:nbytes]  # The stamp follows.
        self.offer, self.order = secrets.token_hex(16), StreamOrder(device)

    def connect(self, offers: Mapping[int, Any], timeout: Timeout) -> None:
        places = {rank: place for place, rank in enumerate(offers)}
        name = f"fp8comm-window-{next(iter(offers.values()))}"
        self._node = NamedRanks(name, self._store, places[self._rank], len(offers))
        handle = _torch_private.symmetric_memory().rendezvous(self._whole, name)
        wholes = {
            peer: handle.get_buffer(place, self._whole.shape, torch.uint8)
            for peer, place in places.items()
            if peer != self._rank
        }
        end = len(self.memory)
        self.peers = {peer: whole[:end] for peer, whole in wholes.items()}
        signed = {
            rank: whole[end : end + stamps.STAMP_BYTES].view(torch.int64)
            for rank, whole in {self._rank: self._whole, **wholes}.items()
        }
        self.signals = _SignalPads(handle, places, timeout, signed.pop(self._rank), signed)


class _SignalPads(NamedTuple):
    handle: Any
    places: Mapping[int, int]
    timeout: Timeout
    own_stamp: torch.Tensor
    peers_stamps: Mapping[int, torch.Tensor]

    def sign(self, stamp: int) -> None:
        stamps.write([self.own_stamp], [stamp])

    def stranger(self, peers: Sequence[int], stamp: int) -> None:
        signed = [self.peers_stamps[peer] for peer in peers]
        stamps.require([torch.cat(signed)] if signed[1:] else signed, [stamp], stamps.UNNAMED)

    def put(self, peer: int, channel: int) -> None:
        self.handle.put_signal(self.places[peer], channel, round(1000 * self.timeout()))

    def take(self, peer: int, channel: int) -> None:
        self.handle.wait_signal(self.places[peer], channel, round(1000 * self.timeout()))
