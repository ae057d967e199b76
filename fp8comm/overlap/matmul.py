"""`all_gather_matmul` and `matmul_reduce_scatter`."""

import operator
from collections.abc import Callable, Sequence
from typing import Any, Literal, TypeVar, overload

import torch
import torch.distributed as dist

from fp8comm import storage
from fp8comm.collectives import Value, describe
from fp8comm.formats import FormatLike, get_format
from fp8comm.overlap import entries, scatter
from fp8comm.overlap.buffers import Userbuffers, check_tokens, max_tokens_of
from fp8comm.overlap.config import Route
from fp8comm.overlap.entries import BULK, PIPELINE, RING
from fp8comm.overlap.gather import Gathering
from fp8comm.overlap.jobs import Jobs
from fp8comm.overlap.pieces import Product, Split
from fp8comm.runtime import Call, agreeing, communicator
from fp8comm.wire import Descriptor

Products = TypeVar("Products", torch.Tensor, list[torch.Tensor])
Fmt = FormatLike | None
Storages = tuple[storage.QuantizedTensorStorage, ...]


@overload
def all_gather_matmul(
    x: Value, weight: Products, fmt: Fmt = ..., *, return_shards: Literal[True], **options: Any
) -> tuple[Products, Storages]: ...
@overload
def all_gather_matmul(
    x: Value, weight: storage.QuantizedTensorStorage, fmt: Fmt = ..., **options: Any
) -> Any: ...
@overload
def all_gather_matmul(x: Value, weight: Products, fmt: Fmt = ..., **options: Any) -> Products: ...
def all_gather_matmul(  # type: ignore[misc]
    x: Value,
    weight: Value | Sequence[Value],
    fmt: FormatLike | None = None,
    *,
    dim: int = 0,
    method: str = RING,
    beside: Callable[[], object] | None = None,
    buffers: Userbuffers | None = None,
    return_shards: bool = False,
    group: dist.ProcessGroup | None = None,
    agree: bool = True,
) -> torch.Tensor | list[torch.Tensor] | tuple[torch.Tensor | list[torch.Tensor], Storages]:
    """`all_gather(x, fmt, dim=dim).dequantize() @ weight`, multiplying while the shards travel.

    Args:
        x: This rank's tokens: a float32, float16 or bfloat16 tensor, or a storage.
        weight: A K×N matrix in the dtype of `x`, or a list of them. If it is quantized, as the
            `.t()` of an N×K storage, torch's scaled matmul multiplies the arriving bytes. Where
            torch has none for the formats and the device, both are decoded, with one warning.
        fmt: The format on the wire, such as "mxfp8".
        dim: The dimension of the tokens: any but the last.
        method: "ring_exchange" multiplies each shard while passing it on; "bulk" gathers first.
        beside: A function to call during the transfer, such as an independent matmul.
        buffers: `Userbuffers` to communicate in.
        return_shards: Also return every rank's storage. These view `buffers` until their next call.
        group, agree: As for `all_gather`.

    Returns:
        The product, or a list of them for a list; with `return_shards`, that and the storages.

    Raises:
        MismatchError: On every rank, if the calls do not fit together or one has a bad argument.
    """
    comm = communicator(group)
    with agreeing(comm, "all_gather_matmul", agree) as ranks:
        if isinstance(x, list | tuple):
            raise TypeError("all_gather_matmul takes one x; it is the weights that may be a list")
        source, shard = describe(x, fmt, "x")
        comm.check_device(source.device)
        weights: Sequence[Any] = weight if isinstance(weight, list | tuple) else [weight]
        operands = [storage.as_operand(w) or storage.check_input(w, "weight") for w in weights]
        _check_operands(source, operands, (x, *weights))
        dim = _token_dim(dim, shard.shape)
        if method == PIPELINE:
            raise ValueError(f"pipeline splits a reduce-scatter; a gather takes {RING} or {BULK}")
        entries.check_spelling("method", method, (RING, BULK))
        settings = _settings(source.device, dim, method, buffers, beside)
        stored = () if isinstance(source, torch.Tensor) else (0,)
        call = Call("all_gather_matmul", tuple(settings.items()), (shard,), stored)
        agreed = ranks.agree(call)
    split = Split(dim, agreed.lengths(dim))
    check_tokens(buffers, split.whole_shape(shard.shape)[:-1])

    jobs = Jobs(comm, source.device, agreed.topology, buffers, keeps_buffers=return_shards)
    with jobs.running(call.operation):
        route, is_plain = Route(shard.format, method), [torch.is_tensor(w) for w in operands]
        gathering = Gathering(jobs, source, split, route, decodes=all(is_plain))
        jobs.beside(beside)
        outs = gathering.multiply([(operand, None) for operand in operands], any(is_plain))
    result = outs if weights is weight else outs[0]
    return (result, tuple(map(gathering.shard, range(comm.size)))) if return_shards else result


