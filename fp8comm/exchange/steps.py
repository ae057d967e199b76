"""The steps that exchanges are made of. Each is plain data, with the one thing that it does."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple

import torch

from fp8comm.kernels import NO_OPTIONS, Packed, PackOptions, Table, measure
from fp8comm.storage import QuantizedTensorStorage, fill_columns
from fp8comm.transport import UNNAMED, Purpose, Transfer
from fp8comm.wire import Descriptor

Input = torch.Tensor | list[torch.Tensor] | Sequence[QuantizedTensorStorage]
"""A contiguous tensor to quantize, its `Columns`, or its pieces already quantized."""
Outputs = Sequence[Any] | dict[int, torch.Tensor]
"""Each a contiguous tensor, or its `Columns`."""

BUFFER = -1
"""In place of a tensor's index: the buffer itself."""
NODE_SUMS = -2
"""In place of a tensor's index: a list of the buffer alone, in which a table has its `homes`."""


class View(NamedTuple):
    """A part of the buffer that serves as a tensor."""

    offset: int
    nbytes: int
    dtype: torch.dtype


class Scaling(NamedTuple):
    """Applied to the float32 sum: `sum * factor / divisor`."""

    factor: float = 1.0
    divisor: float = 1.0


class Run:
    """The memory and the transfers of one run of an exchange."""

    memories: dict[int | None, torch.Tensor]
    """Each peer's window, and under None the run's own buffer. `AcquirePeers` sets it."""

    def __init__(
        self,
        transport: Any,
        buffer: torch.Tensor,
        kernels: Any,
        inputs: Sequence[Input] = (),
        outputs: Outputs = (),
        options: Sequence[PackOptions] = (),
        views: Sequence[View] = (),
        measured: Callable[[int, int, torch.Tensor], None] | None = None,
        purpose: Purpose = UNNAMED,
    ) -> None:
        self.transport, self.buffer, self.kernels = transport, buffer, kernels
        self.options, self.purpose = options, purpose
        self.measured = measured
        """Is given the stage, the offset and the `kernels.squares` of all that is quantized."""
        self.packed = tuple.__new__(Packed, (buffer, buffer, buffer))  # Spares a Python call.
        self.tensors: list[Any] = [*inputs]
        for offset, nbytes, dtype in views:
            self.tensors.append(buffer.narrow(0, offset, nbytes).view(dtype))
        self.tensors += [buffer], buffer
        self.outputs, self.posted = outputs, dict[Transfer, Any]()


@dataclasses.dataclass(frozen=True, eq=False)
class Step:
    label: ClassVar[str] = "pack"
    """The name of its range in a profile."""

    @property
    def output(self) -> int | None:
        """Which of the exchange's outputs it writes."""
        return None

    def run(self, run: Run) -> None:
        """Execute the step on the run's memory."""


@dataclasses.dataclass(frozen=True, eq=False)
class Launch(Step):
    """One kernel launch. `tensor` is the plain tensor that its table describes."""

    table: Table
    tensor: int
    sources: tuple[int | None, ...] = dataclasses.field(default=(), kw_only=True)
    """For each of the table's peers, the rank whose window it reads, or None for the buffer."""


@dataclasses.dataclass(frozen=True, eq=False)
class Pack(Launch):
    stage: int
    """The index of the stage whose rounding, scale and residual it uses."""

    def run(self, run: Run) -> None:
        arguments = self.table, run.tensors[self.tensor], run.packed, run.options[self.stage]
        if run.measured is None or self.table.format.is_exact:
            run.kernels.pack(*arguments)
        else:
            for offset, squares in measure(run.kernels.pack, *arguments):
                run.measured(self.stage, offset, squares)


class Amax(Pack):
    def run(self, run: Run) -> None:
        options = run.options[self.stage]
        if options.scale is None:
            run.kernels.amax(self.table, run.tensors[self.tensor], run.packed, options)


class PackForNode(Launch):
    """Copies pieces, unquantized, for the sum within a node."""

    def run(self, run: Run) -> None:
        run.kernels.pack(self.table, run.tensors[self.tensor], run.packed, NO_OPTIONS)


class Unpack(Launch):
    label = "unpack"

    @property
    def output(self) -> int:
        return self.tensor

    def run(self, run: Run) -> None:
        packed = [*map(run.memories.get, self.sources)] if self.sources else run.packed
        run.kernels.unpack(self.table, packed, run.outputs[self.tensor])


