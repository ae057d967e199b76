"""FSDP2's private state: its units, their parameters, and the comms that they call."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist

from fp8comm._torch_private import is_backward_running, is_real


class FSDPParameter:
    """One parameter of an FSDP2 unit. An incompatible torch already fails in the constructor."""

    def __init__(self, raw: Any) -> None:
        self._raw = raw
        info = raw._module_info
        self.owners: list[tuple[torch.nn.Module, str]] = [
            (info.module, info.param_name),
            *zip(info.shared_modules, info.shared_param_names, strict=True),
        ]
        self.shard_shape = tuple(raw.padded_sharded_param_size)
        self.shard_dim: int = raw.fsdp_placement.dim
        self.whole_length: int = raw._orig_size[self.shard_dim]
        self.gathers_itself = hasattr(raw._sharded_local_tensor, "fsdp_pre_all_gather")
        self._policy = raw.mp_policy

    @property
    def parameter(self) -> torch.nn.Parameter:
        """The sharded parameter. FSDP replaces it on `to_empty` and on loading a checkpoint."""
        return self._raw.sharded_param

    @property
    def shard(self) -> torch.Tensor:
        """This rank's values, flat and before any cast. They are padded only along dim 0."""
        return self._raw._sharded_param_data

    @property
    def gather_dtype(self) -> torch.dtype:
        dtype = self.parameter.dtype
        # FSDP settles `param_dtype` at the first forward pass; until then the policy predicts it.
        predicted = self._policy.param_dtype if dtype.is_floating_point else None
        return getattr(self._raw, "param_dtype", predicted) or dtype

    @property
    def reduce_dtype(self) -> torch.dtype:
        default = self.gather_dtype
        if hasattr(self._raw, "sharded_grad_dtype"):  # From torch 2.15, `param_dtype` has no say.
            default = self.parameter.grad_dtype or self.parameter.dtype
        return self._policy.reduce_dtype or default


def trains(module: torch.nn.Module) -> bool:
    """Whether a forward pass that began now would be for training, and not an evaluation."""
    is_on = torch.is_grad_enabled() and module.training
    return is_on and any(parameter.requires_grad for parameter in module.parameters())


def shares_memory(tensor: torch.Tensor) -> bool:
    """Whether another tensor lies in the same storage."""
    storage = tensor.untyped_storage()
    return torch._C._storage_Use_Count(storage._cdata) > 2  # `tensor` and `storage` hold it.


class ForwardPass:
    """One call of the outermost FSDP module, with the calls of all units beneath it."""

    def __init__(self, state: Any, module: torch.nn.Module) -> None:
        self.state, self.has_grad, self.trains = state, torch.is_grad_enabled(), trains(module)

    @staticmethod
    def around(state: Any) -> "ForwardPass | None":
        """The pass that is under way in the tree of modules to which FSDP's `state` belongs."""
        last = getattr(state._state_ctx, "_fp8comm_pass", None)
        is_under_way = last and last.state._training_state.name == "FORWARD"
        return last if is_under_way and not is_backward_running() else None


_COMMS = {
    "weights": "_all_gather_comm",
    "grads": "_reduce_scatter_comm",
    "replicas": "_all_reduce_comm",
}


