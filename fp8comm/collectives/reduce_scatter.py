"""`reduce_scatter` and its plan."""

import operator
from collections.abc import Sequence
from typing import Any, overload

import torch
import torch.distributed as dist
from typing_extensions import Unpack

from fp8comm import exchange, kernels
from fp8comm.collectives.arguments import Arguments, Formats, Outs, Value, Values
from fp8comm.collectives.gathered import promoted
from fp8comm.collectives.options import Async, Blocking, Op, ReduceScatterOptions
from fp8comm.collectives.plan import Inputs, Plan, Tensors
from fp8comm.collectives.reductions import Reduction, local_dtype
from fp8comm.exchange import Exchange, Input, Sums, by_peer, shard_lengths, slices
from fp8comm.formats import FormatLike
from fp8comm.runtime import ErrorFeedback, Handle, agreeing, communicator
from fp8comm.storage import Recipe, Scale, StochasticRounding


@overload
def reduce_scatter(
    x: Value, fmt: Formats = ..., *, async_op: Blocking = ..., **kw: Unpack[ReduceScatterOptions]
) -> torch.Tensor: ...
@overload
def reduce_scatter(
    x: Values, fmt: Formats = ..., *, async_op: Blocking = ..., **kw: Unpack[ReduceScatterOptions]
) -> list[torch.Tensor]: ...
@overload
def reduce_scatter(
    x: Value, fmt: Formats = ..., *, async_op: Async, **kw: Unpack[ReduceScatterOptions]
) -> Handle[torch.Tensor]: ...
@overload
def reduce_scatter(
    x: Values, fmt: Formats = ..., *, async_op: Async, **kw: Unpack[ReduceScatterOptions]
) -> Handle[list[torch.Tensor]]: ...
@overload
def reduce_scatter(
    x: Value | Values, fmt: Formats = ..., *, async_op: bool, **kw: Unpack[ReduceScatterOptions]
) -> torch.Tensor | list[torch.Tensor] | Handle[Any]: ...
def reduce_scatter(
    x: Value | Values,
    fmt: Formats = None,
    *,
    op: Op = "sum",
    dim: int | Sequence[int] = 0,
    out: Outs = None,
    scale: Scale | None = None,
    rounding: StochasticRounding | None = None,
    error_feedback: ErrorFeedback | None = None,
    within_nodes: FormatLike | None = None,
    ranks_per_node: int | None = None,
    group: dist.ProcessGroup | None = None,
    async_op: bool = False,
    agree: bool = True,
) -> torch.Tensor | list[torch.Tensor] | Handle[Any]:
    """Sum `x` over the ranks in float32, and give each its piece. Values are quantized once.

    Args:
        x: A float32, float16 or bfloat16 tensor, a storage, or a list of those, which takes one
            exchange. Shapes must be equal on all ranks.
        fmt: The format on the wire, such as "mxfp8"; for a list, one or one for each tensor.
        op: "sum", "avg", or the `ReduceOp` SUM, AVG or PREMUL_SUM.
        dim: Along which the sum is split, as `Shard` splits.
        out: Receives this rank's piece, in its own dtype.
        error_feedback: An `ErrorFeedback` that serves this reduction alone.
        within_nodes: Where nodes have several ranks, a format for the hop within each, so that
            values are quantized twice. With None they travel there as they are.
        scale, rounding, ranks_per_node, group, async_op, agree: As for `all_gather`.

    Returns:
        `out`, or a new tensor of the senders' promoted dtype; a list of them for a list.

    Raises:
        MismatchError: On every rank, if the calls do not fit together or one has a bad argument.
    """
    with agreeing(comm := communicator(group), _Scatter.name, agree) as ranks:
        args = Arguments(comm, x, fmt, out, Recipe(scale, rounding), ranks_per_node)
        scatter = _Scatter(ranks, args, op, error_feedback, within_nodes, args.dims(dim))
        result = scatter.run(x, scatter.first_inputs, args.outs, async_op)
    scatter.warn()
    return result


