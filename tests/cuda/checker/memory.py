"""Finds races between streams, and memory that the caching allocator would hand out too early."""

import weakref
from typing import NamedTuple

import numpy as np
import torch

from tests.cuda.checker import faults, streams


class Strided(NamedTuple):
    """Runs of `nbytes` bytes: one at `offset`, repeated along each (count, stride) of `steps`."""

    offset: int
    nbytes: int
    steps: tuple = ()


class Access(NamedTuple):
    stream: streams.Stream
    verb: str
    offset: int
    parts: tuple


class Block:
    """One allocation. It belongs to the pool of the stream that was current when it was made."""

    def __init__(self):
        self.owner = None  # For memory that no operator has allocated, such as `frombuffer`'s.
        self.is_on_host = False
        self.born = streams.now()
        """When it was last allocated or freed."""
        self.recorded = set()
        self.accesses = {}

    def allocate(self, nbytes):
        self.owner = stream = streams.current()
        self.born = streams.now()
        freed, stream.freed = stream.freed, []
        here = faults.place()
        for other, tick, there in freed:
            if not stream.follows(other, tick):
                faults.report(
                    "early free",
                    f"memory still in use at {faults.show(there)} "
                    f"can be handed out again at {faults.show(here)}",
                )
        # The owner's earlier work may still be using these bytes, under another name.
        allocation = Access(stream, "allocation", 0, (Strided(0, nbytes),))
        self.accesses[allocation] = stream.clock.get(stream, 0), here

    def free(self):
        accesses, self.accesses = self.accesses, {}
        for (stream, *_), (tick, there) in accesses.items() if self.owner else ():
            # The allocator waits for what each recorded stream has been given up to now.
            if not any(each.follows(stream, tick) for each in (self.owner, *self.recorded)):
                self.owner.freed.append((stream, tick, there))
        self.recorded, self.born = set(), streams.now()

    def add(self, access, here):
        for earlier, (tick, there) in list(self.accesses.items()):
            if streams.has_finished(tick):
                del self.accesses[earlier]
            elif (
                not access.stream.follows(earlier.stream, tick)
                and not access.verb == earlier.verb == "read"
                and _overlap(access, earlier)
            ):
                faults.report(
                    "race",
                    f"the {access.verb} at {faults.show(here)} does not wait for "
                    f"the {earlier.verb} at {faults.show(there)}",
                )
        self.accesses[access] = access.stream.enqueue(), here


_blocks = {}


def is_tracked(tensor):
    """Wrapper subclasses are seen through the plain tensors inside them."""
    return (
        type(tensor) in (torch.Tensor, torch.nn.Parameter)
        and tensor.is_cpu
        and tensor.layout is torch.strided
        and torch._C._has_storage(tensor)
    )


def is_known(storage):
    return storage._cdata in _blocks


def is_on_host(storage):
    return storage._cdata in _blocks and _blocks[storage._cdata].is_on_host


def block_of(storage):
    key = storage._cdata
    if key not in _blocks:
        _blocks[key] = Block()
        weakref.finalize(storage, lambda: _blocks.pop(key).free()).atexit = False
    return _blocks[key]


def touch(tensor, verb, here, parts=None):
    """The current stream does a "read" or a "write" of `tensor`, or of `parts` from its start."""
    if not is_tracked(tensor) or not tensor.numel():
        return
    size = tensor.itemsize
    if parts is None and tensor.is_contiguous():
        parts = (Strided(0, tensor.nbytes),)
    elif parts is None:
        steps = zip(tensor.shape, (stride * size for stride in tensor.stride()), strict=True)
        parts = (Strided(0, size, tuple(steps)),)
    access = Access(streams.current(), verb, tensor.storage_offset() * size, parts)
    block = block_of(tensor.untyped_storage())
    if not block.is_on_host:
        block.add(access, here)


def record_stream(tensor, stream):
    if is_tracked(tensor):
        block_of(tensor.untyped_storage()).recorded.add(stream)
    elif hasattr(tensor, "__tensor_flatten__"):
        for name in tensor.__tensor_flatten__()[0]:
            record_stream(getattr(tensor, name), stream)


def resize(original, storage, nbytes):
    """FSDP frees and allocates its unsharded parameters this way."""
    if storage.device.type == "cpu":
        block = block_of(storage)
        block.free()
        if nbytes:
            block.allocate(nbytes)
    return original(storage, nbytes)


def _overlap(first, second):
    starts, ends = _runs(first)
    other_starts, other_ends = _runs(second)
    order = np.argsort(starts)
    furthest = np.concatenate([[0], np.maximum.accumulate(ends[order])])
    return bool((furthest[np.searchsorted(starts[order], other_ends)] > other_starts).any())


def _runs(access):
    starts, ends = [], []
    for part in access.parts:
        offsets = np.array([access.offset + part.offset])
        for count, stride in part.steps:
            offsets = np.add.outer(offsets, np.arange(count) * stride).ravel()
        starts.append(offsets)
        ends.append(offsets + part.nbytes)
    return np.concatenate(starts), np.concatenate(ends)
