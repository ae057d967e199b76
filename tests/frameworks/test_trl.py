import json
import re
from pathlib import Path

import pytest

from tests.frameworks.environments import Environment

pytestmark = pytest.mark.slow
TRL = Environment(
    "trl", ("trl==1.21.0", "datasets==5.2.0", "transformers==5.27.1", "accelerate==1.16.0")
)


@pytest.fixture(scope="module")
def results():
    job = Path(__file__).with_name("trl_job.py")
    output = TRL.run(job, ranks=2, env={"HF_HUB_OFFLINE": "1"})
    return json.loads(re.search(r"results: (.*)", output)[1])


@pytest.mark.parametrize("name", ["SFT", "DPO"])
@pytest.mark.parametrize("wrap", ["ddp", "fsdp"])
def test_the_callback_quantizes_a_trl_trainer_and_the_loss_follows_stocks(name, wrap, results):
    stock, ours = results[f"{name} {wrap}"]
    assert stock[-1]["loss"] < 0.97 * stock[0]["loss"]
    assert ours[-1]["loss"] == pytest.approx(stock[-1]["loss"], rel=0.005)
    assert ours[-1]["loss"] != stock[-1]["loss"] and ours[-1]["fp8comm/bytes_ratio"] < 0.35
