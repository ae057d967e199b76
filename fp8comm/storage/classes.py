"""Quantized bytes and their scales, with the shape and dtype that they stand for."""

import importlib
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.autograd.graph import increment_version

from fp8comm import kernels
from fp8comm._torch_private import is_shape_only
from fp8comm.formats import TABLE, Format, FormatLike, as_matrix, check_dtype, get_format
from fp8comm.storage import checks, layout

# Version 2 adds the column-wise copy. A storage without one is saved as version 1, for old readers.
_PICKLE_VERSION = 2

CLASS_OF_FORMAT: dict[str, type["QuantizedTensorStorage"]] = {}
"""By the format's name. `subclasses.py` fills it."""


class QuantizedTensorStorage:
    """A quantized tensor's bytes and scales. `quantize` makes one, of its format's own subclass.

    The constructor adopts parts that were quantized elsewhere, without copying them. Its arguments
    are also attributes.

    Args:
        format: The format that the parts are in.
        shape: The shape of the values.
        fake_dtype: The dtype that the values had before they were quantized; kept as `_dtype`.
        data: The uint8 payload.
        scale_inv: One decode factor for each block; `exact` has none.
        amax: For NVFP4 only: the tensor's largest magnitude.
        columnwise: The storage of the transposed matrix, whose rows are the last dimension.

    Raises:
        ValueError: If a part has the wrong dtype, shape or device, or is not contiguous.
    """

    format: Format
    shape: torch.Size
    data: torch.Tensor
    scale_inv: torch.Tensor
    amax: torch.Tensor | None
    columnwise: "QuantizedTensorStorage | None"
    _dtype: torch.dtype

    def __init__(
        self,
        *,
        format: FormatLike,
        shape: Sequence[int],
        fake_dtype: torch.dtype,
        data: torch.Tensor,
        scale_inv: torch.Tensor | None = None,
        amax: torch.Tensor | None = None,
        columnwise: "QuantizedTensorStorage | None" = None,
    ) -> None:
        fmt = get_format(format)
        if not isinstance(self, CLASS_OF_FORMAT[fmt.name]):
            wanted = CLASS_OF_FORMAT[fmt.name].__name__
            raise ValueError(f"{fmt} is held by {wanted}, not by {type(self).__name__}")
        check_dtype(fake_dtype, "fake_dtype")
        self.format, self._dtype = fmt, fake_dtype
        self.shape = torch.Size(map(operator.index, shape))
        data_shape, scale_shape = layout.part_shapes(fmt, self.shape, fake_dtype)

        self.data = self._checked("data", data, torch.uint8, data_shape)
        if scale_inv is None and fmt.is_exact:
            scale_inv = self.data.new_empty(scale_shape)
        self.scale_inv = self._checked("scale_inv", scale_inv, fmt.scale_dtype, scale_shape)
        if fmt.stores_amax:
            if isinstance(amax, torch.Tensor) and amax.numel() == 1 and amax.dim() != 1:
                amax = amax.view(1)
            amax = self._checked("amax", amax, torch.float32, (1,))
        elif amax is not None:
            raise ValueError(f"only NVFP4 has an amax, but one was given for {fmt}")
        self.amax, self.columnwise = amax, columnwise
        if columnwise is not None:
            self._check_columnwise(self.data.device)

    @property
    def dtype(self) -> torch.dtype:
        """The dtype that the values had before they were quantized. `_dtype` is the same."""
        return self._dtype

    @property
    def device(self) -> torch.device:
        """Where the parts lie."""
        return self.data.device

    @property
    def nbytes(self) -> int:
        """Bytes of payload and scales together, of both copies."""
        return sum(part.nbytes for part in self._parts())

    def dequantize(
        self, dtype: torch.dtype | None = None, *, out: torch.Tensor | None = None
    ) -> torch.Tensor:
        """Decode the values.

        Args:
            dtype: Of the result; by default `_dtype`, or that of `out`.
            out: A tensor of this shape and device to write to, in any strides.

        Raises:
            ValueError: If `out` does not fit, or shares memory with the storage.
        """
        if torch.compiler.is_dynamo_compiling():
            return torch.compiler.disable(QuantizedTensorStorage.dequantize)(self, dtype, out=out)
        if dtype is not None:
            check_dtype(dtype, "dtype")
        if out is None:
            return self._decode(kernels.empty(self.shape, dtype or self._dtype, self.device))
        checks.check_out(out, self.shape, self.device)
        if dtype not in (None, out.dtype):
            raise ValueError(f"dtype is {dtype}, but out is {out.dtype}; give only one of them")
        if not checks.is_dense(out):
            return out.copy_(self.dequantize(out.dtype))
        for part in self._parts():
            checks.check_apart(part, out)
        increment_version(out)
        return self._decode(out)

    def view(self, *shape: int | Sequence[int]) -> "QuantizedTensorStorage":
        """The same bytes under another `shape`.

        Raises:
            SeamError: If that would move a block.
        """
        if len(shape) == 1 and isinstance(shape[0], torch.dtype):
            raise TypeError(f"view takes a shape; use to({shape[0]}) to change the dtype")
        try:
            new = torch.empty(self.shape, device="meta").view(*shape).shape  # type: ignore[arg-type]
        except RuntimeError as error:
            raise ValueError(f"cannot view shape {tuple(self.shape)}: {error}") from None
        layout.check_view(self.format, self.shape, new, self.columnwise is not None)
        if rows := self._rowwise():
            data_shape, scale_shape = layout.part_shapes(self.format, new, self._dtype)
            parts = rows.data.view(data_shape), rows.scale_inv.view(scale_shape), rows.amax
            rows = assemble(self.format, new, self._dtype, *parts)
        return joined(rows, self.columnwise, new)

    def t(self) -> "QuantizedTensorStorage":
        """The transposed matrix: the same bytes, with the two copies swapped.

        Where there was no column-wise copy, the result has only that.
        """
        rows, matrix = self._rowwise(), as_matrix(self.shape)
        return joined(self.columnwise, rows and rows.view(matrix), matrix[::-1])

    def swizzled_scales(self) -> torch.Tensor:
        """New flat uint8 scales, as torch's `scaled_mm` and cuBLAS take those of MX and NVFP4.

        Raises:
            ValueError: For other formats.
        """
        if not self.format.has_swizzled_scales:
            raise ValueError(f"only MX and NVFP4 scales are swizzled, but this is {self.format}")
        rows = as_matrix(self.shape)[0] if self.shape.numel() else 0
        return kernels.swizzled(self.scale_inv, rows, self.format.block_rows)

    def to(
        self,
        device: torch.device | str | int | torch.dtype | torch.Tensor | None = None,
        dtype: torch.dtype | None = None,
        *,
        non_blocking: bool = False,
    ) -> "QuantizedTensorStorage":
        """Move the parts, or change the dtype that `dequantize` returns. It never requantizes.

        Args:
            device: Where to move to; or the dtype, or a tensor that has both, as in `Tensor.to`.
            dtype: The new `_dtype`.
            non_blocking: As in `Tensor.to`.
        """
        if isinstance(device, torch.dtype):
            if dtype is not None:
                raise TypeError(
                    f"to takes the device first, then the dtype, but got {device} first"
                )
            device, dtype = None, device
        elif isinstance(device, torch.Tensor):
            dtype, device = dtype or device.dtype, device.device
        elif isinstance(device, Format) or device in TABLE:
            raise TypeError(f"to never requantizes; use quantize(q.dequantize(), {device!r})")
        dtype = dtype or self._dtype
        check_dtype(dtype, "dtype")

        def moved(storage: QuantizedTensorStorage) -> QuantizedTensorStorage:
            parts = storage._parts()
            if storage.format.is_exact and dtype != storage._dtype:
                parts = storage.dequantize(dtype).view(-1).view(torch.uint8), storage.scale_inv
            if device is not None:
                parts = tuple(part.to(device, non_blocking=non_blocking) for part in parts)
            return assemble(storage.format, storage.shape, dtype, *parts)

        rows, columns = self._rowwise(), self.columnwise
        return joined(rows and moved(rows), columns and moved(columns), self.shape)

    def clone(self) -> "QuantizedTensorStorage":
        """A copy with parts of its own."""
        return self._map(torch.clone)

    def get_metadata(self) -> dict[str, Any]:
        """The constructor's arguments: `type(q)(**q.get_metadata())` shares the bytes of `q`."""
        return {
            "format": self.format,
            "shape": self.shape,
            "fake_dtype": self._dtype,
            "data": self.data,
            "scale_inv": self.scale_inv,
            "amax": self.amax,
        } | ({"columnwise": self.columnwise} if self.columnwise else {})

    def __repr__(self) -> str:
        return (
            f"{type(self).__name__}({self.format}, shape={tuple(self.shape)}, "
            f"dtype={self._dtype}, device='{self.device}'"
            f"{', columnwise=True' if self.columnwise else ''})"
        )

    def __copy__(self) -> "QuantizedTensorStorage":
        return self._map(lambda part: part)

    def __deepcopy__(self, memo: dict[int, Any]) -> "QuantizedTensorStorage":
        return self.clone()

    def __reduce__(self) -> tuple[Any, ...]:
        # Pickling a view would save the whole receive buffer behind it.
        own = self._map(lambda x: x if x.untyped_storage().nbytes() == x.nbytes else x.clone())
        plain = {"format": self.format.name, "options": self.format.options}
        state = own.get_metadata() | plain | {"shape": tuple(self.shape)}
        return _restore_storage, (_PICKLE_VERSION if self.columnwise else 1, state)

    def _parts(self) -> tuple[torch.Tensor, ...]:
        own = tuple(part for part in (self.data, self.scale_inv, self.amax) if part is not None)
        return own + self.columnwise._parts() if self.columnwise else own

    def _rowwise(self) -> Any:
        """The row-wise copy alone, or None if the storage has only a column-wise one."""
        if self.columnwise is None:
            return self
        return assemble(self.format, self.shape, self._dtype, self.data, self.scale_inv, self.amax)

    def _map(self, change: Callable[[torch.Tensor], torch.Tensor]) -> "QuantizedTensorStorage":
        """A storage of the same layout, with `change` applied to every part of both copies."""
        rows, columns = (
            side and assemble(side.format, side.shape, side._dtype, *map(change, side._parts()))
            for side in (self._rowwise(), self.columnwise)
        )
        return joined(rows, columns, self.shape)

    def _check_columnwise(self, device: torch.device) -> None:
        given = self.columnwise
        if not isinstance(given, QuantizedTensorStorage):
            raise TypeError(f"columnwise must be a storage, but is {type(given).__name__}")
        wanted = self.format, as_matrix(self.shape)[::-1], self._dtype, device, None
        if (given.format, given.shape, given._dtype, given.device, given.columnwise) != wanted:
            raise ValueError(
                f"columnwise must be {self.format} of shape {wanted[1]} and {self._dtype} on "
                f"{device}, with no column-wise copy of its own, but is {given}"
            )

    def _decode(self, out: torch.Tensor) -> torch.Tensor:
        if out.numel() and not is_shape_only(out):
            table = layout.whole_tensor(self.format, self.shape, out.dtype, self._dtype)
            kernels.unpack(table, kernels.Packed(self.data, self.scale_inv, self.amax), out)
        return out

    def _checked(
        self, name: str, part: object, dtype: torch.dtype, shape: layout.Shape
    ) -> torch.Tensor:
        part = checks.require_plain(part, name)
        if part.dtype != dtype or part.shape != shape:
            raise ValueError(
                f"{self.format} of shape {tuple(self.shape)} needs {name} of {dtype} and shape "
                f"{shape}, but got {part.dtype} and {tuple(part.shape)}"
            )
        if not checks.is_dense(part):
            raise ValueError(f"{name} must be contiguous; pass a contiguous copy")
        if name != "data" and part.device != self.device:
            raise ValueError(f"data is on {self.device}, but {name} is on {part.device}")
        return part.detach() if part.requires_grad else part


