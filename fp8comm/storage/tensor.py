"""A storage as a `torch.Tensor`, so that it can be a parameter and sit in a state dict."""

import copy
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from fp8comm import _torch_private
from fp8comm._torch_private import tree_map_only
from fp8comm.formats import DTYPES, Format, as_matrix
from fp8comm.storage import layout
from fp8comm.storage.classes import QuantizedTensorStorage, assemble
from fp8comm.storage.quantizing import allocate, fill_columns, quantize
from fp8comm.storage.values import read_strided

aten = torch.ops.aten

_ROW_PARTS = ("_data", "_scale_inv", "_amax")
_COLUMN_PARTS = ("_column_data", "_column_scale_inv", "_column_amax")
_PARTS = _ROW_PARTS + _COLUMN_PARTS


class _Wrapper(torch.Tensor):
    """A tensor with no memory, whose sizes and strides index a storage's decoded values."""

    # The parts are attributes of their own, which is how torch.compile and Module.to find them.
    _data: torch.Tensor
    _scale_inv: torch.Tensor
    _amax: torch.Tensor | None
    _column_data: torch.Tensor | None
    _layout: tuple[Format, torch.Size]

    __torch_function__ = _torch_private.NO_TORCH_FUNCTION

    @property
    def format(self) -> Format:
        """The storage's format."""
        return self._layout[0]

    @property
    def _dtype(self) -> torch.dtype:
        return self.dtype

    def dequantize(self, dtype: torch.dtype | None = None) -> torch.Tensor:
        """A plain tensor of the values, in `_dtype` unless `dtype` says otherwise."""
        if dtype is not None and not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
            raise TypeError(
                "dequantize takes a floating-point dtype; the codes are quantized_storage.data, "
                "and quantized_storage.dequantize(out=...) writes to a tensor"
            )
        # Through copy_, which autograd and torch.compile can follow.
        return torch.empty(self.shape, dtype=dtype or self.dtype, device=self.device).copy_(self)

    def tolist(self) -> list[Any]:
        return self.dequantize().tolist()

    def numpy(self, *, force: bool = False) -> np.ndarray:
        values = self.dequantize().numpy(force=force)
        values.flags.writeable = False
        return values

    # torch's own versions of these three would follow the wrapper's null pointer.

    def share_memory_(self) -> torch.Tensor:
        for part in self._source()._parts():
            part.share_memory_()
        return self

    def is_shared(self) -> bool:
        return self._data.is_shared()

    def __dlpack__(self, **options: Any) -> Any:
        raise BufferError("a quantized tensor has no values in memory to export; dequantize() it")

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return self._describe(f"shape={tuple(self.shape)}", f"device='{self.device}'")

    def __format__(self, spec: str) -> str:
        return format(self.dequantize(), spec) if spec else repr(self)

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        names = [name for name in _PARTS if getattr(self, name) is not None]
        return names, (*self._layout, self.dtype, self.storage_offset())

    def _stable_hash_for_caching(self) -> str:
        """All that a compiled graph depends on: the key of torch.compile's cache on disk."""
        geometry = self.shape, self.stride(), self.device, self.requires_grad
        return repr((type(self).__name__, self.__tensor_flatten__(), geometry))

    @classmethod
    def __tensor_unflatten__(
        cls, parts: dict[str, Any], context: Any, size: Sequence[int], stride: Sequence[int]
    ) -> "_Wrapper":
        fmt, shape, dtype, offset = context
        return _wrap(cls, _assembled(fmt, shape, dtype, parts), size, stride, offset)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        # Inference mode hands over `linear`, `reshape` and `to` whole, and not as their steps.
        result = func.decompose(*args, **kwargs)
        if result is NotImplemented:
            handler = _view if func.is_view else _HANDLERS.get(func)
            result = NotImplemented if handler is None else handler(func, *args, **kwargs)
        if result is NotImplemented:
            _refuse_writes(func, args, kwargs)
            args, kwargs = tree_map_only(_Wrapper, _Wrapper._values, (args, kwargs))
            result = func(*args, **kwargs)
        return result

    def _describe(self, *details: str) -> str:
        block = [] if self.format.is_exact else [f"block={layout.describe_block(self.format)}"]
        block += ["columnwise=True"] * (self._column_data is not None)
        fields = [str(self.format), *block, f"dtype={self.dtype}", *details]
        return f"{type(self).__name__}({', '.join(fields)})"

    def _source(self) -> QuantizedTensorStorage:
        return _assembled(*self._layout, self.dtype, vars(self))

    def _values(self, dtype: torch.dtype | None = None) -> torch.Tensor:
        geometry = self.shape, self.stride(), int(self.storage_offset())
        return read_strided(self._source()._rowwise(), dtype or self.dtype, *geometry)


