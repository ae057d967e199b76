import warnings

import pytest

from fp8comm.exchange import Post
from fp8comm.runtime import communicator
from fp8comm.transport import GlooTransport


@pytest.fixture(autouse=True)
def _tiny_shapes_are_meant():
    warnings.filterwarnings("ignore", ".*does not shrink a piece")


@pytest.fixture
def small_chunks(monkeypatch, device, size):
    """Pipelines small messages. Call it to assert that one of them did go in several chunks."""
    counts, post = [], Post.run

    def counted(self, run):
        counts.append(len(self.transfer.sends))
        post(self, run)

    def assert_chunked():
        if size > 1 and communicator(None).queue(device).transport.chunk_bytes:
            assert max(counts) > 1

    monkeypatch.setattr(GlooTransport, "chunk_bytes", 2048)
    monkeypatch.setattr(Post, "run", counted)
    return assert_chunked
