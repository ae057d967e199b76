"""The manual's recipe for torch's `context_parallel`."""

import json
from pathlib import Path

import pytest

from tests.frameworks.environments import Environment

TOKENS, WIDTH = 512, 128


@pytest.mark.slow
def test_ring_attention_follows_stock_with_half_the_bytes(tmp_path):
    script = Path(__file__).with_name("context_parallel.py")
    Environment("plain").run(script, ranks=2, cwd=tmp_path, env={"FP8COMM_PEER_MEMORY": "0"})
    results = json.loads((tmp_path / "results.json").read_text())
    stock = results.pop("stock")["losses"]
    assert stock[-1] < 0.8 * stock[0]
    # Keys and values go round once in each pass, and their gradients make both hops.
    ring = 4 * 2 * TOKENS * WIDTH * 2
    for method, ours in results.items():
        worst = max(abs(a / b - 1) for a, b in zip(ours["losses"], stock, strict=True))
        print(f"{method}: at worst {worst:.3%} apart, {ours['bytes'] / ring:.3f} of the bytes")
        assert 0 < worst < 0.005
        assert 8.25 / 16 < ours["bytes"] / ring <= 0.55
