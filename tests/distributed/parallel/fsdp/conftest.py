import warnings

import pytest

from tests.distributed import races


@pytest.fixture(autouse=True)
def _views_are_not_written_to():
    warnings.filterwarnings("ignore", ".*returned a view tensor")


@pytest.fixture(autouse=True)
def _quantizing_wins(monkeypatch):
    races.script(monkeypatch)
