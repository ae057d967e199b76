"""Every private torch name that the collectives and adapters rely on."""

import torch
import torch.distributed as dist


def profiler_is_on() -> bool:
    return torch.autograd.profiler._is_profiler_enabled


def group_by_name(name: str) -> dist.ProcessGroup:
    return dist.distributed_c10d._resolve_process_group(name)  # type: ignore[arg-type]


def premultiplier(op: dist.ReduceOp) -> object:
    """The factor of a PREMUL_SUM op."""
    return op.__getstate__()[1]  # type: ignore[index]