class ReduceScatterPlan(Plan):
    """A `reduce_scatter` of tensors like `x`, with that function's arguments. All ranks build it.

    It agrees once and keeps its buffer, so a call sends only payload and never waits for the GPU.
    Without `out`, each call reuses one result tensor.
    """

    def __init__(
        self,
        x: Value | Values,
        fmt: Formats = None,
        *,
        op: Op = "sum",
        dim: int | Sequence[int] = 0,
        scale: Scale | None = None,
        rounding: StochasticRounding | None = None,
        error_feedback: ErrorFeedback | None = None,
        within_nodes: FormatLike | None = None,
        ranks_per_node: int | None = None,
        group: dist.ProcessGroup | None = None,
    ) -> None:
        with agreeing(comm := communicator(group), _Scatter.name) as ranks:
            args = Arguments(comm, x, fmt, None, Recipe(scale, rounding), ranks_per_node)
            scatter = _Scatter(ranks, args, op, error_feedback, within_nodes, args.dims(dim))
            del scatter.first_inputs
            super().__init__(scatter, args)

    @overload
    def __call__(self, x: Value, *, async_op: Blocking = ..., out: Outs = ...) -> torch.Tensor: ...
    @overload
    def __call__(
        self, x: Values, *, async_op: Blocking = ..., out: Outs = ...
    ) -> list[torch.Tensor]: ...
    @overload
    def __call__(self, x: Value, *, async_op: Async, out: Outs = ...) -> Handle[torch.Tensor]: ...
    @overload
    def __call__(
        self, x: Values, *, async_op: Async, out: Outs = ...
    ) -> Handle[list[torch.Tensor]]: ...
    @overload
    def __call__(
        self, x: Value | Values, *, async_op: bool, out: Outs = ...
    ) -> torch.Tensor | list[torch.Tensor] | Handle[Any]: ...
    def __call__(
        self, x: Value | Values, *, out: Outs = None, async_op: bool = False
    ) -> torch.Tensor | list[torch.Tensor] | Handle[Any]:
        """Reduce and scatter `x`, as `reduce_scatter` does.

        Raises:
            ValueError: On this rank, with nothing sent, if `x` or `out` does not fit the plan.
        """
        return self._call(x, out, async_op)


class _Pieces:
    """For each tensor, every rank's piece, in the promoted dtype."""

    def __init__(self, scatter: "_Scatter") -> None:
        agreed, dims = scatter.agreed, scatter.dims
        self.by_tensor = []
        for descriptors, dim in zip(agreed.matched([None] * len(dims)), dims, strict=True):
            whole = descriptors[0]._replace(dtype=promoted(descriptors))
            lengths = shard_lengths(whole.shape[dim], len(agreed.calls))
            self.by_tensor.append([whole.with_length(dim, length) for length in lengths])
        agreed.check_out_shapes(lambda rank: [pieces[rank].shape for pieces in self.by_tensor])
        self.footprint = 200 * len(dims) * len(agreed.calls)


class _Scatter(Reduction):
    name = "reduce_scatter"

    def lay_out(self, args: Arguments) -> None:
        self._by_tensor = self.comm.cache.get(self.agreed, lambda: _Pieces(self)).by_tensor
        self.pieces = [pieces[0] for pieces in self._by_tensor]
        self.out_shapes = [pieces[self.comm.rank].shape for pieces in self._by_tensor]
        self.first_inputs = self.inputs(args)
        self._in_dtypes = tuple(getattr(x, "dtype", None) for x in self.first_inputs)
        self._results: list[torch.Tensor] = []
        self._choose(tuple(out.dtype for out in args.outs or self.pieces))

    def inputs(self, args: Arguments) -> list[Input]:
        lengths = [
            [piece.shape[dim] for piece in pieces] if args.stored else []
            for pieces, dim in zip(self._by_tensor, self.dims, strict=True)
        ]
        return args.split_inputs(self.dims, lengths, not self.network.topology.has_two_levels)

    def run(self, x: Any, /, inputs: Inputs, outs: Tensors, async_op: bool) -> Any:
        outs = outs or self._results or self._new_results()
        dtypes = tuple(map(_DTYPE, outs))
        if dtypes != self._out_dtypes:
            self._choose(dtypes)
        return super().run([*outs] if self.is_list else outs[0], inputs, outs, async_op)

    def _new_results(self) -> list[torch.Tensor]:
        with torch.inference_mode(False):
            for shape, piece in zip(self.out_shapes, self.pieces, strict=True):
                self._results.append(kernels.empty(shape, piece.dtype, self.device))
        return self._results

    def _choose(self, out_dtypes: tuple[torch.dtype, ...]) -> None:
        key = (self.agreed, self.network, self._in_dtypes, out_dtypes)
        self.exchange = self.comm.cache.get(key, lambda: self._build(out_dtypes))
        self._out_dtypes = out_dtypes

    def _build(self, out_dtypes: tuple[torch.dtype, ...]) -> Exchange:
        tensors = enumerate(zip(self._by_tensor, self.dims, self._in_dtypes, strict=True))
        messages = by_peer(
            slices(pieces, dim, index, dtype or pieces[0].dtype)
            for index, (pieces, dim, dtype) in tensors
        )
        stored = {index for index, dtype in enumerate(self._in_dtypes) if dtype is None}
        sums, local = Sums(out_dtypes, self.scaling), local_dtype(self.agreed)
        # Packed pieces cannot be cut into rounds, and some ranks may have them while others do not.
        is_mixed = len({call.stored for call in self.agreed.calls}) > 1
        count = 1 if stored or (is_mixed and not self.network.topology.has_two_levels) else None
        return exchange.reduce_scatter(self.network, messages, sums, local, stored, count=count)


_DTYPE = operator.attrgetter("dtype")
