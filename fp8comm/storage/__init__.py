"""Quantized tensors on one device: storages, `quantize`, and the tensor subclass."""

from fp8comm.storage.checks import check_input, check_out, dense, is_dense
from fp8comm.storage.classes import (
    ExactTensorStorage,
    Float8BlockwiseQTensorStorage,
    Float8TensorStorage,
    Int8TensorStorage,
    MXFP4TensorStorage,
    MXFP8TensorStorage,
    NVFP4TensorStorage,
    QuantizedTensorStorage,
    assemble,
    build_storage,
)
from fp8comm.storage.conversion import as_storage, from_torchao, to_torchao
from fp8comm.storage.layout import SeamError, tensor_amax
from fp8comm.storage.modules import quantize_linear_weights
from fp8comm.storage.quantizing import quantize
from fp8comm.storage.recipe import Recipe, Scale
from fp8comm.storage.seams import merge, narrow
from fp8comm.storage.state import DelayedScaling, StochasticRounding
from fp8comm.storage.tensor import QuantizedTensor

__all__ = [
    "DelayedScaling",
    "ExactTensorStorage",
    "Float8BlockwiseQTensorStorage",
    "Float8TensorStorage",
    "Int8TensorStorage",
    "MXFP4TensorStorage",
    "MXFP8TensorStorage",
    "NVFP4TensorStorage",
    "QuantizedTensor",
    "QuantizedTensorStorage",
    "Recipe",
    "Scale",
    "SeamError",
    "StochasticRounding",
    "as_storage",
    "assemble",
    "build_storage",
    "check_input",
    "check_out",
    "dense",
    "from_torchao",
    "is_dense",
    "merge",
    "narrow",
    "quantize",
    "quantize_linear_weights",
    "tensor_amax",
    "to_torchao",
]
