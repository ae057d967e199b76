"""What "auto" measures, checks, decides, says and remembers."""

import contextlib
import dataclasses
import re

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

import fp8comm
from fp8comm import kernels
from fp8comm.exchange import Columns
from fp8comm.parallel.choosing import race
from fp8comm.runtime import communicator
from tests.distributed import groups, races
from tests.distributed.parallel.fsdp import models
from tests.distributed.parallel.fsdp.models import assert_same, seeded
from tests.distributed.races import LOSES, WINS

pytestmark = pytest.mark.ranks(2)
BEST = "int8_cubic"
WRAPS = pytest.mark.parametrize("wrap", [models.shard, models.replicate], ids=["fsdp", "ddp"])
HALF = MixedPrecisionPolicy(torch.bfloat16, torch.float32)


@pytest.fixture(autouse=True)
def _two_rounds(monkeypatch):
    monkeypatch.setattr(race, "_LONG_ROUND_SECONDS", 0)
    monkeypatch.setattr(race, "_SHORT_ROUND_SECONDS", 0)


def language(wrap, device, **options):
    return wrap(seeded(models.Language, depth=1), device, **options)


def chosen(hooks):
    return {key: str(fmt) for key, fmt in hooks.choices().items() if fmt}


def holdings(group):
    comm = communicator(group)
    layouts = [entry for entry, _ in comm.cache._entries.values() if hasattr(entry, "steps")]
    scratch = [getattr(queue.transport, "_scratch", None) for queue in comm._queues.values()]
    return layouts, groups.subgroups(group), [x for x in scratch if x is not None]


@pytest.mark.parametrize(
    ("times", "expected"),
    [((1.11, 1.0), {"grads": BEST}), ((1.09, 1.0), {}), ((1.0, 2.0), {})],
)
def test_a_format_must_win_by_a_tenth(times, expected, device, monkeypatch):
    races.script(monkeypatch, times)
    assert chosen(fp8comm.register(language(models.replicate, device))) == expected


@pytest.mark.parametrize(
    ("winner", "loser"), [("weights", "grads"), ("grads", "weights")], ids=["weights", "grads"]
)
def test_each_side_is_chosen_by_itself_and_its_printed_call_pins_it(
    winner, loser, rank, device, monkeypatch, capsys
):
    raced = races.script(monkeypatch, **{loser: LOSES})
    found, model = language(models.shard, device), language(models.shard, device)
    hooks = fp8comm.register(found)
    assert chosen(hooks) == {winner: BEST}
    call = str(hooks).splitlines()[-1].partition(": ")[2]
    said = capsys.readouterr().err
    assert said.count(call) == (rank == 0) and (rank == 0 or not said)
    assert re.search(rf"{winner} +2.00 s +1.00 s +{BEST}: 2.00× as fast", str(hooks))
    raced.clear()
    assert eval(call, {"fp8comm": fp8comm, "model": model}).choices() == hooks.choices()
    assert not raced and not capsys.readouterr().err
    assert_same(models.backward(found, device), models.backward(model, device))
    assert hooks.counters.bytes_sent and hooks.counters.stock_bytes


@pytest.mark.ranks(2, 3)
@WRAPS
def test_where_stock_wins_nothing_of_ours_is_left(wrap, device, monkeypatch):
    races.script(monkeypatch, LOSES, really_runs=True)
    group = dist.new_group()
    model, plain = (language(wrap, device, group=group) for _ in range(2))
    hooks = fp8comm.register(model)
    assert holdings(group) == ([], {}, []) and "jobs" not in groups.mapped(device, group)
    assert_same(models.backward(model, device), models.backward(plain, device))
    assert not chosen(hooks) and {row.format for row in hooks.rows()} == {None}
    assert hooks.counters.stock_bytes == hooks.counters.calls == 0  # It never called us.
    with pytest.raises(ValueError, match="already registered"):
        fp8comm.register(model)
    hooks.remove()
    again = fp8comm.register(model, grads=BEST, weights=None)
    models.backward(model, device)
    assert again.counters.calls


@WRAPS
def test_measuring_touches_nothing_of_the_users(wrap, device, monkeypatch):
    races.script(monkeypatch, really_runs=True)
    model, named = language(wrap, device), language(wrap, device)
    for each in (model, named):
        models.loss_of(each, device).backward()
    before = torch.get_rng_state(), [p._version for p in model.parameters()], fp8comm.counters()
    with fp8comm.count(error=True) as counted:
        hooks = fp8comm.register(model)
    assert torch.equal(torch.get_rng_state(), before[0])
    assert [p._version for p in model.parameters()] == before[1]
    assert vars(fp8comm.counters()) == vars(before[2])
    assert counted.calls == hooks.counters.calls == 0 and counted.relative_error is None
    fp8comm.register(named, weights=BEST, grads=BEST)
    assert_same(models.backward(model, device), models.backward(named, device))


