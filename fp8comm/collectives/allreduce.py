"""`all_reduce` and its plan."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

from fp8comm import storage
from fp8comm.collectives.agreement import Agreement, Refusing
from fp8comm.collectives.arguments import Arguments, Destinations, Formats
from fp8comm.collectives.communicator import communicator
from fp8comm.collectives.feedback import ErrorFeedback
from fp8comm.collectives.operation import (
    Plan,
    matched_tensors,
    pack_options,
    promoted,
    warn_if_no_smaller,
)
from fp8comm.collectives.round_trip import RoundTrip, Stretch
from fp8comm.collectives.summing import Op, Sum, local_dtype, lossy_sizes, source_formats
from fp8comm.formats import ceil_div
from fp8comm.kernels import Table
from fp8comm.storage import Recipe, StochasticRounding

Tensors = torch.Tensor | Sequence[torch.Tensor]


def all_reduce(
    x: Tensors,
    fmt: Formats,
    *,
    op: Op = "sum",
    rounding: StochasticRounding | None = None,
    error_feedback: ErrorFeedback | None = None,
    ranks_per_node: int | None = None,
    group: dist.ProcessGroup | None = None,
    async_op: bool = False,
    agree: bool = True,
) -> Any:
    """Replace `x` by its sum over the ranks, with the same bits on all of them, and return it.

    It flattens, reduce-scatters and gathers the quantized sum, so values are quantized twice.
    """
    reduce, args = _open(x, fmt, op, rounding, error_feedback, ranks_per_node, group, agree)
    return reduce.start(args, async_op)


class AllReducePlan(Plan[torch.Tensor]):
    """An `all_reduce` of tensors like `x`."""

    def __init__(
        self,
        x: Tensors,
        fmt: Formats,
        *,
        op: Op = "sum",
        rounding: StochasticRounding | None = None,
        error_feedback: ErrorFeedback | None = None,
        ranks_per_node: int | None = None,
        group: dist.ProcessGroup | None = None,
    ) -> None:
        reduce, args = _open(x, fmt, op, rounding, error_feedback, ranks_per_node, group)
        reduce.bind_feedback()
        super().__init__(reduce, args)

    def __call__(self, x: Tensors, *, async_op: bool = False) -> Any:
        args = self._arguments(x, None)
        _check_in_place(args)
        return self._run(args, async_op, lends_result=False)


class AllReduce(Sum):
    name = "all_reduce"
    out_shapes = ()

    def accept(self, agreed: Agreement) -> None:
        self._sizes = [math.prod(each.shape) for each in self.descriptors]
        self._trip = trip = self.comm.remember((agreed, self.seat), lambda: self._build(agreed))
        self.nbytes, self.traffic = trip.nbytes, trip.traffic
        self._packs = [
            *source_formats(self.formats, self.seat.topology.has_two_levels),
            *self.formats,
        ]
        sizes = trip.reduction.residual_sizes(self._sizes) + trip.sum_sizes
        self.residual_sizes = lossy_sizes(sizes, self._packs)

    def tables(self) -> list[Table]:
        return self._trip.tables

    def start(self, args: Arguments, async_op: bool) -> Any:
        originals = [value for value in args.values if isinstance(value, torch.Tensor)]
        destinations = Destinations(originals)
        destinations.load()
        tensors, link = destinations.tensors, self.comm.transport(self.device)
        feedback_step, feedback_tensors = self.begin_feedback()

        def job() -> object:
            with pack_options(self.recipe, tensors * 2, self._packs, feedback_step()) as options:
                self._trip.run(link, self.scratch(self.nbytes), tensors, options, self.scaling)
            destinations.commit()
            return args.given

        result = self.submit(job, (originals, tensors, feedback_tensors), async_op)
        if self.counters.calls == 1:
            pieces = (
                each._replace(shape=(ceil_div(size, self.comm.size),))
                for each, size in zip(self.descriptors, self._sizes, strict=True)
            )
            warn_if_no_smaller(self.comm, pieces)
            self.warn_if_blind()
        return result

    def _build(self, agreed: Agreement) -> RoundTrip:
        matched = matched_tensors(agreed, [None] * len(self._sizes))
        self.check_residuals(agreed)
        stretches = [Stretch(self.formats[i], i, 0, size) for i, size in enumerate(self._sizes)]
        dtypes, sum_dtypes = [each.dtype for each in self.descriptors], list(map(promoted, matched))
        return RoundTrip(self.seat, stretches, dtypes, sum_dtypes, local_dtype(agreed))


def _open(
    x: Tensors,
    fmt: Formats,
    op: Op,
    rounding: StochasticRounding | None,
    feedback: ErrorFeedback | None,
    ranks_per_node: int | None,
    group: dist.ProcessGroup | None,
    agree: bool = True,
) -> tuple[AllReduce, Arguments]:
    comm = communicator(group)
    with Refusing(comm, AllReduce.name, agree):
        args = Arguments(comm, x, fmt)
        _check_in_place(args)
        reduce = AllReduce(comm, args, op, Recipe(None, rounding), feedback, ranks_per_node)
    reduce.accept(reduce.agree(agree))
    return reduce, args


def _check_in_place(args: Arguments) -> None:
    if args.stored:
        raise TypeError("all_reduce works in place, so it needs plain tensors; dequantize first")
    for value in args.values:
        storage.check_out(value, value.shape, args.device)