@dataclasses.dataclass(frozen=True, eq=False)
class Reduce(Launch):
    label = "reduce"
    target: int
    itemsize: int
    scaling: Scaling
    is_final: bool
    """Whether `target` is an output, and not a view of the buffer."""

    @property
    def output(self) -> int | None:
        return self.target if self.is_final else None

    def run(self, run: Run) -> None:
        out = (run.outputs if self.is_final else run.tensors)[self.target]
        packed = [*map(run.memories.get, self.sources)] if self.sources else run.packed
        run.kernels.reduce(self.table, packed, run.tensors[self.tensor], out, *self.scaling)


class NodeSum(Reduce):
    """Adds up a node's values in the buffer, which it takes for one float32 tensor."""

    label = "node_sum"

    def run(self, run: Run) -> None:
        packed = [*map(run.memories.get, self.sources)] if self.sources else run.packed
        out = _floats(run.buffer)
        run.kernels.reduce(self.table, packed, run.tensors[self.tensor], out, *self.scaling)


def _floats(buffer: torch.Tensor) -> torch.Tensor:
    return buffer[: buffer.numel() // 4 * 4].view(torch.float32)


@dataclasses.dataclass(frozen=True, eq=False)
class Copy(Step):
    """Puts a piece that came quantized into its message."""

    tensor: int
    piece: int
    descriptor: Descriptor
    offset: int
    is_columns: bool = False

    def run(self, run: Run) -> None:
        given = run.tensors[self.tensor][self.piece]
        copy = given.columnwise if self.is_columns else given
        self.descriptor.write(copy, run.buffer, self.offset)


@dataclasses.dataclass(frozen=True, eq=False)
class PackColumns(Step):
    """Quantizes a tensor's transpose. Its row-wise piece lies in the message, with any amax."""

    tensor: int
    rows: tuple[Descriptor, int]
    columns: tuple[Descriptor, int]
    """Each copy's descriptor, and its offset in the buffer."""

    def run(self, run: Run) -> None:
        rows, columns = (copy.view(run.buffer, at) for copy, at in (self.rows, self.columns))
        fill_columns(columns, run.tensors[self.tensor], rows, run.options[self.tensor].key)


@dataclasses.dataclass(frozen=True, eq=False)
class Largest(Step):
    """Writes the largest of some float32 values in the buffer, or 0 if there are none."""

    offset: int
    count: int
    stride: int
    target: int
    """Offsets and counts here are in elements, not bytes."""

    def run(self, run: Run) -> None:
        floats = _floats(run.buffer)
        values = floats[self.offset :: self.stride][: self.count]
        floats[self.target] = values.amax() if self.count else 0


@dataclasses.dataclass(frozen=True, eq=False)
class Move(Step):
    """One call to the transport, for one chunk of a transfer."""

    label = "transfer"
    transfer: Transfer
    chunk: int = 0


class Post(Move):
    def run(self, run: Run) -> None:
        run.posted[self.transfer] = run.transport.post(self.transfer, run.buffer, run.purpose)


class Send(Move):
    def run(self, run: Run) -> None:
        run.transport.send(run.posted[self.transfer], self.chunk)


class Wait(Move):
    def run(self, run: Run) -> None:
        run.transport.wait(run.posted[self.transfer], self.chunk)


class AcquirePeers(Move):
    """Waits until a chunk can be read in the peers' memory."""

    def run(self, run: Run) -> None:
        run.memories = {None: run.buffer, **run.transport.window.peers}
        run.transport.acquire_peers(run.posted[self.transfer], self.chunk)


class ReleasePeers(Move):
    """Follows the last read of the peers' memory."""

    def run(self, run: Run) -> None:
        run.transport.release_peers(run.posted[self.transfer])


@dataclasses.dataclass(frozen=True, eq=False)
class Pause(Step):
    """Where a caller may compute: a chunk of `rank`'s piece is decoded, or about to be packed."""

    rank: int
    chunk: int


class Sent(Pause):
    """This rank's own message has been sent, so the later transfers need no more kernels."""


class LastPause(Pause):
    """The caller computes nothing from the later steps, so they can all run in the background."""
