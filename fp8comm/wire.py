"""What one tensor looks like on the wire: its descriptor, and the layout of its bytes."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from fp8comm.formats import Format, as_matrix, get_format
from fp8comm.storage import QuantizedTensorStorage, assemble

ALIGNMENT = 16


class Sections(NamedTuple):
    """Payload, scales and amax, in this order; each starts on a 16-byte boundary."""

    data_bytes: int
    scale_offset: int
    scale_bytes: int
    amax_offset: int
    nbytes: int


class Descriptor(NamedTuple):
    """All that a receiver needs to rebuild a storage from its bytes."""

    format: Format
    shape: tuple[int, ...]
    dtype: torch.dtype

    @property
    @functools.lru_cache(maxsize=4096)  # noqa: B019 (a descriptor holds no memory)
    def sections(self) -> Sections:
        fmt, shape, dtype = self
        rows, cols = as_matrix(shape)
        if rows * cols == 0:
            return Sections(0, 0, 0, 0, 0)
        data_bytes = rows * fmt.row_bytes(cols, dtype)
        scale_offset = align(data_bytes)
        scale_bytes = math.prod(fmt.scale_shape(shape)) * fmt.scale_dtype.itemsize
        end = scale_offset + scale_bytes
        # `fp8` needs its amax only while packing, and its one scale's padding has room for it.
        amax_offset = align(end) if fmt.stores_amax else end
        nbytes = align(amax_offset + 4 if fmt.needs_amax else end)
        return Sections(data_bytes, scale_offset, scale_bytes, amax_offset, nbytes)

    @property
    def plain_bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def with_length(self, dim: int, length: int) -> "Descriptor":
        shape = (*self.shape[:dim], length, *self.shape[dim + 1 :])
        return Descriptor(self.format, shape, self.dtype)

    def transposed(self) -> "Descriptor":
        return self._replace(shape=as_matrix(self.shape)[::-1])

    def view(self, buffer: torch.Tensor, offset: int) -> QuantizedTensorStorage:
        """The storage whose bytes start at `offset`; it shares them with `buffer`."""
        fmt, sections = self.format, self.sections
        data = buffer.narrow(0, offset, sections.data_bytes)
        data = data.view(fmt.data_shape(self.shape, self.dtype))
        scales = buffer.narrow(0, offset + sections.scale_offset, sections.scale_bytes)
        scales = scales.view(fmt.scale_dtype).view(fmt.scale_shape(self.shape))
        amax = None
        if fmt.stores_amax and sections.nbytes:
            amax = buffer.narrow(0, offset + sections.amax_offset, 4).view(torch.float32)
        elif fmt.stores_amax:
            amax = buffer.new_zeros(1, dtype=torch.float32)
        return assemble(fmt, torch.Size(self.shape), self.dtype, data, scales, amax)

    def write(self, storage: QuantizedTensorStorage, buffer: torch.Tensor, offset: int) -> None:
        target = self.view(buffer, offset)
        for part in ("data", "scale_inv", "amax"):
            if getattr(target, part) is not None:
                getattr(target, part).copy_(getattr(storage, part))

    def to_json(self) -> list[Any]:
        dtype = str(self.dtype).removeprefix("torch.")
        return [self.format.name, self.format.options, self.shape, dtype]

    @staticmethod
    def from_json(fields: Sequence[Any]) -> "Descriptor":
        name, options, shape, dtype = fields
        return Descriptor(get_format(name, **options), tuple(shape), getattr(torch, dtype))


def align(nbytes: int) -> int:
    return (nbytes + ALIGNMENT - 1) // ALIGNMENT * ALIGNMENT
