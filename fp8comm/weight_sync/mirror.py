"""A copy on the host of only those boxes of a checkpoint that an engine's loader reads.

A loader takes whole tensors, and cuts its shards out of them. It gets `_LazyTensor`s, whose views
cost nothing. A dry run notes which elements it reads, and later runs read them from the mirror.
"""

import json
import math
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from fp8comm import _torch_private, kernels, runtime
from fp8comm.weight_sync.layout import Box, Shape
from fp8comm.weight_sync.partial import PartialTensor, contains, joined
from fp8comm.weight_sync.receiver import WeightReceiver
from fp8comm.weight_sync.sender import WeightSender

_CPU = torch.device("cpu")
_VIEW_NAMES = """alias detach expand permute select slice split split_with_sizes squeeze t transpose
unbind unsqueeze view _reshape_alias _unsafe_view"""
_VIEWS = {getattr(torch.ops.aten, name) for name in _VIEW_NAMES.split()}

Named = Iterator[tuple[str, torch.Tensor]]


class Listed(NamedTuple):
    """One of a sender's tensors, with all its names if it is tied."""

    names: tuple[str, ...]
    dtype: torch.dtype
    shape: Shape


def list_tensors(sender: WeightSender) -> list[Listed]:
    """What all ranks of a sender send together. They all call this."""
    with runtime.agreeing(sender._comms, "list_tensors") as ranks:
        for weight in (weights := sender._converter.weights):
            if not weight.format.is_exact:
                raise ValueError(
                    f"an engine's loader takes plain tensors, but {weight.names[0]} travels as "
                    f'{weight.format}; leave fmt= out, or pass scale_suffix="_scale_inv" with it'
                )
        own = to_text([Listed(x.names, x.dtype, x.shape) for x in weights])
        checksum = zlib.crc32(own.encode()), len(own)
        checksums = ranks.share((sender._position.sender, checksum)).values()
    # Most ranks have the same list, which can take megabytes.
    speaker = min(rank for rank, theirs in checksums if theirs == checksum)
    with runtime.agreeing(sender._comms, "list_tensors") as ranks:
        texts = ranks.share(own if speaker == sender._position.sender else "[]").values()
    return list(dict.fromkeys(listed for text in texts for listed in from_text(text)))


def to_text(tensors: Sequence[Listed]) -> str:
    return json.dumps([(x.names, str(x.dtype).removeprefix("torch."), x.shape) for x in tensors])


def from_text(text: str) -> list[Listed]:
    rows = json.loads(text)
    return [Listed(tuple(names), getattr(torch, kind), tuple(shape)) for names, kind, shape in rows]


class Mirror:
    """The boxes that a loader reads, and a `receiver` that keeps them at a sender's step.

    Args:
        tensors: What the sender has.
        dry_run: Runs the loader on zeros, without harming its model. None holds whole tensors,
            and hands out plain copies.
    """

    def __init__(self, tensors: Sequence[Listed], dry_run: Callable[[Named], None] | None) -> None:
        self._is_whole = dry_run is None
        needs = [[Box.whole(listed.shape)] if self._is_whole else [] for listed in tensors]
        if dry_run is not None:
            dry_run(
                (name, _LazyTensor.of(_Source(name, PartialTensor(shape, dtype, {}), reads)))
                for (names, dtype, shape), reads in zip(tensors, needs, strict=True)
                for name in names
            )
        self._held: dict[str, PartialTensor] = {}
        self.nbytes = 0
        for (names, dtype, shape), reads in zip(tensors, needs, strict=True):
            shards = {box: kernels.empty(box.size, dtype, _CPU) for box in joined(reads)}
            self._held |= dict.fromkeys(names, PartialTensor(shape, dtype, shards))
            self.nbytes += sum(shard.nbytes for shard in shards.values())
        self.receiver = WeightReceiver(self._held)

    def unread_scales(self) -> list[str]:
        """The scales that the loader has left out, though it has read their 8-bit codes."""
        read = {name for name, held in self._held.items() if held.shards}
        codes = {name for name in read if self._held[name].dtype.itemsize == 1}
        return [x for x in self._held if x not in read and x.rpartition("_scale")[0] in codes]

    def checkpoint(self) -> Named:
        """All tensors, for the loader. It cannot change the mirror through them."""
        for name, held in self._held.items():
            if self._is_whole:
                yield name, held.shards[Box.whole(held.shape)].clone()
            else:
                yield name, _LazyTensor.of(_Source(name, held, None))


