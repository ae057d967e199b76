"""The all-reduce between replicas, under HSDP and under FSDP's `replicate`."""

import contextlib
import dataclasses
from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.fsdp import MixedPrecisionPolicy

import fp8comm
from tests.distributed import oracle
from tests.distributed.parallel.fsdp import models
from tests.distributed.parallel.fsdp import test_against_stock as stock
from tests.distributed.parallel.fsdp.models import Language
from tests.distributed.parallel.fsdp.test_against_stock import Case
from tests.distributed.parallel.fsdp.test_values import SHAPES, gradients_of, matrices

pytestmark = pytest.mark.ranks(4)
HSDP = {"replicas": 2}


def triple_after_the_sum(model, hooked):
    for unit in stock.units(model):
        unit.set_all_reduce_hook(lambda summed: summed.mul_(3))


MESHES = {
    "2x2": Case(options=HSDP),
    "4x1": Case(options={"replicas": 4}),
    "replicate": Case(wrap=models.replicate_units),
    **({"two meshes": Case(wrap=models.shard_on_two_meshes)} if models.MIXES_MESHES else {}),
}
ACCUMULATING = {"microbatches": 2, "steps": 1, "around_microbatch": stock.hsdp_no_all_reduce}
CASES = {
    **{name: dataclasses.replace(case, **ACCUMULATING) for name, case in MESHES.items()},
    "accumulation with sync": Case(options=HSDP, microbatches=2, steps=1),
    "float16": Case(options=HSDP | stock.policy(torch.float16), dtype=torch.float16, steps=1),
    "sometimes unused": Case(partial(Language, models.Sometimes), HSDP),
    "divide factor": Case(options=HSDP, configure=stock.divide_by_five, steps=1),
    "all-reduce hook": Case(options=HSDP, configure=triple_after_the_sum, steps=1),
}


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_gradients_equal_stocks_with_exact_and_within_the_error_without(case, device):
    expected, _ = stock.run(case, device)
    register = partial(fp8comm.register_fsdp, weights="exact", grads="exact")
    actual, hooks = stock.run(case, device, partial(register, replicas="exact"))
    assert hooks.counters.stock_bytes == 0
    stock.assert_close(case, actual, expected)
    actual, hooks = stock.run(case, device, partial(register, replicas="mxfp8"))
    stock.assert_close(case, actual, expected, stock.lossy(hooks, "replicas"), stock.DDP_ERROR)


def all_reduced(terms, fmt, nodes=None):
    sums = [oracle.scattered(terms, fmt, at, op="avg", nodes=nodes) for at in range(len(terms))]
    return oracle.gathered(sums, fmt)


@pytest.mark.parametrize("fmt", ["mxfp8", "nvfp4", "fp8", "int4_hadamard"])
def test_each_shard_is_quantized_by_itself_and_all_replicas_get_its_bits(fmt, rank, device):
    model = models.shard(models.Probe(**SHAPES), device, **HSDP)
    # A node holds one replica, so the replicas' sum has one level.
    fp8comm.register_fsdp(model, grads=fmt, replicas=fmt, ranks_per_node=2)
    found = models.probe(model, gradients_of(rank), device)
    for name in ("huge", "tiny", "last"):
        inputs, shards = matrices(name, 4), []
        for shard in range(2):
            terms = [oracle.scattered(inputs[at : at + 2], fmt, shard, op="avg") for at in (0, 2)]
            shards.append(all_reduced(terms, fmt))
        oracle.assert_same(found[name], torch.cat(shards).view(SHAPES[name]))


def test_replicas_on_one_node_add_up_first_and_overrides_reach_them(rank, device):
    model = models.replicate_units(models.Probe(**SHAPES), device)
    options = {"grads": None, "grad_overrides": {"last": "mxfp4"}, "ranks_per_node": 2}
    fp8comm.register_fsdp(model, replicas="mxfp8", **options)
    found = models.probe(model, gradients_of(rank), device)
    for name, fmt in {"huge": "mxfp8", "last": "mxfp4", "vector": "exact"}.items():
        expected = all_reduced(matrices(name, 4), fmt, [[0, 1], [2, 3]])
        oracle.assert_same(found[name], expected.view(SHAPES[name]))


@pytest.mark.parametrize("option", ["error_feedback", "rounding"])
def test_errors_cancel_over_the_steps(option, rank, device):
    model = models.shard(models.Probe(last=SHAPES["last"]), device, **HSDP)
    value = True if option == "error_feedback" else fp8comm.StochasticRounding(1)
    fp8comm.register_fsdp(model, grads=None, replicas="nvfp4", **{option: value})
    truth = sum(matrices("last", 4)) / 4
    steps = [models.probe(model, {"last": gradients_of(rank)["last"]}, device) for _ in range(16)]
    mean = sum(each["last"] for each in steps) / len(steps)
    assert oracle.relative_error(mean, truth) < oracle.relative_error(steps[0]["last"], truth) / 2.5
    everyone = [None] * 4
    dist.all_gather_object(everyone, steps[-1])
    models.assert_same(everyone, [steps[-1]] * 4)


