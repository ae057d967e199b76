"""Converts to and from torchao's tensors."""

from typing import Any

import torch

from fp8comm.formats import as_matrix, get_format
from fp8comm.kernels import unswizzled
from fp8comm.kernels.arithmetic import FLT_MAX, NV_RANGE, nv_decode_factor
from fp8comm.storage.classes import QuantizedTensorStorage, build_storage
from fp8comm.storage.tensor import QuantizedTensor, own_storage

_MX_FORMATS = {
    torch.float8_e4m3fn: get_format("mxfp8"),
    torch.float8_e5m2: get_format("mxfp8", element="e5m2"),
    torch.float4_e2m1fn_x2: get_format("mxfp4"),
}
_MX_ELEMENTS = {fmt.element: dtype for dtype, fmt in _MX_FORMATS.items()}


def from_torchao(tensor: Any) -> QuantizedTensorStorage:
    """Turn one of torchao's tensors into a storage, without requantizing.

    Args:
        tensor: An `MXTensor` or an `NVFP4Tensor`. Its `orig_dtype` becomes `_dtype`.

    Returns:
        A storage that shares the payload, and the scales too unless they are swizzled.

    Raises:
        ValueError: For a transposed tensor, FP6, another block size, or a scale for each expert.
    """
    kind = torchao_class(tensor)
    if kind is None:
        raise TypeError(f"expected an MXTensor or an NVFP4Tensor, but got {type(tensor).__name__}")
    fmt = _MX_FORMATS.get(tensor.elem_dtype) if kind == "MXTensor" else get_format("nvfp4")
    if fmt is None:
        raise ValueError(
            f"MX elements must be e4m3, e5m2 or e2m1, but this MXTensor has {tensor.elem_dtype}"
        )
    if tensor.block_size != fmt.block_cols:
        raise ValueError(
            f"{fmt} has blocks of {fmt.block_cols}, but this {kind} has {tensor.block_size}"
        )
    if not tensor.qdata.is_contiguous():
        raise ValueError(
            f"this {kind} is transposed or sliced (strides {tensor.qdata.stride()}), but storages "
            "are row-major; pass the tensor that it is a view of"
        )
    rows, cols = fmt.scale_shape(tensor.shape)
    scales = tensor.scale.view(torch.uint8)
    if tensor.is_swizzled_scales:
        scales = unswizzled(scales, rows, cols)[:rows, :cols]
    scales = scales.reshape(rows, cols).contiguous()
    amax = _amax_for(tensor.per_tensor_scale, tensor.device) if fmt.stores_amax else None
    data = tensor.qdata.view(torch.uint8)
    return build_storage(fmt, tensor.shape, tensor.orig_dtype, data, scales, amax)


def to_torchao(quantized: QuantizedTensorStorage | QuantizedTensor) -> torch.Tensor:
    """Turn an MX storage into torchao's `MXTensor`, or an NVFP4 one into its `NVFP4Tensor`.

    Args:
        quantized: A storage or a `QuantizedTensor`. The result shares its payload.

    Raises:
        ValueError: For other formats, or if the last dimension is not a multiple of the block.
        ImportError: If torchao is not installed.
    """
    storage = from_torchao(quantized) if torchao_class(quantized) else quantized
    storage = own_storage(storage, "to_torchao")
    fmt, shape = storage.format, tuple(storage.shape)
    if fmt.is_exact or fmt.scale_dtype != torch.uint8:
        raise ValueError(f"only the MX and NVFP4 formats convert to torchao, but this is {fmt}")
    min_dims = 2 if fmt.stores_amax else 1
    if len(shape) < min_dims or shape[-1] % fmt.block_cols or 0 in shape:
        raise ValueError(
            f"torchao holds {fmt} only if it is not empty, has {min_dims} or more dimensions and "
            f"the last is a multiple of {fmt.block_cols}, but the shape is {shape}"
        )
    try:
        from torchao.prototype.mx_formats.mx_tensor import MXTensor
        from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor
        from torchao.quantization.quantize_.common import KernelPreference
    except ImportError as error:
        raise ImportError("to_torchao needs torchao: pip install torchao") from error

    scales = storage.scale_inv
    if fmt.block_rows > 1:
        scales = scales.repeat_interleave(fmt.block_rows, dim=0)[: as_matrix(shape)[0]]
    scales = scales.view(*shape[:-1], -1)
    if storage.amax is not None:
        return NVFP4Tensor(
            storage.data,
            scales.view(torch.float8_e4m3fn),
            block_size=fmt.block_cols,
            orig_dtype=storage._dtype,
            per_tensor_scale=nv_decode_factor(storage.amax).view(()),
        )
    element = _MX_ELEMENTS[fmt.element]
    return MXTensor(
        storage.data if fmt.code_bits == 4 else storage.data.view(element),
        scales.view(torch.float8_e8m0fnu),
        elem_dtype=element,
        block_size=fmt.block_cols,
        orig_dtype=storage._dtype,
        kernel_preference=KernelPreference.EMULATED,
        act_quant_kwargs=None,
        is_swizzled_scales=False,
    )


def torchao_class(obj: object) -> str | None:
    """The name of the torchao class that `obj` has, or None, without importing torchao."""
    for cls in type(obj).__mro__:
        if cls.__name__ in ("MXTensor", "NVFP4Tensor") and cls.__module__.startswith("torchao."):
            return cls.__name__
    return None


def _amax_for(tensor_scale: torch.Tensor | None, device: torch.device) -> torch.Tensor:
    """torchao keeps the tensor's decode factor; we keep the amax from which that follows."""
    if tensor_scale is None:
        return torch.full((1,), NV_RANGE, dtype=torch.float32, device=device)
    if tensor_scale.numel() != 1:
        raise ValueError(
            f"nvfp4 has one tensor scale, but this NVFP4Tensor has {tensor_scale.numel()}, "
            "one for each expert; convert the experts one by one"
        )
    wanted = tensor_scale.detach().to(device, torch.float32).reshape(1)
    # Going from amax to factor rounds three times, so take the best of the nearby floats.
    estimate = (wanted * NV_RANGE).clamp(max=FLT_MAX)
    ulps = torch.arange(-3, 4, dtype=torch.int32, device=device)
    nearby = (estimate.view(torch.int32) + ulps).view(torch.float32)
    misses = (nv_decode_factor(nearby) - wanted).abs().nan_to_num(nan=torch.inf)
    return nearby.gather(0, misses.argmin(0, keepdim=True))
