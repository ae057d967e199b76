import warnings

import pytest

from fp8comm.collectives import message


@pytest.fixture(autouse=True)
def _tiny_shapes_are_meant():
    warnings.filterwarnings("ignore", ".*does not shrink a piece")


@pytest.fixture
def small_chunks(monkeypatch):
    """Pipeline small messages. Layouts are cached, so such a test needs shapes of its own."""
    monkeypatch.setattr(message, "MIN_CHUNK_BYTES", 2048)
