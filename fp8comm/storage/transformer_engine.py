"""Converts to and from Transformer Engine's tensors, as its version 2.21.0 lays them out.

For a matrix of M×K, with ↑ rounding up to a multiple:

    format     row-wise scales       column-wise data    column-wise scales
    FP8        one                   K×M                 the same one
    MXFP8      M↑128 × (K/32)↑4      M×K                 (M/32)↑4 × K↑128
    NVFP4      M↑128 × (K/16)↑4      K × M/2             as the transposed matrix's
    1×128      K/128 × M↑4           K×M                 as the transposed matrix's
    128×128    M/128 × (K/128)↑4     K×M                 as the transposed matrix's

Version 2.15 has the same layout. Scales that are not swizzled may lack either side's padding.
"""

import importlib
import itertools
import math
from typing import Any

import torch

from fp8comm import kernels
from fp8comm.formats import Format, as_matrix, get_format
from fp8comm.storage.classes import QuantizedTensorStorage, build_storage, joined
from fp8comm.storage.tensor import QuantizedTensor, own_storage

VERSION = "2.21.0"

_FP8, _BLOCKWISE = "Float8TensorStorage", "Float8BlockwiseQTensorStorage"
_MXFP8, _NVFP4 = "MXFP8TensorStorage", "NVFP4TensorStorage"
_ELEMENTS = {"kFloat8E4M3": "e4m3", "kFloat8E5M2": "e5m2", "kFloat4E2M1": "e2m1"}


def is_transformer_engines(obj: object) -> bool:
    """Checks class names, because Transformer Engine cannot be imported without a GPU."""
    return any(name.startswith("QuantizedTensor") for name in _class_names(obj))


def from_transformer_engine(tensor: Any) -> QuantizedTensorStorage:
    """Turn one of Transformer Engine's tensors or storages into a storage, without requantizing.

    Args:
        tensor: An FP8, blockwise, MXFP8 or NVFP4 one, with either copy or both.

    Returns:
        A storage with the same copies and `_dtype`. It shares each payload but MXFP8's column-wise
        one, which Transformer Engine does not transpose.

    Raises:
        ValueError: For what a storage cannot hold, such as a random Hadamard transform.
    """
    kind = next((n for n in _class_names(tensor) if n in (_FP8, _BLOCKWISE, _MXFP8, _NVFP4)), None)
    if kind is None:
        raise TypeError(
            f"expected Transformer Engine's {_FP8}, {_BLOCKWISE}, {_MXFP8} or {_NVFP4}, or one of "
            f"their tensors, but got {type(tensor).__name__}"
        )
    try:
        return _read(tensor, kind)
    except AttributeError as error:
        raise ValueError(
            f"this is not the {kind} of Transformer Engine {VERSION}: {error}"
        ) from None


def to_transformer_engine(quantized: QuantizedTensorStorage | QuantizedTensor) -> torch.Tensor:
    """Turn a storage into the tensor that Transformer Engine's matmuls take, with its copies.

    Args:
        quantized: In `fp8`, `fp8_block`, `fp8_tile`, `mxfp8`, `nvfp4` or `nvfp4_tile`. The result
            shares its payloads, as `from_transformer_engine` does.

    Raises:
        ValueError: For other formats, and for MXFP8 and NVFP4 unless both sides are whole blocks.
        ImportError: If Transformer Engine is not installed.
    """
    storage: Any = own_storage(quantized, "to_transformer_engine")
    fmt, shape = storage.format, storage.shape
    rows, columns = storage._rowwise(), storage.columnwise
    kind = _kind_of(fmt, tuple(shape))
    try:
        import transformer_engine.pytorch as te
    except ImportError as error:
        raise ImportError("to_transformer_engine needs transformer_engine[pytorch]") from error

    # Version 2.15 has the element types only in its C++ extension.
    types = getattr(te, "DType", None) or importlib.import_module("transformer_engine_torch").DType
    element = next(getattr(types, name) for name in _ELEMENTS if _ELEMENTS[name] == fmt.element)
    usage = {"rowwise": rows is not None, "columnwise": columns is not None}
    fields: dict[str, Any] = {"shape": shape, "dtype": storage._dtype, "device": storage.device}
    row_data, column_data = rows and rows.data, columns and _column_data(columns, kind, shape)
    if kind == _FP8:
        fields |= {"data": row_data, "data_transpose": column_data, "fp8_dtype": element}
        quantizer = te.Float8CurrentScalingQuantizer(
            element, storage.device, force_pow_2_scales=fmt.pow2, **usage
        )
        scale = (rows or columns).scale_inv
        scale = scale.view(1) if scale.numel() else scale.new_ones(1)
        return te.Float8Tensor(fp8_scale_inv=scale, quantizer=quantizer, **fields)

    row_scales, column_scales = (side and _padded_scales(side) for side in (rows, columns))
    if kind == _MXFP8 and column_scales is not None:
        column_scales = column_scales.t().contiguous()
    fields |= {"rowwise_data": row_data, "rowwise_scale_inv": row_scales}
    fields |= {"columnwise_data": column_data, "columnwise_scale_inv": column_scales}
    is_tiled = fmt.block_rows > 1
    if kind == _BLOCKWISE:
        quantizer = te.Float8BlockQuantizer(
            element, force_pow_2_scales=fmt.pow2, block_scaling_dim=1 + is_tiled, **usage
        )
        fields |= {"fp8_dtype": element, "is_2D_scaled": is_tiled}
        return te.Float8BlockwiseQTensor(quantizer=quantizer, **fields)
    fields["with_gemm_swizzled_scales"] = False
    if kind == _MXFP8:
        return te.MXFP8Tensor(
            fp8_dtype=element, quantizer=te.MXFP8Quantizer(element, **usage), **fields
        )
    fields |= {"amax_rowwise": rows and rows.amax, "amax_columnwise": columns and columns.amax}
    quantizer = te.NVFP4Quantizer(element, with_2d_quantization=is_tiled, **usage)
    return te.NVFP4Tensor(fp4_dtype=element, quantizer=quantizer, **fields)


