"""`all_gather`, its plan, and `all_to_all`: collectives that deliver quantized shards."""

import operator
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

from fp8comm.collectives import deliver, topology
from fp8comm.collectives.agreement import Agreement, Call, Refusing
from fp8comm.collectives.arguments import Arguments, Destinations, Formats, Input, Outs, overlap
from fp8comm.collectives.codec import Source
from fp8comm.collectives.communicator import Communicator, Seat, communicator
from fp8comm.collectives.deliver import Delivery
from fp8comm.collectives.gathered import Assembly, GatheredStorage
from fp8comm.collectives.message import Message, Piece, Placed, by_peer, shard_lengths, slices
from fp8comm.collectives.operation import (
    Operation,
    Plan,
    check_out_shapes,
    checked_recipe,
    matched_tensors,
    pack_options,
    settle,
    spelled,
    warn_if_no_smaller,
)
from fp8comm.formats import FormatLike
from fp8comm.kernels import Table
from fp8comm.storage import Recipe, Scale, StochasticRounding
from fp8comm.wire import Descriptor


def all_gather(
    x: Input | Sequence[Input],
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
) -> Any:
    """Quantize each rank's `x` and give every rank all of them, as a `GatheredStorage`.

    Ranks may differ in dtype and in their length along `dim`. `x` may be a storage, which travels
    as it is, or a list, which takes one exchange and gives a list. `out` also receives the decoded
    concatenation. With `async_op` the result comes from a `Handle`.
    """
    recipe = Recipe(scale, rounding)
    gather, args = _open(x, fmt, dim, out, shared_scale, recipe, ranks_per_node, group, agree)
    return gather.start(args, async_op)


class AllGatherPlan(Plan[GatheredStorage]):
    """An `all_gather` of tensors like `x`. The next call overwrites its result."""

    def __init__(
        self,
        x: Input | Sequence[Input],
        fmt: Formats = None,
        *,
        dim: int | Sequence[int] = 0,
        shared_scale: bool = False,
        scale: Scale | None = None,
        rounding: StochasticRounding | None = None,
        ranks_per_node: int | None = None,
        group: dist.ProcessGroup | None = None,
    ) -> None:
        recipe = Recipe(scale, rounding)
        super().__init__(*_open(x, fmt, dim, None, shared_scale, recipe, ranks_per_node, group))

    def __call__(
        self, x: Input | Sequence[Input], *, out: Outs = None, async_op: bool = False
    ) -> Any:
        args = self._arguments(x, out)
        args.scalars_as_vectors()
        return self._run(args, async_op, lends_result=out is None)


def all_to_all(
    x: Input,
    fmt: FormatLike | None = None,
    *,
    splits: Sequence[int] | None = None,
    dim: int = 0,
    out: torch.Tensor | None = None,
    rounding: StochasticRounding | None = None,
    group: dist.ProcessGroup | None = None,
    async_op: bool = False,
    agree: bool = True,
) -> Any:
    """Cut `x` along `dim` into lengths `splits` (by default as `Shard` does), one for each rank.

    Returns a `GatheredStorage` of the pieces that came to this rank; it needs no receive sizes.
    """
    comm = communicator(group)
    with Refusing(comm, "all_to_all", agree):
        args = Arguments(comm, x, fmt, out)
        if args.is_list:
            raise TypeError("all_to_all takes one tensor; join the list and pass splits=")
        (dim,) = args.dims(dim)
        lengths = _checked_splits(splits, args.descriptors[0].shape[dim], comm.size)
        recipe = checked_recipe(args, Recipe(None, rounding))
        sources = args.split_sources([dim], [lengths])
        call = args.call("all_to_all", dim=dim)._replace(splits=lengths)
    agreed, nodes = settle(comm, call, agree)
    seat = comm.seat(nodes, args.device)
    dtype = sources[0].dtype if isinstance(sources[0], torch.Tensor) else args.descriptors[0].dtype
    layout = comm.remember(
        (agreed, seat, dtype), lambda: _lay_out_all_to_all(agreed, seat, dim, dtype)
    )
    return Gather(comm, args, recipe, "all_to_all", *layout).deliver(args, sources, async_op)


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
    whole = args.descriptors[0].with_length(dim, out.shape[dim])
    seat = comm.seat(comm.assumed_topology(), args.device)

    def lay_out() -> tuple[Assembly, Delivery]:
        calls = [Call("all_gather", tensors=(whole.with_length(dim, each),)) for each in lengths]
        return lay_out_gather(Agreement(calls, seat.topology, comm.global_ranks), seat, [dim])

    layout = comm.remember((whole, dim, seat), lay_out)
    Gather(comm, args, Recipe(), "all_gather", *layout).start(args, async_op=False)


