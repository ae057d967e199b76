"""Which sides of a registration are quantized: as the user named them, as measured, or as saved."""

import math
import sys
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence

import torch
import torch.distributed as dist

from fp8comm import _streams, _text, _torch_private
from fp8comm.formats import Format, FormatLike, get_format
from fp8comm.parallel.choosing.link import Link
from fp8comm.parallel.choosing.race import Race, failed_check
from fp8comm.runtime import (
    Communicator,
    Holdings,
    agreeing,
    first_in_the_job,
    slowest,
    uncounted,
    within_nodes_format,
)

_AUTO = "auto"
_FORMAT = get_format("int8_cubic")
_SIDES = ("weights", "grads", "replicas")
_SUMS, _NEAR = _SIDES[1:], "within_nodes"
_WINNING_RATIO = 1.1
_SECONDS = 1.0
"""For all links together. Each sample takes two rounds or more, however long those are."""


class Choice:
    """Each side's format, and `within_nodes`. Until `measure`, "auto" is `int8_cubic` on a side.

    Args:
        asked: The user's arguments for those four.
        fixed: The sides whose other options need a format, since they keep state or name weights.
        comms: All the groups of the registration, in the same order on each rank.
        call: The user's call, with {} for the arguments that pin a choice.
    """

    def __init__(
        self,
        asked: Mapping[str, FormatLike | None],
        fixed: Collection[str],
        comms: list[Communicator],
        device: torch.device,
        call: str = "fp8comm.register(model, {})",
    ) -> None:
        for side in _SIDES:
            if isinstance(asked.get(side), Mapping) or callable(asked.get(side)):
                option = "weight_overrides" if side == "weights" else "grad_overrides"
                raise TypeError(f"{side} is one format; choose formats by parameter with {option}=")
        auto = [key for key, value in asked.items() if value == _AUTO]
        named = {key: value for key, value in asked.items() if value not in (_AUTO, None)}
        self.formats: dict[str, Format | None] = dict.fromkeys(_SIDES)
        self.formats |= {side: _FORMAT for side in _SIDES if side in auto}
        self.formats |= {side: get_format(named[side]) for side in _SIDES if side in named}
        self.formats[_NEAR] = within_nodes_format(named.get(_NEAR))
        fixed = [*fixed, *_SUMS] if self.formats[_NEAR] else fixed
        self.free = [side for side in _SIDES if side in auto and side not in fixed]
        """What a measurement or a saved state may change."""
        sums = [side for side in _SUMS if self.formats[side]]
        if _NEAR in auto and sums and all(side in self.free for side in sums):
            self.free.append(_NEAR)
        self._comms, self._device, self._obstacle = comms, device, _obstacle(comms, device)
        self._sides, self._has_other_options = asked.keys() - {_NEAR}, bool(fixed)
        self._seconds: dict[str, Sequence[float]] = {}
        """By side, the time for one pass over the model: torch's, ours, and with `within_nodes`."""
        self._sums: list[Link] = []
        self._before: list[Holdings] = []
        """What each group held before anything was measured."""
        self._template = call
        self._origin, self._is_restored, self._speaks = "", False, False

    @property
    def settings(self) -> dict[str, str]:
        """What all ranks must have in common, besides the formats."""
        left = f"{', '.join(self.free)} {self._obstacle}".strip() if self.free else "nothing"
        return {'choice left to "auto"': left}

    @property
    def needs_hooks(self) -> bool:
        """Whether anything is quantized. If not, the model is left exactly as it was."""
        return any(self.formats[side] for side in _SIDES)

    def measure(self, links: Iterable[Link], names: Sequence[str]) -> None:
        """Time the links of the free sides, and decide. All ranks call it.

        `names` are the model's parameters. Other meshes of the job that have the same ones may be
        tensor-parallel peers, whose copies of a weight must stay equal, so they decide alike.
        """
        if not self.free:
            return
        links = [link for link in links if link.side in self.free and link.samples()]
        self._sums = [link for link in links if link.side in _SUMS]
        self._before = [comm.holdings() for comm in self._comms]
        if self._obstacle:
            return
        with uncounted(), torch.no_grad():
            failure = self._time(links)
        decision = _decided(self._seconds)
        leader = min(rank for comm in self._comms for rank in comm.global_ranks)
        mine = self._comms[0].global_ranks[self._comms[0].rank]
        covered = max((math.prod(comm.size for comm in link.mesh) for link in links), default=0)
        with agreeing(self._comms, "choosing formats") as ranks:
            first = leader, decision
            if mine == leader and dist.is_initialized() and 0 < covered < dist.get_world_size():
                first = first_in_the_job((tuple(names), tuple(self.free), covered), first)
            notes = ranks.share((failure, first if mine == leader else None))
        speaker, taken = next(first for _, first in notes.values() if first)
        if set(taken) != set(decision):
            self._origin = f"Rank {speaker}'s group has the same weights, and its choice holds."
        failed = [rank for rank, (failure, _) in notes.items() if failure]
        self._take(() if failed else taken)
        for comm, holdings in zip(self._comms, self._before, strict=True):
            comm.free_buffers(holdings)
        self._reconnect()
        if failed:
            difference = notes[failed[0]][0]
            raise failed_check(f"on {_text.ranks(failed)} the results differ by {difference}")
        self._speaks = mine == speaker and bool(links)
        self._say(str(self))

    def record(self) -> str:
        """For a saved state: the free sides, each as "grads=int8_cubic" or "grads=None"."""
        return " ".join(f"{key}={self.formats[key]}" for key in self.free)

    def loader(self, record: object) -> Callable[[], None]:
        """Checks a saved `record`. Calling the result makes its choice on the free sides."""
        pairs = dict(pair.partition("=")[::2] for pair in str(record).split())
        if not (
            pairs.keys() <= self.formats.keys() and {*pairs.values()} <= {"None", str(_FORMAT)}
        ):
            raise ValueError(f"the state's choice of formats cannot be read: {record!r:.200}")
        kept = {key: str(self.formats[key]) for key in self.free} | pairs

        def load() -> None:
            before, self._is_restored = self.record(), True
            self._take([key for key in kept if kept[key] != "None"])
            if self.record() != before:
                self._origin = "The saved state's choice holds."
                self._say(f"{self._origin} {self._call()}")

        return load

    def share_restored(self) -> None:
        """Give all ranks the choice of those that could load their states. All of them call it."""
        with agreeing(self._comms, "restoring the choice of formats") as ranks:
            records = ranks.share(self.record() if self._is_restored else None)
        if restored := next(filter(None, records.values()), None):
            self.loader(restored)()
            self._reconnect()

    def __str__(self) -> str:
        if not self.free:
            return ""
        if self._obstacle:
            return f"Nothing was measured {self._obstacle}. {self._origin}".strip()
        if not self._seconds:
            return "No side that was left to measuring sends anything."
        tried_near = any(times[1] != times[2] for times in self._seconds.values())
        header = ["link", "torch's", str(_FORMAT), *[f"with {_NEAR}"] * tried_near, "choice"]
        rows = [
            [side, *map(_duration, times[: 2 + tried_near]), self._verdict(side, times)]
            for side, times in self._seconds.items()
        ]
        lines = (
            "Measured on these ranks, for one pass over the model:",
            _text.table(header, rows),
            self._origin,
            f"To pin this choice, and skip measuring: {self._call()}",
        )
        return "\n".join(filter(None, lines))

    def _time(self, links: Sequence[Link]) -> str | None:
        """Fills `_seconds`. Returns what was wrong with this rank's results, if anything."""
        totals, failures = {side: [0.0] * 3 for side in _SIDES}, []
        for link in links:
            # A mesh's groups may lie differently on the nodes, but must take the same turns.
            (spans_nodes,) = slowest(link.mesh, link.device, [link.topology.has_two_levels])
            tries_near = _NEAR in self.free and link.side in _SUMS and spans_nodes
            race = Race(link, [None, _FORMAT] if tries_near else [None])
            times = race.seconds(_SECONDS / len(links))
            for index, seconds in enumerate((times[0], times[1], times[-1])):
                totals[link.side][index] += seconds
            failures.append(race.failure)
        for side in (side for side in _SIDES if side in self.free):
            if any(times := slowest(self._comms, self._device, totals[side])):
                self._seconds[side] = times
        return next(filter(None, failures), None)

    def _reconnect(self) -> None:
        """Make the subgroups that the chosen sums need, and destroy those made for the others."""
        _streams.synchronize(self._device)
        for comm, holdings in zip(self._comms, self._before, strict=True):
            own = [link for link in self._sums if link.comm is comm]
            if chosen := [link for link in own if self.formats[link.side]]:
                comm.connect(chosen[0].device, chosen[0].topology)
            elif own:
                comm.close_subgroups(holdings)

    def _take(self, quantized: Collection[str]) -> None:
        self.formats |= {key: _FORMAT if key in quantized else None for key in self.free}
        if not any(self.formats[side] for side in _SUMS):
            self.formats[_NEAR] = None

    def _verdict(self, side: str, times: Sequence[float]) -> str:
        stock, ours, near = times
        if not self.formats[side]:
            return f"torch's: {_FORMAT} is {stock / min(ours, near):.2f}× as fast"
        return f"{_FORMAT}: {stock / (near if self.formats[_NEAR] else ours):.2f}× as fast"

    def _call(self) -> str:
        values = {key: fmt for key, fmt in self.formats.items() if fmt or key in self._sides}
        listed = [f'{key}="{fmt}"' if fmt else f"{key}=None" for key, fmt in values.items()]
        return self._template.format(", ".join(listed + ["..."] * self._has_other_options))

    def _say(self, text: str) -> None:
        if self._speaks:
            print(f"fp8comm: {text}", file=sys.stderr, flush=True)


def _decided(seconds: Mapping[str, Sequence[float]]) -> tuple[str, ...]:
    """The sides to quantize, and "within_nodes" if that gains as much again where it was tried."""

    def winners(column: int) -> list[str]:
        return [side for side, t in seconds.items() if t[column] * _WINNING_RATIO <= t[0]]

    def cost(column: int) -> float:
        tried = {side: times for side, times in seconds.items() if times[1] != times[2]}
        return sum(t[column if side in winners(column) else 0] for side, t in tried.items())

    if 0 < cost(2) * _WINNING_RATIO <= cost(1):
        return (*winners(2), _NEAR)
    return tuple(winners(1))


def _obstacle(comms: Sequence[Communicator], device: torch.device) -> str:
    """Why nothing may be measured, or an empty string."""
    if torch.are_deterministic_algorithms_enabled():
        return "under torch.use_deterministic_algorithms"
    if not all(comm.delivers(device) for comm in comms):
        return "on the fake backend"
    return "on fake tensors" if _torch_private.is_shape_only(torch.empty(0, device=device)) else ""


def _duration(seconds: float) -> str:
    return f"{seconds * 1000:.3g} ms" if seconds < 1 else f"{seconds:.2f} s"
