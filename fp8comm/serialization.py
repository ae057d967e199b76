"""A storage as one self-describing message. docs/formats.md specifies the bytes."""

import math
import os
import struct
import zlib
from typing import Any, NamedTuple

import numpy as np
import torch

from fp8comm import _streams
from fp8comm import storage as storages
from fp8comm._torch_private import is_shape_only
from fp8comm.formats import TABLE, Format, as_matrix, ceil_div, get_format
from fp8comm.storage import MAX_DIMS, QuantizedTensor, QuantizedTensorStorage

_MAGIC = b"FP8C"
_VERSION = 3
# Which copies a message holds. Version 1 has only the first of these.
_COPIES = (("rows",), ("rows", "columns"), ("columns",))
_FIELDS = struct.Struct("<4sHBBBBH")  # magic, version, format, options, dtype, ndim, copies
_SHAPE_OFFSET = _FIELDS.size + 4  # after the checksum
_ALIGNMENT = 16
_CHECKSUM = struct.Struct("<I")  # Ends a message, from version 3 on.
_DOWNLOAD_BYTES = 64 << 20  # Bounds the host memory that the checksum of a GPU's message takes.

_FORMATS = {listing.code: listing.format for listing in TABLE.values()}
# Stored messages hold positions in these two tuples: append, and never reorder.
_DTYPES = (torch.float32, torch.float16, torch.bfloat16)
_OPTION_BITS = (
    ("element", "e5m2"),
    ("pow2", True),
    ("scale_rounding", "floor"),
    ("nonfinite", "zero"),
)


class _Section(NamedTuple):
    """Where one part of the row-wise or the column-wise copy lies in a message."""

    side: str
    part: str
    start: int
    stop: int
    dtype: torch.dtype
    shape: tuple[int, ...]

    def of(self, message: torch.Tensor) -> torch.Tensor:
        return message[self.start : self.stop].view(self.dtype).view(self.shape)


def serialize(quantized: QuantizedTensorStorage | QuantizedTensor) -> torch.Tensor:
    """Write a quantized tensor as one message, which every later release can open.

    Args:
        quantized: A storage or a `QuantizedTensor`.

    Returns:
        A new one-dimensional uint8 tensor, on the storage's device.
    """
    storage = storages.as_storage(quantized) or storages.own_storage(quantized, "serialize")
    if is_shape_only(storage._parts()[0]):
        raise ValueError("a fake storage, or one on the meta device, has no bytes to serialize")
    fmt, shape, dtype = storage.format, tuple(storage.shape), storage._dtype
    held = {"rows": storage._rowwise(), "columns": storage.columnwise}
    copies = _COPIES.index(tuple(side for side in held if held[side]))
    sections = _sections(fmt, shape, dtype, copies)
    size = sections[-1].stop + _CHECKSUM.size
    message = torch.empty(size, dtype=torch.uint8, device=storage.device)
    header = _to_tensor(_header(fmt, shape, dtype, copies))
    end = len(header)
    message[:end] = header
    for section in sections:
        message[end : section.start] = 0
        section.of(message).copy_(getattr(held[section.side], section.part))
        end = section.stop
    message[end:] = _to_tensor(_checksum(message[:end]))
    return message


def deserialize(message: torch.Tensor | bytes | bytearray | memoryview) -> QuantizedTensorStorage:
    """Open what `serialize` wrote.

    Args:
        message: A uint8 tensor, whose memory the result may share; or bytes, which are copied.

    Raises:
        ValueError: If the message is truncated, damaged, inconsistent or of a newer version.
    """
    message = as_message(message)
    head = message[: _SHAPE_OFFSET + 8 * MAX_DIMS].cpu().numpy().tobytes()
    version, fmt, shape, dtype, copies = _parse_header(head)
    sections = _sections(fmt, shape, dtype, copies)
    end, has_checksum = sections[-1].stop, version >= 3
    size = end + _CHECKSUM.size * has_checksum
    if len(message) != size:
        problem = "is truncated" if len(message) < size else "has bytes after its end"
        raise ValueError(
            f"the message {problem}: {fmt} of shape {shape} takes {size} bytes, "
            f"but there are {len(message)}"
        )
    message = aligned(message)
    if has_checksum and _checksum(message[:end]) != _streams.download(message[end:]):
        raise ValueError(
            f"the message is damaged: the checksum of its {size} bytes, {fmt} of shape {shape}, "
            "does not match; use another copy of it"
        )
    held = {}
    for side, side_shape in _shapes(shape, copies).items():
        parts = {section.part: section.of(message) for section in sections if section.side == side}
        held[side] = storages.build_storage(fmt, side_shape, dtype, **parts)
    return storages.joined(held.get("rows"), held.get("columns"), shape)


def as_message(given: Any, max_bytes: float = math.inf) -> torch.Tensor:
    """A uint8 tensor as it is, or a copy of some bytes."""
    is_bytes = isinstance(given, bytes | bytearray | memoryview)
    if not is_bytes:
        _check_is_bytes(given)
    if (size := (memoryview(given) if is_bytes else given).nbytes) > max_bytes:
        raise ValueError(f"the message has {size} bytes, past the limit of {max_bytes}")
    return _to_tensor(given) if is_bytes else given


def aligned(message: torch.Tensor) -> torch.Tensor:
    """The message, or a copy that is contiguous and starts on a 4-byte boundary."""
    if not message.is_contiguous() or message.data_ptr() % 4 or message.storage_offset() % 4:
        return message.clone(memory_format=torch.contiguous_format)
    return message


