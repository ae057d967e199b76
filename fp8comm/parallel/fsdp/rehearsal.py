"""A registration's links, for "auto": FSDP's own calls on scratch tensors, stock and quantized."""

import collections
import functools
import math
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist

from fp8comm.formats import DTYPES, Format
from fp8comm.parallel.choosing import Link, Payload, Run, scratch
from fp8comm.parallel.fsdp.collective import UnitCollective
from fp8comm.parallel.gradients import Gradients
from fp8comm.parallel.handle import Hooks
from fp8comm.runtime import communicator


def links(collectives: Sequence[UnitCollective]) -> Iterator[Link]:
    """One link for each side and mesh. Meshes of the same ranks count as one."""
    by_link = collections.defaultdict(list)
    for collective in filter(lambda collective: collective.formats, collectives):
        mesh = tuple(tuple(communicator(group).global_ranks) for group in collective.unit.groups)
        by_link[collective.side, mesh].append(collective)
    for (side, _), members in by_link.items():
        first, unit = members[0], members[0].unit
        comms = [communicator(group) for group in unit.groups]
        payloads = [*filter(None, map(_payload, members))]
        rehearse = functools.partial(_rehearse, first)
        yield Link(side, first.whole, first.nodes, comms, unit.device, payloads, rehearse)


def _payload(collective: UnitCollective) -> Payload | None:
    """What the collective sends, all in the dtype of its largest float tensor."""
    side, held = collective.side, collective.unit.parameters
    positions = collective.positions(only_trainable=side != "weights")
    floats = [position for position in positions if collective._dtype(position) in DTYPES]
    if not floats:
        return None
    largest = max(floats, key=lambda position: math.prod(held[position].shard_shape))
    dtype, computed = collective._dtype(largest), held[largest].gather_dtype
    formats, shapes = [], []
    for position in positions:
        fmt, shape, _ = sent = collective._descriptor(position)
        if elements := sent.plain_bytes // dtype.itemsize:
            formats.append(fmt)
            shapes.append((elements,) if fmt.is_exact else tuple(shape))
    source = computed if side == "grads" and computed in DTYPES else dtype
    shards = 1 if side == "replicas" else collective.nodes.size
    return Payload(tuple(formats), tuple(shapes), dtype, source, shards)


def _rehearse(
    real: UnitCollective, payload: Payload, near_formats: Sequence[Format | None]
) -> list[Run]:
    comm, device, sizes = real.whole, real.unit.device, payload.sizes
    unit: Any = types.SimpleNamespace(
        device=device,
        parameters=[types.SimpleNamespace(shard_shape=shape) for shape in payload.shapes],
        comm=lambda side: real.stock,
        group_of=lambda side: comm.group,
        reducing=tuple(range(len(sizes))),
        is_resharded=False,
        has_accumulated=False,
    )
    names, kind = [str(position) for position in unit.reducing], type(real)
    options = (Gradients("exact", False, None, within_nodes=near) for near in near_formats)
    ours = [kind(Hooks(comm.group), unit, names, payload.formats, real.nodes, o) for o in options]
    run: Callable[..., list[torch.Tensor]]
    if real.side == "weights":
        run, tensors = _gather, scratch.shards(payload, comm, device)
    elif real.side == "grads":
        wholes = [size * comm.size for size in sizes]
        run, tensors = _scatter, scratch.addends(wholes, payload.source_dtype, comm, device)
    else:
        run, tensors = _all_reduce, scratch.addends([sum(sizes)], payload.dtype, comm, device)
    arguments = comm.group, tensors, payload.dtype
    return [functools.partial(run, collective, *arguments) for collective in (real.stock, *ours)]


def _gather(
    collective: Any, group: dist.ProcessGroup, shards: list[torch.Tensor], dtype: torch.dtype
) -> list[torch.Tensor]:
    sizes, ranks = [len(shard) for shard in shards], group.size()
    flat = collective.allocate((sum(sizes) * ranks,), dtype=dtype, device=shards[0].device)
    own, flat = torch.ops.fsdp.all_gather_copy_in(shards, flat, sizes, sum(sizes), group.rank())
    if work := collective(output_tensor=flat, input_tensor=own, group=group, async_op=False):
        work.wait()
    outs = [shard.new_empty(ranks, len(shard)) for shard in shards]
    torch.ops.fsdp.split_with_sizes_copy(flat.view(ranks, -1), sizes, dim=1, out=outs)
    return outs


def _scatter(
    collective: Any, group: dist.ProcessGroup, gradients: list[torch.Tensor], dtype: torch.dtype
) -> list[torch.Tensor]:
    elements, ranks = sum(map(len, gradients)), group.size()
    allocate = functools.partial(collective.allocate, dtype=dtype, device=gradients[0].device)
    flat, out = allocate((elements,)), allocate((elements // ranks,))
    torch.ops.fsdp.chunk_cat(gradients, 0, ranks, out=flat.view(ranks, -1))
    collective(output_tensor=out, input_tensor=flat, group=group, op=dist.ReduceOp.SUM)
    return [out]


def _all_reduce(
    collective: Any, group: dist.ProcessGroup, shards: list[torch.Tensor], dtype: torch.dtype
) -> list[torch.Tensor]:
    flat = shards[0].clone()
    collective(tensor=flat, group=group, op=dist.ReduceOp.SUM)
    return [flat]
