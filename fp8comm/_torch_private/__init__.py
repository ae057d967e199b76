"""All uses of torch's private names, so that a new torch can break only this package."""

import contextlib
import copy
import traceback
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.utils import _python_dispatch

profiler_is_on = torch._C._autograd._profiler_enabled


def group_by_name(name: str) -> dist.ProcessGroup:
    return dist.distributed_c10d._resolve_process_group(name)  # type: ignore[arg-type]


def group_members(group: dist.ProcessGroup) -> tuple[list[int], dict[str, str]]:
    """A group's global ranks, and its backend for each type of device.

    A group that was built by hand has no global ranks, so its own are used. NCCL is always "nccl":
    later versions of torch also call it "nccl2", "nccl-lazy", "nccl-legacy" or "nccl4py".
    """
    if group in dist.distributed_c10d._world.pg_map:
        pairs = (pair.split(":") for pair in dist.get_backend_config(group).split(","))
        ranks, backends = dist.get_process_group_ranks(group), dict(pairs)
    else:
        ranks = list(range(group.size()))
        backends = {kind.type: backend_of(group, kind.type).name() for kind in group._device_types}
    return ranks, {
        kind: "nccl" if name.startswith("nccl") else name for kind, name in backends.items()
    }


def group_name(group: dist.ProcessGroup) -> str:
    """The name by which a custom op finds the group. One that was built by hand is given a name."""
    if not torch.compiler.is_compiling() and group not in dist.distributed_c10d._world.pg_map:
        name = group.group_name or f"fp8comm-{id(group)}"
        try:
            group_by_name(name)
        except RuntimeError:
            group._set_group_name(name)  # type: ignore[arg-type]
            torch._C._distributed_c10d._register_process_group(name, group)  # type: ignore[arg-type]
    return group.group_name


class _WatchedRanks(dict[int, int]):
    """Unlike a plain dict, it takes a weak reference."""


def when_destroyed(group: dist.ProcessGroup, callback: Callable[[], None]) -> None:
    """Call back from `destroy_process_group`; for a group that was built by hand, when it is freed.

    Meshes and models keep a destroyed group alive, so this watches torch's own record of it.
    """
    records = dist.distributed_c10d._world.pg_group_ranks
    if type(records.get(group)) is dict:
        records[group] = _WatchedRanks(records[group])  # Replacing it again would call back.
    weakref.finalize(records.get(group, group), callback).atexit = False


def compares_calls(group: dist.ProcessGroup) -> bool:
    """Whether TORCH_DISTRIBUTED_DEBUG=DETAIL has wrapped the group's CPU backend."""
    return hasattr(group._get_backend(torch.device("cpu")), "wrapped_pg")


def timeout(group: dist.ProcessGroup, device: torch.device) -> float:
    return backend_of(group, device.type).options._timeout.total_seconds()


def is_in_ddp_broadcast() -> bool:
    """Whether DDP's broadcast of parameters or buffers is on the call stack."""
    callers = ("_sync_params_and_buffers", "_distributed_broadcast_coalesced")
    return any(frame.f_code.co_name in callers for frame, _ in traceback.walk_stack(None))


def symmetric_memory() -> Any:
    return torch._C._distributed_c10d._SymmetricMemory


@contextlib.contextmanager
def sm_carveout(count: int) -> Iterator[None]:
    """Make torch's persistent and cuBLASLt matmuls leave this many SMs free."""
    previous = torch._C._get_sm_carveout_experimental()
    torch._C._set_sm_carveout_experimental(max(count, previous or 0))
    try:
        yield
    finally:
        torch._C._set_sm_carveout_experimental(previous)


def backend_of(group: dist.ProcessGroup, device_type: str) -> Any:
    backend = group._get_backend(torch.device(device_type))
    return getattr(backend, "wrapped_pg", backend)


