"""Tells whether a call comes from a module's forward or backward pass, for `during=`.

A forward pass is found on the call stack. A hook could not bracket it: FSDP gathers in one that it
puts before all others. A backward pass lasts from the first gradient of the module's outputs to the
end of that `backward()`.
"""

import functools
import sys
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from fp8comm._torch_private import group as torch_group
from fp8comm._torch_private import is_backward_running


class _Backward:
    """A backward pass in progress. Only autograd holds it, so one that fails disappears too."""


_backwards = weakref.WeakKeyDictionary[nn.Module, weakref.WeakSet[_Backward]]()
"""Each watched module's running backward passes. Kept here, so that the module still pickles."""


class ModulePasses:
    def __init__(self, module: nn.Module) -> None:
        # A sharded module holds its group, which torch's tables hold.
        self._modules = weakref.WeakSet(_with_forward(module))
        for watched in self._modules:
            if watched not in _backwards:
                _backwards[watched] = weakref.WeakSet()
                watched.register_forward_pre_hook(_put_resharding_last)
                watched.register_forward_hook(_watch_for_backward, prepend=True)
                watched.register_forward_hook(_reshard_after_evaluation)

    def is_running(self) -> bool:
        if is_backward_running() and any(_backwards[module] for module in self._modules):
            return True
        return any(module in self._modules for module in torch_group.modules_being_called())


def _with_forward(module: nn.Module) -> Iterator[nn.Module]:
    """The module, or the members of a container that cannot be called, such as a `ModuleList`."""
    if type(module).forward is not nn.Module.forward or "forward" in vars(module):
        yield module
    else:
        for child in module.children():
            yield from _with_forward(child)


@torch_group.outside_graphs
def _watch_for_backward(module: nn.Module, args: Any, output: Any) -> None:
    """Hook the outputs' gradients, ahead of FSDP's hooks, which gather."""
    if (running := _backwards.get(module)) is not None:
        for tensor in _differentiable(output):
            torch_group.prepend_hook(tensor, functools.partial(_begin_backward, running))


def _begin_backward(running: weakref.WeakSet[_Backward], grad: torch.Tensor) -> None:
    running.add(backward := _Backward())
    torch_group.call_after_backward(functools.partial(running.discard, backward))


@torch_group.outside_graphs
def _put_resharding_last(module: nn.Module, args: Any) -> None:
    torch_group.run_last(module, _reshard_after_evaluation)


@torch_group.outside_graphs
def _reshard_after_evaluation(module: nn.Module, args: Any, output: Any) -> None:
    """Drop the decoded weights that FSDP keeps, or an EMA or a checkpoint would copy them."""
    fsdp = sys.modules.get("torch.distributed.fsdp")
    if fsdp and module in _backwards and not (module.training and _differentiable(output)):
        for part in module.modules():
            if isinstance(part, fsdp.FSDPModule):
                part.reshard()
            elif isinstance(part, fsdp.FullyShardedDataParallel):
                torch_group.reshard_fsdp1(part)


def _differentiable(output: Any) -> list[torch.Tensor]:
    return [tensor for tensor in torch_group.tensors_in(output) if tensor.grad_fn is not None]
