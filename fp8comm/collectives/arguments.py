"""Checks on one rank's own arguments, and the tensors that kernels get in their place."""

import itertools
import operator
from collections.abc import Sequence
from typing import Any, TypeVar

import torch

from fp8comm import _text, storage
from fp8comm.collectives.agreement import Call
from fp8comm.collectives.codec import Source
from fp8comm.collectives.communicator import Communicator
from fp8comm.formats import FormatLike, get_format
from fp8comm.storage import QuantizedTensorStorage
from fp8comm.wire import Descriptor

T = TypeVar("T")
MAX_TENSORS = 16384

Input = torch.Tensor | QuantizedTensorStorage
Formats = FormatLike | Sequence[FormatLike | None] | None
Outs = torch.Tensor | Sequence[torch.Tensor] | None


class Arguments:
    """`x`, `fmt` and `out`, each as a list with one entry for each tensor."""

    def __init__(self, comm: Communicator, x: object, fmt: Formats, out: Outs = None) -> None:
        items = x if isinstance(x, list | tuple) else [x]
        self.given, self.is_list = x, items is x
        if not 0 < len(items) <= MAX_TENSORS:
            raise ValueError(f"a list must hold 1 to {MAX_TENSORS} tensors, but has {len(items)}")
        self._count = len(items)
        self.values: list[Input] = []
        descriptors = []
        for index, (item, each) in enumerate(zip(items, self.each(fmt, "fmt"), strict=True)):
            value, descriptor = _describe(item, each, f"x[{index}]" if self.is_list else "x")
            self.values.append(value)
            descriptors.append(descriptor)
        self.descriptors = tuple(descriptors)
        self.stored = tuple(
            index for index, value in enumerate(self.values) if not isinstance(value, torch.Tensor)
        )
        self.device = self.values[0].device
        for value in self.values:
            if value.device != self.device:
                raise ValueError(f"one call takes one device, not {self.device} and {value.device}")
        comm.check_device(self.device)
        self.outs = [] if out is None else self._check_outs(out)

    def each(self, option: Any, name: str) -> Sequence[Any]:
        """An option that is given once, or once for each tensor."""
        if not isinstance(option, list | tuple):
            return [option] * self._count
        if not self.is_list or len(option) != self._count:
            raise ValueError(f"{name} has {len(option)} entries for {self._count} tensor(s)")
        return option

    def dims(self, dim: int | Sequence[int]) -> tuple[int, ...]:
        dims = []
        for given, descriptor in zip(self.each(dim, "dim"), self.descriptors, strict=True):
            ndim = len(descriptor.shape)
            if not -ndim <= operator.index(given) < ndim:
                raise ValueError(f"dim {given} is out of range for shape {descriptor.shape}")
            dims.append(operator.index(given) % ndim)
        return tuple(dims)

    def scalars_as_vectors(self) -> None:
        for index, descriptor in enumerate(self.descriptors):
            if not descriptor.shape:
                self.values[index] = self.values[index].view(1)
        self.descriptors = tuple(
            each if each.shape else each._replace(shape=(1,)) for each in self.descriptors
        )

    def call(self, operation: str, **settings: str | int | float | None) -> Call:
        shared = (("device type", self.device.type), *settings.items())
        out_shapes = tuple(tuple(out.shape) for out in self.outs)
        return Call(operation, shared, self.descriptors, self.stored, out_shapes)

    def sources(self) -> list[Source]:
        """For an exchange that sends each tensor whole."""
        return [
            storage.dense(value) if isinstance(value, torch.Tensor) else [value]
            for value in self.values
        ]

    def split_sources(
        self, dims: Sequence[int], lengths: Sequence[Sequence[int]], keep_packed: bool = True
    ) -> list[Source]:
        """For an exchange that sends a part of each tensor to each rank."""
        return [
            storage.dense(value)
            if isinstance(value, torch.Tensor)
            else _split_storage(value, dim, parts, keep_packed)
            for value, dim, parts in zip(self.values, dims, lengths, strict=True)
        ]

    def wrap(self, results: list[T]) -> T | list[T]:
        return results if self.is_list else results[0]

    def _check_outs(self, out: torch.Tensor | Sequence[torch.Tensor]) -> list[torch.Tensor]:
        if self.is_list and not isinstance(out, list | tuple):
            raise TypeError(f"x is a list, so out must be one, but is {type(out).__name__}")
        outs = list(self.each(out, "out"))
        for each in outs:
            # Its shape may depend on other ranks, so the agreement checks that.
            storage.check_out(each, getattr(each, "shape", ()), self.device)
        return outs


class Destinations:
    """Contiguous tensors for kernels to write, standing in for any `outs` that cannot take it."""

    def __init__(self, outs: Sequence[torch.Tensor], copy_all: bool = False) -> None:
        self._outs = outs
        self.tensors = [
            out if storage.is_dense(out) and not copy_all else out.new_empty(out.shape)
            for out in outs
        ]

    def load(self) -> None:
        """For work in place: start the stand-ins with the values of their `outs`."""
        for out, written in zip(self._outs, self.tensors, strict=True):
            if out is not written:
                written.copy_(out)

    def commit(self) -> None:
        for out, written in zip(self._outs, self.tensors, strict=True):
            if out is written:
                torch.autograd.graph.increment_version(out)
            else:
                out.detach().copy_(written)


def overlap(sources: Sequence[Source], outs: Sequence[torch.Tensor]) -> bool:
    """Whether a contiguous `out` shares memory with a source tensor."""
    spans = [
        (tensor.data_ptr(), tensor.nbytes, side)
        for side, tensors in enumerate((sources, outs))
        for tensor in tensors
        if isinstance(tensor, torch.Tensor) and tensor.nbytes and tensor.is_contiguous()
    ]
    reach = [0, 0]
    for start, nbytes, side in sorted(spans):
        if start < reach[1 - side]:
            return True
        reach[side] = max(reach[side], start + nbytes)
    return False


def _describe(x: object, fmt: FormatLike | None, what: str) -> tuple[Input, Descriptor]:
    packed = storage.as_storage(x)
    if packed is not None:
        if fmt is not None and get_format(fmt) != packed.format:
            raise ValueError(
                f"{what} is already quantized as {packed.format}, not {get_format(fmt)}; "
                "leave fmt out, or dequantize it first"
            )
        return packed, Descriptor(packed.format, tuple(packed.shape), packed._dtype)
    storage.check_input(x, what)
    assert isinstance(x, torch.Tensor)
    if fmt is None:
        raise TypeError(f"{what} is a plain tensor, so it needs a format, such as 'mxfp8'")
    plain = x.detach() if x.requires_grad else x
    return plain, Descriptor(get_format(fmt), tuple(x.shape), x.dtype)


def _split_storage(
    packed: QuantizedTensorStorage, dim: int, lengths: Sequence[int], keep_packed: bool
) -> Source:
    if packed.format.is_exact:
        return packed.dequantize()
    if keep_packed:
        starts = itertools.accumulate(lengths, initial=0)
        try:
            return [storage.narrow(packed, dim, *cut) for cut in zip(starts, lengths, strict=False)]
        except storage.SeamError as seam:
            _text.warn(f"this storage's pieces are quantized a second time: {seam}")
    return packed.dequantize(torch.float32)
