"""torchtitan's own command, with and without the override, on CPU ranks."""

import itertools
import json

import pytest

from tests.frameworks.environments import Environment

pytestmark = pytest.mark.slow
TORCHTITAN = Environment(
    "torchtitan", ("torch==2.15.0", "torchtitan==0.4.0", "PyYAML", "tqdm"), borrows_torch=False
)

CUBIC = "int8_cubic"
NAMED = {"weights": CUBIC, "grads": CUBIC}
FEEDBACK = {**NAMED, "error_feedback": True}
SAVING = {"checkpoints": {"interval": 10}}
TENSORS = {"tensor_parallel_degree": 2}
STAGES = {"pipeline_parallel_degree": 2, "num_pp_microbatches": 2}
EXPERTS = {"expert_parallel_degree": 2}
LOOPED = {**STAGES, "pipeline_parallel_schedule": "Interleaved1F1B"}

# The recipes' sizes, in elements.
WIDTH, EMBEDDING = 256, 128 * 256
LLAMA_LAYERS = 2 * (4 * WIDTH * WIDTH + 3 * WIDTH * 768)
ATTENTION_BESIDE_EXPERTS = 2 * 3 * WIDTH * WIDTH


def compared(name, settings, resumes=False, **run):
    """The run with the override, without it, and perhaps again from its tenth step."""
    run |= SAVING if resumes else {}
    runs = {f"{name} stock": run, name: {**run, "settings": settings}}
    if resumes:
        runs[f"{name} resumed"] = {**runs[name], "folder": name, "resume": 10}
    return runs


