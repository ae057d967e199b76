"""Checks on users' tensors. Kernels see only pointers, and cannot make them."""

from collections.abc import Sequence

import torch

from fp8comm._torch_private import FakeTensor, is_real, is_shape_only
from fp8comm.formats import check_dtype

_WAYS_OUT = {
    "AsyncCollectiveTensor": "call .wait() first",
    "DTensor": "pass its .to_local()",
    "MXTensor": "dequantize it first",
    "NVFP4Tensor": "dequantize it first",
    "QuantizedTensor": "dequantize it first",
    "QuantizedView": "dequantize it first",
}


def check_input(x: object, what: str) -> torch.Tensor:
    """`x`, if it is a dense float32, float16 or bfloat16 tensor that holds its own data."""
    x = require_plain(x, what)
    check_dtype(x.dtype, what)
    return x


def require_plain(x: object, what: str) -> torch.Tensor:
    """`x`, if it is a strided tensor of any dtype with memory of its own, or a fake one."""
    if not isinstance(x, torch.Tensor):
        way_out = "; dequantize it first" if hasattr(x, "dequantize") else ""
        raise TypeError(f"{what} must be a torch.Tensor, but is {type(x).__name__}{way_out}")
    is_subclass = type(x).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    if is_subclass and not (isinstance(x, FakeTensor) and is_shape_only(x)):
        kind = type(x).__name__
        way_out = _WAYS_OUT.get(kind, "pass the plain tensor inside it")
        raise TypeError(f"{what} is a {kind}, which only wraps its data; {way_out}")
    if x.is_nested:
        raise TypeError(f"{what} is a nested tensor; pad it, or pass its parts one by one")
    if x.layout is not torch.strided:
        raise TypeError(f"{what} must be dense, but its layout is {x.layout}; call .to_dense()")
    if is_shape_only(x):
        return x
    if not is_real(x):
        raise TypeError(f"{what} has no memory of its own, as inside torch.func's transforms")
    if x.untyped_storage().data_ptr() == 0 and x.numel():
        raise ValueError(
            f"{what} has shape {tuple(x.shape)} but no memory: its storage was freed, "
            "as FSDP does with parameters between uses"
        )
    return x


def check_out(out: object, shape: Sequence[int], device: torch.device) -> None:
    """Raise unless values of this shape can be written to `out`, in any float dtype and strides."""
    out = check_input(out, "out")
    if out.shape != tuple(shape):
        raise ValueError(f"out must have shape {tuple(shape)}, but has {tuple(out.shape)}")
    if out.device != device:
        raise ValueError(f"out must be on {device}, but is on {out.device}")
    if not out.is_contiguous() and overlaps_itself(out):
        raise ValueError(
            f"elements of out share memory (shape {tuple(out.shape)}, strides {out.stride()}), "
            "as after expand(); clone it first"
        )
    check_writable(out)


def check_writable(out: torch.Tensor) -> None:
    if out.requires_grad and torch.is_grad_enabled():
        raise ValueError(
            "out requires grad, but autograd cannot follow this write; "
            "use torch.no_grad() or pass out.detach()"
        )
    if out.is_inference() and not torch.is_inference_mode_enabled():
        raise ValueError("out was made under torch.inference_mode() and is read-only outside it")


def check_apart(source: torch.Tensor, out: torch.Tensor) -> None:
    """Raise if two contiguous tensors overlap, since kernels read and write in no fixed order."""
    if not (is_real(source) and is_real(out)):
        return
    start, out_start = source.data_ptr(), out.data_ptr()
    shared = min(start + source.nbytes, out_start + out.nbytes) - max(start, out_start)
    if shared > 0:
        raise ValueError("out shares memory with the input; pass a separate one")


def is_dense(x: torch.Tensor) -> bool:
    """Whether the bytes behind the tensor's pointer are its values, in order."""
    return x.is_contiguous() and not x.is_neg()


def dense(x: torch.Tensor) -> torch.Tensor:
    return x if is_dense(x) else x.detach().resolve_neg().contiguous()


def overlaps_itself(x: torch.Tensor) -> bool:
    reach = 1
    for stride, size in sorted(zip(x.stride(), x.shape, strict=True)):
        if size > 1 and stride < reach:
            return True
        reach += stride * (size - 1)
    return False