class ColumnwiseStorage(QuantizedTensorStorage):
    """A tensor of which only the column-wise copy exists, as backward passes keep their inputs."""

    columnwise: QuantizedTensorStorage

    def __init__(self, *, shape: Sequence[int], columnwise: QuantizedTensorStorage) -> None:
        self.format, self._dtype = columnwise.format, columnwise._dtype
        self.shape, self.columnwise = torch.Size(shape), columnwise
        layout.part_shapes(self.format, self.shape, self._dtype)
        self._check_columnwise(columnwise.device)

    def _lacks_rows(self) -> Any:
        raise ValueError(
            f"this {self.format} storage has only a column-wise copy; use its .columnwise or .t(), "
            "or dequantize it"
        )

    data = scale_inv = amax = property(_lacks_rows)  # type: ignore[assignment]

    @property
    def device(self) -> torch.device:
        return self.columnwise.device

    def get_metadata(self) -> dict[str, Any]:
        return {"shape": self.shape, "columnwise": self.columnwise}

    def __reduce__(self) -> tuple[Any, ...]:
        state = self.get_metadata() | {"shape": tuple(self.shape)}
        return _restore_storage, (_PICKLE_VERSION, state)

    def _parts(self) -> tuple[torch.Tensor, ...]:
        return self.columnwise._parts()

    def _rowwise(self) -> None:
        return None

    def _decode(self, out: torch.Tensor) -> torch.Tensor:
        out.view(as_matrix(self.shape)).copy_(self.columnwise.dequantize(out.dtype).t())
        return out