def matmul_reduce_scatter(
    x: torch.Tensor,
    weight: torch.Tensor,
    fmt: FormatLike,
    *,
    dim: int = 0,
    method: str = PIPELINE,
    num_splits: int | None = None,
    beside: Callable[[], object] | None = None,
    buffers: Userbuffers | None = None,
    group: dist.ProcessGroup | None = None,
    agree: bool = True,
) -> torch.Tensor:
    """`reduce_scatter(x @ weight, fmt, dim=dim)`, sending each part while computing the next.

    Args:
        x: A float32, float16 or bfloat16 tensor of all tokens.
        weight: A K×N matrix in the dtype of `x`.
        method: "pipeline" sends `num_splits` parts, "ring_exchange" each rank's piece by itself,
            and "bulk" all at once.
        num_splits: For "pipeline": 1 to 64, by default 4.
        fmt, dim, beside, buffers, group, agree: As for `all_gather_matmul`.

    Returns:
        This rank's piece of the sum.

    Raises:
        MismatchError: On every rank, if the calls do not fit together or one has a bad argument.
    """
    comm = communicator(group)
    with agreeing(comm, "matmul_reduce_scatter", agree) as ranks:
        storage.check_input(x, "x")
        comm.check_device(x.device)
        _check_operands(x, [storage.check_input(weight, "weight")], (x, weight))
        dim = _token_dim(dim, x.shape)
        entries.check_spelling("method", method, (PIPELINE, RING, BULK))
        if method == PIPELINE:
            num_splits = entries.DEFAULT_SPLITS if num_splits is None else num_splits
            entries.check_num_splits(num_splits)
        elif num_splits is not None:
            raise ValueError(f"num_splits is for method pipeline, but the method is {method}")
        route, product = Route(get_format(fmt), method, num_splits), Product([(x, weight)])
        settings = _settings(x.device, dim, method, buffers, beside) | {"num_splits": num_splits}
        partial = Descriptor(get_format(fmt), product.shape, x.dtype)
        call = Call("matmul_reduce_scatter", tuple(settings.items()), (partial,))
        agreed = ranks.agree(call)
    agreed.lengths(None)  # Shapes, formats and dtypes must be equal.
    check_tokens(buffers, x.shape[:-1])

    with Jobs(comm, x.device, agreed.topology, buffers).running(call.operation) as jobs:
        split = Split.like_shard(product.shape, dim, comm.size)
        out = scatter.reduce_scatter(jobs, product, split, route)
        jobs.beside(beside)
    return out


def _token_dim(dim: int, shape: Sequence[int]) -> int:
    ndim = len(shape)
    if not -ndim <= operator.index(dim) < ndim or dim % ndim == ndim - 1:
        raise ValueError(
            f"dim must be one of the dimensions before the last, which the matmul sums over, "
            f"but is {dim} for shape {tuple(shape)}"
        )
    return operator.index(dim) % ndim


def _check_operands(x: Any, weights: Sequence[Any], as_given: Sequence[object]) -> None:
    for weight in weights:
        if len(weight.shape) != 2 or weight.shape[:1] != x.shape[-1:]:
            raise ValueError(
                f"x of shape {tuple(x.shape)} cannot be multiplied by a weight of shape "
                f"{tuple(weight.shape)}; for an nn.Linear's, pass weight.t()"
            )
        if (weight.dtype, weight.device) != (x.dtype, x.device):
            raise ValueError(
                f"the matmul runs in the dtype and on the device of x ({x.dtype}, {x.device}), "
                f"but weight is {weight.dtype} on {weight.device}"
            )
    if torch.is_grad_enabled() and any(getattr(t, "requires_grad", False) for t in as_given):
        raise ValueError(
            "autograd cannot follow this function; call it under torch.no_grad(), or use "
            "fp8comm.ColwiseParallel and fp8comm.RowwiseParallel, which have a backward"
        )


def _settings(
    device: torch.device, dim: int, method: str, buffers: Userbuffers | None, beside: object
) -> dict[str, Any]:
    """Check `buffers` and `beside`, and return the settings that all ranks must share."""
    if beside is not None and not callable(beside):
        raise TypeError(f"beside must be a function, but is {type(beside).__name__}")
    max_tokens = max_tokens_of(buffers)
    check_tokens(buffers)
    return {"device type": device.type, "dim": dim, "method": method, "max_tokens": max_tokens}
