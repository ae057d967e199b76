"""A framework's traffic on one group, and its calls on scratch tensors, which "auto" times."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist

from fp8comm.exchange import Scaling, Topology
from fp8comm.formats import Format, ceil_div
from fp8comm.parallel.choosing import Link, Payload, Run, scratch
from fp8comm.parallel.group import flat
from fp8comm.parallel.group.flat import Flat
from fp8comm.parallel.group.group import MIN_BYTES
from fp8comm.runtime import Communicator, Job

_STOCK = {
    "all_gather": getattr(dist, "all_gather_single", dist.all_gather_into_tensor),
    "all_to_all": dist.all_to_all_single,
    "reduce_scatter": getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor),
}


class Channel(NamedTuple):
    """The collectives by which a framework sends one kind of tensor on one group."""

    name: str
    side: str
    """One of "weights", "grads" and "replicas"."""
    group: dist.ProcessGroup
    operations: tuple[str, ...]
    """As `QuantizedGroup` names them. The first is the usual one, which is timed."""
    sizes: Sequence[int]
    """The elements in each call of one pass over the model, with all ranks' shares."""
    dtype: torch.dtype


def buckets(elements: int, limit: int) -> list[int]:
    """The sizes of the calls that send this many elements, at most `limit` at a time."""
    count = ceil_div(elements, max(limit, 1))
    return [ceil_div(elements, count)] * count if count else []


def link(
    channel: Channel,
    fmt: Format,
    comm: Communicator,
    nodes: Topology,
    mesh: list[Communicator],
    device: torch.device,
) -> Link:
    dtype = channel.dtype
    payloads = [
        Payload((fmt,), ((ceil_div(size, comm.size),),), dtype, dtype, comm.size)
        for size in channel.sizes
        if size * dtype.itemsize >= MIN_BYTES
    ]
    rehearse = functools.partial(_rehearse, channel.operations[0], comm, nodes, device)
    return Link(channel.side, comm, nodes, mesh, device, payloads, rehearse)


def _rehearse(
    operation: str,
    comm: Communicator,
    nodes: Topology,
    device: torch.device,
    payload: Payload,
    near_formats: Sequence[Format | None],
) -> list[Run]:
    (share,), dtype, queue = payload.sizes, payload.dtype, comm.queue(device)
    whole, shares = share * comm.size, Flat((share,) * comm.size, dtype)
    layout: tuple[object, ...]
    if operation == "all_gather":
        (x,), layout = scratch.shards(payload, comm, device), ((shares,),)
    elif operation == "all_to_all":
        (x,) = scratch.shards(payload._replace(shapes=((whole,),)), comm, device)
        layout = shares, shares, MIN_BYTES
    else:
        (x,), layout = scratch.addends([whole], dtype, comm, device), ((shares,), Scaling())

    def operands() -> tuple[torch.Tensor, torch.Tensor]:
        if operation == "all_reduce":
            return (copy := x.clone()), copy
        return x.new_empty(share if operation == "reduce_scatter" else whole), x

    def stock() -> list[torch.Tensor]:
        out, given = operands()
        if operation == "all_reduce":
            dist.all_reduce(out, group=comm.group)
        else:
            _STOCK[operation](out, given, group=comm.group)
        return [out]

    def quantized(near: Format | None) -> Run:
        network = comm.network(queue, nodes, near)
        steps = getattr(flat, operation)(network, payload.formats[0], *layout)

        def run() -> list[torch.Tensor]:
            out, given = operands()
            job = Job(queue, steps, [given], [out], in_place=out is given)
            return job.submit(f"group_{operation}", [out], True).wait()

        return run

    return [stock, *map(quantized, near_formats)]