class _Source:
    """The values behind one tensor and its views. A dry run gets zeros, and adds to `reads`."""

    def __init__(self, name: str, held: PartialTensor, reads: list[Box] | None) -> None:
        self.name, self.shape, self.dtype = name, held.shape, held.dtype
        self._shards, self._reads, self._is_copy = held.shards, reads, False

    def outline(self) -> torch.Tensor:
        return torch.empty(self.shape, dtype=self.dtype, device="meta")

    def read(self, view: torch.Tensor) -> torch.Tensor:
        """The values of a view of `outline()`, without a copy."""
        if not view.numel():
            return torch.empty(view.shape, dtype=view.dtype, device=_CPU)
        first, steps = (
            self._index(int(view.storage_offset())),
            list(map(self._index, view.stride())),
        )
        needed = self._bounds(view, first, steps)
        if self._reads is not None:
            self._reads.append(needed)
            zero = torch.zeros(view.itemsize, dtype=torch.uint8, device=_CPU).view(view.dtype)
            return zero[0].expand(view.shape)
        for box, shard in self._shards.items():
            if contains(box, needed):
                offset = _dot(first, shard.stride()) - _dot(box.offset, shard.stride())
                strides = [_dot(step, shard.stride()) for step in steps]
                return shard.as_strided(view.shape, strides, offset).view(view.dtype)
        raise RuntimeError(
            f"the loader reads {needed.size} at {needed.offset} of {self.name}, which its dry run "
            "did not; it needs a mirror of whole tensors"
        )

    def copy_before_writing(self) -> None:
        if not self._is_copy:
            whole = self.read(self.outline()).clone(memory_format=torch.contiguous_format)
            self._shards, self._reads, self._is_copy = {Box.whole(self.shape): whole}, None, True

    def _index(self, flat: int) -> Shape:
        index = []
        for size in reversed(self.shape[1:]):
            flat, rest = divmod(flat, size)
            index.append(rest)
        return (flat, *reversed(index))[: len(self.shape)]

    def _bounds(self, view: torch.Tensor, first: Shape, steps: Sequence[Shape]) -> Box:
        """The smallest box around a view; or whole rows, if it runs on from one row to the next."""
        counts = [size - 1 for size in view.shape]
        size = tuple(1 + _dot(counts, [step[dim] for step in steps]) for dim in range(len(first)))
        if contains(Box.whole(self.shape), Box(first, size)):
            return Box(first, size)
        last = int(view.storage_offset() + _dot(counts, view.stride())) // math.prod(self.shape[1:])
        return Box((first[0], *[0] * len(first[1:])), (last + 1 - first[0], *self.shape[1:]))


def _dot(left: Sequence[int], right: Sequence[int]) -> int:
    return sum(a * b for a, b in zip(left, right, strict=True))


class _LazyTensor(torch.Tensor):
    """A view of a checkpoint's tensor. Any operator but another view reads it from its source."""

    __torch_function__ = _torch_private.NO_TORCH_FUNCTION
    source: _Source
    outline: torch.Tensor
    """The same view of a meta tensor, whose strides say which elements these are."""

    @classmethod
    def of(cls, source: _Source, outline: torch.Tensor | None = None) -> "_LazyTensor":
        view = source.outline() if outline is None else outline
        made = _torch_private.make_wrapper_subclass(
            cls, view.shape, view.stride(), view.storage_offset(), dtype=view.dtype, device=_CPU
        )
        made.source, made.outline = source, view
        return made

    def read(self) -> torch.Tensor:
        return self.source.read(self.outline)

    def tolist(self) -> Any:
        return self.read().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        return self.read().clone().numpy()

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"{self.dtype} {tuple(self.shape)} of {self.source.name}"

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, op: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs, each = kwargs or {}, _torch_private.tree_map_only
        if op.overloadpacket in _VIEWS:
            x, *rest = args
            if op is not torch.ops.aten.view.dtype or rest[0].itemsize == x.itemsize:
                views = op(x.outline, *rest, **kwargs)
                return each(torch.Tensor, lambda view: cls.of(x.source, view), views)
        # In inference mode, such operators as `reshape` arrive whole, and may be views or copies.
        if op.is_view and (result := op.decompose(*args, **kwargs)) is not NotImplemented:
            return result
        for written in _torch_private.written_arguments(op, args, kwargs):
            if isinstance(written, cls):
                if torch.Tag.inplace_view in op.tags:
                    raise RuntimeError(
                        f"the loader applies {op} to {written.source.name}; it needs a mirror of "
                        "whole tensors"
                    )
                written.source.copy_before_writing()
        # Any other view is taken of a copy, since the loader might write to it.
        read = (lambda x: x.read().clone()) if op.is_view else cls.read
        args, kwargs = each(cls, read, (args, kwargs))
        return op(*args, **kwargs)
