"""Tells the checker what each of torch's operators reads, writes and allocates."""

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
        for each in types:
            if each is StandIn or hasattr(each, "__tensor_flatten__"):
                return NotImplemented  # The subclass unwraps itself, and we see what it then does.
        if not isinstance(op, torch._ops.OpOverload):
            return op(*args, **kwargs)
        effects = _effects(op)
        if effects.namespace == "c10d":
            return nccl.call(op, args, kwargs)
        if effects.namespace in _OPENED and op.has_kernel_for_dispatch_key(_COMPOSITE):
            with self:
                return op._op_dk(_COMPOSITE, *args, **kwargs)
        return _run(op, effects, args, kwargs)


class _Effects:
    """What an operator's schema says that it does."""

    def __init__(self, op):
        self.op, self.namespace, schema = op, op.namespace, op._schema
        ignores_values = schema.name.startswith(_ONLY_SHAPES) or schema.name.endswith("_like")
        self.verbs = {
            each.name: None if ignores_values else "write" if each.is_write else "read"
            for each in schema.arguments
        }
        self.fills_results = "empty" not in schema.name
        self.takes_one_device = op is not _COPY and op._opname not in _TAKE_HOST_INDICES
        self.syncs = op in host.SYNCING_OPERATORS


_known_effects = {}


def _effects(op):
    # By identity, since an operator's hash is computed in Python.
    return _known_effects.get(id(op)) or _known_effects.setdefault(id(op), _Effects(op))


def _run(op, effects, args, kwargs):
    """Every operator of every test comes through here, so it looks at each tensor only once."""
    given, on_host = [], 0
    for name, value in (*zip(effects.verbs, args, strict=False), *kwargs.items()):
        for tensor in _tracked(value):
            # Known from here on, so that a view of it is not taken for new.
            block = memory.block_of(tensor.untyped_storage())
            given.append((tensor, block, effects.verbs[name]))
            on_host += block.is_on_host
    if op.is_view:
        return op(*args, **kwargs)
    if 0 < on_host < len(given) and effects.takes_one_device:
        tensors = [tensor for tensor, _, verb in given if verb]
        host.check_one_device(op.__name__, tensors, takes_scalars=True)
    result = op(*args, **kwargs)
    made = [each for each in _tracked(result) if not memory.is_known(each.untyped_storage())]
    # `where` wraps Python numbers for its condition's device, and the host's scalars suit both.
    if op is _WRAP_NUMBER or (on_host and all(host.holds(tensor) for tensor, *_ in given)):
        for tensor in made:
            host.take(tensor)
        return result
    here = faults.place()
    for tensor in made:
        storage = tensor.untyped_storage()
        block = memory.block_of(storage)
        block.allocate(storage.nbytes(), here)
        given.append((tensor, block, effects.fills_results and "write"))
    if graphs.is_recording():
        _record(op, effects, args, kwargs, result, made)
    for tensor, block, verb in given:
        if verb:
            memory.touch_block(block, tensor, verb, here)
    if effects.syncs and len(given) > len(made):
        host.read(given[0][0], op.__name__)
    elif op is _COPY:
        host.copy(*args, **kwargs)
    return result


def _record(op, effects, args, kwargs, result, made):
    if not effects.fills_results or torch.Tag.inplace_view in op.tags:
        return
    # Tensors that give only a shape need not outlive the capture.
    if not any(effects.verbs.values()):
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


def _tracked(value):
    if memory.is_tracked(value):
        return (value,)
    if isinstance(value, (list, tuple)):
        return [tensor for item in value if type(item) is not int for tensor in _tracked(item)]
    return ()
