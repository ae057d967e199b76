"""The private torch names that a process group written in Python relies on."""

import functools
import itertools
import sys
import types
import weakref
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from fp8comm._torch_private import backend_of, group_name, is_real, when_destroyed

Class = TypeVar("Class", bound=type)
_c10d: Any = dist.distributed_c10d
_wrapper_numbers = weakref.WeakKeyDictionary[dist.ProcessGroup, Iterator[int]]()


def register_wrapper(wrapper: Any, inner: Any) -> None:
    """Register a Python group with `inner`'s ranks and backends, until `inner` is destroyed."""
    world, kinds, stem = _c10d._world, _c10d.Backend.backend_type_map, group_name(inner)
    # Compiled code is cached by this name, so it should be the same in every run.
    name = f"{stem}-fp8comm-{next(_wrapper_numbers.setdefault(inner, itertools.count()))}"
    custom = dist.ProcessGroup.BackendType.CUSTOM
    # First, since registering a backend gives it the wrapper's device.
    wrapper.bound_device_id, wrapper._name = inner.bound_device_id, name
    for device in inner._device_types:
        kind = kinds.get(backend_of(inner, device.type).name(), custom)
        wrapper._register_backend(device, kind, inner._get_backend(device))
    _c10d._register_process_group(name, wrapper)
    if inner not in world.pg_map:
        return
    for table in (world.pg_map, world.pg_backend_config):
        table[wrapper] = table[inner]
    world.pg_names[wrapper], world.pg_to_tag[wrapper] = name, f"user:{name}"
    world.tags_to_pg[f"user:{name}"] = [wrapper]
    world.pg_group_ranks[wrapper] = dict(world.pg_group_ranks[inner])
    when_destroyed(inner, functools.partial(_destroy_wrapper, weakref.ref(wrapper)))


def _destroy_wrapper(reference: "weakref.ref[Any]") -> None:
    # If the world is being destroyed, torch has emptied this table, and empties the others next.
    wrapper: Any = reference()
    if wrapper in _c10d._world.pg_map:
        dist.destroy_process_group(wrapper)
        _c10d._world.tags_to_pg.pop(f"user:{wrapper._name}", None)


def never_compiled(cls: Class) -> Class:
    """Keep Dynamo out of the class's methods, and of all that they call.

    Unlike `torch.compiler.disable`, this neither imports Dynamo nor adds to a call's time.
    """
    frames: Any = torch._C._dynamo.eval_frame
    skip = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.SKIP)
    for method in vars(cls).values():
        if isinstance(method, types.FunctionType):
            frames.set_code_exec_strategy(method.__code__, skip)
    return cls


outside_graphs = torch._disable_dynamo
"""`torch.compiler.disable`, but it imports Dynamo only at the first call."""


def _is_functional_result(tensor: torch.Tensor) -> bool:
    # Importing it is slow, and whoever has such a tensor has done so.
    functional = sys.modules.get("torch.distributed._functional_collectives")
    return functional is not None and isinstance(tensor, functional.AsyncCollectiveTensor)


def has_plain_memory(tensor: Any) -> bool:
    """Whether `awaited(tensor)` is a tensor with an address."""
    return is_real(tensor.elem if _is_functional_result(tensor) else tensor)


def awaited(tensor: Any) -> torch.Tensor:
    """The tensor itself, or the plain one that a functional collective's result waits for."""
    return tensor.trigger_wait() if _is_functional_result(tensor) else tensor


def graphs_may_wait() -> bool:
    """Whether compiled code may be what waits for an eager collective, through `wait_tensor`."""
    return torch._C._distributed_c10d._allow_inflight_collective_as_graph_input()


def register_work(tensor: torch.Tensor, work: dist.Work) -> None:
    torch._C._distributed_c10d._register_work(tensor, work)


def wait_tensor(tensor: torch.Tensor) -> None:
    """Wait for the works that are registered for the tensor, and forget them."""
    torch.ops._c10d_functional.wait_tensor(tensor)


def modules_being_called() -> Iterator[torch.nn.Module]:
    """The modules whose forward pass or hooks this thread is in, from the innermost out."""
    frame: types.FrameType | None = sys._getframe()
    while frame is not None:
        if frame.f_code is torch.nn.Module._wrapped_call_impl.__code__:
            yield frame.f_locals["self"]
        frame = frame.f_back


def call_after_backward(callback: Callable[[], None]) -> None:
    """Call `callback` when the running backward pass ends, unless that pass fails."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def prepend_hook(tensor: torch.Tensor, hook: Callable[[torch.Tensor], None]) -> None:
    """As `Tensor.register_hook`, but it runs before the hooks that are there."""
    ours = tensor.register_hook(hook).id
    hooks: Any = tensor._backward_hooks
    for key in [key for key in hooks if key != ours]:
        hooks[key] = hooks.pop(key)  # Autograd ignores `move_to_end`.


def tensors_in(output: object) -> Iterator[torch.Tensor]:
    """The tensors in nested lists, tuples, dicts and dataclasses."""
    return iter(torch.nn.parallel.distributed._find_tensors(output))


def run_last(module: torch.nn.Module, forward_hook: Callable[..., Any]) -> None:
    """Move one of the module's forward hooks behind those that were registered since."""
    hooks: Any = module._forward_hooks
    for key in [key for key, hook in hooks.items() if hook is forward_hook]:
        hooks.move_to_end(key)


def reshard_fsdp1(unit: Any) -> None:
    """Free the gathered weights of a `FullyShardedDataParallel`, if it still holds them."""
    handle = unit._handle
    if handle is not None and not handle.needs_unshard() and handle.uses_sharded_strategy:
        handle.reshard(free_unsharded_flat_param=True)
        handle.post_reshard()
