"""Finds races between streams, and memory that the caching allocator would hand out too early."""

import functools
import sys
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
        """By stream and verb, the tick and place of each access, from the oldest to the newest."""

    def allocate(self, nbytes, here):
        self.owner = stream = streams.current()
        self.born = streams.now()
        freed, stream.freed = stream.freed, []
        for other, tick, there in freed:
            if not stream.follows(other, tick):
                faults.report(
                    "early free",
                    f"memory still in use at {faults.show(there)} "
                    f"can be handed out again at {faults.show(here)}",
                )
        # The owner's earlier work may still be using these bytes, under another name.
        whole = 0, (Strided(0, nbytes),)
        self.accesses[stream, "allocation"] = {whole: (stream.clock.get(stream, 0), here)}

    def free(self):
        accesses, self.accesses = self.accesses, {}
        for (stream, _), earlier in accesses.items() if self.owner else ():
            for tick, there in reversed(earlier.values()):
                # The allocator waits for what each recorded stream has been given up to now.
                if self.owner.follows(stream, tick) or any(
                    each.follows(stream, tick) for each in self.recorded
                ):
                    break
                self.owner.freed.append((stream, tick, there))
        self.recorded, self.born = set(), streams.now()

    def add(self, access, here):
        self.check(access, here)
        self.remember(access, here)

    def check(self, access, here):
        stream, verb, region = access.stream, access.verb, access[2:]
        for (other, other_verb), earlier in list(self.accesses.items()):
            if other is stream or verb == other_verb == "read":
                continue
            for other_region, (tick, there) in reversed(earlier.items()):
                if stream.follows(other, tick):  # And so all that are older.
                    if streams.has_finished(next(reversed(earlier.values()))[0]):
                        del self.accesses[other, other_verb]
                    break
                if _overlap(region, other_region):
                    faults.report(
                        "race",
                        f"the {verb} at {faults.show(here)} does not wait for "
                        f"the {other_verb} at {faults.show(there)}",
                    )

    def remember(self, access, here):
        earlier, region = self.accesses.setdefault(access[:2], {}), access[2:]
        earlier.pop(region, None)
        earlier[region] = access.stream.enqueue(), here


_blocks = {}
_PLAIN = (torch.Tensor, torch.nn.Parameter)


def is_tracked(tensor):
    """Wrapper subclasses are seen through the plain tensors inside them."""
    return (
        type(tensor) in _PLAIN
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
    if (block := _blocks.get(key)) is None:
        block = _blocks[key] = Block()
        block.watcher = weakref.ref(storage, functools.partial(_forget, key))
    return block


def _forget(key, watcher, is_finalizing=sys.is_finalizing):
    if not is_finalizing():
        _blocks.pop(key).free()


def touch(tensor, verb, here, parts=None):
    """The current stream does a "read" or a "write" of `tensor`, or of `parts` from its start."""
    if is_tracked(tensor):
        touch_block(block_of(tensor.untyped_storage()), tensor, verb, here, parts)


def touch_block(block, tensor, verb, here, parts=None):
    if block.is_on_host or not tensor.numel():
        return
    size = tensor.itemsize
    if parts is None:
        parts = _parts(tensor.shape, tensor.stride(), size)
    block.add(Access(streams.current(), verb, tensor.storage_offset() * size, parts), here)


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
            block.allocate(nbytes, faults.place())
    return original(storage, nbytes)


@functools.lru_cache(4096)
def _parts(shape, strides, itemsize):
    """A tensor's bytes, in runs that are as long as they can be."""
    nbytes, steps = itemsize, []
    for stride, count in sorted(zip(strides, shape, strict=True)):
        if stride * itemsize == nbytes:
            nbytes *= count
        elif stride and count > 1:
            steps.append((count, stride * itemsize))
    return (Strided(0, nbytes, tuple(steps)),)


@functools.lru_cache(4096)
def _overlap(first, second):
    starts, ends = _runs(*first)
    other_starts, other_ends = _runs(*second)
    order = np.argsort(starts)
    furthest = np.concatenate([[0], np.maximum.accumulate(ends[order])])
    return bool((furthest[np.searchsorted(starts[order], other_ends)] > other_starts).any())


def _runs(offset, parts):
    starts, ends = [], []
    for part in parts:
        offsets = np.array([offset + part.offset])
        for count, stride in part.steps:
            offsets = np.add.outer(offsets, np.arange(count) * stride).ravel()
        starts.append(offsets)
        ends.append(offsets + part.nbytes)
    return np.concatenate(starts), np.concatenate(ends)
