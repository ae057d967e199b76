"""What the native kernels are compared with. All of these allocate their outputs."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from fp8comm import kernels
from fp8comm.formats import Format
from fp8comm.kernels import arithmetic
from fp8comm.storage import QuantizedTensorStorage, quantize


class Implementation(NamedTuple):
    """One library's kernels for a format. `quantize` returns whatever the other two take."""

    quantize: Callable[[torch.Tensor], Any]
    dequantize: Callable[[Any], torch.Tensor]
    average: Callable[[torch.Tensor, Sequence[Any]], torch.Tensor]
    """The mean of a plain tensor and quantized ones."""


def reference(fmt: Format, x: torch.Tensor) -> Implementation:
    """The backend that `use_backend("reference")` selects."""
    on_reference: Any = kernels.use_backend("reference")
    decode = on_reference(QuantizedTensorStorage.dequantize)
    return _implementation(on_reference(functools.partial(quantize, fmt=fmt)), decode, x.dtype)


def compiled(fmt: Format, x: torch.Tensor) -> Implementation | None:
    """The reference's arithmetic under torch.compile."""
    if fmt.is_exact:
        return None
    cols = x.shape[-1]

    def encode(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor | None]:
        values = x.float()
        amax = arithmetic.zero_nonfinite(values).abs().max().view(1, 1) if fmt.needs_amax else None
        return *arithmetic.encode(fmt, values, amax), amax

    def decode(parts: Any, dtype: torch.dtype) -> torch.Tensor:
        data, scales, amax = parts
        return arithmetic.decode(fmt, data, scales, amax, cols, dtype)

    # Each format would count as a recompilation, and after a few of those torch stays eager.
    torch.compiler.reset()
    steps = _implementation(encode, decode, x.dtype)
    return Implementation(*(torch.compile(step, fullgraph=True, dynamic=False) for step in steps))


def torchao(fmt: Format, x: torch.Tensor) -> Implementation | None:
    """torchao's tensor with the same elements and blocks, if it has one. It runs eagerly."""
    from torchao import quantization as ao
    from torchao.prototype.mx_formats.config import ScaleCalculationMode
    from torchao.prototype.mx_formats.mx_tensor import MXTensor
    from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor, per_tensor_amax_to_scale

    def mx(element: torch.dtype) -> Callable[[torch.Tensor], Any]:
        return lambda x: MXTensor.to_mx(x, element, 32, ScaleCalculationMode.RCEIL)

    def fp8(granularity: Any) -> Callable[[torch.Tensor], Any]:
        return lambda x: ao.Float8Tensor.from_hp(x, granularity=granularity)

    encoders: dict[str, Callable[[torch.Tensor], Any]] = {
        "fp8": fp8(ao.PerTensor()),
        "fp8_row": fp8(ao.PerRow()),
        "fp8_block": fp8(ao.PerBlock((1, 128))),
        "fp8_tile": fp8(ao.PerBlock((128, 128))),
        "int8_block": lambda x: ao.Int8Tensor.from_hp(x, ao.PerGroup(128)),
        "mxfp8": mx(torch.float8_e4m3fn),
        "mxfp4": mx(torch.float4_e2m1fn_x2),
        "nvfp4": lambda x: NVFP4Tensor.to_nvfp4(x, 16, per_tensor_amax_to_scale(x.abs().max())),
    }
    if fmt.name not in encoders:
        return None
    return _implementation(
        encoders[fmt.name], lambda tensor, dtype: tensor.dequantize(dtype), x.dtype
    )


BASELINES: dict[str, Callable[[Format, torch.Tensor], Implementation | None]] = {
    "reference": reference,
    "compiled": compiled,
    "torchao": torchao,
}


def relative_error(actual: torch.Tensor, wanted: torch.Tensor) -> float:
    # A float32 norm of millions of values is off by percents on the CPU; torch's sums are not.
    lost, size = (actual.float() - wanted.float()).square_().sum(), wanted.float().square().sum()
    return math.sqrt(lost / size)


def _implementation(
    encode: Callable[[torch.Tensor], Any],
    decode: Callable[[Any, torch.dtype], torch.Tensor],
    dtype: torch.dtype,
) -> Implementation:
    def average(own: torch.Tensor, others: Sequence[Any]) -> torch.Tensor:
        total = own.float()
        for other in others:
            total = total + decode(other, torch.float32)
        return arithmetic.divide(total, float(len(others) + 1)).to(dtype)

    return Implementation(encode, lambda quantized: decode(quantized, dtype), average)
