"""`all_reduce` and its plan."""

import math
from collections.abc import Sequence
from typing import TypeVar, overload

import torch
import torch.distributed as dist
from typing_extensions import Unpack

from fp8comm import exchange
from fp8comm.collectives.arguments import Arguments, Formats
from fp8comm.collectives.gathered import promoted
from fp8comm.collectives.options import AllReduceOptions, Async, Blocking, Op
from fp8comm.collectives.plan import Plan
from fp8comm.collectives.reductions import Reduction, local_dtype
from fp8comm.exchange import Exchange, Stretch, Sums
from fp8comm.formats import FormatLike, ceil_div
from fp8comm.runtime import ErrorFeedback, Handle, agreeing, communicator
from fp8comm.storage import Recipe, StochasticRounding

X = TypeVar("X", bound=torch.Tensor | Sequence[torch.Tensor])


@overload
def all_reduce(
    x: X, fmt: Formats, *, async_op: Blocking = ..., **kw: Unpack[AllReduceOptions]
) -> X: ...
@overload
def all_reduce(
    x: X, fmt: Formats, *, async_op: Async, **kw: Unpack[AllReduceOptions]
) -> Handle[X]: ...
@overload
def all_reduce(
    x: X, fmt: Formats, *, async_op: bool, **kw: Unpack[AllReduceOptions]
) -> X | Handle[X]: ...
def all_reduce(
    x: X,
    fmt: Formats,
    *,
    op: Op = "sum",
    rounding: StochasticRounding | None = None,
    error_feedback: ErrorFeedback | None = None,
    within_nodes: FormatLike | None = None,
    ranks_per_node: int | None = None,
    group: dist.ProcessGroup | None = None,
    async_op: bool = False,
    agree: bool = True,
) -> X | Handle[X]:
    """Sum `x` over the ranks in place, with the same bits on all of them.

    It flattens, reduce-scatters and gathers the quantized sum, so values are quantized twice.

    Args:
        x: A float32, float16 or bfloat16 tensor, or a list of them, which takes one exchange.
        fmt: The format on the wire, such as "mxfp8"; for a list, one or one for each tensor.
        op, error_feedback, within_nodes: As for `reduce_scatter`.
        rounding, ranks_per_node, group, async_op, agree: As for `all_gather`.

    Returns:
        `x`.

    Raises:
        MismatchError: On every rank, if the calls do not fit together or one has a bad argument.
    """
    with agreeing(comm := communicator(group), _AllReduce.name, agree) as ranks:
        args = Arguments(comm, x, fmt, None, Recipe(None, rounding), ranks_per_node)
        reduce = _AllReduce(ranks, args, op, error_feedback, within_nodes)
        result = reduce.run(x, args.inputs(), args.outs, async_op)
    reduce.warn()
    return result


class AllReducePlan(Plan):
    """An `all_reduce` of tensors like `x`, with that function's arguments. All ranks build it.

    It agrees once and keeps its buffer, so a call sends only payload and never waits for the GPU.
    """

    def __init__(
        self,
        x: torch.Tensor | Sequence[torch.Tensor],
        fmt: Formats,
        *,
        op: Op = "sum",
        rounding: StochasticRounding | None = None,
        error_feedback: ErrorFeedback | None = None,
        within_nodes: FormatLike | None = None,
        ranks_per_node: int | None = None,
        group: dist.ProcessGroup | None = None,
    ) -> None:
        with agreeing(comm := communicator(group), _AllReduce.name) as ranks:
            args = Arguments(comm, x, fmt, None, Recipe(None, rounding), ranks_per_node)
            super().__init__(_AllReduce(ranks, args, op, error_feedback, within_nodes), args)

    @overload
    def __call__(self, x: X, *, async_op: Blocking = ...) -> X: ...
    @overload
    def __call__(self, x: X, *, async_op: Async) -> Handle[X]: ...
    @overload
    def __call__(self, x: X, *, async_op: bool) -> X | Handle[X]: ...
    def __call__(self, x: X, *, async_op: bool = False) -> X | Handle[X]:
        """Sum `x` in place, as `all_reduce` does.

        Raises:
            ValueError: On this rank, with nothing sent, if `x` does not fit the plan.
        """
        return self._call(x, None, async_op)


class _AllReduce(Reduction):
    name, is_in_place = "all_reduce", True

    def adjust(self, args: Arguments) -> None:
        args.write_in_place()

    def lay_out(self, args: Arguments) -> None:
        self.out_shapes = [whole.shape for whole in args.descriptors]
        self.pieces = [
            whole._replace(shape=(ceil_div(math.prod(whole.shape), self.comm.size),))
            for whole in args.descriptors
        ]
        self.exchange = self.comm.cache.get((self.agreed, self.network), self._build)

    def _build(self) -> Exchange:
        mine = self.agreed.calls[self.comm.rank].tensors
        sums = Sums(tuple(map(promoted, self.agreed.matched([None] * len(mine)))), self.scaling)
        wholes = [Stretch(x.format, i, 0, math.prod(x.shape)) for i, x in enumerate(mine)]
        dtypes = [descriptor.dtype for descriptor in mine]
        return exchange.all_reduce(self.network, wholes, dtypes, sums, local_dtype(self.agreed))
