"""A `Link.rehearse` for hooks that replace one plain call of torch.distributed by one exchange."""

import functools
from collections.abc import Callable, Sequence

import torch
import torch.distributed as dist

from fp8comm.exchange import Exchange, Network, Topology
from fp8comm.formats import Format
from fp8comm.parallel.choosing import scratch
from fp8comm.parallel.choosing.link import Payload, Run
from fp8comm.runtime import Communicator, Job

_STOCK = {
    "all_gather": getattr(dist, "all_gather_single", dist.all_gather_into_tensor),
    "all_to_all": dist.all_to_all_single,
    "reduce_scatter": getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor),
}


def rehearse(
    operation: str,
    lay_out: Callable[[Network, Payload], Exchange],
    comm: Communicator,
    nodes: Topology,
    device: torch.device,
    payload: Payload,
    near_formats: Sequence[Format | None],
) -> list[Run]:
    """Torch's `operation` on one flat tensor, then the exchange for each of `near_formats`."""
    queue, whole = comm.queue(device), sum(payload.sizes) * payload.shards
    if operation == "all_gather":
        (x,) = scratch.shards(payload, comm, device)
    elif operation == "all_to_all":
        (x,) = scratch.shards(payload._replace(shapes=((whole,),)), comm, device)
    else:
        (x,) = scratch.addends([whole], payload.dtype, comm, device)

    def run(exchange: Exchange | None) -> list[torch.Tensor]:
        if operation == "all_reduce":
            out = given = x.clone()
        else:
            out, given = x.new_empty(payload.sizes if operation == "reduce_scatter" else whole), x
        if exchange is not None:
            job = Job(queue, exchange, [given], [out], in_place=out is given)
            job.submit(operation, None, True).wait()
        elif operation == "all_reduce":
            dist.all_reduce(out, group=comm.group)
        else:
            _STOCK[operation](out, given, group=comm.group)
        return [out]

    ours = [lay_out(comm.network(queue, nodes, near), payload) for near in near_formats]
    return [functools.partial(run, exchange) for exchange in (None, *ours)]