def p2p_op(
    op: Callable[..., Any], tensor: torch.Tensor, group: dist.ProcessGroup, peer: int, tag: int
) -> dist.P2POp:
    """A `P2POp` for a group rank. torch's constructor needs a global rank, which may not exist."""
    made = object.__new__(dist.P2POp)
    vars(made).update(op=op, tensor=tensor, group=group, peer=peer, group_peer=peer, tag=tag)
    return made


def init_fake_process_group(rank: int, world_size: int) -> None:
    """One rank of a job whose collectives move no data."""
    from torch.testing._internal.distributed.fake_pg import FakeStore  # Registers the backend.

    dist.init_process_group("fake", rank=rank, world_size=world_size, store=FakeStore())


def all_to_all_with_autograd(x: torch.Tensor, received: Any, sent: Any, group: Any) -> torch.Tensor:
    """torch's differentiable `all_to_all_single`, which expert-parallel layers call."""
    from torch.distributed._functional_collectives import all_to_all_single_autograd

    return all_to_all_single_autograd(x, received, sent, group)


def declare_effect(op: Any) -> None:
    """Tell the compiler never to drop a call of this custom op."""
    op.register_effect(torch._library.effects.EffectType.ORDERED)


def premultiplier(op: dist.ReduceOp) -> object:
    """The factor of a PREMUL_SUM op."""
    return op.__getstate__()[1]  # type: ignore[index]


class ScaledOperand(NamedTuple):
    """One side of `torch.nn.functional.scaled_mm`."""

    codes: torch.Tensor
    scales: list[torch.Tensor]
    recipes: list[Any]
    swizzles: list[Any]


def scaled_mm(
    a: ScaledOperand, b: ScaledOperand, dtype: torch.dtype, out: torch.Tensor | None = None
) -> torch.Tensor:
    """`torch.nn.functional.scaled_mm`, with the `out` that it lacks."""
    into: dict[str, Any] = {} if out is None else {"out": out}
    if a.recipes == b.recipes and a.recipes[0].name in ("TensorWise", "RowWise"):
        # In torch 2.11 only the older operator runs on the CPU.
        return torch._scaled_mm(a.codes, b.codes, a.scales[0], b.scales[0], out_dtype=dtype, **into)
    sides: list[Any] = []
    for _, scales, recipes, swizzles in (a, b):
        sides += scales, [recipe.value for recipe in recipes], [way.value for way in swizzles]
    return torch._scaled_mm_v2(a.codes, b.codes, *sides, None, dtype, **into)  # type: ignore[call-arg]


# For tensor subclasses.

FakeTensor = torch._subclasses.FakeTensor
NO_TORCH_FUNCTION: Any = torch._C._disabled_torch_function_impl
make_wrapper_subclass = torch.Tensor._make_wrapper_subclass
tree_map_only: Any = torch.utils._pytree.tree_map_only


def is_real(tensor: torch.Tensor) -> bool:
    """Whether `data_ptr()` is an address, which it is not for fake, meta and wrapper tensors."""
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__ or tensor.is_meta:
        return False
    try:
        tensor.untyped_storage().data_ptr()
    except RuntimeError:  # The tensors of torch.func's transforms have the plain type.
        return False
    return True


def is_shape_only(tensor: torch.Tensor) -> bool:
    """Whether work on this tensor needs no values: it is meta or fake, or `FakeTensorMode` is on.

    False while a graph is traced: work that is skipped then would be missing from the graph.
    """
    if tensor.is_meta:
        return True
    mode, keys = torch._C._get_dispatch_mode, torch._C._TorchDispatchModeKey
    if not isinstance(tensor, FakeTensor) and mode(keys.FAKE) is None:
        return False
    return mode(keys.PROXY) is None and not torch.compiler.is_compiling()


def real_tensors() -> contextlib.AbstractContextManager[Any]:
    """Turns `FakeTensorMode` off."""
    return torch._subclasses.fake_tensor.unset_fake_temporarily()


increment_version = torch._C._increment_version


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