ON_TWO = {
    **compared("fsdp", FEEDBACK, resumes=True),
    **compared("tp", {"tensor_parallel": CUBIC}, degrees=TENSORS, tokens=512),
    **compared("pp", {"pipeline": CUBIC}, degrees=STAGES, tokens=256),
    **compared(
        "ep", {**FEEDBACK, "experts": CUBIC}, True, model="experts", degrees=EXPERTS, tokens=512
    ),
    **compared(
        "whole sequences",
        {"tensor_parallel": CUBIC},
        degrees={**TENSORS, "enable_sequence_parallel": False},
        typechecking=True,
        steps=3,
    ),
    "from stock": {**SAVING, "folder": "fsdp stock", "resume": 10, "steps": 11}
    | {"settings": FEEDBACK},
    "defaults": {**SAVING, "folder": "fsdp stock", "resume": 10, "steps": 12, "settings": {}},
    "graphs": {"settings": {**FEEDBACK, "measure_every": 1}, "graphs": True, "steps": 5},
    "validation": {"settings": {"pipeline": CUBIC, "experts": CUBIC}, "degrees": STAGES}
    | {"validates": True, "steps": 2},
    "in the background": {"checkpoints": {"interval": 2, "async_mode": "async"}, "steps": 3}
    | {"settings": {}},
    "trial": {"settings": {**NAMED, "trial": 24}, "steps": 25, "tokens": 64},
    "trial in a graph": {"settings": {"trial": True}, "graphs": True, "fails": True},
    "differences": {"settings": {"weight_differences": True}, "graphs": True, "fails": True},
    "replays": {"settings": FEEDBACK, "replays": True, "fails": True},
    "typo": {"settings": {"tensor_paralel": CUBIC}, "fails": True},
}
ON_FOUR = {
    **compared("hsdp", NAMED, degrees={"data_parallel_replicate_degree": 2}),
    **compared(
        "pp and fsdp",
        {**FEEDBACK, "pipeline": CUBIC, "weight_overrides": {"lm_head.*": "exact"}},
        resumes=True,
        degrees=LOOPED,
    ),
    **compared(
        "ep, tp and fsdp",
        {**NAMED, "experts": CUBIC, "tensor_parallel": CUBIC},
        model="experts",
        degrees=EXPERTS | TENSORS,
    ),
    "no match": {"settings": {"weight_overrides": {"head.*": "exact"}}, "degrees": STAGES}
    | {"fails": True},
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("torchtitan")


@pytest.fixture(scope="module")
def results(folder):
    """Gives a run's result on each rank. The first that is asked for runs all of its size."""
    done = set()

    def of(name):
        ranks, runs = (2, ON_TWO) if name in ON_TWO else (4, ON_FOUR)
        if ranks not in done:
            done.add(ranks)
            (folder / "runs.json").write_text(json.dumps(runs))
            job = "-m", "tests.frameworks.titan.job", "runs.json"
            TORCHTITAN.run(*job, ranks=ranks, cwd=folder, env={"FP8COMM_PEER_MEMORY": "0"})
        return [json.loads((folder / f"{name}-{rank}.json").read_text()) for rank in range(ranks)]

    return of


def logged(result, key="loss_metrics/global_avg_loss"):
    return [entry.get(key) for entry in result[-1]["logs"]]


@pytest.mark.parametrize(
    "name", ["fsdp", "tp", "pp", "ep", "whole sequences", "hsdp", "pp and fsdp", "ep, tp and fsdp"]
)
def test_the_loss_follows_stock(name, results):
    ours, stock = logged(results(name)), logged(results(f"{name} stock"))
    worst = max(abs(mine / theirs - 1) for mine, theirs in zip(ours, stock, strict=True))
    print(f"{name}: from {stock[0]:.3f} to {stock[-1]:.3f}, at worst {worst:.3%} apart")
    assert 0 < worst < 0.005
    assert len(stock) < 20 or stock[-1] < 0.8 * stock[0]
    assert all(rank["warnings"] == [] for rank in results(name))


@pytest.mark.parametrize("name", ["fsdp", "ep", "pp and fsdp"])
def test_a_resumed_run_has_the_same_losses(name, results, folder):
    assert logged(results(f"{name} resumed")) == logged(results(name))[10:]
    assert all(rank["warnings"] == [] for rank in results(f"{name} resumed"))
    assert len([*(folder / name / "checkpoint/step-10/fp8comm").iterdir()]) == len(results(name))
    assert not (folder / name / "checkpoint/step-20/fp8comm").exists()  # That is the model alone.


def test_an_asynchronous_checkpoint_holds_the_measured_choice(results, folder):
    assert len(logged(results("in the background"))) == 3
    checkpoint = folder / "in the background/checkpoint/step-2"
    assert (checkpoint / ".metadata").exists() and (checkpoint / "fp8comm/rank_1_of_2.pt").exists()


def test_a_stock_checkpoint_resumes_and_warns_once(results):
    stock = logged(results("fsdp stock"))
    for name in ("from stock", "defaults"):
        assert logged(results(name))[0] == pytest.approx(stock[10], rel=0.005)
        for rank in results(name):
            assert ["has no state" in warning for warning in rank["warnings"]] == [True]


@pytest.mark.parametrize("name", ["fsdp", "hsdp", "tp", "pp", "ep"])
def test_bytes_at_the_interface(name, results):
    def in_a_step(key, rank=-1):
        logs = results(name)[rank]["logs"][10:]  # No checkpoint lies between these.
        return (logs[-1][key] - logs[0][key]) / (len(logs) - 1)

    # Elements that all ranks send on a ring. A weight is gathered twice and reduced once.
    def sharded(layers):
        return 3 * layers + 4 * EMBEDDING, 2 * EMBEDDING  # The embedding's gathers are exact.

    covered, exact = sharded(ATTENTION_BESIDE_EXPERTS if name == "ep" else LLAMA_LAYERS)
    if name == "hsdp":  # Two shard groups, and an all-reduce of each shard.
        covered, exact = 2 * covered + 2 * (LLAMA_LAYERS + 2 * EMBEDDING), 2 * exact
    elif name == "tp":
        # The embedding and the last norm each add a gather and a sum, for which gloo sends double.
        covered, exact = 2 * 8 * 512 * WIDTH, 6 * 512 * WIDTH
    elif name == "pp":
        covered, exact = 2 * 2 * 256 * WIDTH, 0
    elif name == "ep":
        covered += 4 * WIDTH * (in_a_step("rows", 0) + in_a_step("rows", 1))
    ratio = (in_a_step("interface") - 2 * exact) / (2 * covered)
    print(f"{name}: {ratio:.3f} of bfloat16 on a ring")
    assert 8.25 / 16 < ratio <= 0.55


def test_the_metrics_count_all_links(results):
    for name, elements in ("tp", 8 * 512 * WIDTH), ("pp", 2 * 256 * WIDTH):
        saved = [step * elements * (16 - 8.25) / 8 for step in range(1, 21)]
        assert logged(results(name), "fp8comm/bytes_saved") == saved
    first, *later = logged(results("fsdp"), "fp8comm/worst_grads_error")
    assert 0.002 < first < 0.02 and not any(later)


def test_under_graphs_replays_are_counted_and_only_the_first_step_is_measured(results):
    for key in ("fp8comm/bytes_saved", "fp8comm/worst_grads_error"):
        assert logged(results("graphs"), key) == logged(results("fsdp"), key)[:5]


def test_a_trial_takes_turns_with_stock(results):
    saved = logged(results("trial"), "fp8comm/bytes_saved")
    steps = {after - before for before, after in itertools.pairwise(saved)}
    assert steps == {0, max(steps)} != {0} and results("trial")[0]["speedup"] > 0


def test_an_override_may_name_a_parameter_of_one_stage(results):
    formats = {
        name.split(".", 1)[1]: fmt
        for rank in results("pp and fsdp")
        for name, fmt in rank["formats"].items()
        if name.startswith("weights")
    }
    assert formats["lm_head.weight"] == "exact"
    assert formats["layers.0.feed_forward.w2.weight"] == CUBIC


def test_validation_runs_between_steps_and_an_idle_setting_warns(results):
    assert sum(map(bool, logged(results("validation"), "validation_metrics/loss"))) == 2
    assert results("validation")[0]["warnings"] == [
        "fp8comm: experts=int8_cubic does nothing at a degree of 1"
    ]


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("differences", "training.disable_cuda_graphs"),
        ("trial in a graph", "a CUDA graph replays one kind"),
        ("replays", "sdc_replayer would report"),
        ("typo", "tensor_paralel"),
        ("no match", "'head.*', which matches no parameter"),
    ],
)
def test_what_cannot_work_is_refused_on_all_ranks_before_training(name, cause, results):
    assert all(cause in rank["error"] and not rank["logs"] for rank in results(name))
