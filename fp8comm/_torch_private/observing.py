"""Ways to watch a job from outside: its collectives, its allocations and its optimizer."""

import contextlib
import functools
import itertools
import traceback
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist

from fp8comm._torch_private import is_real

Listener = Callable[[str, dist.ProcessGroup, int], None]
"""Takes a collective's name, its group, and the bytes that this rank gives it."""

_COLLECTIVES = {
    "allreduce_": ("all_reduce", 0),
    "allreduce_coalesced_": ("all_reduce", 0),
    "allgather_": ("all_gather", 1),
    "_allgather_base_": ("all_gather", 1),
    "allgather_coalesced_": ("all_gather", 1),
    "allgather_into_tensor_coalesced_": ("all_gather", 1),
    "reduce_scatter_": ("reduce_scatter", 1),
    "_reduce_scatter_base_": ("reduce_scatter", 1),
    "reduce_scatter_tensor_coalesced_": ("reduce_scatter", 1),
    "alltoall_": ("all_to_all", 1),
    "alltoall_base_": ("all_to_all", 1),
    "broadcast_": ("broadcast", 0),
    "reduce_": ("reduce", 0),
    "gather_": ("gather", 1),
    "scatter_": ("scatter", 1),
    "send": ("send", 0),
}
"""Each c10d operator that sends, with its usual name and the position of its input.

The process group is the argument after that.
"""
_KEY = torch._C.DispatchKey.BackendSelect
_MAX_TRACED = 1 << 20
"""Allocator events. A block stays open for good if the job abandons its optimizer."""
_listeners: list[Listener] = []
_libraries: list[torch.library.Library] = []


@contextlib.contextmanager
def watching_collectives(listener: Listener) -> Iterator[None]:
    """Call `listener` before each collective of this process, on the thread that starts it.

    Python, C++ and compiled callers all pass through the dispatcher. A dispatch mode would see
    only one thread, and would change what `torch.compile` does; so this adds kernels under a key
    that every call has, and that these operators do not use.
    """
    if not _listeners:
        _libraries.append(library := torch.library.Library("c10d", "IMPL"))
        for name in filter(functools.partial(hasattr, torch.ops.c10d), _COLLECTIVES):
            library.impl(name, _kernel(name), _KEY.name, with_keyset=True)
    _listeners.append(listener)
    try:
        yield
    finally:
        _listeners.remove(listener)
        if not _listeners:
            _libraries.pop()._destroy()


def _kernel(name: str) -> Callable[..., Any]:
    op, (operation, position) = getattr(torch.ops.c10d, name).default, _COLLECTIVES[name]

    @torch.compiler.disable
    def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
        inputs = torch.utils._pytree.tree_leaves(args[position])
        inputs = [tensor._values() if tensor.is_sparse else tensor for tensor in inputs]
        if all(map(is_real, inputs)):
            group = dist.ProcessGroup.unbox(args[position + 1])
            for listener in list(_listeners):
                listener(operation, group, sum(tensor.nbytes for tensor in inputs))
        return op.redispatch(keys.remove(_KEY), *args, **kwargs)

    return kernel


@contextlib.contextmanager
def tracing_cuda_peak(device: torch.device, report: Callable[[int], None]) -> Iterator[None]:
    """Report the most bytes that tensors held in the block, without resetting torch's own peak.

    Nothing is reported if the user is recording allocations, if the allocator cannot, or if the
    block has a million events or more.
    """
    memory: Any = torch.cuda.memory
    if torch.cuda.get_allocator_backend() != "native" or torch._C._cuda_isHistoryEnabled():
        yield
        return
    start = torch.cuda.memory_allocated(device)
    memory._record_memory_history("all", context=None, max_entries=_MAX_TRACED, clear_history=True)
    try:
        yield
        trace = memory._snapshot(device)["device_traces"][device.index]
    finally:
        memory._record_memory_history(None)
    if len(trace) >= _MAX_TRACED:  # Its start has been overwritten.
        return
    signs = {"alloc": 1, "free_requested": -1}
    changes = (signs.get(entry["action"], 0) * entry["size"] for entry in trace)
    report(max(itertools.accumulate(changes, initial=start)))


def is_in_outer_step(optimizer: torch.optim.Optimizer) -> bool:
    """Whether a step hook was called by a parent class's `step`, and will be called again."""
    steps = (
        frame.f_code.co_name == "wrapper"
        and frame.f_globals.get("__name__") == "torch.optim.optimizer"
        and frame.f_locals.get("self") is optimizer
        for frame, _ in traceback.walk_stack(None)
    )
    return sum(steps) > 1