@WRAPS
def test_ranks_whose_clocks_disagree_decide_alike_by_the_slowest(wrap, rank, device, monkeypatch):
    """Rank 1 alone finds that our runs take a minute, and torch's no time."""
    monkeypatch.setattr(race.Race, "seconds", races._measure)
    now, submit = [0.0], fp8comm.runtime.Job.submit

    def clock():
        now[0] += 1e-3
        return now[0]

    def slow_submit(*args):
        now[0] += 60 * rank
        return submit(*args)

    monkeypatch.setattr(race, "time", type("Clock", (), {"perf_counter": clock}))
    monkeypatch.setattr(fp8comm.runtime.Job, "submit", slow_submit)
    hooks = fp8comm.register(language(wrap, device))
    texts = [None, None]
    dist.all_gather_object(texts, str(hooks._choice))
    assert not chosen(hooks) and texts[0] == texts[1] and "0.00× as fast" in texts[0]


@pytest.mark.parametrize(
    ("budget", "short_round", "expected"),
    [(0.0, 0.0, [4]), (1e9, 0.0, [4, 64]), (0.0, 1e9, [4, 16, 64])],
    ids=["slow link", "fast link", "all latency"],
)
def test_a_sample_grows_to_its_unit_if_time_allows(
    budget, short_round, expected, device, monkeypatch
):
    monkeypatch.setattr(race, "_SHORT_ROUND_SECONDS", short_round)
    sizes, started = [], race.Race._started
    monkeypatch.setattr(race, "_LEAST_BYTES", 4 << 10)
    monkeypatch.setattr(race, "_MOST_ROUNDS", 2)
    monkeypatch.setattr(race.Race, "seconds", lambda self, _: races._measure(self, budget))
    monkeypatch.setattr(
        race.Race,
        "_started",
        lambda self, sample: sizes.append(sample.nbytes) or started(self, sample),
    )
    fp8comm.register(models.shard(nn.Linear(128, 128, bias=False), device), grads=None)
    assert sizes == [kib << 10 for kib in expected]


@pytest.mark.ranks(3)
@pytest.mark.parametrize(
    ("build", "wrap"),
    [
        (models.Block, lambda model, device: models.shard(model, device, mp_policy=HALF)),
        (models.Mixture, models.shard),
        (models.Block, models.replicate_units),
        (models.HalfAndHalf, models.replicate),
        (lambda: nn.Conv2d(3, 5, 3).half(), models.replicate),
    ],
    ids=["mixed precision", "mixed dtypes", "replicas", "two dtypes", "narrow float16"],
)
def test_right_results_pass_the_check(build, wrap, device, monkeypatch):
    raced = races.script(monkeypatch, really_runs=True)
    hooks = fp8comm.register(wrap(seeded(build), device))
    assert raced and set(chosen(hooks)) == {link.side for link in raced}


def truncating_kernel(monkeypatch):
    """Every decoded value and every sum comes out 3% low."""
    unpack, reduce = kernels.native.unpack, kernels.native.reduce

    def wrong_unpack(table, packed, outs):
        unpack(table, packed, outs)
        torch._foreach_mul_(outs, 0.97)

    def wrong_reduce(table, packed, own, out, factor, divisor):
        reduce(table, packed, own, out, factor * 0.97, divisor)

    monkeypatch.setattr(kernels.native, "unpack", wrong_unpack)
    monkeypatch.setattr(kernels.native, "reduce", wrong_reduce)


def misplaced_scales(monkeypatch):
    """The exchange's tables make a reader take each block's scale from its neighbour."""
    unpack = kernels.native.unpack

    def wrong(table, *args):
        moved = (s._replace(scale_offset=s.scale_offset - 2) for s in table.segments)
        unpack(dataclasses.replace(table, segments=tuple(moved), prepared={}), *args)

    monkeypatch.setattr(kernels.native, "unpack", wrong)


def first_row_for_all(monkeypatch):
    """The exchange takes every rank's part of a tensor for the first rank's."""
    right = Columns._home
    monkeypatch.setattr(Columns, "_home", lambda *args: right(*args)._replace(peer_stride=0))