def build_storage(
    fmt: Format,
    shape: Sequence[int],
    dtype: torch.dtype,
    data: torch.Tensor,
    scale_inv: torch.Tensor | None = None,
    amax: torch.Tensor | None = None,
) -> QuantizedTensorStorage:
    """The format's storage over these parts, which are checked and may view a larger buffer."""
    return CLASS_OF_FORMAT[fmt.name](
        format=fmt, shape=shape, fake_dtype=dtype, data=data, scale_inv=scale_inv, amax=amax
    )


def assemble(
    fmt: Format,
    shape: torch.Size,
    dtype: torch.dtype,
    data: torch.Tensor,
    scale_inv: torch.Tensor,
    amax: torch.Tensor | None = None,
) -> QuantizedTensorStorage:
    """`build_storage` without its checks, for parts that the library made itself."""
    storage = object.__new__(CLASS_OF_FORMAT[fmt.name])
    storage.format, storage.shape, storage._dtype = fmt, shape, dtype
    storage.data, storage.scale_inv, storage.amax = data, scale_inv, amax
    storage.columnwise = None
    return storage


def joined(
    rows: QuantizedTensorStorage | None,
    columns: QuantizedTensorStorage | None,
    shape: Sequence[int],
) -> QuantizedTensorStorage:
    """One storage from a row-wise and a column-wise copy, of which one may be None."""
    if rows is None:
        assert columns is not None
        return ColumnwiseStorage(shape=shape, columnwise=columns)
    if columns is None:
        return rows
    both = assemble(rows.format, rows.shape, rows._dtype, rows.data, rows.scale_inv, rows.amax)
    both.columnwise = columns
    both._check_columnwise(rows.device)
    return both


# Saved files name this function and its module, so neither may ever be renamed.
def _restore_storage(version: int, state: dict[str, Any]) -> QuantizedTensorStorage:
    if version not in (1, _PICKLE_VERSION):
        raise ValueError(
            f"this quantized tensor was saved in version {version} of the layout, but this "
            f"fp8comm reads up to version {_PICKLE_VERSION}; upgrade fp8comm"
        )
    rows = None
    if "data" in state:
        fmt = get_format(state["format"], **state["options"])
        parts = state["data"], state["scale_inv"], state["amax"]
        rows = build_storage(fmt, state["shape"], state["fake_dtype"], *parts)
    return joined(rows, state.get("columnwise"), state["shape"])


torch.serialization.add_safe_globals([_restore_storage])


def __getattr__(name: str) -> type:
    """A stored pickle of a format's class names this module, where those classes once were."""
    if name.endswith("Storage"):
        return getattr(importlib.import_module("fp8comm.storage.subclasses"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
