"""What every collective does around its exchange: rounding state, submission, plans."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Generic, TypeVar

import torch

from fp8comm import _streams, _text, kernels
from fp8comm._streams import StreamGuard
from fp8comm.collectives import agreement, counting, topology
from fp8comm.collectives.agreement import Agreement, Call, MismatchError
from fp8comm.collectives.arguments import Arguments, Outs
from fp8comm.collectives.codec import Source
from fp8comm.collectives.communicator import Communicator
from fp8comm.collectives.counting import Counters, Traffic
from fp8comm.collectives.lanes import Handle, Lane
from fp8comm.collectives.topology import Topology
from fp8comm.formats import Format
from fp8comm.kernels import NO_OPTIONS, PackOptions, Table
from fp8comm.storage import QuantizedTensorStorage, Recipe
from fp8comm.wire import Descriptor

T = TypeVar("T")


class Operation:
    """A collective that ranks have agreed on. It can run any number of times."""

    name: str
    nbytes: int
    traffic: Traffic
    out_shapes: Sequence[tuple[int, ...]]

    def __init__(self, comm: Communicator, args: Arguments, recipe: Recipe) -> None:
        self.comm = comm
        self.device = args.device
        self.descriptors = args.descriptors
        self.formats = [descriptor.format for descriptor in args.descriptors]
        self.recipe = recipe
        self.counters = Counters()
        self.kept: torch.Tensor | None = None
        """A plan's buffer."""
        self.results: list[torch.Tensor] = []
        """What a call without `out` writes to, where that is not the buffer."""
        self._turns = StreamGuard()

    def start(self, args: Arguments, async_op: bool) -> Any:
        raise NotImplementedError

    def tables(self) -> list[Table]:
        raise NotImplementedError

    def keep_buffer(self) -> None:
        with torch.inference_mode(False):
            self.kept = self.new_buffer().zero_()
        self._turns.acquire(self.device, ())

    def new_buffer(self) -> torch.Tensor:
        """For results that view it."""
        if self.kept is not None:
            return self.kept
        return kernels.empty([self.nbytes], torch.uint8, self.device)

    def scratch(self, nbytes: int) -> torch.Tensor:
        """For use within the job that asks."""
        if self.kept is not None:
            return self.kept
        return self.comm.lane(self.device).scratch(nbytes, self.device)

    def submit(self, job: Callable[[], T], touched: object, async_op: bool) -> T | Handle[T]:
        counting.record(self.traffic, self.counters)
        touched = (touched, self.kept, self.recipe.scale)
        if self.kept is not None and _streams.has_streams(self.device):
            job = functools.partial(self._in_turn, job, self.kept)
        return submit(self.comm.lane(self.device), self.name, job, touched, async_op)

    def _in_turn(self, job: Callable[[], T], kept: torch.Tensor) -> T:
        self._turns.acquire(self.device, (kept, *self.results))
        return job()


class Plan(Generic[T]):
    """Agrees once and keeps its buffers, so a call sends only payload and never waits for the GPU.

    Every rank must call its plans in the same order.
    """

    def __init__(self, operation: Operation, example: Arguments) -> None:
        self._operation = operation
        self._expects = (example.descriptors, example.stored, example.device, example.is_list)
        self._lent: Handle[T] | None = None
        operation.keep_buffer()
        for table in operation.tables():
            kernels.prepare(table, operation.device)

    @property
    def counters(self) -> Counters:
        """What this plan's calls have sent from this rank."""
        return self._operation.counters

    @property
    def nbytes(self) -> int:
        """The size of the buffer that the plan keeps for its messages."""
        return self._operation.nbytes

    def _arguments(self, x: object, out: Outs) -> Arguments:
        operation = self._operation
        count = len(x) if isinstance(x, list | tuple) else None
        if count != (len(operation.formats) if self._expects[-1] else None):
            raise ValueError(
                f"{self!r} was given {f'a list of {count}' if count else 'one tensor'}"
            )
        formats = operation.formats if count else operation.formats[0]
        return Arguments(operation.comm, x, formats, out)

    def _run(self, args: Arguments, async_op: bool, lends_result: bool) -> Any:
        operation = self._operation
        if (args.descriptors, args.stored, args.device, args.is_list) != self._expects:
            given = _summary(args.descriptors, args.stored, args.device)
            raise ValueError(f"{self!r} was given {given}; make another plan for that")
        for out, shape in zip(args.outs, operation.out_shapes, strict=False):
            if out.shape != shape:
                raise ValueError(f"out must have shape {shape}, but has {tuple(out.shape)}")
        if self._lent is not None and not self._lent._waited:
            raise RuntimeError(
                f"this call would overwrite the result of the last call of {self!r}, which has "
                "not been waited on; wait first, pass out=, or use two plans"
            )
        result = operation.start(args, async_op)
        self._lent = result if async_op and lends_result else None
        return result

    def __repr__(self) -> str:
        return f"{type(self).__name__}({_summary(*self._expects[:3])})"


