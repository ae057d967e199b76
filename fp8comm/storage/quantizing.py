"""Allocates and writes a storage's row-wise and column-wise copies."""

import torch
from torch.autograd.graph import increment_version

from fp8comm import kernels
from fp8comm._torch_private import is_shape_only
from fp8comm.formats import Format, FormatLike, as_matrix, get_format
from fp8comm.storage import checks, layout
from fp8comm.storage.classes import QuantizedTensorStorage, assemble, joined
from fp8comm.storage.recipe import Recipe, Scale
from fp8comm.storage.state import StochasticRounding


def quantize(
    x: torch.Tensor,
    fmt: FormatLike,
    *,
    out: QuantizedTensorStorage | None = None,
    scale: Scale | None = None,
    rounding: StochasticRounding | None = None,
    columnwise: bool = False,
) -> QuantizedTensorStorage:
    """Quantize a tensor. Gradients do not flow through the result.

    Args:
        x: A float32, float16 or bfloat16 tensor of any shape and strides.
        fmt: A format, such as "mxfp8".
        out: A storage of the same format, shape, dtype and device to overwrite.
        scale: For `fp8`, in place of the scale taken from `x`: a decode factor, or a
            `DelayedScaling`.
        rounding: A `StochasticRounding`; by default values round to nearest.
        columnwise: Also quantize the transposed matrix, as `.columnwise`. An `out` that has such a
            copy always gets a new one.

    Returns:
        `out`, or a new storage of the format's class.

    Raises:
        TypeError, ValueError: If an argument is wrong. Nothing has then been written.
    """
    if torch.compiler.is_dynamo_compiling():
        # Kernels take pointers. A decorator would import the compiler with this module.
        options = {"scale": scale, "rounding": rounding, "columnwise": columnwise}
        return torch.compiler.disable(quantize)(x, fmt, out=out, **options)
    checks.check_input(x, "the tensor to quantize")
    fmt = get_format(fmt)
    recipe = Recipe(scale, rounding)
    recipe.check(fmt, x.device)
    x = checks.dense(x)
    if out is None:
        out = allocate(fmt, x.shape, x.dtype, x.device, columnwise)
    else:
        _check_reusable(out, x, fmt, columnwise)
        increment_version(out._parts())
    if not is_shape_only(out.data):
        with recipe.step(x, fmt) as packing:
            _encode(x, out, packing)
        if out.columnwise is not None:
            fill_columns(out.columnwise, x, out, packing.key)
    return out


def allocate(
    fmt: Format,
    shape: torch.Size,
    dtype: torch.dtype,
    device: torch.device,
    columnwise: bool = False,
) -> QuantizedTensorStorage:
    """A storage whose payload and scales are not yet written."""
    data_shape, scale_shape = layout.part_shapes(fmt, shape, dtype)
    data = kernels.empty(data_shape, torch.uint8, device)
    scale_inv = torch.empty(scale_shape, dtype=fmt.scale_dtype, device=device)
    amax = torch.zeros(1, dtype=torch.float32, device=device) if fmt.stores_amax else None
    storage = assemble(fmt, shape, dtype, data, scale_inv, amax)
    if columnwise:
        storage.columnwise = allocate(fmt, torch.Size(as_matrix(shape)[::-1]), dtype, device)
    return storage


def quantize_shard(x: torch.Tensor, fmt: Format, amax: torch.Tensor) -> QuantizedTensorStorage:
    """Quantize part of a tensor whose largest finite magnitude is `amax`, a float32[1]."""
    out, slot = allocate(fmt, x.shape, x.dtype, x.device), amax.clone()
    table = layout.whole_tensor(fmt, x.shape, x.dtype, x.dtype)
    kernels.pack(table, checks.dense(x), kernels.Packed(out.data, out.scale_inv, slot))
    if out.amax is not None:
        out.amax = slot
    return out


def fill_columns(
    out: QuantizedTensorStorage,
    x: torch.Tensor,
    rows: QuantizedTensorStorage,
    key: torch.Tensor | None = None,
) -> None:
    """Write the column-wise copy of the contiguous `x`, whose row-wise copy is `rows`."""
    if out.format.transposes_codes:
        _transpose(rows, out)
        return
    if out.amax is not None and rows.amax is not None:
        out.amax.copy_(rows.amax)
    kernels.pack_columns(out.format, x, kernels.Packed(out.data, out.scale_inv, out.amax), key)


def transposed_codes(source: QuantizedTensorStorage) -> QuantizedTensorStorage:
    """A new storage of the transposed matrix, for a format that `transposes_codes`."""
    shape = torch.Size(as_matrix(source.shape)[::-1])
    out = allocate(source.format, shape, source._dtype, source.device)
    if not is_shape_only(out.data):
        _transpose(source, out)
    return out


def with_transposed_codes(rows: QuantizedTensorStorage) -> QuantizedTensorStorage:
    return joined(rows, transposed_codes(rows), rows.shape)


def _encode(x: torch.Tensor, out: QuantizedTensorStorage, options: kernels.PackOptions) -> None:
    if x.numel() == 0:
        if out.amax is not None:
            out.amax.zero_()
        return
    table = layout.whole_tensor(out.format, x.shape, x.dtype, x.dtype)
    packed = kernels.Packed(out.data, out.scale_inv, out.amax)
    if out.format.needs_amax and options.scale is None:
        if out.amax is None:
            packed = packed._replace(amax=x.new_empty(1, dtype=torch.float32))
        kernels.amax(table, x, packed, options)
    kernels.pack(table, x, packed, options)


def _transpose(source: QuantizedTensorStorage, out: QuantizedTensorStorage) -> None:
    fmt, (down, across) = source.format, source.scale_inv.shape
    bits = 8 * source._dtype.itemsize if fmt.is_exact else fmt.code_bits
    kernels.transpose(source.data, out.data, *as_matrix(source.shape), bits)
    kernels.transpose(source.scale_inv, out.scale_inv, down, across, 8 * fmt.scale_dtype.itemsize)
    if out.amax is not None and source.amax is not None:
        out.amax.copy_(source.amax)


def _check_reusable(out: object, x: torch.Tensor, fmt: Format, columnwise: bool) -> None:
    if not isinstance(out, QuantizedTensorStorage):
        raise TypeError(f"out must be a storage from quantize(), but is {type(out).__name__}")
    if out._rowwise() is None:
        raise ValueError("out has only a column-wise copy, and quantize writes both")
    for name, wanted, found in (
        ("format", fmt, out.format),
        ("shape", tuple(x.shape), tuple(out.shape)),
        ("dtype", x.dtype, out._dtype),
        ("device", x.device, out.device),
    ):
        if wanted != found:
            raise ValueError(f"out must have {name} {wanted}, but has {found}")
    if columnwise and out.columnwise is None:
        raise ValueError("out has no column-wise copy; make it with columnwise=True")
    for part in out._parts():
        checks.check_writable(part)
        checks.check_apart(x, part)
