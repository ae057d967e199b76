"""Quantized collectives for distributed PyTorch training."""

from fp8comm._version import __version__
from fp8comm.formats import Format, get_format
from fp8comm.kernels import use_backend
from fp8comm.storage import (
    DelayedScaling,
    ExactTensorStorage,
    Float8BlockwiseQTensorStorage,
    Float8TensorStorage,
    Int8TensorStorage,
    MXFP4TensorStorage,
    MXFP8TensorStorage,
    NVFP4TensorStorage,
    QuantizedTensorStorage,
    SeamError,
    StochasticRounding,
    quantize,
)

__all__ = [
    "DelayedScaling",
    "ExactTensorStorage",
    "Float8BlockwiseQTensorStorage",
    "Float8TensorStorage",
    "Format",
    "Int8TensorStorage",
    "MXFP4TensorStorage",
    "MXFP8TensorStorage",
    "NVFP4TensorStorage",
    "QuantizedTensorStorage",
    "SeamError",
    "StochasticRounding",
    "__version__",
    "get_format",
    "quantize",
    "use_backend",
]
