"""Multiplies quantized matrices as they are, with torch's scaled matmul."""

import functools

import torch
from torch.nn.functional import ScalingType, SwizzleType, pad

from fp8comm import _streams, _text, _torch_private, kernels, storage
from fp8comm._torch_private import ScaledOperand
from fp8comm.formats import Format, as_matrix
from fp8comm.overlap.pieces import Product, matrix
from fp8comm.overlap.tuning import Tuning
from fp8comm.storage import QuantizedTensorStorage

_ELEMENTS = {
    "e4m3": torch.float8_e4m3fn,
    "e5m2": torch.float8_e5m2,
    "e2m1": torch.float4_e2m1fn_x2,
}
_warned: set[str] = set()


class QuantizedWeight:
    """A quantized K×N matrix. A matmul takes its column-wise copy, whose blocks run along K."""

    def __init__(self, weight: QuantizedTensorStorage) -> None:
        if weight.columnwise is None and weight.format.transposes_codes:
            weight = storage.with_transposed_codes(weight)
        self._weight = weight

    def multiply(self, x: QuantizedTensorStorage, out: torch.Tensor, tuning: Tuning) -> None:
        """Write `x @ weight` to `out`, in any strides."""
        if not (out.numel() and x.shape[-1]) or _torch_private.is_shape_only(out):
            out.zero_()
        elif obstacle := _obstacle(x, self._weight, out.dtype):
            warn_of_decoding(obstacle)
            Product([(x.dequantize(out.dtype), self.decoded)]).compute(out, tuning)
        else:
            assert self._weight.columnwise is not None
            written = out if out.is_contiguous() else out.new_empty(out.shape)
            arguments = operands(x, self._weight.columnwise, self._swizzled)
            with tuning.multiplying(out.device):
                _torch_private.scaled_mm(*arguments, out.dtype, matrix(written))
            if written is not out:
                out.copy_(written)

    @functools.cached_property
    def decoded(self) -> torch.Tensor:
        columns = self._weight.columnwise
        return columns.dequantize().t() if columns else self._weight.dequantize()

    @functools.cached_property
    def _swizzled(self) -> torch.Tensor | None:
        columns = self._weight.columnwise
        return columns.swizzled_scales() if columns and columns.format.has_swizzled_scales else None


def warn_of_decoding(obstacle: str) -> None:
    if obstacle not in _warned:
        _warned.add(obstacle)
        _text.warn(f"this matmul decodes its quantized operands first, since {obstacle}")


def operands(
    a: QuantizedTensorStorage, b: QuantizedTensorStorage, b_swizzled: torch.Tensor | None = None
) -> tuple[ScaledOperand, ScaledOperand]:
    """What `torch.nn.functional.scaled_mm` takes for `a @ b.t()`."""
    by_row = not (a.format.has_single_scale and b.format.has_single_scale)
    first, second = _operand(a, by_row, None), _operand(b, by_row, b_swizzled)
    if second.recipes == [ScalingType.RowWise]:
        second = second._replace(scales=[second.scales[0].t()])
    return first, second._replace(codes=second.codes.t())


def _operand(
    q: QuantizedTensorStorage, by_row: bool, swizzled: torch.Tensor | None
) -> ScaledOperand:
    fmt, scales = q.format, q.scale_inv
    codes = matrix(q.data).view(_ELEMENTS[fmt.element])
    if fmt.has_swizzled_scales:
        scales = q.swizzled_scales() if swizzled is None else swizzled
        tiled = SwizzleType.SWIZZLE_32_4_4
        if q.amax is None:
            scales = scales.view(torch.float8_e8m0fnu)
            return ScaledOperand(codes, [scales], [ScalingType.BlockWise1x32], [tiled])
        levels = [scales.view(torch.float8_e4m3fn), kernels.arithmetic.nv_decode_factor(q.amax)]
        recipes = [ScalingType.BlockWise1x16, ScalingType.TensorWise]
        return ScaledOperand(codes, levels, recipes, [tiled, SwizzleType.NO_SWIZZLE])
    recipe = ScalingType.TensorWise
    if fmt.block_rows > 1:
        scales, recipe = pad(scales, (0, -scales.shape[1] % 4)).t(), ScalingType.BlockWise128x128
    elif fmt.block_cols:
        by_block = scales.new_empty(scales.shape[::-1]).copy_(scales.t())
        scales, recipe = by_block.t(), ScalingType.BlockWise1x128
    elif by_row:
        scales, recipe = scales.expand(len(codes), 1).contiguous(), ScalingType.RowWise
    return ScaledOperand(codes, [scales], [recipe], [])


def _obstacle(
    x: QuantizedTensorStorage, weight: QuantizedTensorStorage, dtype: torch.dtype
) -> str | None:
    if weight.columnwise is None:
        return (
            f"the blocks of its {weight.format} weight run along N; quantize the N×K matrix and "
            "pass its .t(), or give it a column-wise copy"
        )
    if not _has_kernel(x.format, weight.format, dtype, x.device):
        operation = f"from {x.format} and {weight.format} to {dtype}"
        return f"torch has no scaled matmul {operation} on {x.device}"
    if _streams.has_streams(x.device):
        depth = max(16 * 8 // x.format.code_bits, x.format.block_cols)
        height = 4 if x.format.block_cols == 128 else 1
        if x.shape[-1] % depth or weight.shape[1] % 16 or as_matrix(x.shape)[0] % height:
            return (
                f"on a GPU, {x.format} needs a multiple of {height} tokens on each rank, "
                f"of {depth} for K and of 16 for N"
            )
        if (x.data.data_ptr() | weight.columnwise.data.data_ptr()) % 16:
            return "on a GPU, payloads must start on 16-byte boundaries"
    return None


@functools.cache
def _has_kernel(first: Format, second: Format, dtype: torch.dtype, device: torch.device) -> bool:
    """Whether a trial scaled matmul is right. Support depends on the GPU, torch and cuBLAS."""
    if not {first.element, second.element} <= set(_ELEMENTS):
        return False
    if _streams.is_capturing(device):
        raise RuntimeError("run a matmul in these formats once before capturing a CUDA graph")
    generator, stored = torch.Generator().manual_seed(0), []
    for fmt, rows in ((first, 128), (second, 256)):
        x = torch.randn(rows, 512, generator=generator, dtype=torch.float32, device="cpu")
        # Blocks of different sizes show a scale that is read from the wrong place.
        row, col = torch.arange(rows, device="cpu")[:, None], torch.arange(512, device="cpu")
        x *= 2.0 ** ((row + col // 16) % 3)
        stored.append(storage.quantize(x, fmt))
    a, b = stored
    expected = (a.dequantize().double() @ b.dequantize().double().t()).float()
    out = torch.empty(expected.shape, dtype=dtype, device=device)
    try:
        _torch_private.scaled_mm(*operands(a.to(device), b.to(device)), dtype, out)
    except (RuntimeError, ValueError):
        return False
    return bool((out.cpu() - expected).norm() < 0.02 * expected.norm())
