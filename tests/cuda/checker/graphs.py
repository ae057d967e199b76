"""Records what a capture enqueues, and replays it on the same memory, with no Python in between.

As in a CUDA graph, numbers and addresses are fixed at capture. The graph owns what was allocated
within it. It does not keep other memory alive, and a replay that needs freed memory is refused.
"""

import contextlib
import functools
import weakref

import torch
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_map

from tests.cuda.checker import faults, memory, streams

_capturing = []
_nested = []


class Graph:
    def __init__(self):
        self.start = streams.now()
        self.calls = []

    def replay(self):
        """Run the recorded work on the current stream, in the order in which it was captured."""
        pool = {}
        with torch.no_grad():
            for function, arguments, there in self.calls:
                resolve = functools.partial(_resolved, pool, there)
                args, kwargs = tree_map(resolve, arguments)
                function(*args, **kwargs)


class _Address:
    """Where a tensor lay at capture."""

    def __init__(self, tensor, graph):
        storage = tensor.untyped_storage()
        self.block, self.storage = memory.block_of(storage), weakref.ref(storage)
        self.born, self.nbytes = self.block.born, storage.nbytes()
        self.is_the_graphs = self.born > graph.start
        self.dtype, self.is_neg = tensor.dtype, tensor.is_neg()
        self.layout = tensor.storage_offset(), tensor.shape, tensor.stride()
        # No recorded operator has made these values, so a replay could not make them again.
        self.kept = storage if self.is_the_graphs and self.block.owner is None else None


@contextlib.contextmanager
def capture():
    """Applies the rules of `torch.cuda.graph`, and yields the `Graph`. The body runs once too."""
    with streams.capture():
        _capturing.append(Graph())
        try:
            yield _capturing[-1]
        finally:
            _capturing.pop()


def is_recording():
    return bool(_capturing) and not _nested and streams.is_capturing()


def record(function, *args, **kwargs):
    """Make each replay call `function` with tensors at these addresses."""
    if is_recording():
        arguments = tree_map(functools.partial(_frozen, _capturing[-1]), (args, kwargs))
        _capturing[-1].calls.append((function, arguments, faults.place()))


@contextlib.contextmanager
def as_one_call(function, *args, **kwargs):
    """A replay calls `function` in place of all that the block does."""
    record(function, *args, **kwargs)
    _nested.append(function)
    try:
        yield
    finally:
        _nested.pop()


def replayed(function):
    """Decorates a function that stands for one piece of the GPU's work."""

    @functools.wraps(function)
    def recording(*args, **kwargs):
        if not is_recording():
            return function(*args, **kwargs)
        with as_one_call(function, *args, **kwargs):
            return function(*args, **kwargs)

    return recording


def _frozen(graph, value):
    if not memory.is_tracked(value):
        return value
    if memory.is_on_host(value.untyped_storage()):  # A kernel gets it as a number.
        with _disable_current_modes():
            return value.detach().clone()
    return _Address(value, graph)


def _resolved(pool, there, value):
    if not isinstance(value, _Address):
        return value
    storage, key = value.storage(), (value.block, value.born)
    with _disable_current_modes():
        if storage is None or value.block.born != value.born:
            if not value.is_the_graphs and value.nbytes:
                where = faults.show(there)
                faults.refuse("capture", f"a replay uses memory that has been freed, at {where}")
            if key not in pool:
                pool[key] = torch.full([value.nbytes], 0xFF, dtype=torch.uint8).untyped_storage()
            storage = pool[key]
        tensor = torch.empty(0, dtype=value.dtype).set_(storage, *value.layout)
        return tensor._neg_view() if value.is_neg else tensor
