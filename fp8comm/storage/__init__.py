"""Quantized tensors on one device: storages, `quantize`, and the tensor subclass."""

from fp8comm.storage.checks import (
    check_input,
    check_out,
    dense,
    is_dense,
    overlaps_itself,
    require_plain,
)
from fp8comm.storage.classes import QuantizedTensorStorage, assemble, build_storage, joined
from fp8comm.storage.conversion import as_operand, as_storage
from fp8comm.storage.layout import MAX_DIMS, SeamError, describe_block, part_shapes, tensor_amax
from fp8comm.storage.modules import quantize_linear_weights
from fp8comm.storage.quantizing import (
    allocate,
    fill_columns,
    quantize,
    quantize_shard,
    with_transposed_codes,
)
from fp8comm.storage.recipe import Recipe, Scale
from fp8comm.storage.seams import merge, narrow
from fp8comm.storage.state import DelayedScaling, StochasticRounding
from fp8comm.storage.subclasses import (
    CubicTensorStorage,
    ExactTensorStorage,
    Float8BlockwiseQTensorStorage,
    Float8TensorStorage,
    HadamardTensorStorage,
    Int8TensorStorage,
    MXFP4TensorStorage,
    MXFP8TensorStorage,
    NVFP4TensorStorage,
)
from fp8comm.storage.tensor import QuantizedTensor, own_storage
from fp8comm.storage.torchao import from_torchao, to_torchao
from fp8comm.storage.transformer_engine import from_transformer_engine, to_transformer_engine