class FSDPUnit:
    """The parameters that one `fully_shard` call made communicate together, on one mesh."""

    _listening = 0

    def __init__(self, module: Any, group: Any) -> None:
        self.module, self._group, self._state = module, group, module._get_fsdp_state()
        self.device: torch.device = group.device
        mesh = group.mesh_info
        self.shard_group: dist.ProcessGroup | None = getattr(mesh, "shard_process_group", None)
        self.replica_group: Any = getattr(mesh, "replicate_process_group", None)
        self.groups = [mesh.mesh.get_group(dim) for dim in reversed(range(mesh.mesh.ndim))]
        """A process group for each dimension of the unit's mesh, the last dimension first."""
        self.reducing: tuple[int, ...] | None = None
        """During a reduction, after `listen`: the positions of the parameters with gradients."""
        self.has_accumulated = False
        """After `listen`: whether its last backward pass had the gradients' reduction off."""
        self.uncast: frozenset[int] = frozenset()
        """After `listen`: positions whose gather input is left unwritten, in place of a cast."""

    def read(self) -> None:
        """Read every private name, so that an incompatible torch fails now and not in a step."""
        from torch.distributed.fsdp._fully_shard import _fsdp_param_group

        _: object = [getattr(owner, name) for owner, name, _ in _wrapped()]
        raws = self._group.fsdp_params
        self.parameters = [FSDPParameter(raw) for raw in raws]
        self._positions = {id(raw): position for position, raw in enumerate(raws)}
        taken = list(inspect.signature(_fsdp_param_group.foreach_reduce).parameters)
        if taken[0] != "fsdp_params":
            raise AttributeError("foreach_reduce does not take fsdp_params first")
        self._takes_all_reduce = "all_reduce_comm" in taken  # From torch 2.16.
        if not self._takes_all_reduce:
            vars(self._group).setdefault(_COMMS["replicas"], dist.all_reduce)
        _ = self.is_resharded, self.is_idle, self.is_in_backward, *map(self.comm, _COMMS)
        _ = self.is_gathered, self.outlasts_forward, self.forward_pass, self._group._to_sharded
        _ = self._group.post_backward, self._group.reduce_grads, self.hands_sums_on
        _ = self._state._is_root, self._state._training_state
        _ = [parameter.shard for parameter in self.parameters]

    def group_of(self, side: str) -> dist.ProcessGroup | None:
        return self.replica_group if side == "replicas" else self.shard_group

    def is_plain(self, held: FSDPParameter) -> bool:
        """Whether, on every rank, FSDP gathers `held.shard` as it lies, but for a cast.

        It does not if the shard is offloaded, a wrapper tensor, or uneven along a later dimension.
        """
        ranks = self.shard_group.size() if self.shard_group else 1
        is_padded = held.shard_dim == 0 or held.whole_length % ranks == 0
        return is_padded and held.shard.device.type == self.device.type and is_real(held.shard)

    def comm(self, side: str) -> Any:
        return getattr(self._group, _COMMS[side])

    def set_comm(self, side: str, comm: object) -> None:
        """As `set_custom_all_gather` and its like, which refuse a module with several meshes."""
        setattr(self._group, _COMMS[side], comm)

    @property
    def is_resharded(self) -> bool:
        """Whether an integer `reshard_after_forward` has sharded it over a smaller group."""
        return self._group.is_sharded_post_forward

    @property
    def is_idle(self) -> bool:
        """Whether neither its forward nor its backward pass is under way."""
        state = self._group._training_state
        return state is type(state).IDLE

    @property
    def is_in_backward(self) -> bool:
        """Also true while another unit's backward pass prefetches this one."""
        state = self._group._training_state
        return state is type(state).PRE_BACKWARD

    @property
    def forward_pass(self) -> ForwardPass | None:
        return ForwardPass.around(self._state)

    @property
    def outlasts_forward(self) -> bool:
        """Whether its parameters are still the gathered ones after its forward pass."""
        return not self._group._reshard_after_forward or self._group._use_post_forward_mesh

    @property
    def is_gathered(self) -> bool:
        """Whether it holds gathered weights, or has begun to gather them."""
        return self._group._all_gather_result is not None or not self._group.is_sharded

    @property
    def hands_sums_on(self) -> bool:
        """Whether FSDP passes a reduce-scatter's output to an all-reduce, or to a user's hook."""
        hooks = (held.parameter._post_accumulate_grad_hooks for held in self.parameters)
        return bool(self.replica_group or self._group._all_reduce_hook or any(hooks))

    def map_gradients(self, replace: Callable[[torch.Tensor], torch.Tensor]) -> None:
        """Replace the local tensor of each sharded gradient."""
        for held in self.parameters:
            gradient: Any = held.parameter.grad
            if gradient is not None:
                gradient._local_tensor = replace(gradient._local_tensor)

    def drop_gathered(self) -> None:
        self._group.wait_for_unshard()
        self._group._to_sharded()

    @property
    def is_registered(self) -> bool:
        """Whether a registration holds these parameters, even if it has left them stock."""
        return any(getattr(raw, "_fp8comm_registered", None) for raw in self._group.fsdp_params)

    def mark_registered(self, hooks: object | None) -> None:
        """The mark keeps `hooks` alive, since only they can take it off again, with None."""
        for raw in self._group.fsdp_params:
            raw._fp8comm_registered = hooks

    def listen(self, before_unshard: Callable[[bool], None]) -> None:
        """Patch FSDP so that `reducing`, `has_accumulated` and `forward_pass` are kept up to date.

        `before_unshard(async_op)` is then called at each request for the unit's weights, even if
        they are still gathered.
        """
        FSDPUnit._listening += 1
        for raw in self._group.fsdp_params:
            raw._fp8comm_unit = self
        stock_unshard, stock_post_backward = self._group.unshard, self._group.post_backward

        def unshard(async_op: bool = False) -> None:
            before_unshard(async_op)
            stock_unshard(async_op)

        def post_backward(*args: Any) -> None:
            stock_post_backward(*args)
            self.has_accumulated = not self._group.reduce_grads

        self._group.unshard, self._group.post_backward = unshard, post_backward
        for owner, name, wrapper in _wrapped():
            if not hasattr(stock := getattr(owner, name), "_fp8comm_wraps"):
                setattr(owner, name, functools.wraps(stock)(wrapper(stock)))
                getattr(owner, name)._fp8comm_wraps = stock

    def stop_listening(self) -> None:
        FSDPUnit._listening -= 1
        for raw in self._group.fsdp_params:
            del raw._fp8comm_unit
        del self._group.unshard, self._group.post_backward
        for owner, name, _ in () if FSDPUnit._listening else _wrapped():
            found = getattr(owner, name)
            # Another library may have wrapped ours since; `functools.wraps` copies the mark.
            if getattr(found, "__wrapped__", None) is getattr(found, "_fp8comm_wraps", ...):
                setattr(owner, name, found._fp8comm_wraps)