class QuantizedTensor(_Wrapper):
    """A tensor whose values are held by a storage, and whose `dtype` is that storage's `_dtype`.

    `detach`, `clone`, `view` and `to` give another `QuantizedTensor`, and `copy_` quantizes into
    this one. Other operations see the dequantized values, and raise if they would write to them.

    Args:
        storage: What `quantize` returns. Its bytes are shared.
        fake_dtype: Only checked: it must be the storage's `_dtype`.
        requires_grad: As for any tensor.
    """

    def __new__(
        cls,
        storage: QuantizedTensorStorage,
        *,
        fake_dtype: torch.dtype | None = None,
        requires_grad: bool = False,
    ) -> "QuantizedTensor":
        if not isinstance(storage, QuantizedTensorStorage):
            raise TypeError(
                f"QuantizedTensor wraps what quantize() returns, but got {type(storage).__name__}"
            )
        if fake_dtype not in (None, storage._dtype):
            raise ValueError(
                f"fake_dtype is {fake_dtype}, but the storage's _dtype is {storage._dtype}; "
                f"wrap storage.to({fake_dtype}) to change it"
            )
        return _wrap(cls, storage, storage.shape, None, 0, requires_grad)

    @classmethod
    def make_like(
        cls,
        tensor: "QuantizedTensor",
        *,
        shape: Sequence[int] | None = None,
        dtype: torch.dtype | None = None,
        requires_grad: bool = False,
    ) -> "QuantizedTensor":
        """A new leaf over the bytes of another `QuantizedTensor`.

        Args:
            tensor: Whose bytes to share.
            shape, dtype: Of the new one; by default those of `tensor`.
            requires_grad: As for any tensor.

        Raises:
            SeamError: If `shape` would move a block.
        """
        if not isinstance(tensor, QuantizedTensor):
            raise TypeError(f"make_like takes a QuantizedTensor, but got {type(tensor).__name__}")
        storage = tensor.quantized_storage
        storage = storage if shape is None else storage.view(shape)
        return cls(storage.to(dtype or storage._dtype), requires_grad=requires_grad)

    @property
    def quantized_storage(self) -> QuantizedTensorStorage:
        """The storage, which shares this tensor's bytes."""
        return self._source()

    @property
    def data(self) -> torch.Tensor:
        """As for any tensor; only a `QuantizedTensor` can be assigned to it."""
        return self.detach()

    @data.setter
    def data(self, value: torch.Tensor) -> None:
        # torch's own setter would take the shape, dtype and device, and leave the old bytes.
        if not isinstance(value, QuantizedTensor):
            raise TypeError(
                f"the data of a QuantizedTensor must be one too, but got {type(value).__name__}; "
                "use copy_() to quantize new values into it, and convert a module that holds it "
                "only to float32, float16 or bfloat16"
            )
        torch.Tensor.data.__set__(self, value)  # type: ignore[attr-defined]
        _hold(self, value.quantized_storage)

    def view(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        """As `Tensor.view`. Raises `SeamError` if a block would move, where `reshape` decodes."""
        result = super().view(*args, **kwargs)
        if not isinstance(result, QuantizedTensor):
            layout.check_view(self.format, self.shape, result.shape, self._column_data is not None)
        return result

    def __deepcopy__(self, memo: dict[int, Any]) -> "QuantizedTensor":
        attributes = copy.deepcopy(self._attributes(), memo)
        return _restore_tensor(self.quantized_storage.clone(), self.requires_grad, attributes)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return _restore_tensor, (self.quantized_storage, self.requires_grad, self._attributes())

    def _attributes(self) -> dict[str, Any]:
        """What others have attached, such as the mark that makes this an `nn.Parameter`."""
        return {key: value for key, value in vars(self).items() if key not in (*_PARTS, "_layout")}


class QuantizedView(_Wrapper):
    """A slice or transpose of a `QuantizedTensor`, decoded whenever it is read.

    A plain tensor in its place would swallow `weight[0] = 0`, and `linear` would keep a whole
    dequantized weight for the backward pass.
    """

    def _transposed_storage(self) -> QuantizedTensorStorage | None:
        """This view as a storage, if it is the transpose of a whole matrix."""
        source = self._source()
        is_reversed = self.dim() == 2 and self.shape == source.shape[::-1]
        return source.t() if is_reversed and self.t().is_contiguous() else None

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        return self.dequantize().detach()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.dequantize().detach().__reduce_ex__(protocol)


def own_storage(obj: object, caller: str) -> QuantizedTensorStorage:
    """Unwrap a `QuantizedTensor`, pass a storage through, and raise for anything else."""
    if isinstance(obj, QuantizedTensor):
        return obj.quantized_storage
    if isinstance(obj, QuantizedView):
        raise TypeError(
            f"{caller} takes a whole QuantizedTensor, but got a slice or transpose of one; "
            "pass the whole tensor, or quantize the view's dequantize()"
        )
    if not isinstance(obj, QuantizedTensorStorage):
        raise TypeError(
            f"{caller} takes a storage or a QuantizedTensor, but got {type(obj).__name__}; "
            "call quantize() first"
        )
    return obj


def _wrap(
    cls: Any,
    storage: QuantizedTensorStorage,
    size: Sequence[int],
    stride: Sequence[int] | None,
    offset: int,
    requires_grad: bool = False,
) -> Any:
    wrapper = _torch_private.make_wrapper_subclass(
        cls,
        size,
        strides=stride,
        storage_offset=None if stride is None else offset,
        dtype=storage._dtype,
        device=storage.device,
        requires_grad=requires_grad,
    )
    _hold(wrapper, storage)
    return wrapper


def _hold(wrapper: Any, storage: QuantizedTensorStorage) -> None:
    for names, copy_ in ((_ROW_PARTS, storage), (_COLUMN_PARTS, storage.columnwise)):
        parts = (copy_.data, copy_.scale_inv, copy_.amax) if copy_ else (None,) * 3
        vars(wrapper).update(zip(names, parts, strict=True))
    wrapper._layout = storage.format, storage.shape


def _assembled(
    fmt: Format, shape: torch.Size, dtype: torch.dtype, parts: dict[str, Any]
) -> QuantizedTensorStorage:
    rows, columns = ([parts.get(name) for name in names] for names in (_ROW_PARTS, _COLUMN_PARTS))
    storage = assemble(fmt, shape, dtype, *rows)  # type: ignore[arg-type]
    if columns[0] is not None:
        transposed = torch.Size(as_matrix(shape)[::-1])
        storage.columnwise = assemble(fmt, transposed, dtype, *columns)  # type: ignore[arg-type]
    return storage


# Operations. A handler that returns NotImplemented leaves its operation to the dequantized values.


def _view(func: Any, base: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    if not isinstance(base, _Wrapper):
        return NotImplemented
    storage = base._source()
    stand_in = torch.empty(storage.shape, dtype=base.dtype, device="meta")
    stand_in = stand_in.as_strided(base.shape, base.stride(), base.storage_offset())

    def wrap(view: torch.Tensor) -> torch.Tensor:
        if view.dtype != base.dtype or view.is_neg():
            raise TypeError(
                f"a quantized tensor has no {base.dtype} bytes that {func} could reinterpret; "
                "use dequantize(), or quantized_storage.data for the payload"
            )
        # Blocks are laid over fixed sizes, so torch.compile's symbolic ones are pinned.
        shape = tuple(map(int, view.shape))
        is_whole = view.is_contiguous() and math.prod(shape) == storage.shape.numel()
        shapes = storage.shape, shape, storage.columnwise is not None
        if is_whole and not layout.view_obstacle(storage.format, *shapes):
            reshaped = storage if shape == storage.shape else storage.view(shape)
            return _wrap(QuantizedTensor, reshaped, view.shape, view.stride(), 0)
        return _wrap(QuantizedView, storage, view.shape, view.stride(), int(view.storage_offset()))

    # A view must be an inference tensor exactly if its base is one.
    with torch.inference_mode(base.is_inference()):
        return tree_map_only(torch.Tensor, wrap, func(stand_in, *args, **kwargs))


def _convert(func: Any, source: _Wrapper, **options: Any) -> Any:
    """Handle `clone` and `to`, keeping the result quantized where it can be."""
    dtype = options.get("dtype") or source.dtype
    if not _stays_quantized(source, dtype, options):
        return NotImplemented
    non_blocking = options.get("non_blocking", False)
    moved = source._source().to(options.get("device"), dtype, non_blocking=non_blocking)
    return QuantizedTensor(moved.clone() if moved.data is source._data else moved)


def _empty_like(func: Any, source: _Wrapper, **options: Any) -> Any:
    """Stay quantized only for `Module.to_empty`, which gives a device and no dtype."""
    is_to_empty = options.get("device") is not None and options.get("dtype") is None
    if not is_to_empty or not _stays_quantized(source, source.dtype, options):
        return NotImplemented
    like = source.format, source.shape, source.dtype
    return QuantizedTensor(allocate(*like, options["device"], source._column_data is not None))


def _stays_quantized(source: _Wrapper, dtype: torch.dtype, options: dict[str, Any]) -> bool:
    row_major = (None, torch.preserve_format, torch.contiguous_format)
    is_whole = isinstance(source, QuantizedTensor)
    return is_whole and dtype in DTYPES and options.get("memory_format") in row_major


def _copy(func: Any, target: torch.Tensor, source: torch.Tensor, non_blocking: bool = False) -> Any:
    if isinstance(target, QuantizedTensor):
        _overwrite(target.quantized_storage, source, non_blocking)
        return target
    if isinstance(target, _Wrapper) or target.dtype not in DTYPES:
        return NotImplemented
    assert isinstance(source, _Wrapper)
    alike = (target.shape, target.device) == (source.shape, source.device)
    plain = type(target) is type(source._data) is torch.Tensor
    if alike and plain and isinstance(source, QuantizedTensor) and not target.requires_grad:
        return source.quantized_storage.dequantize(out=target)
    return func(target, source._values(target.dtype), non_blocking)


def _overwrite(target: QuantizedTensorStorage, source: torch.Tensor, non_blocking: bool) -> None:
    if isinstance(source, QuantizedTensor) and source._layout == (target.format, target.shape):
        given = source.quantized_storage.to(target._dtype)
        for old, new in zip(target._parts(), given._parts(), strict=False):
            old.copy_(new, non_blocking)
        if target.columnwise and not given.columnwise:
            fill_columns(target.columnwise, target.dequantize(), target)
        return
    values = source._values() if isinstance(source, _Wrapper) else source
    values = values.to(target.device, target._dtype, non_blocking).expand(target.shape)
    if _torch_private.is_in_ddp_broadcast():
        _check_unchanged_by(target.format, values)
    quantize(values, target.format, out=target)


def _check_unchanged_by(fmt: Format, values: torch.Tensor) -> None:
    """Raise if requantizing would alter the decoded weight that DDP has broadcast."""
    again = quantize(values, fmt).dequantize()
    if not torch.allclose(again, values, rtol=0, atol=0, equal_nan=True):
        raise RuntimeError(
            f"DistributedDataParallel's broadcast would change a weight in {fmt} by quantizing "
            "it again; load the same weights on each rank, and pass init_sync=False"
        )


_HANDLERS: dict[Any, Callable[..., Any]] = {
    aten.clone.default: _convert,
    aten._to_copy.default: _convert,
    aten.empty_like.default: _empty_like,
    aten.copy_.default: _copy,
}


def _refuse_writes(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    # These write to their arguments without saying so in their schemas.
    if func.namespace == "c10d":
        raise RuntimeError(
            f"torch.distributed cannot move a quantized tensor ({func}); "
            "use fp8comm's collectives, or dequantize() it. Give DistributedDataParallel "
            "init_sync=False"
        )
    if any(isinstance(x, _Wrapper) for x in _torch_private.written_arguments(func, args, kwargs)):
        raise RuntimeError(
            f"{func} would write into a temporary dequantized copy, and the change would be "
            "lost; change the result of dequantize(), then copy_() it into the whole tensor"
        )


# Saved files name this function and its module, so neither may ever be renamed.
def _restore_tensor(
    storage: QuantizedTensorStorage, requires_grad: bool, attributes: dict[str, Any]
) -> QuantizedTensor:
    tensor = QuantizedTensor(storage, requires_grad=requires_grad)
    vars(tensor).update(attributes | vars(tensor))
    return tensor


torch.serialization.add_safe_globals([_restore_tensor])
