import contextlib

import pytest
import torch

from tests.cuda import checker
from tests.distributed import oracle


@contextlib.contextmanager
def finds(kind, unless=False, among_others=False):
    """The checker must report a fault of this kind in the block. With `unless`, it must not."""
    if unless:
        yield
        return
    with pytest.raises(checker.CheckerError) as caught, checker.checking():
        yield
    assert kind in caught.value.kinds, caught.value
    assert among_others or caught.value.kinds == {kind}, caught.value


def forked():
    """A new stream, behind the current one's work so far."""
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    return side


def values(shape=(12, 64)):
    return oracle.values(torch.distributed.get_rank(), shape, torch.float32)
