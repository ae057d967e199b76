"""Ranks compare a registration once, so that its hooks need no agreement at each step."""

from collections.abc import Callable, Mapping, Sequence

import torch
from torch import nn

from fp8comm.exchange import Topology, consecutive
from fp8comm.runtime import Agreeing, Call, Setting

Settings = Mapping[str, Setting]
observers: list[Callable[[nn.Module, str], None]] = []
"""Each is told of a model, and the function's name, before anything registers that model."""


def has_fsdp1(model: nn.Module) -> bool:
    # Imported here because it is slow, and whoever has such a model has paid for it already.
    from torch.distributed.fsdp import FullyShardedDataParallel

    return any(isinstance(module, FullyShardedDataParallel) for module in model.modules())


def check_model(model: nn.Module, operation: str) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"{operation} takes a module, but got {type(model).__name__}")
    if has_fsdp1(model):
        raise TypeError(
            "FullyShardedDataParallel (FSDP1) is not supported; shard the model with "
            "torch.distributed.fsdp.fully_shard, then call register_fsdp"
        )
    for observer in observers:
        observer(model, operation)


def changed_internals(wrapper: str, cause: object) -> RuntimeError:
    """The error for a torch whose "FSDP" or "DDP" differs from the releases that we know."""
    return RuntimeError(
        f"{wrapper} in torch {torch.__version__} does not work as fp8comm expects: {cause}. "
        "Upgrade fp8comm, or use a torch from 2.11 to 2.16"
    )


def agree(ranks: Agreeing, settings: Settings, details: Sequence[Settings]) -> list[Topology]:
    """Compare `settings`, and one entry of `details`, in each group. Returns their topologies."""
    call, per_node = Call(ranks.operation, tuple(settings.items())), settings.get("ranks_per_node")
    found = [ranks.agree(call, detail).topology for detail in details]
    return [consecutive(comm.size, per_node) for comm in ranks.comms] if per_node else found