def _wrapped() -> list[tuple[Any, str, Callable[[Any], Any]]]:
    """The functions of torch that are wrapped while any unit listens, and what wraps each."""
    from torch.distributed.fsdp._fully_shard import (
        _fsdp_collectives,
        _fsdp_param_group,
        _fsdp_state,
    )

    return [
        (_fsdp_param_group, "foreach_reduce", _noting_gradients),
        (_fsdp_collectives, "_get_param_all_gather_inputs", _skipping_casts),
        (_fsdp_state.FSDPState, "_root_pre_forward", _noting_passes),
    ]


def _noting_gradients(stock: Any) -> Any:
    def foreach_reduce(raws: Sequence[Any], *args: Any, **kwargs: Any) -> Any:
        unit = getattr(raws[0], "_fp8comm_unit", None)
        if unit is None:
            return stock(raws, *args, **kwargs)
        if unit.replica_group and not unit._takes_all_reduce:
            diverted = _AllReduceDiverter(unit.replica_group, unit.comm("replicas"))
            args = tuple(diverted if arg is unit.replica_group else arg for arg in args)
        unit.reducing = tuple(unit._positions[id(raw)] for raw in raws)
        try:
            return stock(raws, *args, **kwargs)
        finally:
            unit.reducing = None

    return foreach_reduce


def _skipping_casts(stock: Any) -> Any:
    def all_gather_inputs(raws: Sequence[Any], *args: Any, **kwargs: Any) -> Any:
        unit = getattr(raws[0], "_fp8comm_unit", None) if raws else None
        if unit is None or not unit.uncast:
            return stock(raws, *args, **kwargs)
        others = [raw for position, raw in enumerate(raws) if position not in unit.uncast]
        cast = iter(stock(others, *args, **kwargs))
        return [
            [torch.empty_like(held.shard, dtype=held.gather_dtype)]
            if position in unit.uncast
            else next(cast)
            for position, held in enumerate(unit.parameters)
        ]

    return all_gather_inputs


def _noting_passes(stock: Any) -> Any:
    def root_pre_forward(state: Any, module: torch.nn.Module, *args: Any, **kwargs: Any) -> Any:
        """Despite its name, FSDP calls it before the forward pass of every unit."""
        result = stock(state, module, *args, **kwargs)
        outer = ForwardPass.around(state)
        if state._is_root or outer is None or outer.state is state:
            state._state_ctx._fp8comm_pass = ForwardPass(state, module)
        return result

    return root_pre_forward


class _AllReduceDiverter:
    """Stands in for a process group, and hands its all-reduce to a comm as torch 2.16 does."""

    def __init__(self, group: dist.ProcessGroup, comm: Any) -> None:
        self._group, self._comm = group, comm

    def allreduce(self, tensors: list[torch.Tensor], options: Any) -> None:
        self._comm(tensor=tensors[0], group=self._group, op=options.reduceOp)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._group, name)

    # To report an error, torch looks the group up in its tables.
    def __eq__(self, other: object) -> bool:
        return other is self._group

    def __hash__(self) -> int:
        return hash(self._group)


def fsdp_units(model: torch.nn.Module) -> list[FSDPUnit]:
    from torch.distributed.fsdp import FSDPModule

    # `fully_shard([a, b])` gives several modules one state.
    states = {id(m._get_fsdp_state()): m for m in model.modules() if isinstance(m, FSDPModule)}
    units = []
    for module in states.values():
        state: Any = module._get_fsdp_state()
        if hasattr(state, "_fsdp_param_groups"):  # From torch 2.13.
            groups = state._fsdp_param_groups
        else:
            groups = [state._fsdp_param_group] if state._fsdp_param_group else []
        units += [FSDPUnit(module, group) for group in groups]
    return units