def _class_names(obj: object) -> list[str]:
    classes = type(obj).__mro__
    return [cls.__name__ for cls in classes if cls.__module__.startswith("transformer_engine.")]


def _read(tensor: Any, kind: str) -> QuantizedTensorStorage:
    fmt = _format_of(tensor, kind)
    if kind == _FP8:
        row_data = tensor._data
        column_data: Any = None if tensor._transpose_invalid else tensor._transpose
    else:
        row_data, column_data = tensor._rowwise_data, tensor._columnwise_data
    if row_data is None and column_data is None:
        raise ValueError(f"this {kind} holds no data, as after prepare_for_saving")
    per_byte = 8 // fmt.code_bits
    if row_data is not None:
        shape = (*row_data.shape[:-1], *(per_byte * size for size in row_data.shape[-1:]))
    elif kind == _MXFP8:
        shape = tuple(column_data.shape)
    elif isinstance(tensor, torch.Tensor):
        shape = tuple(torch.Tensor.size(tensor))  # NVFP4's copy has lost the leading dimensions.
    else:
        shape = (*column_data.shape[1:-1], per_byte * column_data.shape[-1], column_data.shape[0])

    def copy(side: str, data: torch.Tensor, shape: tuple[int, ...]) -> QuantizedTensorStorage:
        data = data.view(torch.uint8).contiguous()
        if kind == _MXFP8 and side == "columnwise":
            data = _transposed(data, shape[::-1])
        if data.numel() != math.prod(fmt.data_shape(shape, tensor._dtype)):
            raise ValueError(f"the {side} data of this {kind} does not fit the shape {shape}")
        scales = _scales(tensor, fmt, side, shape).contiguous()
        amax = _amax(tensor, side, data.device) if fmt.stores_amax else None
        data = data.view(fmt.data_shape(shape, tensor._dtype))
        return build_storage(fmt, shape, tensor._dtype, data, scales, amax)

    rows = None if row_data is None else copy("rowwise", row_data, shape)
    if column_data is None:
        return joined(rows, None, shape)
    return joined(rows, copy("columnwise", column_data, as_matrix(shape)[::-1]), shape)


def _format_of(tensor: Any, kind: str) -> Format:
    quantizer = tensor._quantizer
    name = (tensor._fp4_dtype if kind == _NVFP4 else tensor._fp8_dtype).name
    if name not in _ELEMENTS or (name == "kFloat4E2M1") != (kind == _NVFP4):
        raise ValueError(f"no format has the elements of this {kind}, which are {name}")
    if kind == _NVFP4:
        _check_nvfp4(tensor)
        is_tiled = getattr(quantizer, "with_2d_quantization", False)
        return get_format("nvfp4_tile" if is_tiled else "nvfp4")
    if kind == _MXFP8:
        return get_format("mxfp8", element=_ELEMENTS[name])
    layout = getattr(tensor, "_data_format", None)  # Earlier versions have a second one.
    if layout is not None and layout.name != "GEMM_READY":
        raise ValueError(f"this {kind} is in the {layout.name} format, and not GEMM_READY")
    base = "fp8" if kind == _FP8 else "fp8_tile" if tensor._is_2D_scaled else "fp8_block"
    pow2 = bool(getattr(quantizer, "force_pow_2_scales", kind != _FP8))
    return get_format(base, element=_ELEMENTS[name], pow2=pow2)


def _check_nvfp4(tensor: Any) -> None:
    scale_type = getattr(getattr(tensor, "_scale_dtype", None), "name", "kFloat8E4M3")
    largest_scale = getattr(tensor, "_nvfp4_e4m3_max", 0)
    has_columns, quantizer = tensor._columnwise_data is not None, tensor._quantizer
    drop = "drop that copy with update_usage(rowwise_usage=True, columnwise_usage=False)"
    if getattr(tensor, "_row_scaled_nvfp4", False):
        cause = "an amax for each row (row_scaled_nvfp4)"
    elif scale_type != "kFloat8E4M3":
        cause = f"{scale_type} scales"
    elif largest_scale not in (0, 448):
        cause = f"nvfp4_e4m3_max={largest_scale}"
    elif has_columns and quantizer is None:
        cause = (
            "no quantizer to say whether its column-wise copy has a random Hadamard transform; "
            f"{drop}"
        )
    elif has_columns and quantizer.with_rht:
        cause = f"a random Hadamard transform (with_rht) in its column-wise copy; {drop}"
    else:
        return
    raise ValueError(f"nvfp4 cannot hold this {_NVFP4}, which has {cause}")


