"""Gets the storage out of any quantized object."""

from typing import Any

import torch

from fp8comm.storage.classes import QuantizedTensorStorage
from fp8comm.storage.tensor import QuantizedTensor, QuantizedView
from fp8comm.storage.torchao import from_torchao, torchao_class
from fp8comm.storage.transformer_engine import from_transformer_engine, is_transformer_engines


def as_storage(obj: object) -> QuantizedTensorStorage | None:
    """The storage of a quantized object: ours, torchao's or Transformer Engine's. Else None."""
    if type(obj) is torch.Tensor:
        return None
    if isinstance(obj, QuantizedTensorStorage):
        return obj
    if isinstance(obj, QuantizedTensor):
        return obj.quantized_storage
    if is_transformer_engines(obj):
        return from_transformer_engine(obj)
    return from_torchao(obj) if torchao_class(obj) else None


def as_operand(obj: Any) -> QuantizedTensorStorage | None:
    """As `as_storage`, but it also takes the `.t()` of a quantized matrix."""
    if isinstance(obj, QuantizedView):
        return obj._transposed_storage()
    if torchao_class(obj) and obj.dim() == 2 and not obj.qdata.is_contiguous():
        return from_torchao(obj.t()).t()
    return as_storage(obj)
