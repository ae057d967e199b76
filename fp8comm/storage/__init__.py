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
    build_storage,
)
from fp8comm.storage.conversion import as_storage
from fp8comm.storage.layout import SeamError, tensor_amax
from fp8comm.storage.quantizing import quantize
from fp8comm.storage.recipe import Recipe, Scale
from fp8comm.storage.seams import merge, narrow
from fp8comm.storage.state import DelayedScaling, StochasticRounding

__all__ = [
    "DelayedScaling",
    "ExactTensorStorage",
    "Float8BlockwiseQTensorStorage",
    "Float8TensorStorage",
    "Int8TensorStorage",
    "MXFP4TensorStorage",
    "MXFP8TensorStorage",
    "NVFP4TensorStorage",
    "QuantizedTensorStorage",
    "Recipe",
    "Scale",
    "SeamError",
    "StochasticRounding",
    "as_storage",
    "build_storage",
    "check_input",
    "check_out",
    "dense",
    "is_dense",
    "merge",
    "narrow",
    "quantize",
    "tensor_amax",
]
