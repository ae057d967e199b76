"""An exchange: one rank's side of a collective, prepared once and run any number of times."""

import bisect
import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from fp8comm import kernels
from fp8comm.exchange.message import Slot
from fp8comm.exchange.steps import Input, Launch, Outputs, Post, Reduce, Step, Unpack, View
from fp8comm.exchange.topology import Topology
from fp8comm.formats import Format
from fp8comm.kernels import Table


class Traffic(NamedTuple):
    """What one rank sends in one run, and what torch's collective would."""

    sent: int = 0
    plain: int = 0
    between_nodes: int = 0
    plain_between_nodes: int = 0

    def plus(self, other: "Traffic") -> "Traffic":
        return Traffic(*(mine + theirs for mine, theirs in zip(self, other, strict=True)))


class Stage(NamedTuple):
    """A tensor that an exchange quantizes. Each takes its own random bits and residual."""

    format: Format
    """A lossy format among those of its pieces; `exact` only if all are."""
    elements: int
    slots: Sequence[Slot] = ()
    """The messages that are packed from the tensor, which say where their pieces lie in it."""
    headroom: int = 1
    """A caller's scale fits one rank's values, and must grow by this to fit a node's sum."""
    is_within_node: bool = False
    """Whether it is the first hop of a sum, whose values the stage of the sums quantizes again."""


class WindowSpec(NamedTuple):
    """What an exchange needs of peer memory. It is equal on all ranks, so they decide alike."""

    nbytes: int
    """Window size in bytes. It covers everything that any rank sends within its node."""
    topology: Topology


@dataclasses.dataclass(frozen=True, eq=False)
class Exchange:
    """One rank's steps of a collective. It owns no memory and no group, so it can be cached.

    Running `steps` in their order decodes one chunk while the next is under way.
    """

    nbytes: int
    """The size of the buffer that each run in flight needs."""
    steps: Sequence[Step]
    traffic: Traffic = Traffic()  # noqa: RUF009
    stages: Sequence[Stage] = ()
    views: Sequence[View] = ()
    """Parts of the buffer that steps use as tensors. Their indices follow those of the inputs."""
    offsets: Sequence[int] = ()
    """Where in the buffer each source's message ends up, if it arrives as it was packed."""
    window_spec: WindowSpec | None = None
    """None unless it has transfers that peer memory could carry."""
    variants: dict[Any, "Exchange"] = dataclasses.field(init=False, default_factory=dict)
    """The cache of `windows.direct`, which rewrites it to read peers' memory."""

    def check(self, inputs: Sequence[Input], outputs: Outputs, device: torch.device) -> None:
        """Native code sees only pointers, so this checks once for all of a run's launches."""
        for name, given in (("input", inputs), ("output", outputs)):
            for index, operand in given.items() if isinstance(given, dict) else enumerate(given):
                for home, nbytes in self._extents.get((name, index), {}).items():
                    tensor: Any = operand if home is None else operand[home]
                    kernels.check_buffer(name, tensor, nbytes, device)

    @property
    def tables(self) -> list[Table]:
        """The table of each kernel launch."""
        return [step.table for step in self.steps if isinstance(step, Launch)]

    @functools.cached_property
    def writing_reads_inputs(self) -> bool:
        return any(isinstance(step, Reduce) and step.is_final for step in self.steps)

    @functools.cached_property
    def residual_sizes(self) -> list[int]:
        """Each stage's residual, in elements. `exact` loses nothing, so it needs no residual."""
        return [0 if stage.format.is_exact else stage.elements for stage in self.stages]

    def loses(self, position: int) -> bool:
        """Whether the piece at this position of every message is quantized."""
        return not self.stages[0].slots[0].message.pieces[position].descriptor.format.is_exact

    def position_at(self, stage: int, offset: int) -> int:
        """The index, in its message, of the contiguous piece at this byte of a stage's tensor."""
        places = self._places[stage]
        return places[bisect.bisect(places, (offset + 1,)) - 1][1]

    def residual_places(self, position: int) -> list[slice]:
        """The parts of the residual that line up with one piece of every message."""
        places, base = [], 0
        for stage in self.stages:
            for message, shift, _ in stage.slots:
                piece = message.pieces[position]
                start = base + (shift + piece.offset) // piece.dtype.itemsize
                places.append(slice(start, start + math.prod(piece.descriptor.shape)))
            base += stage.elements
        return places

    @functools.cached_property
    def footprint(self) -> int:
        """About how many bytes of Python and native objects it keeps alive."""
        tables = sum(
            2000 + 700 * len(table.segments) + 120 * len(table.peers) for table in self.tables
        )
        transfers = [step.transfer for step in self.steps if isinstance(step, Post)]
        spans = sum(len(chunk) for moved in transfers for chunk in (*moved.sends, *moved.receives))
        # Peer memory derives about as much again.
        return (tables + 160 * spans + 200 * len(self.steps)) * (2 if self.window_spec else 1)

    @functools.cached_property
    def _places(self) -> list[list[tuple[int, int]]]:
        return [
            sorted(
                (shift + piece.offset, position)
                for message, shift, _ in stage.slots
                for position, piece in enumerate(message.pieces)
                if piece.descriptor.plain_bytes
            )
            for stage in self.stages
        ]

    @functools.cached_property
    def communicating(self) -> list[Step]:
        """The steps that write no output. They include all that involve peers."""
        return [step for step in self.steps if step.output is None]

    @functools.cached_property
    def writing_last(self) -> list[Step]:
        """All steps, reordered so that no output is written before the last transfer has ended."""
        return [*self.communicating, *(step for step in self.steps if step.output is not None)]

    @functools.cached_property
    def writing(self) -> dict[int, list[Step]]:
        """By output, the steps that write it. They may run later, on any stream, or never."""
        by_output: dict[int, list[Step]] = {}
        for step in self.steps:
            if step.output is not None:
                by_output.setdefault(step.output, []).append(step)
        return by_output

    @functools.cached_property
    def _extents(self) -> dict[tuple[str, int], dict[int | None, int]]:
        """How many bytes the tables reach, by direction and tensor, then by place in its list."""
        reached: dict[tuple[str, int], dict[int | None, int]] = {}

        def reach(name: str, index: int, home: int | None, nbytes: int) -> None:
            homes = reached.setdefault((name, index), {})
            homes[home] = max(homes.get(home, 0), nbytes)

        for step in self.steps:
            if isinstance(step, Launch):
                table, extents = step.table, step.table.extents
                assert extents.message <= self.nbytes
                flat = {None: extents.own if isinstance(step, Reduce) else extents.tensor}
                name = "output" if isinstance(step, Unpack) else "input"
                for home, nbytes in (table.home_extents if table.homes else flat).items():
                    reach(name, step.tensor, home, nbytes)
            if isinstance(step, Reduce) and step.is_final:
                reach("output", step.target, None, step.table.sum_extent(step.itemsize))
        return reached