def _amax(tensor: Any, side: str, device: torch.device) -> torch.Tensor:
    if getattr(tensor._quantizer, "disable_second_level_scale", False):
        return torch.full((1,), kernels.arithmetic.NV_RANGE, dtype=torch.float32, device=device)
    amax = getattr(tensor, f"_amax_{side}")
    if amax is None:
        raise ValueError(f"this {_NVFP4} has {side} data, but no _amax_{side}")
    return amax


def _scales(tensor: Any, fmt: Format, side: str, shape: tuple[int, ...]) -> torch.Tensor:
    """The scales of the row-wise or column-wise copy, a matrix of `shape`, without padding."""
    name = "_scale_inv" if fmt.has_single_scale else f"_{side}_scale_inv"
    scales, (down, across) = getattr(tensor, name), fmt.scale_shape(shape)
    if scales is not None and not down * across:
        return scales.new_empty((0, 0), dtype=fmt.scale_dtype)
    padded, bare = _padded_shape(fmt, shape), _bare_shape(fmt, shape)
    is_swizzled = fmt.has_swizzled_scales and tensor._with_gemm_swizzled_scales
    is_transposed = fmt.rule == "mx" and side == "columnwise" and not is_swizzled
    wanted, bare = (padded[::-1], bare[::-1]) if is_transposed else (padded, bare)
    found = None if scales is None else tuple(scales.shape)
    if is_swizzled or fmt.has_single_scale:
        if found is None or math.prod(found) != math.prod(wanted):
            raise ValueError(f"{name} of {fmt} {shape} should have shape {wanted}, but has {found}")
    elif found not in set(itertools.product(*zip(wanted, bare, strict=True))):
        raise ValueError(
            f"{name} of {fmt} {shape} should have shape {wanted}, or {bare} without padding, but "
            f"has {found}"
        )
    if fmt.has_single_scale:
        return scales.view(1, 1)
    if not fmt.has_swizzled_scales:
        return (scales if fmt.block_rows > 1 else scales.t())[:down, :across]
    scales = scales.view(torch.uint8)
    scales = kernels.unswizzled(scales, *padded) if is_swizzled else scales
    return (scales.t() if is_transposed else scales)[:: fmt.block_rows][:down, :across]


def _bare_shape(fmt: Format, shape: tuple[int, ...]) -> tuple[int, int]:
    """The shape of Transformer Engine's scales for a matrix of `shape`, without padding."""
    down, across = fmt.scale_shape(shape)
    if fmt.has_swizzled_scales:
        return as_matrix(shape)[0], across
    return (down, across) if fmt.block_rows > 1 else (across, down)


def _padded_shape(fmt: Format, shape: tuple[int, ...]) -> tuple[int, int]:
    if fmt.has_single_scale:
        return 1, 1
    outer, inner = _bare_shape(fmt, shape)
    return outer + (-outer % 128 if fmt.has_swizzled_scales else 0), inner + -inner % 4


def _padded_scales(copy: QuantizedTensorStorage) -> torch.Tensor:
    fmt, scales = copy.format, copy.scale_inv
    if fmt.has_swizzled_scales:
        scales = scales.repeat_interleave(fmt.block_rows, dim=0)  # One copy for each row of a tile.
    elif fmt.block_rows == 1:
        scales = scales.t()
    padded = scales.new_zeros(_padded_shape(fmt, tuple(copy.shape)))
    padded[: scales.shape[0], : scales.shape[1]] = scales
    return padded


def _column_data(columns: QuantizedTensorStorage, kind: str, shape: torch.Size) -> torch.Tensor:
    if kind == _MXFP8:
        return _transposed(columns.data, tuple(columns.shape)).view(shape)
    return columns.data if kind == _NVFP4 else columns.data.view((*shape[-1:], *shape[:-1]))


def _transposed(codes: torch.Tensor, shape: tuple[int, ...]) -> torch.Tensor:
    out = codes.new_empty(shape[::-1])
    kernels.transpose(codes, out, shape[0], shape[1], 8)
    return out


def _kind_of(fmt: Format, shape: tuple[int, ...]) -> str:
    if fmt.stores_amax or (fmt.is_fp8 and fmt.rule == "mx"):
        if len(shape) < 2 or any(size % fmt.block_cols for size in as_matrix(shape)):
            raise ValueError(
                f"Transformer Engine holds {fmt} only as a matrix whose sides are multiples of "
                f"{fmt.block_cols}, but the shape is {shape}"
            )
        return _NVFP4 if fmt.stores_amax else _MXFP8
    if fmt.is_fp8 and (fmt.has_single_scale or fmt.block_cols):
        return _FP8 if fmt.has_single_scale else _BLOCKWISE
    raise ValueError(f"Transformer Engine has no tensor for {fmt}")
