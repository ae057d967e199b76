"""Tells the checker what each of torch's operators reads, writes and allocates."""

import functools

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from fp8comm.parallel.fsdp.buffers import StandIn
from tests.cuda.checker import faults, graphs, host, memory, nccl

_OPENED = ("fp8comm", "_c10d_functional")
_COMPOSITE = torch._C.DispatchKey.CompositeExplicitAutograd
_ONLY_SHAPES = ("aten::new_", "aten::_unsafe_view", "aten::set_", "aten::resize_", "aten::sym_")
_TAKE_HOST_INDICES = ("index", "index_put", "index_put_", "_index_put_impl_")
_COPY = torch.ops.aten.copy_.default
_WRAP_NUMBER = torch.ops.aten.scalar_tensor.default


class Operators(TorchDispatchMode):
    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls):
        return True

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if any(hasattr(each, "__tensor_flatten__") or each is StandIn for each in types):
            return NotImplemented  # The subclass unwraps itself, and we see what it then does.
        if not isinstance(op, torch._ops.OpOverload):
            return op(*args, **kwargs)
        if op.namespace == "c10d":
            return nccl.call(op, args, kwargs)
        if op.namespace in _OPENED and op.has_kernel_for_dispatch_key(_COMPOSITE):
            with self:
                return op._op_dk(_COMPOSITE, *args, **kwargs)
        return _run(op, args, kwargs)


def _run(op, args, kwargs):
    names, verbs, fills_results = _effects(op)
    given = [
        (tensor, verbs[name])
        for name, value in (*zip(names, args, strict=False), *kwargs.items())
        for tensor in _tracked(value)
    ]
    tensors = [tensor for tensor, verb in given if verb]
    if op is not _COPY and not op.is_view and op._opname not in _TAKE_HOST_INDICES:
        host.check_one_device(op.__name__, tensors, takes_scalars=True)
    for tensor, _ in given:
        memory.block_of(tensor.untyped_storage())  # So that a view of it is not taken for new.
    result = op(*args, **kwargs)
    if op.is_view:
        return result
    here = faults.place()
    made = [each for each in _tracked(result) if not memory.is_known(each.untyped_storage())]
    # `where` wraps Python numbers for its condition's device, and the host's scalars suit both.
    if op is _WRAP_NUMBER or (given and all(host.holds(tensor) for tensor, _ in given)):
        for tensor in made:
            host.take(tensor)
        return result
    for storage in (each.untyped_storage() for each in made):
        memory.block_of(storage).allocate(storage.nbytes())
    if graphs.is_recording():
        _record(op, args, kwargs, result, made)
    for tensor, verb in given + [(each, "write") for each in made if fills_results]:
        if verb:
            memory.touch(tensor, verb, here)
    if given and op in host.SYNCING_OPERATORS:
        host.read(given[0][0], op.__name__)
    elif op is _COPY:
        host.copy(*args, **kwargs)
    return result


def _record(op, args, kwargs, result, made):
    _, verbs, fills_results = _effects(op)
    if not fills_results or torch.Tag.inplace_view in op.tags:
        return
    if not any(verbs.values()):  # Its tensors give only a shape, and need not outlive the capture.
        if not made:
            return
        args = tree_map_only(torch.Tensor, lambda tensor: _Like(torch.empty_like(tensor)), args)
    targets = [each if any(each is new for new in made) else None for each in _tracked(result)]
    graphs.record(_replay, op, args, kwargs, targets)


class _Like:
    def __init__(self, tensor):
        self.tensor = tensor


def _replay(op, args, kwargs, targets):
    result = op(*tree_map_only(_Like, lambda like: like.tensor, args), **kwargs)
    for target, values in zip(targets, _tracked(result), strict=True):
        if target is not None:
            target.copy_(values)


@functools.cache
def _effects(op):
    schema = op._schema
    ignores_values = schema.name.startswith(_ONLY_SHAPES) or schema.name.endswith("_like")
    verbs = {
        each.name: None if ignores_values else "write" if each.is_write else "read"
        for each in schema.arguments
    }
    return list(verbs), verbs, "empty" not in schema.name


def _tracked(value):
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in _tracked(item)]
    return [value] if memory.is_tracked(value) else []