def lossy_model(device, seed=5, **options):
    options = {"replicas": "nvfp4", "error_feedback": True} | options
    rounding = fp8comm.StochasticRounding(seed)
    model = models.seeded(Language, depth=1)
    return models.hooked("fsdp", model, device, HSDP, rounding=rounding, **options)


@pytest.mark.parametrize("grads", ["mxfp8", None])
def test_a_run_resumes_bit_for_bit(grads, device, shared_path):
    (model, hooks), (resumed, loading) = (lossy_model(device, s, grads=grads) for s in (5, 6))
    models.backward(model, device)
    dcp.save({"hooks": hooks}, checkpoint_id=shared_path)
    dcp.load({"hooks": loading}, checkpoint_id=shared_path)
    models.assert_same(models.backward(resumed, device, 1), models.backward(model, device, 1))


def test_a_state_that_does_not_fit_the_replicas_changes_nothing(device):
    model, hooks = lossy_model(device)
    models.backward(model, device)
    _, without = lossy_model(device, replicas=None)
    assert "replicas" not in next(iter(without.state_dict().values()))
    with pytest.raises(ValueError, match="saved with a format for replicas"):
        without.load_state_dict(hooks.state_dict())
    with pytest.raises(ValueError, match="saved without a format for replicas"):
        hooks.load_state_dict(without.state_dict())
    _, other = lossy_model(device, replicas="mxfp8")
    with pytest.raises(ValueError, match=r"in nvfp4, but here that has .* in mxfp8"):
        other.load_state_dict(hooks.state_dict())
    assert next(iter(other.state_dict().values()))["rounding"]["calls"] == 0


@pytest.mark.parametrize(
    "options", [{}, {"replicas": "mxfp8"}, {"weights": None, "grads": None, "replicas": "exact"}]
)
def test_the_table_and_the_counters_hold_all_traffic(options, device):
    wrapping = HSDP | {"mp_policy": MixedPrecisionPolicy(torch.bfloat16, torch.bfloat16)}
    model, hooks = models.hooked("fsdp", models.Probe(w=(64, 1024)), device, wrapping, **options)
    shard_bytes, counters = 32 * 1024 * 2, hooks.counters
    assert [(row.side, row.plain_bytes) for row in hooks.rows()] == [
        (side, shard_bytes) for side in ("weights", "grads", "replicas")
    ]
    left = sum(row.bytes_sent for row in hooks.rows() if row.format is None)
    for context, stock_bytes in ((contextlib.nullcontext, 0), (hooks.suspended, 3 * shard_bytes)):
        with context():
            model({"w": torch.ones(64, 1024, device=device)}).backward()
        assert counters.stock_bytes == left + stock_bytes
        assert counters.bytes_sent + left == sum(row.bytes_sent for row in hooks.rows())
    assert ('pass replicas="auto"' in str(hooks)) == ("replicas" not in options)
    if not options:
        assert "stock: 130.00 KiB in place of 192.00 KiB (0.68×)" in str(hooks)


def test_the_table_follows_torchs_default_for_the_reduce_dtype(device):
    wrapping = HSDP | {"mp_policy": MixedPrecisionPolicy(torch.bfloat16)}
    model, hooks = models.hooked("fsdp", models.Probe(w=(64, 1024)), device, wrapping)
    predicted = sum(row.plain_bytes for row in hooks.rows())
    model({"w": torch.ones(64, 1024, device=device)}).backward()
    assert hooks.counters.plain_bytes + hooks.counters.stock_bytes == predicted


def test_removal_gives_the_replicas_back_to_torch(device):
    model, hooks = lossy_model(device)
    hooks.remove()
    expected = models.backward(
        models.shard(models.seeded(Language, depth=1), device, **HSDP), device
    )
    with fp8comm.count() as counted:
        models.assert_same(models.backward(model, device), expected)
    assert counted.calls == counted.stock_bytes == 0


def test_a_failure_between_replicas_keeps_its_message(device, monkeypatch):
    def fail(*args):
        raise OSError("out of luck")

    model, _ = models.hooked("fsdp", Language(depth=0), device, HSDP, grads=None, replicas="fp8")
    monkeypatch.setattr(fp8comm.parallel.gradients.Gradients, "job", fail)
    with pytest.raises(OSError, match="out of luck"):
        models.backward(model, device)


@pytest.mark.parametrize(
    ("replicas", "message"), [("fp8", "same replicas on all ranks"), ("fp9", "unknown format")]
)
def test_one_rank_with_another_format(replicas, message, rank, device):
    model = models.shard(Language(depth=0), device, **HSDP)
    with pytest.raises(fp8comm.MismatchError, match=message):
        fp8comm.register_fsdp(model, replicas=replicas if rank == 3 else None)


def test_a_registration_that_quantizes_nothing_warns(device):
    with pytest.warns(UserWarning, match="replicas= quantizes what its replicas send"):
        fp8comm.register_fsdp(models.replicate_units(Language(), device))
    with pytest.warns(UserWarning, match="no unit has several replicas"):
        fp8comm.register_fsdp(models.shard(Language(), device), replicas="mxfp8")
