"""`all_gather` and its plan."""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, overload

import torch
import torch.distributed as dist
from typing_extensions import Unpack

from fp8comm import exchange, runtime
from fp8comm.collectives.arguments import Arguments, Formats, Outs, Value, Values, share_memory
from fp8comm.collectives.gathered import Copies, GatheredStorage, Layout, carrying
from fp8comm.collectives.options import Async, Blocking, GatherOptions
from fp8comm.collectives.plan import Collective, Inputs, Plan, Tensors
from fp8comm.exchange import Network, Topology, shard_lengths, whole_tensors
from fp8comm.formats import FormatLike
from fp8comm.runtime import Agreeing, Handle, agreeing, communicator
from fp8comm.storage import QuantizedTensorStorage, Recipe, Scale, StochasticRounding


@overload
def all_gather(
    x: Value, fmt: Formats = ..., *, async_op: Blocking = ..., **kw: Unpack[GatherOptions]
) -> GatheredStorage: ...
@overload
def all_gather(
    x: Values, fmt: Formats = ..., *, async_op: Blocking = ..., **kw: Unpack[GatherOptions]
) -> list[GatheredStorage]: ...
@overload
def all_gather(
    x: Value, fmt: Formats = ..., *, async_op: Async, **kw: Unpack[GatherOptions]
) -> Handle[GatheredStorage]: ...
@overload
def all_gather(
    x: Values, fmt: Formats = ..., *, async_op: Async, **kw: Unpack[GatherOptions]
) -> Handle[list[GatheredStorage]]: ...
@overload
def all_gather(
    x: Value | Values, fmt: Formats = ..., *, async_op: bool, **kw: Unpack[GatherOptions]
) -> GatheredStorage | list[GatheredStorage] | Handle[Any]: ...
def all_gather(
    x: Value | Values,
    fmt: Formats = None,
    *,
    dim: int | Sequence[int] = 0,
    out: Outs = None,
    shared_scale: bool = False,
    scale: Scale | None = None,
    rounding: StochasticRounding | None = None,
    ranks_per_node: int | None = None,
    group: dist.ProcessGroup | None = None,
    async_op: bool = False,
    agree: bool = True,
    columnwise: bool | None = None,
) -> GatheredStorage | list[GatheredStorage] | Handle[Any]:
    """Quantize each rank's `x`, and give every rank all of them.

    Args:
        x: A float32, float16 or bfloat16 tensor, or a storage, which travels as it is, or a list
            of those, which takes one exchange. Ranks may differ in dtype and length along `dim`.
        fmt: The format on the wire, such as "mxfp8"; for a list, one or one for each tensor.
        dim: Along which the shards join.
        out: Also receives the decoded concatenation.
        shared_scale: Quantize all shards with the largest amax, so that they can be merged.
        scale: For `fp8`: a fixed scale, or a `DelayedScaling`.
        rounding: A `StochasticRounding`; by default values round to nearest.
        ranks_per_node: Overrides the division into nodes that the ranks find by themselves.
        group: The process group; by default the world.
        async_op: Return a `Handle`, whose `wait()` gives the result.
        agree: False promises that all ranks make the same call, and skips their comparison.
        columnwise: Also deliver each shard's column-wise copy, in the same exchange. By default a
            storage's travels if it has one.

    Returns:
        A `GatheredStorage`, or a list of them for a list.

    Raises:
        MismatchError: On every rank, if the calls do not fit together or one has a bad argument.
    """
    with agreeing(comm := communicator(group), Gather.name, agree) as ranks:
        recipe = Recipe(scale, rounding)
        args = Arguments(comm, x, fmt, out, recipe, ranks_per_node, needs_rows=False)
        gather = _agree(ranks, args, dim, shared_scale, columnwise)
        result = gather.run(x, args.inputs(), args.outs, async_op)
    gather.warn()
    return result


class AllGatherPlan(Plan):
    """An `all_gather` of tensors like `x`, with that function's arguments. All ranks build it.

    It agrees once and keeps its buffer, so a call sends only payload and never waits for the GPU.
    The next call overwrites its result.
    """

    def __init__(
        self,
        x: Value | Values,
        fmt: Formats = None,
        *,
        dim: int | Sequence[int] = 0,
        shared_scale: bool = False,
        scale: Scale | None = None,
        rounding: StochasticRounding | None = None,
        ranks_per_node: int | None = None,
        group: dist.ProcessGroup | None = None,
        columnwise: bool | None = None,
    ) -> None:
        with agreeing(comm := communicator(group), Gather.name) as ranks:
            recipe = Recipe(scale, rounding)
            args = Arguments(comm, x, fmt, None, recipe, ranks_per_node, needs_rows=False)
            super().__init__(_agree(ranks, args, dim, shared_scale, columnwise), args)

    @overload
    def __call__(
        self, x: Value, *, async_op: Blocking = ..., out: Outs = ...
    ) -> GatheredStorage: ...
    @overload
    def __call__(
        self, x: Values, *, async_op: Blocking = ..., out: Outs = ...
    ) -> list[GatheredStorage]: ...
    @overload
    def __call__(
        self, x: Value, *, async_op: Async, out: Outs = ...
    ) -> Handle[GatheredStorage]: ...
    @overload
    def __call__(
        self, x: Values, *, async_op: Async, out: Outs = ...
    ) -> Handle[list[GatheredStorage]]: ...
    @overload
    def __call__(
        self, x: Value | Values, *, async_op: bool, out: Outs = ...
    ) -> GatheredStorage | list[GatheredStorage] | Handle[Any]: ...
    def __call__(
        self, x: Value | Values, *, out: Outs = None, async_op: bool = False
    ) -> GatheredStorage | list[GatheredStorage] | Handle[Any]:
        """Gather `x`, as `all_gather` does.

        Raises:
            ValueError: On this rank, with nothing sent, if `x` or `out` does not fit the plan.
        """
        return self._call(x, out, async_op)


