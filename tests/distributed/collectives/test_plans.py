import sys

import pytest
import torch

import fp8comm
from fp8comm.runtime.control import agreement
from tests.distributed import oracle
from tests.distributed.oracle import FORMATS, assert_same

PLANS = [fp8comm.AllGatherPlan, fp8comm.ReduceScatterPlan, fp8comm.AllReducePlan]
every_plan = pytest.mark.parametrize("kind", PLANS)


def expected(kind, inputs, fmt, rank):
    if kind is fp8comm.AllGatherPlan:
        return oracle.gathered(inputs, fmt)
    if kind is fp8comm.AllReducePlan:
        return oracle.reduced(inputs, fmt)
    return oracle.scattered(inputs, fmt, rank)


def plain(result):
    return result if isinstance(result, torch.Tensor) else result.dequantize()


@every_plan
@pytest.mark.parametrize("fmt", FORMATS)
def test_a_plan_runs_again_and_again_without_agreeing(
    kind, fmt, rank, size, device, group, monkeypatch
):
    plan = kind(torch.zeros(9, 70, dtype=torch.bfloat16, device=device), fmt, group=group)
    monkeypatch.delattr(agreement, "_gather_frames")
    for step in range(3):
        inputs = [x / 10**step for x in oracle.everyone(size, (9, 70), seed=step)]
        result = plan(inputs[rank].to(device, copy=True), async_op=step == 1)
        result = result.wait() if step == 1 else result
        assert_same(plain(result), expected(kind, inputs, fmt, rank))
    assert plan.counters.calls == 3


@every_plan
def test_a_plan_for_a_list(kind, rank, size, device, group):
    formats = ["nvfp4", "exact"]
    inputs = [oracle.everyone(size, (5, 33)), oracle.everyone(size, (7,), torch.float32)]
    mine = [each[rank].to(device, copy=True) for each in inputs]
    results = kind(mine, formats, group=group)(mine)
    for result, each, fmt in zip(results, inputs, formats, strict=True):
        assert_same(plain(result), expected(kind, each, fmt, rank))


@pytest.mark.parametrize("kind", PLANS[:2])
def test_a_plan_for_storages(kind, rank, size, device, group):
    plan = kind(fp8comm.quantize(torch.zeros(8, 64, device=device), "nvfp4"), group=group)
    sent = [oracle.quantized(x, "nvfp4") for x in oracle.everyone(size, (8, 64), torch.float32)]
    values = [each.dequantize() for each in sent]
    assert_same(plain(plan(sent[rank].to(device))), expected(kind, values, "exact", rank))


@every_plan
@pytest.mark.parametrize(
    ("wrong", "named"),
    [
        (lambda x: x[:4], r"\(4, 64\)"),
        (lambda x: x.half(), "float16"),
        (lambda x: x.int(), "int32"),
        (lambda x: [x], "a list of 1"),
        (lambda x: fp8comm.quantize(x, "mxfp8"), "storage|plain tensors"),
    ],
    ids=["shape", "dtype", "integers", "list", "storage"],
)
def test_a_misfit_is_refused_on_its_rank_before_anything_is_sent(
    kind, wrong, named, rank, size, device
):
    inputs = oracle.everyone(size, (8, 64))
    x = inputs[rank].to(device, copy=True)
    plan = kind(x, "mxfp8")
    if rank == 0:
        with pytest.raises((ValueError, TypeError), match=named):
            plan(wrong(x))
    assert_same(plain(plan(x)), expected(kind, inputs, "mxfp8", rank))


@pytest.mark.parametrize("kind", PLANS[:2])
@pytest.mark.parametrize("shape", [(3, 64), (0,)], ids=str)
def test_a_wrong_out_is_refused(kind, shape, device):
    x = torch.ones(8, 64, device=device)
    with pytest.raises(ValueError, match="out must have shape"):
        kind(x, "mxfp8")(x, out=torch.empty(shape, device=device)[..., :7])


@pytest.mark.parametrize("kind", PLANS[:2])
def test_a_result_not_yet_waited_on_is_not_overwritten(kind, rank, size, device):
    inputs = oracle.everyone(size, (8, 64))
    x = inputs[rank].to(device)
    plan = kind(x, "mxfp8")
    handle = plan(x, async_op=True)
    with pytest.raises(RuntimeError, match="has not been waited on"):
        plan(2 * x)
    assert_same(plain(handle.wait()), expected(kind, inputs, "mxfp8", rank))


@pytest.mark.parametrize("kind", PLANS[:2])
def test_calls_with_their_own_out_can_be_in_flight_together(kind, rank, size, device, group):
    steps = [oracle.everyone(size, (8, 64), seed=step) for step in range(4)]
    wanted = [expected(kind, inputs, "mxfp4", rank) for inputs in steps]
    outs = [torch.empty_like(each, device=device) for each in wanted]
    plan = kind(steps[0][rank].to(device), "mxfp4", group=group)
    handles = [
        plan(inputs[rank].to(device), out=out, async_op=True)
        for inputs, out in zip(steps, outs, strict=True)
    ]
    for step in reversed(range(4)):
        handles[step].wait()
        assert_same(outs[step], wanted[step])


@every_plan
@pytest.mark.unchecked
def test_a_planned_call_allocates_nothing_large(kind, rank):
    x = oracle.values(rank, (512, 1024))
    plan = kind(x, "nvfp4")
    plan(x)
    activities = [torch.profiler.ProfilerActivity.CPU]
    with torch.profiler.profile(activities=activities, profile_memory=True) as profile:
        plan(x)
        torch.empty(1000, dtype=torch.uint8)
    assert max(event.cpu_memory_usage for event in profile.events()) == 1000


def test_an_uneven_gather_plan(rank, size, device, group):
    inputs = [oracle.values(r, (3 * r, 40)) for r in range(size)]
    x = inputs[rank].to(device)
    g = fp8comm.AllGatherPlan(x, "fp8", group=group)(x)
    assert_same(g.dequantize(), oracle.gathered(inputs, "fp8"))


def test_results_of_plain_calls_belong_to_the_caller(rank, size, device, group):
    inputs = oracle.everyone(size, (8, 64))
    x = inputs[rank].to(device)
    calls = (fp8comm.all_gather, fp8comm.reduce_scatter)
    g, y = (call(x, "mxfp8", group=group) for call in calls)
    for call in calls:
        call(-x, "mxfp8", group=group)
    assert_same(g.dequantize(), oracle.gathered(inputs, "mxfp8"))
    assert_same(y, oracle.scattered(inputs, "mxfp8", rank))


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("kind", "fmt", "limit"),
    [
        (fp8comm.AllGatherPlan, "mxfp8", 34),
        (fp8comm.AllGatherPlan, "nvfp4", 36),
        (fp8comm.ReduceScatterPlan, "mxfp8", 38),
        (fp8comm.ReduceScatterPlan, "nvfp4", 40),
    ],
)
@pytest.mark.unchecked
def test_a_small_call_enters_few_python_functions(kind, fmt, limit):
    x, entered = torch.ones(2, 1024, dtype=torch.bfloat16), []
    out = x.new_empty(4 if kind is fp8comm.AllGatherPlan else 1, 1024)
    plan = kind(x, fmt, group=torch.distributed.new_group(backend="gloo"))
    plan(x, out=out)

    def note(frame, event, _):
        if event == "call":
            entered.append(f"{type(frame.f_locals.get('self')).__name__}.{frame.f_code.co_name}")

    sys.setprofile(note)
    try:
        plan(x, out=out)
    finally:
        sys.setprofile(None)
    assert "Pack.run" in entered
    assert len(entered) <= limit, entered
