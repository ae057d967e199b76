"""Finds the FSDP2 and DDP models of a script that we do not control."""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks


def watch_first_forwards(found: Callable[[nn.Module], None]) -> None:
    """From now on, call `found` just before a model's first forward pass, with that model.

    It is the root of some FSDP units, a `DistributedDataParallel`, or a module under the composable
    `replicate`. The last two wait for a pass with gradients: one rank may evaluate them alone.
    Under `Join` a rank may never have a pass, so entering that counts as one.
    """
    from torch.distributed._composable.replicate import _ReplicateState
    from torch.distributed.fsdp._fully_shard._fsdp_state import FSDPState

    seen = weakref.WeakSet[nn.Module]()

    def is_new(model: nn.Module) -> bool:
        is_first = torch.is_grad_enabled() and model not in seen
        if is_first:
            seen.add(model)
        return is_first

    def before_fsdp(state: Any, module: nn.Module) -> None:
        if state._is_root is None:  # The root's first pass settles this for all units beneath it.
            found(module)

    def before_ddp(ddp: Any, *_: object) -> None:
        if _is_users(ddp) and is_new(ddp):
            found(ddp)

    def before_replicate(_: object, module: nn.Module) -> None:
        if is_new(module):
            found(module)

    _precede(FSDPState, "_pre_forward", before_fsdp)
    _precede(nn.parallel.DistributedDataParallel, "_pre_forward", before_ddp)
    _precede(nn.parallel.DistributedDataParallel, "join_hook", before_ddp)
    _precede(_ReplicateState, "forward_pre_hook", before_replicate)


def watch_new_ddp(built: Callable[[nn.Module], None]) -> None:
    """From now on, call `built` with each new `DistributedDataParallel`, as all its ranks do."""
    stock = nn.parallel.DistributedDataParallel.__init__

    @functools.wraps(stock)
    def build(ddp: Any, /, *args: Any, **kwargs: Any) -> None:
        stock(ddp, *args, **kwargs)
        if _is_users(ddp) and not ddp._use_python_reducer:
            built(ddp)

    nn.parallel.DistributedDataParallel.__init__ = build  # type: ignore[assignment]


def watch_ddp_hooks(takes: Callable[[Any, object, Callable[..., Any]], bool]) -> None:
    """From now on, offer `takes` each communication hook, after its model and its state.

    DDP gets those that it declines.
    """
    owner: Any = nn.parallel.DistributedDataParallel
    stock, stock_builtin = owner.register_comm_hook, owner._register_builtin_comm_hook

    @functools.wraps(stock)
    def register(ddp: Any, state: object, hook: Callable[..., Any]) -> None:
        ddp._check_comm_hook(hook)
        if not takes(ddp, state, hook):
            stock(ddp, state, hook)

    @functools.wraps(stock_builtin)
    def register_builtin(ddp: Any, comm_hook_type: Any) -> None:
        hook = getattr(default_hooks, f"{comm_hook_type.name.lower()}_hook")
        if not takes(ddp, ddp.process_group, hook):
            stock_builtin(ddp, comm_hook_type)

    owner.register_comm_hook, owner._register_builtin_comm_hook = register, register_builtin


def _is_users(ddp: Any) -> bool:
    return not isinstance(ddp.module, nn.ParameterList)  # `replicate` keeps such a DDP.


def _precede(owner: type, name: str, before: Callable[..., None]) -> None:
    stock, before = getattr(owner, name), torch.compiler.disable(before)

    def method(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        # DDP with its Python reducer compiles into one graph, which a call of ours would break.
        if not getattr(self, "_use_python_reducer", False):
            before(self, *args[:1])
        return stock(self, *args, **kwargs)

    # Dynamo would take the attributes of a disabled function as leave to skip its wrapper.
    setattr(owner, name, functools.update_wrapper(method, stock, updated=()))
