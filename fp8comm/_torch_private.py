"""Every private torch name that the collectives and adapters rely on."""

from typing import Any

import torch
import torch.distributed as dist


def profiler_is_on() -> bool:
    return torch.autograd.profiler._is_profiler_enabled


def group_by_name(name: str) -> dist.ProcessGroup:
    return dist.distributed_c10d._resolve_process_group(name)  # type: ignore[arg-type]


def init_fake_process_group(rank: int, world_size: int) -> None:
    """One rank of a job whose collectives move no data."""
    from torch.testing._internal.distributed.fake_pg import FakeStore  # Registers the backend.

    dist.init_process_group("fake", rank=rank, world_size=world_size, store=FakeStore())


def premultiplier(op: dist.ReduceOp) -> object:
    """The factor of a PREMUL_SUM op."""
    return op.__getstate__()[1]  # type: ignore[index]


# For tensor subclasses.

NO_TORCH_FUNCTION: Any = torch._C._disabled_torch_function_impl
make_wrapper_subclass = torch.Tensor._make_wrapper_subclass
tree_map_only: Any = torch.utils._pytree.tree_map_only


def written_arguments(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    """What the operator's schema says it writes to, with lists flattened."""
    return torch.utils._pytree.tree_leaves(
        [
            args[position] if position < len(args) else kwargs.get(argument.name)
            for position, argument in enumerate(op._schema.arguments)
            if argument.alias_info is not None and argument.alias_info.is_write
        ]
    )


def own_parameters(module: torch.nn.Module) -> dict[str, torch.nn.Parameter | None]:
    """The module's live table of parameters, and not a copy."""
    return module._parameters
