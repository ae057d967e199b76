"""What a message says about the words in it: a list of parts, as compressed JSON."""

import functools
import json
import math
import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from fp8comm import _text
from fp8comm.formats import DTYPES, get_format
from fp8comm.kernels import changes
from fp8comm.weight_sync.boxes import Box
from fp8comm.weight_sync.planes import Weight

MAX_DESCRIPTION_BYTES = 4 << 20
MAX_TENSOR_BYTES = 256 << 30

_DTYPE_NAMES = """bool uint8 uint16 uint32 uint64 int8 int16 int32 int64 float16 bfloat16
float32 float64 complex64 complex128 float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz
float8_e8m0fnu float4_e2m1fn_x2"""
_DTYPES = {name: getattr(torch, name) for name in _DTYPE_NAMES.split()}


class Part(NamedTuple):
    """Some consecutive words of a box, in one of a weight's planes."""

    weight: Weight
    plane: int
    box: Box
    start: int
    length: int

    @property
    def dtype(self) -> torch.dtype:
        return self.weight.planes[self.plane].dtype

    @property
    def width(self) -> int:
        return changes.word_bytes(self.dtype)

    @property
    def box_words(self) -> int:
        return math.prod(self.box.size) * self.dtype.itemsize // self.width

    def to_json(self) -> str:
        names, fmt, dtype, shape = self.weight
        weight = names, fmt.name, fmt.options, str(dtype).removeprefix("torch."), shape
        place = self.plane, *self.box, self.start, self.length
        return json.dumps([*weight, *place], separators=(",", ":"))


def check_weight(weight: Weight) -> None:
    name = weight.names[0]
    if weight.dtype not in (_DTYPES.values() if weight.format.is_exact else DTYPES):
        raise ValueError(f"{name} is {weight.dtype}, which {weight.format} cannot hold")
    if math.prod(size or 1 for size in weight.shape) * weight.dtype.itemsize > MAX_TENSOR_BYTES:
        raise ValueError(
            f"{name} has shape {weight.shape}, past the limit of {_text.size(MAX_TENSOR_BYTES)}"
        )


def encode(parts: Sequence[Part]) -> bytes:
    return zlib.compress(f"[{','.join(part.to_json() for part in parts)}]".encode())


@functools.lru_cache(maxsize=4096)  # A sender repeats its descriptions at every step.
def decode(description: bytes) -> tuple[Part, ...]:
    try:
        inflater = zlib.decompressobj()
        text = inflater.decompress(description, MAX_DESCRIPTION_BYTES)
        if not inflater.eof or len(inflater.unused_data) > 3:
            limit = _text.size(MAX_DESCRIPTION_BYTES)
            raise ValueError(f"it has the wrong length, or is past the limit of {limit}")
        return tuple(_part(*fields) for fields in _list_of(list, json.loads(text)))
    except (zlib.error, ValueError, TypeError, RecursionError) as error:
        raise ValueError(f"the message's description is not valid: {error!s:.500}") from None


def _part(names: Any, fmt: Any, options: Any, dtype: Any, shape: Any, *place: Any) -> Part:
    plane, offset, size, start, length = place
    if not _list_of(str, names) or dtype not in _DTYPES:
        raise ValueError(f"a tensor has the names {names} and the dtype {dtype}")
    weight = Weight(tuple(names), get_format(fmt, **options), _DTYPES[dtype], _sizes(shape))
    check_weight(weight)
    part = Part(weight, plane, Box(_sizes(offset), _sizes(size)), start, length)
    if _sizes([plane, start, length])[0] >= len(weight.planes):
        raise ValueError(f"{names[0]} has no plane {plane}")
    sides = zip(*part.box, weight.planes[plane].shape, strict=True)
    if any(at + size > whole for at, size, whole in sides) or start + length > part.box_words:
        raise ValueError(f"a part of {names[0]} lies outside it")
    return part


def _sizes(value: Any) -> tuple[int, ...]:
    if len(_list_of(int, value)) > 64 or not all(0 <= each <= MAX_TENSOR_BYTES for each in value):
        raise ValueError(f"the sizes {value} are past the limits")
    return tuple(value)


def _list_of(kind: type, value: Any) -> list[Any]:
    if type(value) is not list or any(type(each) is not kind for each in value):
        raise ValueError(f"expected a list of {kind.__name__}, but found {value!r:.100}")
    return value