@pytest.mark.parametrize(
    ("plant", "wrap", "side"),
    [
        (truncating_kernel, models.shard, "weights"),
        (truncating_kernel, models.shard, "grads"),
        (misplaced_scales, models.shard, "weights"),
        (misplaced_scales, models.replicate, "grads"),
        (misplaced_scales, models.replicate_units, "replicas"),
        (first_row_for_all, models.shard, "weights"),
    ],
)
def test_a_bug_on_one_rank_is_caught_on_all(plant, wrap, side, rank, device, monkeypatch):
    model, plain = (wrap(seeded(nn.Linear, 256, 16, False), device) for _ in range(2))
    races.script(monkeypatch, really_runs=True)
    with monkeypatch.context() as patch:
        if rank == 1:
            plant(patch)
        with pytest.raises(RuntimeError, match=f"results differ by .*{side}.*2 ranks") as caught:
            fp8comm.register(model, **{"weights": None, "grads": None, side: "auto"})
    assert torch.__version__ in str(caught.value)
    eval(str(caught.value).rpartition("call ")[2], {"fp8comm": fp8comm, "model": model})
    for each in (model, plain):
        each(torch.arange(256.0, device=device) + rank).square().sum().backward()
    assert_same(models.take_gradients(model), models.take_gradients(plain))


@pytest.mark.unchecked  # Only gloo can end the wait of a peer; under the rules of NCCL it hangs.
def test_a_kernel_that_fails_on_one_rank_ends_the_wait_of_all(rank, device, monkeypatch):
    races.script(monkeypatch, really_runs=True)
    model = language(models.shard, torch.device("cpu"), group=dist.new_group(backend="gloo"))
    if rank == 1:
        monkeypatch.setattr(kernels.native, "unpack", lambda *args: 1 / 0)
    with pytest.raises(RuntimeError, match="ZeroDivisionError" if rank else None) as caught:
        fp8comm.register(model)
    assert rank == 0 or "weights=None, grads=None" in str(caught.value)


@pytest.mark.parametrize(
    ("options", "measured", "expected"),
    [
        ({"weights": "mxfp8"}, {"grads"}, {"weights": "mxfp8"}),
        ({"grads": "exact"}, {"weights"}, {"grads": "exact"}),
        ({"error_feedback": True}, {"weights"}, {"grads": BEST}),
        ({"rounding": fp8comm.StochasticRounding()}, {"weights"}, {"grads": BEST}),
        ({"grad_overrides": {"head.*": "nvfp4"}}, {"weights"}, {"grads": BEST}),
        ({"within_nodes": "mxfp8"}, {"weights"}, {"grads": BEST, "within_nodes": "mxfp8"}),
        ({"weight_overrides": {"head.*": "exact"}}, {"grads"}, {"weights": BEST}),
        ({"weight_differences": True}, {"grads"}, {"weights": BEST}),
    ],
    ids=lambda value: next(iter(value)),
)
def test_what_the_user_names_is_not_measured(options, measured, expected, device, monkeypatch):
    raced = races.script(monkeypatch, LOSES)
    assert chosen(fp8comm.register(language(models.shard, device), **options)) == expected
    assert {link.side for link in raced} == measured


@contextlib.contextmanager
def deterministic(is_on=True):
    torch.use_deterministic_algorithms(is_on)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


def test_a_deterministic_job_is_not_measured(rank, device, monkeypatch):
    raced, model = races.script(monkeypatch, LOSES), language(models.shard, device)
    with deterministic(rank == 1), pytest.raises(fp8comm.MismatchError, match="deterministic"):
        fp8comm.register(model)
    with deterministic():
        hooks = fp8comm.register(model)
    assert chosen(hooks) == {"weights": BEST, "grads": BEST} and not raced
    assert "Nothing was measured under torch.use_deterministic_algorithms" in str(hooks)


@pytest.mark.ranks(4)
@WRAPS
@pytest.mark.parametrize(
    ("times", "expected"),
    [
        ((2.0, 1.0, 0.9), {"grads", "within_nodes"}),
        ((2.0, 1.0, 0.95), {"grads"}),
        ((1.0, 1.3, 0.85), {"grads", "within_nodes"}),
        ((1.0, 1.3, 0.95), set()),
    ],
)
def test_within_nodes_is_tried_both_ways(wrap, times, expected, device, monkeypatch):
    really_runs = times[2] == 0.9
    races.script(monkeypatch, times, really_runs)
    found, named = language(wrap, device), language(wrap, device)
    hooks = fp8comm.register(found, weights=None, ranks_per_node=2)
    assert set(chosen(hooks)) == expected
    fp8comm.register(named, **hooks.choices(), ranks_per_node=2)
    assert_same(models.backward(found, device), models.backward(named, device))


@pytest.mark.ranks(4)
def test_a_mesh_decides_alike_and_keeps_only_the_subgroups_that_win(rank, device, monkeypatch):
    races.script(monkeypatch, grads=LOSES if rank == 3 else WINS, really_runs=True)
    mesh = dist.init_device_mesh(device.type, (2, 2), mesh_dim_names=("replica", "shard"))
    for group in mesh.get_all_groups():
        groups.set_up(group, device, "0", prefers_collectives=True)
    hooks = fp8comm.register(fully_shard(seeded(models.Block), mesh=mesh))
    assert chosen(hooks) == {"weights": BEST, "replicas": BEST}
    assert [len(groups.subgroups(group)) for group in mesh.get_all_groups()] == [1, 0]