def submit(
    lane: Lane, name: str, job: Callable[[], T], touched: object, async_op: bool
) -> T | Handle[T]:
    """Run `job` after the lane's earlier ones. `touched` holds, at any depth, its tensors."""
    with counting.profiled(name):
        return lane.start(job, _tensors_in(touched)) if async_op else lane.run(job)


def settle(
    comm: Communicator, call: Call, agree: bool, ranks_per_node: int | None = None
) -> tuple[Agreement, Topology]:
    """Every rank's call, and the topology to run it on."""
    agreed = agreement.exchange(comm, call) if agree else agreement.assume(comm, call)
    if ranks_per_node:
        return agreed, topology.consecutive(comm.size, ranks_per_node)
    return agreed, agreed.topology


def matched_tensors(agreed: Agreement, dims: Sequence[int | None]) -> list[list[Descriptor]]:
    """For each tensor, every rank's descriptor. Shapes may differ only along the tensor's dim."""
    agreed.require_equal("number of tensors", (len(call.tensors) for call in agreed.calls))
    matched = [list(each) for each in zip(*(call.tensors for call in agreed.calls), strict=True)]
    for index, (descriptors, dim) in enumerate(zip(matched, dims, strict=True)):
        which = f" for tensor {index}" if len(matched) > 1 else ""
        agreed.require_equal(f"format{which}", (each.format for each in descriptors))
        shapes = [each.shape for each in descriptors]
        if dim is None:
            agreed.require_equal(f"shape{which}", shapes)
        elif len({shape[:dim] + shape[dim + 1 :] for shape in shapes}) > 1:
            agreed.require_equal(f"shape{which}, apart from dim {dim},", shapes)
    return matched


def check_out_shapes(
    agreed: Agreement, shapes_on: Callable[[int], Sequence[tuple[int, ...]]]
) -> None:
    for rank, call in enumerate(agreed.calls):
        for given, needed in zip(
            call.out_shapes, shapes_on(rank) if call.out_shapes else (), strict=True
        ):
            if given != needed:
                raise MismatchError(
                    f"{call.operation} got a bad argument on rank {agreed.global_ranks[rank]}: "
                    f"out must have shape {needed}, but has {given}"
                )


def spelled(dims: Sequence[int]) -> int | str:
    """As a setting to compare: the one dim, or all of them."""
    return dims[0] if len(set(dims)) == 1 else str(list(dims))


def promoted(descriptors: Iterable[Descriptor]) -> torch.dtype:
    return functools.reduce(torch.promote_types, {each.dtype for each in descriptors})


def checked_recipe(args: Arguments, recipe: Recipe) -> Recipe:
    if recipe.scale is None and recipe.rounding is None:
        return recipe
    if args.stored:
        raise ValueError("scale and rounding apply to plain tensors; x is already quantized")
    if recipe.scale is not None and args.is_list:
        raise ValueError("one scale cannot serve a list; quantize each tensor with its own")
    for descriptor in args.descriptors:
        recipe.check(descriptor.format, args.device)
    return recipe


@contextlib.contextmanager
def pack_options(
    recipe: Recipe,
    sources: Sequence[Source],
    formats: Sequence[Format],
    feedback: Sequence[PackOptions] | None = None,
) -> Iterator[Sequence[PackOptions]]:
    """One step of the recipe for each source, joined with its error feedback."""
    feedback = feedback or [NO_OPTIONS] * len(formats)
    if recipe.scale is None and recipe.rounding is None:
        yield feedback
        return
    with contextlib.ExitStack() as steps:
        options = []
        for source, fmt, residual in zip(sources, formats, feedback, strict=False):
            assert isinstance(source, torch.Tensor)
            step = steps.enter_context(recipe.step(source, fmt))
            options.append(
                residual._replace(scale=step.scale, seen_amax=step.seen_amax, key=step.key)
            )
        yield options


def warn_if_no_smaller(comm: Communicator, descriptors: Iterable[Descriptor]) -> None:
    """Call it once the exchange is under way: a warning may be raised as an error."""
    for each in descriptors:
        if (
            comm.size > 1
            and not each.format.is_exact
            and 0 < each.plain_bytes <= each.sections.nbytes
        ):
            comm.warn_once(
                "no smaller",
                f"{each.format} does not shrink a piece of shape {each.shape}: "
                f"{_text.size(each.plain_bytes)} of {each.dtype} become "
                f"{_text.size(each.sections.nbytes)}. Blocks run along the last dimension; "
                "reshape the tensor, or send it as 'exact'",
            )


def _summary(descriptors: Sequence[Descriptor], stored: Sequence[int], device: torch.device) -> str:
    parts = [
        f"{each.format} {'storage' if index in stored else 'from'} {each.dtype} {each.shape}"
        for index, each in enumerate(descriptors)
    ]
    return f"{', '.join(parts)} on {device}"


def _tensors_in(nested: object) -> Iterator[torch.Tensor]:
    if isinstance(nested, torch.Tensor):
        yield nested
    elif isinstance(nested, list | tuple):
        for item in nested:
            yield from _tensors_in(item)
    elif isinstance(nested, QuantizedTensorStorage):
        yield from _tensors_in((nested.data, nested.scale_inv, nested.amax))
