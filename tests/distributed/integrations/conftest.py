import pytest

from tests.distributed import races


@pytest.fixture(autouse=True)
def _as_under_torchrun(monkeypatch, rank, size, device):
    """The frameworks read these, and then find that the process group exists already."""
    variables = {"RANK": rank, "GROUP_RANK": 0, "WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size}
    variables |= {"LOCAL_RANK": rank if device.index is None else device.index}
    variables |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": 0, "HF_HUB_OFFLINE": 1}
    for name, value in variables.items():
        monkeypatch.setenv(name, str(value))


@pytest.fixture(autouse=True)
def _quantizing_wins(monkeypatch):
    races.script(monkeypatch)