class Gather(Operation):
    def __init__(
        self,
        comm: Communicator,
        args: Arguments,
        recipe: Recipe,
        name: str,
        assembly: Assembly,
        delivery: Delivery,
        shared_scale: bool = False,
    ) -> None:
        super().__init__(comm, args, recipe)
        self.name, self.out_shapes = name, assembly.shapes
        self.nbytes, self.traffic = delivery.nbytes, delivery.traffic
        self._assembly, self._delivery, self._shared_scale = assembly, delivery, shared_scale

    def tables(self) -> list[Table]:
        unpacker = self._assembly.unpacker(self._delivery, self._assembly.dtypes)
        return self._delivery.packer.tables + unpacker.tables

    def start(self, args: Arguments, async_op: bool) -> Any:
        return self.deliver(args, args.sources(), async_op)

    def deliver(self, args: Arguments, sources: Sequence[Source], async_op: bool) -> Any:
        assembly, delivery, buffer = self._assembly, self._delivery, self.new_buffer()
        link, destinations = self.comm.transport(self.device), Destinations(args.outs)
        out_dtypes = tuple(out.dtype for out in args.outs)
        unpacker = assembly.unpacker(delivery, out_dtypes) if args.outs else None

        def job() -> GatheredStorage | list[GatheredStorage]:
            with pack_options(self.recipe, sources, self.formats) as options:
                delivery.run(
                    link,
                    buffer,
                    sources,
                    options,
                    unpacker,
                    dict(enumerate(destinations.tensors)),
                    shared_scale=self._shared_scale,
                    overwrites_input=bool(args.outs) and overlap(sources, args.outs),
                )
            destinations.commit()
            indices = range(len(sources))
            return args.wrap([GatheredStorage(assembly, delivery, buffer, i) for i in indices])

        result = self.submit(job, (sources, buffer, args.outs, destinations.tensors), async_op)
        if self.counters.calls == 1:
            warn_if_no_smaller(self.comm, self.descriptors)
        return result


def lay_out_gather(agreed: Agreement, seat: Seat, dims: Sequence[int]) -> tuple[Assembly, Delivery]:
    assembly = Assembly(matched_tensors(agreed, dims), dims)
    check_out_shapes(agreed, lambda _: assembly.shapes)
    own = whole_tensors(agreed.calls[seat.rank].tensors)
    return assembly, deliver.all_gather(seat, assembly.messages, Placed(own))


def whole_tensors(descriptors: Sequence[Descriptor]) -> Message:
    return Message([Piece(each, index, each.dtype) for index, each in enumerate(descriptors)])


def _open(
    x: object,
    fmt: Formats,
    dim: int | Sequence[int],
    out: Outs,
    shared_scale: bool,
    recipe: Recipe,
    ranks_per_node: int | None,
    group: dist.ProcessGroup | None,
    agree: bool = True,
) -> tuple[Gather, Arguments]:
    comm = communicator(group)
    with Refusing(comm, "all_gather", agree):
        args = Arguments(comm, x, fmt, out)
        args.scalars_as_vectors()
        dims = args.dims(dim)
        checked_recipe(args, recipe)
        topology.check_ranks_per_node(ranks_per_node)
        if shared_scale:
            _check_can_share_scale(args, recipe)
        call = args.call(
            "all_gather",
            dim=spelled(dims),
            shared_scale=bool(shared_scale),
            ranks_per_node=ranks_per_node,
        )
    agreed, nodes = settle(comm, call, agree, ranks_per_node)
    seat = comm.seat(nodes, args.device)
    layout = comm.remember((agreed, seat), lambda: lay_out_gather(agreed, seat, dims))
    return Gather(comm, args, recipe, "all_gather", *layout, bool(shared_scale)), args


def _check_can_share_scale(args: Arguments, recipe: Recipe) -> None:
    if recipe.scale is not None:
        raise ValueError("shared_scale computes the scale, so it cannot go with scale=")
    if any(args.descriptors[index].format.needs_amax for index in args.stored):
        raise ValueError("shared_scale cannot change a storage's scale; pass the plain tensor")


def _checked_splits(splits: Sequence[int] | None, length: int, size: int) -> tuple[int, ...]:
    if splits is None:
        return tuple(shard_lengths(length, size))
    lengths = tuple(map(operator.index, splits))
    if len(lengths) != size or min(lengths) < 0 or sum(lengths) != length:
        raise ValueError(
            f"splits must be {size} lengths, one for each rank, that add up to {length}, "
            f"but is {list(lengths)}"
        )
    return lengths


def _lay_out_all_to_all(
    agreed: Agreement, seat: Seat, dim: int, dtype: torch.dtype
) -> tuple[Assembly, Delivery]:
    (descriptors,) = matched_tensors(agreed, [dim])
    splits = [call.splits for call in agreed.calls]
    mine = descriptors[seat.rank]
    check_out_shapes(
        agreed, lambda rank: [mine.with_length(dim, sum(each[rank] for each in splits)).shape]
    )
    incoming = [
        each.with_length(dim, sizes[seat.rank])
        for each, sizes in zip(descriptors, splits, strict=True)
    ]
    assembly = Assembly([incoming], [dim])
    outgoing = slices([mine.with_length(dim, size) for size in splits[seat.rank]], dim, 0, dtype)
    return assembly, deliver.all_to_all(seat, by_peer([outgoing]), assembly.messages)
