"""The storage class of each format. They differ only in name."""

from fp8comm.formats import TABLE
from fp8comm.storage.classes import CLASS_OF_FORMAT, QuantizedTensorStorage


class Float8TensorStorage(QuantizedTensorStorage):
    """`fp8` and `fp8_row`: one float32 scale for the tensor, or for each row."""


class Float8BlockwiseQTensorStorage(QuantizedTensorStorage):
    """`fp8_block` and `fp8_tile`: a float32 scale for each 1×128 or 128×128 block."""


class Int8TensorStorage(QuantizedTensorStorage):
    """`int8_block`: a float32 scale for each 128 integers."""


class CubicTensorStorage(QuantizedTensorStorage):
    """`int8_cubic`: a bfloat16 scale for each 64 integers, which stand for their cubes."""


class MXFP8TensorStorage(QuantizedTensorStorage):
    """`mxfp8`: an E8M0 scale for each 32 FP8 values."""


class MXFP4TensorStorage(QuantizedTensorStorage):
    """`mxfp4`: an E8M0 scale for each 32 FP4 values."""


class NVFP4TensorStorage(QuantizedTensorStorage):
    """`nvfp4` and `nvfp4_tile`: an e4m3 scale for each 1×16 or 16×16 block, and the `amax`."""


class HadamardTensorStorage(QuantizedTensorStorage):
    """`int2_hadamard` to `int8_hadamard`: a bfloat16 scale for each 64 rotated integers."""


class ExactTensorStorage(QuantizedTensorStorage):
    """`exact`: the input's own bytes."""


CLASS_OF_FORMAT.update({name: globals()[row.storage_class] for name, row in TABLE.items()})
