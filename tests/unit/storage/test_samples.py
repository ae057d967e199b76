"""Files that earlier releases wrote. When one of these fails, fix the code and not the sample."""

from pathlib import Path

import numpy as np
import pytest
import torch

import fp8comm
from fp8comm.formats import FORMAT_NAMES
from tests.unit.storage.helpers import assert_equal
from tests.unit.storage.samples.write import continuation

SAMPLES = Path(__file__).parent / "samples"
MESSAGES = sorted(SAMPLES.glob("v*/*.fp8c"))
every_folder = pytest.mark.parametrize("folder", sorted(SAMPLES.glob("v*")), ids=lambda f: f.name)


def assert_as_recorded(q, folder, name):
    with np.load(folder / "expected.npz") as expected:
        assert f"{q.format} {q._dtype}" == expected[f"{name}.kind"]
        assert_equal(q.dequantize(torch.float32), torch.tensor(expected[name], device=q.device))
        if f"{name}.columnwise" in expected:
            columns = torch.tensor(expected[f"{name}.columnwise"], device=q.device)
            assert_equal(q.columnwise.dequantize(torch.float32), columns)


def test_every_format_has_a_sample():
    assert set(FORMAT_NAMES) <= {path.stem for path in MESSAGES}


@pytest.mark.parametrize("path", MESSAGES, ids=lambda path: f"{path.parent.name}/{path.stem}")
def test_messages_open(path, device):
    q = fp8comm.deserialize(path.read_bytes())
    assert_as_recorded(q.to(device), path.parent, path.stem)


@every_folder
def test_saved_tensors_load(folder, device):
    checkpoint = torch.load(folder / "checkpoint.pt", weights_only=True, map_location=device)
    for path in folder.glob("*.fp8c"):
        assert_as_recorded(checkpoint["storages"][path.stem], folder, path.stem)
    assert isinstance(checkpoint["parameter"], torch.nn.Parameter)
    assert_as_recorded(checkpoint["parameter"].quantized_storage, folder, "nvfp4")


@every_folder
def test_saved_states_continue(folder):
    checkpoint = torch.load(folder / "checkpoint.pt", weights_only=True)
    scaling, rounding = fp8comm.DelayedScaling(history_len=2), fp8comm.StochasticRounding()
    scaling.load_state_dict(checkpoint["scaling"])
    rounding.load_state_dict(checkpoint["rounding"])
    with np.load(folder / "expected.npz") as expected:
        assert_equal(continuation(scaling, rounding), torch.tensor(expected["continuation"]))


def test_a_tensor_saved_by_a_newer_release_is_refused():
    newest = fp8comm.quantize(torch.ones(4), "fp8", columnwise=True)
    restore, (version, state) = newest.__reduce__()
    with pytest.raises(ValueError, match="upgrade fp8comm"):
        restore(version + 1, state)