def own_tables(module: torch.nn.Module) -> list[Any]:
    """The dicts and sets that hold a module's attributes and its own tensors."""
    return [vars(module), module._parameters, module._buffers, module._non_persistent_buffers_set]


def own_modules(module: torch.nn.Module) -> dict[str, Any]:
    """The module's live table of children, which takes any name."""
    return module._modules


# For tensor parallelism.


def version(tensor: torch.Tensor) -> int:
    """The tensor's version counter, which grows with every write in place."""
    return tensor._version


def hooks_of_style(style: Any, mesh: Any) -> list[Any]:
    """The forward pre-hook, and any forward hook, of the torch style that `style` is or extends."""
    kind: Any = next(base for base in type(style).__mro__ if base.__module__.startswith("torch."))
    style = copy.copy(style)
    style.src_data_rank, style.with_kwargs = None, True
    # On the real module, torch would replace the parameters that an optimizer holds.
    stand_in = kind._apply(style, torch.nn.Linear(1, 1, device="meta"), mesh)
    return [*stand_in._forward_pre_hooks.values(), *stand_in._forward_hooks.values()]


def replace_pre_hook(module: torch.nn.Module, handle_id: int, hook: Any) -> None:
    """Replace a forward pre-hook, keeping its position among the module's hooks."""
    module._forward_pre_hooks[handle_id] = hook


def split_factor(placement: Any) -> int:
    """How many parts a `_StridedShard` cuts a dimension into before sharding; 1 for a `Shard`."""
    return int(getattr(placement, "split_factor", 1))


# For DDP.


def is_backward_running() -> bool:
    """Whether autograd's engine has called this code, as it calls hooks and recomputations."""
    return torch._C._current_graph_task_id() != -1


def unseen_by_checkpoints() -> contextlib.AbstractContextManager[Any]:
    """Hides operators from selective checkpointing, which would replay their results for others."""
    modes = _python_dispatch._get_current_dispatch_mode_stack()
    is_seen = any(type(mode).__module__ == "torch.utils.checkpoint" for mode in modes)
    if is_seen and not torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE):
        return _python_dispatch._disable_current_modes()
    return contextlib.nullcontext()


def ddp_hook_states(ddp: Any) -> list[object]:
    """The state of each communication hook that a `DistributedDataParallel` has."""
    return [state for _, state in getattr(ddp, "_comm_hooks", ())]


def ddp_reduces_in_python(ddp: Any) -> bool:
    return bool(ddp._use_python_reducer)


def ddp_averages_over_fewer(ddp: Any) -> bool:
    """Whether `join` has been told to divide by the number of ranks that still have input."""
    is_joining = ddp is not None and ddp._join_config.enable
    return is_joining and not getattr(ddp, "_divide_by_initial_world_size", True)


def ddp_parameters(ddp: Any) -> tuple[set[torch.Tensor], set[torch.Tensor]]:
    """The parameters in DDP's buckets, and those whose all-reduce DDP delays."""
    build = getattr(ddp, "_build_params_for_reducer", None) or ddp._build_parameters_for_reducer
    return set(build()[0]), set(ddp._delay_all_reduce_params)


def ddp_modules(model: torch.nn.Module) -> list[torch.nn.Module]:
    """Each `DistributedDataParallel` in `model`, and each module under composable `replicate`."""
    from torch.distributed._composable.replicate import DDP

    kinds = torch.nn.parallel.DistributedDataParallel, DDP
    return [module for module in model.modules() if isinstance(module, kinds)]


def ddp_under_replicate(module: torch.nn.Module) -> Any:
    """The `DistributedDataParallel` that the composable `replicate` keeps for its module."""
    from torch.distributed._composable.replicate import replicate

    state = replicate.state(module)  # type: ignore[attr-defined]
    if not state.has_initialized:
        state.lazy_init()  # Otherwise its first forward pass would.
    return state._ddp
