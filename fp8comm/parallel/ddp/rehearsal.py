"""DDP's link, for "auto": a bucket's all-reduce on scratch tensors, stock and quantized."""

import functools
from collections.abc import Iterable, Mapping, Sequence

import torch
import torch.distributed as dist

from fp8comm import exchange
from fp8comm.exchange import Scaling, Sums, Topology
from fp8comm.formats import Format
from fp8comm.parallel import shares
from fp8comm.parallel.choosing import Link, Payload, Run, scratch
from fp8comm.parallel.selection import Named
from fp8comm.runtime import Communicator, Job


def link(
    comm: Communicator,
    nodes: Topology,
    device: torch.device,
    formats: Mapping[Named, Format],
    buckets: Iterable[Sequence[Named]],
) -> Link:
    payloads = []
    for members in buckets:
        shapes = tuple(tuple(named.parameter.shape) for named in members)
        dtype = members[0].parameter.dtype
        payloads.append(Payload(tuple(map(formats.__getitem__, members)), shapes, dtype, dtype))
    rehearse = functools.partial(_rehearse, comm, nodes, device)
    return Link("grads", comm, nodes, [comm], device, payloads, rehearse)


def _rehearse(
    comm: Communicator,
    nodes: Topology,
    device: torch.device,
    payload: Payload,
    near_formats: Sequence[Format | None],
) -> list[Run]:
    dtype, queue = payload.dtype, comm.queue(device)
    (gradients,) = scratch.addends([sum(payload.sizes)], dtype, comm, device)
    pairs = zip(payload.formats, payload.shapes, strict=True)
    divided = (shares.by_rows(fmt, shape, dtype, comm.size) for fmt, shape in pairs)
    parts = shares.in_one_buffer(shares.balanced(divided, comm.size), comm.size)

    def stock() -> list[torch.Tensor]:
        dist.all_reduce(bucket := gradients.clone(), group=comm.group)
        return [bucket]

    def quantized(near: Format | None) -> Run:
        network, sums = comm.network(queue, nodes, near), Sums((dtype,), Scaling())
        reduce = exchange.all_reduce(network, parts, [dtype], sums, dtype)

        def run() -> list[torch.Tensor]:
            bucket = gradients.clone()
            job = Job(queue, reduce, [bucket], [bucket], in_place=True)
            return job.submit("ddp_all_reduce", [bucket], True).wait()

        return run

    return [stock, *map(quantized, near_formats)]
