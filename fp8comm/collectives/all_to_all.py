"""`all_to_all`."""

import functools
import operator
from collections.abc import Sequence
from typing import overload

import torch
import torch.distributed as dist
from typing_extensions import Unpack

from fp8comm import exchange
from fp8comm.collectives.all_gather import Gather
from fp8comm.collectives.arguments import Arguments, Value
from fp8comm.collectives.gathered import GatheredStorage, Layout
from fp8comm.collectives.mistakes import explaining
from fp8comm.collectives.options import AllToAllOptions, Async, Blocking, Fmt
from fp8comm.exchange import Network, by_peer, shard_lengths, slices
from fp8comm.formats import FormatLike
from fp8comm.runtime import Agreement, Handle, agreeing, communicator
from fp8comm.storage import Recipe, StochasticRounding

_SENT = "pass splits=, the lengths that this rank sends"
_GOT = "receivers need no sizes, so pass only splits=, the lengths that this rank sends"


@overload
def all_to_all(
    x: Value, fmt: Fmt = ..., *, async_op: Blocking = ..., **kw: Unpack[AllToAllOptions]
) -> GatheredStorage: ...
@overload
def all_to_all(
    x: Value, fmt: Fmt = ..., *, async_op: Async, **kw: Unpack[AllToAllOptions]
) -> Handle[GatheredStorage]: ...
@overload
def all_to_all(
    x: Value, fmt: Fmt = ..., *, async_op: bool, **kw: Unpack[AllToAllOptions]
) -> GatheredStorage | Handle[GatheredStorage]: ...
@explaining(
    2, input_splits=_SENT, input_split_sizes=_SENT, output_splits=_GOT, output_split_sizes=_GOT
)
def all_to_all(
    x: Value,
    fmt: Fmt = None,
    *,
    splits: Sequence[int] | None = None,
    dim: int = 0,
    out: torch.Tensor | None = None,
    rounding: StochasticRounding | None = None,
    group: dist.ProcessGroup | None = None,
    async_op: bool = False,
    agree: bool = True,
) -> GatheredStorage | Handle[GatheredStorage]:
    """Cut `x` into one piece for each rank, and send each its piece, quantized.

    Args:
        x: A float32, float16 or bfloat16 tensor, or a storage.
        fmt: The format on the wire, such as "mxfp8".
        splits: The pieces' lengths; by default as `Shard` splits. Receivers need no sizes.
        dim: Along which `x` is cut, and the arriving pieces join.
        out: Also receives the decoded concatenation.
        rounding, group, async_op, agree: As for `all_gather`.

    Returns:
        A `GatheredStorage` of the pieces that came to this rank.

    Raises:
        MismatchError: On every rank, if the calls do not fit together or one has a bad argument.
    """
    with agreeing(comm := communicator(group), _AllToAll.name, agree) as ranks:
        args = Arguments(comm, x, fmt, out, Recipe(None, rounding))
        if args.is_list:
            raise TypeError("all_to_all takes one tensor; join the list and pass splits=")
        (dim,) = args.dims(dim)
        lengths = _checked_splits(splits, args.descriptors[0].shape[dim], comm.size)
        (source,) = args.split_inputs([dim], [lengths])
        agreed = ranks.agree(args.call(_AllToAll.name, [dim])._replace(splits=lengths))
        dtype = getattr(source, "dtype", None)
        lay_out = functools.partial(_lay_out, agreed, dtype, dim)
        collective = _AllToAll(args, agreed.topology, (agreed, dtype), lay_out)
        result = collective.run(x, [source], args.outs, async_op)
    collective.warn()
    return result


def exchange_rows(
    x: torch.Tensor,
    fmt: FormatLike,
    sent: Sequence[int],
    received: Sequence[int],
    group: dist.ProcessGroup,
) -> torch.Tensor:
    """Returns the decoded rows that arrive. All ranks know their sizes, so none need agree."""
    comm = communicator(group)
    args = Arguments(comm, x, fmt)
    (whole,) = args.descriptors
    if sum(sent) != x.shape[0] == sum(received):
        raise ValueError(
            f"input_splits must add up to {x.shape[0]}, but is {list(sent)}, while output_splits "
            "does; as in torch, output_splits comes first"
        )
    sent = _checked_splits(sent, x.shape[0], comm.size, "input_splits")
    if len(received) != comm.size or min(received) < 0 or received[comm.rank] != sent[comm.rank]:
        raise ValueError(
            f"output_splits must be {comm.size} lengths, one for each rank, with the "
            f"{sent[comm.rank]} rows that rank {comm.rank} sends itself, but is {list(received)}"
        )

    def lay_out(network: Network) -> Layout:
        outgoing = [whole.with_length(0, length) for length in sent]
        incoming = [whole.with_length(0, length) for length in received]
        messages = by_peer([slices(outgoing, 0, 0, whole.dtype)])
        return Layout([incoming], [0], functools.partial(exchange.all_to_all, network, messages))

    collective = _AllToAll(args, comm.assumed_topology(), (whole, sent, tuple(received)), lay_out)
    out = x.new_empty(collective.out_shapes[0])
    collective.run(x, args.inputs(), [out], async_op=False)
    collective.warn()
    return out


class _AllToAll(Gather):
    name = "all_to_all"


def _checked_splits(
    splits: Sequence[int] | None, length: int, size: int, name: str = "splits"
) -> tuple[int, ...]:
    if splits is None:
        return tuple(shard_lengths(length, size))
    lengths = tuple(map(operator.index, splits))
    if len(lengths) != size or min(lengths) < 0 or sum(lengths) != length:
        raise ValueError(
            f"{name} must be {size} lengths, one for each rank, that add up to {length}, "
            f"but is {list(lengths)}"
        )
    return lengths


def _lay_out(agreed: Agreement, dtype: torch.dtype | None, dim: int, network: Network) -> Layout:
    """`dtype` is that of the input, or None if its pieces come quantized."""
    (wholes,), splits, me = agreed.matched([dim]), [c.splits for c in agreed.calls], network.rank
    agreed.check_out_shapes(
        lambda rank: [wholes[me].with_length(dim, sum(cut[rank] for cut in splits)).shape]
    )
    incoming = [whole.with_length(dim, cut[me]) for whole, cut in zip(wholes, splits, strict=True)]
    pieces = [wholes[me].with_length(dim, length) for length in splits[me]]
    outgoing = by_peer([slices(pieces, dim, 0, dtype or wholes[me].dtype)])
    sizes = [
        [whole.with_length(dim, length).sections.nbytes for length in cut]
        for whole, cut in zip(wholes, splits, strict=True)
        if network.is_one_node
    ]
    stored = () if dtype else [0]
    calls = (dim, splits, [exchange.wire_stamp(whole) for whole in wholes]) if sizes else ()
    build = functools.partial(
        exchange.all_to_all, network, outgoing, stored=stored, sizes=sizes, calls=calls
    )
    return Layout([incoming], [dim], build)
