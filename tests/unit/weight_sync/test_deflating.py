"""The shorter form of a full step's messages."""

import pytest
import torch

from fp8comm.weight_sync import deflating
from tests.unit.weight_sync.helpers import normal


def noise(count):
    return torch.randint(256, (count,), dtype=torch.uint8, generator=torch.manual_seed(count))


@pytest.mark.parametrize("words", [2002, 131_072, 131_074, 300_006])
@pytest.mark.parametrize("rare", [0, 40])
def test_bfloat16_shrinks_by_a_quarter_and_comes_back_exactly(words, rare):
    message = normal(words).bfloat16().view(torch.uint8)
    message[len(message) - rare :] = noise(rare)
    deflated = deflating.deflate(message)
    assert len(deflated) % 2 == 0 and len(deflated) < 0.77 * len(message)
    assert torch.equal(deflating.inflate(deflated), message)


def test_what_would_not_shrink_is_left_alone():
    message = noise(2 * 5 * deflating._SAMPLES)
    assert deflating.deflate(message) is None
    message[1 :: 2 * 5] = 7  # Now the sample misleads.
    assert deflating.deflate(message) is None
