"""Megatron Core's own model, optimizer and checkpoints. megatron_job.py has the cases."""

import pytest

from tests.frameworks import jobs
from tests.frameworks.environments import Environment

pytestmark = pytest.mark.slow
# The last release that runs on Python 3.11.
MEGATRON = Environment("megatron", ("megatron-core==0.16.1", "einops==0.8.2"))
LINKS = {
    "llama": ["dense"],
    "experts": ["dense", "experts"],
    "instances": ["dense", "optimizer instances"],
    "fp32 sums": ["dense"],
}


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    return jobs.results(MEGATRON, "megatron_job", 4, tmp_path_factory.mktemp("megatron"))


@pytest.mark.parametrize("case", LINKS)
def test_the_loss_follows_stock(results, case):
    jobs.assert_follows_stock(results[case])


@pytest.mark.parametrize("case", LINKS)
def test_gradients_take_at_most_055_of_a_rings_bytes(results, case):
    assert 8.25 / 16 < results[case]["ratio"] <= 0.55
    assert results[case]["links"] == LINKS[case]


@pytest.mark.parametrize("case", ["llama", "experts", "fp32 sums"])
def test_only_the_gradients_of_norms_and_routers_are_exact(results, case):
    norms = ["final_layernorm", "input_layernorm", "pre_mlp_layernorm"]
    assert results[case]["exact"] == norms + ["router"] * (case == "experts")


@pytest.mark.parametrize("case", ["llama", "experts"])
def test_it_resumes_bit_for_bit(results, case):
    assert results[case]["resumed"] == results[case]["losses"][jobs.SAVED_AT :]


def test_by_default_only_the_links_that_win_are_quantized(results):
    rows = {name: (fmt, sent > 0) for name, fmt, sent in results["auto"]["rows"]}
    assert rows == {"dense": (None, False), "optimizer instances": ("int8_cubic", True)}
    assert 'megatron.register(grads=None, replicas="int8_cubic")' in results["auto"]["text"]


def test_with_one_hardware_queue_auto_is_stock_and_a_named_format_warns(results):
    auto, named = results["one queue, auto"], results["one queue, int8_cubic"]
    assert auto == {"formats": [None], "warns": False, "waits": 0}
    assert named == {"formats": ["int8_cubic"], "warns": True, "waits": 0}


def test_a_trial_counts_a_chain_of_optimizers_as_one(results):
    assert "1 of 24 steps" in results["trial"]["text"]


def test_mistakes_are_named(results):
    mistakes = results["mistakes"]
    assert "registered with Megatron already" in mistakes["twice"]
    assert "int8_cube" in mistakes["typo"]
    assert "(pg_collection=), which megatron-core 0.16.1 does not have" in mistakes["old"]
    (warning,) = mistakes["late"]
    assert "Call it before Megatron's DistributedDataParallel is built" in warning