def gather_shards(
    x: torch.Tensor, fmt: FormatLike, dim: int, out: torch.Tensor, group: dist.ProcessGroup
) -> None:
    """Fill `out` from the pieces into which `Shard` splits it. Their sizes need no agreement."""
    comm = communicator(group)
    args = Arguments(comm, x, fmt, out)
    lengths = shard_lengths(out.shape[dim], comm.size)
    if x.shape[dim] != lengths[comm.rank]:
        raise ValueError(
            f"a length of {out.shape[dim]} over {comm.size} ranks leaves this one "
            f"{lengths[comm.rank]} along dim {dim}, but x has shape {tuple(x.shape)}"
        )

    def lay_out(network: Network) -> Layout:
        shards = [args.descriptors[0].with_length(dim, length) for length in lengths]
        own = whole_tensors(args.descriptors)
        return Layout([shards], [dim], functools.partial(exchange.all_gather, network, own))

    gather = Gather(args, comm.assumed_topology(), (args.descriptors, dim, out.shape), lay_out)
    gather.returns_buffer = False
    gather.run(x, args.inputs(), args.outs, async_op=False)
    gather.warn()


class Gather(Collective):
    """Delivers shards as they were packed."""

    name = "all_gather"
    returns_buffer, needs_rows = True, False

    def __init__(
        self, args: Arguments, nodes: Topology, key: Hashable, lay_out: Callable[[Network], Layout]
    ) -> None:
        """`lay_out` is called only if the cache has no layout under `key`."""
        super().__init__(args, nodes, within_nodes=None)
        layout = self.comm.cache.get((key, self.network), lambda: lay_out(self.network))
        self._layout, self.exchange, self.out_shapes = layout, layout.exchange, layout.shapes

    def adjust(self, args: Arguments) -> None:
        args.scalars_as_vectors()
        _check_has(args, self._layout.copies)

    def run(self, x: Any, /, inputs: Inputs, outs: Tensors, async_op: bool) -> Any:
        layout, chosen, lease = self._layout, self.exchange, self.lease
        if lease.buffer is None and self.returns_buffer:
            lease = runtime.lease(self.queue, chosen, private=True)
        buffer: Any = lease.buffer
        if outs and (self.is_list or outs[0].dtype is not layout.dtypes[0]):
            chosen = layout.decoding_to(tuple(out.dtype for out in outs))
        result: Any = GatheredStorage(layout, buffer, 0)
        if self.is_list:
            result = [GatheredStorage(layout, buffer, index) for index in range(len(inputs))]
        in_place = bool(outs) and share_memory(inputs, outs)
        job = self.new_job(chosen, inputs, outs, lease=lease, in_place=in_place)
        return job.submit(self.name, result, async_op, self.counters)


def _agree(
    ranks: Agreeing,
    args: Arguments,
    dim: int | Sequence[int],
    shared_scale: bool,
    columnwise: bool | None,
) -> Gather:
    args.scalars_as_vectors()
    dims, shared_scale = args.dims(dim), bool(shared_scale)
    if shared_scale and args.recipe.scale is not None:
        raise ValueError("shared_scale computes the scale, so it cannot go with scale=")
    if shared_scale and any(args.descriptors[index].format.needs_amax for index in args.stored):
        raise ValueError("shared_scale cannot change a storage's scale; pass the plain tensor")
    copies = _copies(args, columnwise) if columnwise is not None or args.stored else ()
    named = ", ".join(map(str, copies)) if any(wanted.columns for wanted in copies) else None
    agreed = ranks.agree(args.call(Gather.name, dims, shared_scale=shared_scale, columnwise=named))

    def lay_out(network: Network) -> Layout:
        own = carrying(whole_tensors(args.descriptors), copies)
        build = functools.partial(
            exchange.all_gather, network, own, stored=args.stored, shared_scale=shared_scale
        )
        layout = Layout(agreed.matched(dims), dims, build, copies)
        agreed.check_out_shapes(lambda _: layout.shapes)
        return layout

    return Gather(args, agreed.topology, agreed, lay_out)


def _copies(args: Arguments, columnwise: bool | None) -> list[Copies]:
    if not isinstance(columnwise, bool | None):
        raise TypeError(f"columnwise must be True, False or None, but is {columnwise!r}")
    copies = []
    for value in args.values:
        held = Copies() if isinstance(value, torch.Tensor) else _held(value)
        wanted = held.columns if columnwise is None else columnwise
        copies.append(Copies(held.rows or not wanted, wanted))
    _check_has(args, copies)
    return copies


def _held(stored: QuantizedTensorStorage) -> Copies:
    return Copies(stored._rowwise() is not None, stored.columnwise is not None)


def _check_has(args: Arguments, copies: Sequence[Copies]) -> None:
    for index, (value, wanted) in enumerate(zip(args.values, copies, strict=False)):
        name = args.name(index)
        if args.outs and not wanted.rows:
            raise ValueError(f"{name} is column-wise only; in place of out=, call dequantize(out=)")
        if isinstance(value, torch.Tensor):
            continue
        if wanted.rows and not _held(value).rows:
            raise ValueError(
                f"{name} has only a column-wise copy, and the row-wise one is asked for"
            )
        if wanted.sends_columns(value.format) and not _held(value).columns:
            raise ValueError(
                f"{name} has no column-wise copy, and {value.format}'s codes give none; "
                "quantize it with columnwise=True, or pass the plain tensor"
            )