def _checksum(contents: torch.Tensor) -> bytes:
    crc = 0
    for chunk in contents.split(_DOWNLOAD_BYTES):
        crc = zlib.crc32(chunk.cpu().numpy().data, crc)
    return _CHECKSUM.pack(crc)


def _header(fmt: Format, shape: tuple[int, ...], dtype: torch.dtype, copies: int) -> bytes:
    options = sum(
        (getattr(fmt, option) == value) << bit for bit, (option, value) in enumerate(_OPTION_BITS)
    )
    codes = TABLE[fmt.name].code, options, _DTYPES.index(dtype)
    fields = _FIELDS.pack(_MAGIC, _VERSION, *codes, len(shape), copies)
    sizes = struct.pack(f"<{len(shape)}Q", *shape)
    return fields + struct.pack("<I", zlib.crc32(fields + sizes)) + sizes


def _parse_header(head: bytes) -> tuple[int, Format, tuple[int, ...], torch.dtype, int]:
    """The version, followed by what `_header` was given."""
    if not _MAGIC.startswith(head[:4]):
        hint = "; torch.load opens what torch.save wrote" if head.startswith(b"PK") else ""
        raise ValueError(
            f"not an fp8comm message: it starts with {head[:4]!r}, not {_MAGIC!r}{hint}"
        )
    _check_length(head, _SHAPE_OFFSET)
    _, version, format_code, options, dtype_code, ndim, copies = _FIELDS.unpack_from(head)
    if version > _VERSION:
        raise ValueError(
            f"the message has version {version}, but this fp8comm reads up to version {_VERSION}; "
            "upgrade fp8comm"
        )
    if ndim > MAX_DIMS:
        raise ValueError(f"the message's header has {ndim} dimensions; the limit is {MAX_DIMS}")
    end = _SHAPE_OFFSET + 8 * ndim
    _check_length(head, end)
    (checksum,) = struct.unpack_from("<I", head, _FIELDS.size)
    if checksum != zlib.crc32(head[: _FIELDS.size] + head[_SHAPE_OFFSET:end]):
        raise ValueError("the message's header is damaged: its checksum does not match")

    for field, value, is_known in (
        ("version", version, version > 0),
        ("format", format_code, format_code in _FORMATS),
        ("options", options, options < 2 ** len(_OPTION_BITS)),
        ("dtype", dtype_code, dtype_code < len(_DTYPES)),
        ("reserved", copies, version > 1 or copies == 0),
        ("copies", copies, copies < len(_COPIES)),
    ):
        if not is_known:
            raise ValueError(
                f"the message's {field} field has the unknown value {value}; "
                "a newer fp8comm may have written it"
            )
    shape = struct.unpack_from(f"<{ndim}Q", head, _SHAPE_OFFSET)
    fmt = _parse_format(_FORMATS[format_code], options)
    return version, fmt, shape, _DTYPES[dtype_code], copies


def _parse_format(default: Format, bits: int) -> Format:
    options = dict(pair for bit, pair in enumerate(_OPTION_BITS) if bits >> bit & 1)
    if "pow2" in default.choices:
        options.setdefault("pow2", False)
    try:
        return get_format(default, **options)
    except ValueError as error:
        raise ValueError(f"the message's header is inconsistent: {error}") from None


def _shapes(shape: tuple[int, ...], copies: int) -> dict[str, tuple[int, ...]]:
    return {side: shape if side == "rows" else as_matrix(shape)[::-1] for side in _COPIES[copies]}


def _sections(
    fmt: Format, shape: tuple[int, ...], dtype: torch.dtype, copies: int
) -> list[_Section]:
    sections, end = [], _SHAPE_OFFSET + 8 * len(shape)
    for side, size in _shapes(shape, copies).items():
        data_shape, scale_shape = storages.part_shapes(fmt, size, dtype)
        parts = [("scale_inv", fmt.scale_dtype, scale_shape), ("data", torch.uint8, data_shape)]
        if fmt.stores_amax:
            parts.insert(0, ("amax", torch.float32, (1,)))
        for part, part_dtype, part_shape in parts:
            start = ceil_div(end, _ALIGNMENT) * _ALIGNMENT
            end = start + math.prod(part_shape) * part_dtype.itemsize
            sections.append(_Section(side, part, start, end, part_dtype, part_shape))
    return sections


def _to_tensor(raw: bytes | bytearray | memoryview) -> torch.Tensor:
    return torch.from_numpy(np.frombuffer(bytearray(raw), dtype=np.uint8))


def _check_is_bytes(message: object) -> None:
    if not isinstance(message, torch.Tensor):
        hint = "; read a file's bytes first" if isinstance(message, str | os.PathLike) else ""
        raise TypeError(
            f"a message is a uint8 tensor or bytes, but got {type(message).__name__}{hint}"
        )
    storages.require_plain(message, "the message")
    if message.dtype != torch.uint8 or message.dim() != 1:
        raise ValueError(
            "a message is a one-dimensional uint8 tensor, but got "
            f"{message.dtype} of shape {tuple(message.shape)}"
        )
    if is_shape_only(message):
        raise ValueError("a fake message, or one on the meta device, has no bytes to read")


def _check_length(head: bytes, needed: int) -> None:
    if len(head) < needed:
        raise ValueError(
            f"the message is truncated: its header takes {needed} bytes, but there are {len(head)}"
        )