@pytest.mark.ranks(4)
def test_groups_with_the_same_weights_decide_alike(rank, device, monkeypatch, capsys):
    """As tensor-parallel peers, which may hold copies of one weight."""
    group, _ = dist.new_subgroups(2)
    races.script(monkeypatch, WINS if rank < 2 else LOSES)
    model = fully_shard(models.Block(), mesh=DeviceMesh.from_group(group, device.type))
    hooks = fp8comm.register(model)
    everyones = [None] * 4
    dist.all_gather_object(everyones, (chosen(hooks), bool(capsys.readouterr().err)))
    choices, speakers = zip(*everyones, strict=True)
    assert all(choice == choices[0] for choice in choices) and sum(speakers) == 1
    hooks.remove()
    races.script(monkeypatch, LOSES if choices[0] else WINS)
    assert bool(chosen(fp8comm.register(model))) != bool(choices[0])


@pytest.mark.parametrize(("saved", "now"), [(WINS, LOSES), (LOSES, WINS)], ids=["ours", "stock"])
def test_a_restored_choice_has_its_own_subgroups(saved, now, device, shared_path, monkeypatch):
    for times in (saved, now):
        races.script(monkeypatch, times, really_runs=True)
        group = groups.set_up(dist.new_group(), device, "0", prefers_collectives=True)
        hooks = fp8comm.register(models.replicate(seeded(models.Block), device, group))
        hooks.save(shared_path) if times is saved else hooks.load(shared_path)
        assert len(groups.subgroups(group)) == (saved is WINS)


@WRAPS
@pytest.mark.parametrize(("saved", "now"), [(WINS, LOSES), (LOSES, WINS)], ids=["ours", "stock"])
@pytest.mark.parametrize("way", ["dcp", "folder", "one rank fails"])
def test_a_resumed_run_keeps_its_choice(
    wrap, saved, now, way, rank, device, shared_path, monkeypatch
):
    first, resumed = language(wrap, device), language(wrap, device)
    races.script(monkeypatch, saved)
    hooks = fp8comm.register(first)
    races.script(monkeypatch, now)
    later = fp8comm.register(resumed)
    assert later.choices() != hooks.choices()
    if way == "dcp":
        dcp.save({"hooks": hooks}, checkpoint_id=shared_path)
        dcp.load({"hooks": later}, checkpoint_id=shared_path)
    else:
        hooks.save(shared_path)
        if way == "one rank fails":
            if rank == 1:
                monkeypatch.setattr(later, "_load", lambda state: 1 / 0)
            with pytest.warns(UserWarning, match="on rank 1, .* cannot be loaded"):
                assert not later.load(shared_path)
        else:
            assert later.load(shared_path)
    assert later.choices() == hooks.choices() and "saved state's choice" in str(later)
    assert_same(models.backward(resumed, device), models.backward(first, device))


def test_a_state_never_overrules_a_named_format_or_clears_residuals(device, monkeypatch):
    races.script(monkeypatch, LOSES)
    first, resumed, named = (language(models.shard, device) for _ in range(3))
    hooks = fp8comm.register(first, error_feedback=True)
    models.backward(first, device)
    races.script(monkeypatch, WINS)
    fp8comm.register(resumed, error_feedback=True).load_state_dict(hooks.state_dict())
    obeying = fp8comm.register(named, weights="mxfp8", error_feedback=True)
    obeying.load_state_dict(hooks.state_dict())
    assert chosen(obeying) == {"weights": "mxfp8", "grads": BEST}
    assert_same(models.backward(resumed, device, 1), models.backward(first, device, 1))


def test_a_missing_or_damaged_choice_changes_nothing(device, shared_path):
    hooks = fp8comm.register(language(models.shard, device))
    with pytest.warns(UserWarning, match="has no state"):
        assert not hooks.load(shared_path)
    hooks.load_state_dict({hooks._key: {"version": 1}})
    with pytest.raises(ValueError, match="choice of formats cannot be read"):
        hooks.load_state_dict({hooks._key: {"version": (1, {("choice",): "grads=nvfp4"})}})
    assert chosen(hooks) == {"weights": BEST, "grads": BEST}


def test_stock_ddp_still_takes_another_hook(device, monkeypatch):
    races.script(monkeypatch, LOSES)
    model, calls = language(models.replicate, device), []
    fp8comm.register(model)

    def hook(state, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
        calls.append(bucket.index())
        (future := torch.futures.Future()).set_result(bucket.buffer())
        return future

    model.register_comm_hook(None, hook)
    models.backward(model, device)
    assert calls == [0]
