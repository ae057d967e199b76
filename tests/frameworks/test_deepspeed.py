"""DeepSpeed's own engine and checkpoints. deepspeed_job.py has the cases."""

import pytest

from tests.frameworks import jobs
from tests.frameworks.environments import Environment

pytestmark = pytest.mark.slow
# Beside this interpreter's packages it would slow every test: accelerate and transformers load it.
DEEPSPEED = Environment("deepspeed", ("deepspeed==0.20.4",))
LIMITS = {"ZeRO-1": 0.55, "ZeRO-2": 0.55, "ZeRO-3": 0.56}


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    folder = tmp_path_factory.mktemp("deepspeed")
    return jobs.results(DEEPSPEED, "deepspeed_job", 2, folder, DS_ACCELERATOR="cpu")


@pytest.mark.parametrize("stage", LIMITS)
def test_the_loss_follows_stock(results, stage):
    jobs.assert_follows_stock(results[stage])


@pytest.mark.parametrize("stage", LIMITS)
def test_bytes_over_a_rings(results, stage):
    """For the gradients, and under ZeRO-3 for all of a step."""
    assert 8.25 / 16 < results[stage]["ratio"] <= LIMITS[stage]


@pytest.mark.parametrize("stage", LIMITS)
def test_it_resumes_bit_for_bit(results, stage):
    assert results[stage]["wrong"] == []
    assert results[stage]["resumed"] == results[stage]["losses"][jobs.SAVED_AT :]


@pytest.mark.parametrize("case", ["gathers", "gathers by sums"])
def test_what_zero_3_keeps_is_exact_though_a_pass_left_decoded_weights(results, case):
    assert len(results[case]["lossy"]) == 2 * 7
    assert all(name.endswith("_proj.weight") for name in results[case]["lossy"])
    kept = "export", "GatheredParameters", "16-bit model", "checkpoint", "after remove"
    assert results[case]["wrong"] == {name: [] for name in kept}


@pytest.mark.parametrize(
    "case", ["odd sizes", "all-reduce under ZeRO-3", "no ZeRO", "float32 sums", "experts"]
)
def test_other_ways_to_reduce_gradients_are_covered(results, case):
    assert 0.003 < results[case]["error"] < 0.015
    assert results[case]["links"] == 1 + (case == "experts")


def test_a_decoded_weight_does_not_depend_on_what_is_fetched_with_it(results):
    assert results["neighbours"]["are_equal"]
    assert 0.003 < results["neighbours"]["error"] < 0.015


def test_ulysses_is_not_taken_for_tensor_parallelism(results):
    assert results["mistakes"]["Ulysses"] == "no error"


def test_an_engine_without_an_optimizer_quantizes_its_gathers(results):
    assert results["no optimizer"]["sides"] == ["weights"]


def test_no_decoded_weight_outlasts_the_hooks_or_their_engine(results):
    differing = [case for case, is_stock in results["afterwards"].items() if not is_stock]
    assert differing == ["quantized", "hpZ, quantized"]


def test_a_trial_counts_the_engines_steps_and_not_those_of_each_group(results):
    assert results["trial"]["steps"] == 24


def test_by_default_only_the_side_that_wins_is_quantized(results):
    rows = {side: (fmt, sent > 0) for side, fmt, sent in results["auto"]["rows"]}
    assert rows == {"weights": ("int8_cubic", True), "grads": (None, False)}
    assert 'deepspeed.register(engine, weights="int8_cubic", grads=None)' in results["auto"]["text"]


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        ("twice", "registered on this engine already"),
        ("module", "not a LlamaForCausalLM"),
        ("old", "MultipleAllGatherHandles, which deepspeed 0.20.4 does not have"),
        ("tensor parallel", "does not cover DeepSpeed with tensor parallelism"),
        ("weights", "weights='mxfp8' needs ZeRO-3, but the stage is 2"),
        ("reduce", "use_multi_rank_bucket_allreduce: false"),
    ],
)
def test_mistakes_are_named(results, mistake, message):
    assert message in results["mistakes"][mistake]
