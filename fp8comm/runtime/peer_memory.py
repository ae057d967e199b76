"""A group's mapped buffers on one device: whether there are any, and when they grow.

Every decision follows from what all ranks know, and from the order of their calls. So all ranks map
at the same call, and choose the same transport.
"""

import os
import weakref
from collections.abc import Hashable, Sequence
from typing import Any

import torch

from fp8comm import _streams, _text, _torch_private
from fp8comm.exchange import Topology, WindowSpec
from fp8comm.formats import ceil_div
from fp8comm.runtime.control import Agreement, Call, compare_on, refusal
from fp8comm.runtime.health import MismatchError
from fp8comm.transport import (
    ClosedWindow,
    Copying,
    HostWindow,
    Journal,
    PeerTransport,
    SymmetricWindow,
    Transport,
    Window,
)

PEER_MEMORY = "FP8COMM_PEER_MEMORY"
MAX_WINDOW_BYTES = 1 << 30
_GRAIN_BYTES = 1 << 16

# A lane is a window for one purpose. Each of an overlapped call's exchanges has a numbered one.
JOBS = "jobs"


def setting() -> str:
    return os.environ.get(PEER_MEMORY, "").strip()


class PeerMemory:
    def __init__(self, backend: Transport, global_ranks: Sequence[int]) -> None:
        self._backend, self._global_ranks, self._setting = backend, global_ranks, setting()
        self._lanes: dict[Hashable, PeerTransport] = {}
        self._given = weakref.WeakSet[PeerTransport]()
        self._captured: list[Window] = []
        self._fits: dict[Topology, bool] = {}
        self._journal: Journal | None = None
        self._warned = False
        self.lent = 0
        """How many numbered lanes are in use."""
        self.nodes: Topology | None = None
        """Which ranks map each other. It is found once."""
        self.obstacle: str | None = None
        """Why nothing more is mapped."""

    @property
    def nbytes(self) -> int:
        """This rank's share of the memory."""
        windows = [transport.window for transport in (*self._lanes.values(), *self._given)]
        return sum(window.memory.numel() for window in windows + self._captured)

    def transport(self, need: WindowSpec | None, lane: Hashable = JOBS) -> PeerTransport | None:
        """The lane's transport, or None if peer memory cannot serve `need`.

        It may map a new window, so all ranks must call it, in the order of the group's queue.
        """
        if need is not None and self.must_map(need, lane):
            with _torch_private.real_tensors(), torch.inference_mode(False):
                self._map(need, lane)
        return self.mapped(need, lane)

    def own_transport(self, need: WindowSpec) -> PeerTransport | None:
        """Like `transport`, with a new window that the caller keeps. Arriving bytes land in it."""
        found = self.transport(need, lane := object())
        if found:
            found.copying = Copying(use_ce=True)
            self._given.add(self._lanes.pop(lane))
        return found

    def mapped(self, need: WindowSpec | None, lane: Hashable) -> PeerTransport | None:
        found = self._lanes.get(lane)
        if found and need and need.nbytes <= found.window.memory.numel() and self._suits(need):
            return found
        return None

    def must_map(self, need: WindowSpec, lane: Hashable) -> bool:
        if self.obstacle or self.mapped(need, lane) or (self.nodes and not self._suits(need)):
            return False
        if need.nbytes > MAX_WINDOW_BYTES and self._setting == "1" and not self._warned:
            self._warned = True
            _text.warn(
                f"an exchange of {_text.size(need.nbytes)} exceeds peer memory's limit of "
                f"{_text.size(MAX_WINDOW_BYTES)}, so it takes the group's backend; split it"
            )
        return need.nbytes <= MAX_WINDOW_BYTES

    @property
    def serves_jobs(self) -> bool:
        return JOBS in self._lanes

    def unmap_jobs(self) -> None:
        """Free the jobs' window, which no plan may hold. All ranks call it, between transfers."""
        self._lanes.pop(JOBS, None)

    def hang_up(self) -> None:
        """Make every wait in host memory fail, here and on the peers."""
        if self._journal:
            self._journal.hang_up()

    def close(self) -> None:
        for transport in (*self._lanes.values(), *self._given):
            transport.window = ClosedWindow()
        self._given.clear()
        self._journal = self._backend.journal = None
        self._lanes, self._captured, self.obstacle = {}, [], "the group has been destroyed"

    def _suits(self, need: WindowSpec) -> bool:
        """Whether the ranks that `need` takes to share a node really do."""
        if need.topology not in self._fits:
            assert self.nodes is not None
            self._fits[need.topology] = need.topology.refines(self.nodes)
        return self._fits[need.topology]

    def _map(self, need: WindowSpec, lane: Hashable) -> None:
        backend = self._backend
        if _streams.is_capturing(backend.device):
            raise RuntimeError(
                "peer memory cannot grow while a CUDA graph is captured; make the same call once "
                "before capturing"
            )
        old = self._lanes[lane].window if lane in self._lanes else None
        # By a quarter at least, so that sizes which creep up cause few mappings.
        nbytes = max(need.nbytes, old.memory.numel() * 5 // 4 if old else 1)
        nbytes = min(ceil_div(nbytes, _GRAIN_BYTES) * _GRAIN_BYTES, MAX_WINDOW_BYTES)
        window: Any = None
        try:
            window, failure = None if self._setting == "0" else self._new_window(nbytes), None
        except (OSError, RuntimeError) as error:
            failure = str(error)

        agreed = self._report(nbytes, failure, window and window.offer)
        self.nodes = self.nodes or agreed.topology
        if self._any_rank_failed(agreed) or not self._suits(need):
            return
        node = self.nodes.neighbours(backend.group.rank())
        offers = {rank: agreed.calls[rank].note[2] for rank in node}
        try:
            window.connect(offers, lambda: _torch_private.timeout(backend.group, backend.device))
        except (OSError, RuntimeError) as error:
            failure = str(error)
        if not self._any_rank_failed(self._report(nbytes, failure)):
            window.withdraw_offer()
            backend.journal = self._journal  # All ranks begin to note at the same transfer.
            # Plans hold the transport, so it stays, and only its window is replaced.
            self._lanes.setdefault(lane, PeerTransport(backend, window)).window = window
            self._captured += [old] if old and old.order and old.order.is_captured else []

    def _new_window(self, nbytes: int) -> Window:
        group, device = self._backend.group, self._backend.device
        if _streams.has_streams(device):
            return SymmetricWindow(group, device, nbytes)
        self._journal = self._journal or Journal()
        return HostWindow(group, nbytes, self._journal)

    def _report(self, nbytes: int, failure: str | None, offer: Any = None) -> Agreement:
        """Tell all ranks this rank's setting, why it cannot map, and how to reach its window."""
        settings = ((f"{PEER_MEMORY}=1", self._setting == "1"), ("size", nbytes))
        call = Call("mapping peer memory", settings, note=(self._setting, failure, offer))
        if self._setting not in ("", "0", "1"):
            error = ValueError(f"{PEER_MEMORY} must be 0, 1 or unset, but is {self._setting!r}")
            call = refusal(call.operation, error)
        return compare_on(self._backend, self._global_ranks, call)

    def _any_rank_failed(self, agreed: Agreement) -> bool:
        """If so, mapping ends for good, or raises where the user demands peer memory."""
        causes: dict[str, list[int]] = {}
        for rank, call in zip(self._global_ranks, agreed.calls, strict=True):
            chosen, failure, _ = call.note
            if cause := f"{PEER_MEMORY} is 0" if chosen == "0" else failure:
                causes.setdefault(cause, []).append(rank)
        if not causes:
            return False
        self._journal = self._backend.journal  # Closes one that has never been used.
        cause, ranks = next(iter(causes.items()))
        obstacle = f"on {_text.ranks(ranks)}, {cause}"
        if self._setting == "1":
            raise MismatchError(
                f"{PEER_MEMORY} is 1, but the ranks cannot map each other's memory: {obstacle}"
            )
        self.obstacle = obstacle
        return True
