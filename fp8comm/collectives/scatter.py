"""`reduce_scatter` and its plan."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

from fp8comm import kernels
from fp8comm.collectives.agreement import Agreement, Refusing
from fp8comm.collectives.arguments import Arguments, Destinations, Formats, Input, Outs, overlap
from fp8comm.collectives.codec import Source
from fp8comm.collectives.communicator import communicator
from fp8comm.collectives.feedback import ErrorFeedback
from fp8comm.collectives.message import by_peer, shard_lengths, slices
from fp8comm.collectives.operation import (
    Plan,
    check_out_shapes,
    matched_tensors,
    pack_options,
    promoted,
    spelled,
    warn_if_no_smaller,
)
from fp8comm.collectives.reduction import Reduction
from fp8comm.collectives.summing import Op, Sum, local_dtype, lossy_sizes, source_formats
from fp8comm.kernels import Table
from fp8comm.storage import Recipe, Scale, StochasticRounding
from fp8comm.wire import Descriptor


def reduce_scatter(
    x: Input | Sequence[Input],
    fmt: Formats = None,
    *,
    op: Op = "sum",
    dim: int | Sequence[int] = 0,
    out: Outs = None,
    scale: Scale | None = None,
    rounding: StochasticRounding | None = None,
    error_feedback: ErrorFeedback | None = None,
    ranks_per_node: int | None = None,
    group: dist.ProcessGroup | None = None,
    async_op: bool = False,
    agree: bool = True,
) -> Any:
    """Sum `x` over the ranks in float32, and give each its piece along `dim`, as `Shard` splits.

    Each value is quantized at most once. The result has the senders' promoted dtype, or `out`'s.
    A list takes one exchange and gives a list. With `async_op` the result comes from a `Handle`.
    """
    recipe = Recipe(scale, rounding)
    scatter, args = _open(
        x, fmt, op, dim, out, recipe, error_feedback, ranks_per_node, group, agree
    )
    return scatter.start(args, async_op)


class ReduceScatterPlan(Plan[torch.Tensor]):
    """A `reduce_scatter` of tensors like `x`. Without `out`, each call reuses one result tensor."""

    def __init__(
        self,
        x: Input | Sequence[Input],
        fmt: Formats = None,
        *,
        op: Op = "sum",
        dim: int | Sequence[int] = 0,
        scale: Scale | None = None,
        rounding: StochasticRounding | None = None,
        error_feedback: ErrorFeedback | None = None,
        ranks_per_node: int | None = None,
        group: dist.ProcessGroup | None = None,
    ) -> None:
        recipe = Recipe(scale, rounding)
        scatter, args = _open(x, fmt, op, dim, None, recipe, error_feedback, ranks_per_node, group)
        scatter.lay_out(scatter.sources(args), scatter.dtypes)
        scatter.bind_feedback()
        super().__init__(scatter, args)

    def __call__(
        self, x: Input | Sequence[Input], *, out: Outs = None, async_op: bool = False
    ) -> Any:
        return self._run(self._arguments(x, out), async_op, lends_result=out is None)


class Scatter(Sum):
    name = "reduce_scatter"

    def accept(self, agreed: Agreement, dims: Sequence[int]) -> None:
        self._agreed, self._dims = agreed, dims
        self._pieces = self.comm.remember((agreed, self.seat), self._split)
        self.dtypes = tuple(pieces[0].dtype for pieces in self._pieces)
        self.out_shapes = [pieces[self.comm.rank].shape for pieces in self._pieces]
        self._laid_out_for: object = None

    def sources(self, args: Arguments) -> list[Source]:
        lengths = [
            [piece.shape[dim] for piece in pieces] if args.stored else []
            for pieces, dim in zip(self._pieces, self._dims, strict=True)
        ]
        return args.split_sources(self._dims, lengths, not self.seat.topology.has_two_levels)

    def lay_out(self, sources: Sequence[Source], out_dtypes: tuple[torch.dtype, ...]) -> None:
        dtypes = tuple(each.dtype if isinstance(each, torch.Tensor) else None for each in sources)
        if self._laid_out_for == (dtypes, out_dtypes):
            return
        self._laid_out_for = (dtypes, out_dtypes)
        self._reduction = self.comm.remember(
            (self._agreed, self.seat, dtypes, out_dtypes), lambda: self._build(dtypes, out_dtypes)
        )
        self.nbytes, self.traffic = self._reduction.nbytes, self._reduction.traffic
        self._packs = source_formats(self.formats, self.seat.topology.has_two_levels)
        sizes = self._reduction.residual_sizes([math.prod(each.shape) for each in self.descriptors])
        self.residual_sizes = lossy_sizes(sizes, self._packs)

    def tables(self) -> list[Table]:
        return self._reduction.tables

    def start(self, args: Arguments, async_op: bool) -> Any:
        sources, outs = self.sources(args), args.outs or self._own_results()
        self.lay_out(sources, tuple(out.dtype for out in outs))
        destinations = Destinations(outs, copy_all=overlap(sources, outs))
        reduction, link = self._reduction, self.comm.transport(self.device)
        feedback_step, feedback_tensors = self.begin_feedback()

        def job() -> torch.Tensor | list[torch.Tensor]:
            with pack_options(self.recipe, sources, self._packs, feedback_step()) as options:
                buffer = self.scratch(reduction.nbytes)
                reduction.run(link, buffer, sources, options, destinations.tensors, self.scaling)
            destinations.commit()
            return args.wrap(list(outs))

        result = self.submit(job, (sources, outs, destinations.tensors, feedback_tensors), async_op)
        if self.counters.calls == 1:
            warn_if_no_smaller(self.comm, (pieces[0] for pieces in self._pieces))
            self.warn_if_blind()
        return result

    def _own_results(self) -> list[torch.Tensor]:
        if not self.results:
            with torch.inference_mode(False):
                self.results = [
                    kernels.empty(shape, dtype, self.device)
                    for shape, dtype in zip(self.out_shapes, self.dtypes, strict=True)
                ]
        return self.results

    def _split(self) -> list[list[Descriptor]]:
        """For each tensor, every rank's piece, in the promoted dtype."""
        pieces = []
        matched = matched_tensors(self._agreed, [None] * len(self._dims))
        for descriptors, dim in zip(matched, self._dims, strict=True):
            whole = descriptors[0]._replace(dtype=promoted(descriptors))
            lengths = shard_lengths(whole.shape[dim], self.comm.size)
            pieces.append([whole.with_length(dim, length) for length in lengths])
        check_out_shapes(self._agreed, lambda rank: [each[rank].shape for each in pieces])
        self.check_residuals(self._agreed)
        return pieces

    def _build(
        self, dtypes: Sequence[torch.dtype | None], out_dtypes: Sequence[torch.dtype]
    ) -> Reduction:
        tensors = enumerate(zip(self._pieces, self._dims, dtypes, strict=True))
        messages = by_peer(
            [slices(each, dim, i, dtype or each[0].dtype) for i, (each, dim, dtype) in tensors]
        )
        stored = frozenset(index for index, dtype in enumerate(dtypes) if dtype is None)
        return Reduction(self.seat, messages, out_dtypes, local_dtype(self._agreed), stored)


def _open(
    x: object,
    fmt: Formats,
    op: Op,
    dim: int | Sequence[int],
    out: Outs,
    recipe: Recipe,
    feedback: ErrorFeedback | None,
    ranks_per_node: int | None,
    group: dist.ProcessGroup | None,
    agree: bool = True,
) -> tuple[Scatter, Arguments]:
    comm = communicator(group)
    with Refusing(comm, Scatter.name, agree):
        args = Arguments(comm, x, fmt, out)
        dims = args.dims(dim)
        scatter = Scatter(comm, args, op, recipe, feedback, ranks_per_node, dim=spelled(dims))
    scatter.accept(scatter.agree(agree), dims)
    return scatter, args
