import pickle

import pytest
import torch

import fp8comm
from fp8comm.formats import FORMAT_NAMES


@pytest.mark.parametrize("fmt", FORMAT_NAMES)
def test_a_storages_class_opens_under_its_released_module(fmt):
    kind = type(fp8comm.quantize(torch.ones(128, 128), fmt))
    assert pickle.loads(f"cfp8comm.storage.classes\n{kind.__name__}\n.".encode()) is kind
