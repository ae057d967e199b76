"""A new user's likely mistakes get an error or a warning that names them."""

from pathlib import Path

import pytest
import torch
from torch import nn

import fp8comm
from fp8comm import QuantizedTensor, deserialize, get_format, quantize, serialize
from tests.unit.storage.helpers import assert_same_storage, every_format, values

MISTAKES = {
    "e5m2 is an option": lambda q: get_format("fp8_e5m2"),
    "did you mean 'exact'": lambda q: get_format("bf16"),
    "dtype .did you mean 'fp8'": lambda q: get_format(torch.float8_e4m3fn),
    "Storage; dequantize it first": lambda q: quantize(q, "mxfp4"),
    "bfloat16, but is a tensor": lambda q: q.dequantize(torch.empty(q.shape)),
    "floating-point dtype": lambda q: QuantizedTensor(q).dequantize(torch.int8),
    "never requantizes.*'mxfp4'": lambda q: q.to("mxfp4"),
    "never requantizes.*get_format": lambda q: q.to(get_format("mxfp4")),
    "the device first": lambda q: q.to(torch.bfloat16, "meta"),
    "view takes a shape": lambda q: q.view(torch.float64),
    "a slice or transpose": lambda q: serialize(QuantizedTensor(q)[0]),
    "read a file's bytes": lambda q: deserialize(Path("weights.bin")),
    "torch.load opens": lambda q: deserialize(b"PK\x03\x04" + bytes(60)),
    "select must be a function": lambda q: fp8comm.quantize_linear_weights(
        nn.Linear(2, 2), "fp8", select=["0"]
    ),
    "'reference' or 'native'": lambda q: fp8comm.use_backend("cuda"),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_the_error_names_the_mistake(message):
    with pytest.raises((TypeError, ValueError), match=message):
        MISTAKES[message](quantize(values(3, 33), "mxfp8"))


@every_format
def test_to_a_tensor_takes_its_dtype_and_keeps_the_codes(fmt):
    q = quantize(values(4, 64).float(), fmt)
    assert_same_storage(q.to(torch.zeros(1, dtype=torch.bfloat16)), q.to(torch.bfloat16))


def test_choosing_a_backend_outside_a_with_block_warns():
    with pytest.warns(UserWarning, match="did nothing; write `with"):
        fp8comm.use_backend("reference")


def test_a_model_without_linear_layers_warns():
    with pytest.warns(UserWarning, match=r"no nn\.Linear"):
        assert fp8comm.quantize_linear_weights(nn.Conv1d(2, 2, 2), "fp8") == []
