"""Whether the ranks map each other's memory, how much, and for how long."""

import contextlib
import gc
import os
import resource
import stat
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import fp8comm
from fp8comm.runtime import communicator, peer_memory
from fp8comm.transport import shared_file
from tests.distributed import groups, oracle

pytestmark = [pytest.mark.ranks(2, 3), pytest.mark.unchecked]

CPU = torch.device("cpu")


@pytest.fixture
def device():
    return CPU


def check_sum(group, rows=6):
    inputs = oracle.everyone(group.size(), (rows, 64))
    y = fp8comm.reduce_scatter(inputs[group.rank()], "mxfp8", group=group)
    oracle.assert_same(y, oracle.scattered(inputs, "mxfp8", group.rank()))


def obstacle(group):
    return communicator(group).queue(CPU).peer_memory.obstacle


def open_files():
    links = {}
    for each in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            links[each] = os.readlink(each)
    return [each for each, target in links.items() if "memfd:fp8comm" in target]


def mappings():
    return Path("/proc/self/maps").read_text().count("memfd:fp8comm")


@contextlib.contextmanager
def small_files(nbytes):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (nbytes, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@contextlib.contextmanager
def patched(owner, name, value):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(owner, name, value)
        yield


FAULTS = {
    "File too large": lambda: small_files(1000),
    "network namespace": lambda: patched(shared_file, "_namespaces", lambda: "another"),
    "not the peer's memory": lambda: patched(os, "pread", lambda *args: bytes(16)),
}


def test_it_is_the_default_on_the_cpu(new_group):
    check_sum(group := new_group(""))
    assert set(groups.mapped(CPU, group)) == {"agreement", peer_memory.JOBS}


def test_one_rank_turns_it_off_for_all(new_group, rank):
    check_sum(group := new_group("0" if rank == 1 else ""))
    assert not groups.mapped(CPU, group)
    assert obstacle(group) == "on rank 1, FP8COMM_PEER_MEMORY is 0"


@pytest.mark.parametrize(
    ("odd", "message"),
    [("1", "same FP8COMM_PEER_MEMORY=1 on all ranks"), ("yes", "must be 0, 1 or unset.*'yes'")],
)
def test_a_setting_that_cannot_hold_raises_on_all_ranks(odd, message, new_group, rank):
    with pytest.raises(fp8comm.MismatchError, match=message):
        check_sum(new_group(odd if rank == 1 else ""))


@pytest.mark.parametrize("cause", FAULTS)
def test_by_default_one_ranks_failure_leaves_all_on_sockets(cause, new_group, rank):
    group = new_group("")
    with FAULTS[cause]() if rank == 1 else contextlib.nullcontext():
        check_sum(group)
    assert not groups.mapped(CPU, group) and cause in obstacle(group)


@pytest.mark.parametrize("cause", FAULTS)
def test_if_it_was_asked_for_all_raise_and_lose_nothing(cause, new_group, rank):
    group = new_group("1")
    fault = FAULTS[cause]() if rank == 1 else contextlib.nullcontext()
    with fault, pytest.raises(fp8comm.MismatchError, match=f"cannot map.*{cause}"):
        check_sum(group)
    check_sum(group)


def test_a_failure_to_grow_leaves_only_larger_calls_on_sockets(new_group, rank):
    check_sum(group := new_group(""))
    before = groups.mapped(CPU, group)
    with small_files(1000) if rank == 0 else contextlib.nullcontext():
        check_sum(group, rows=3000)
    check_sum(group)
    assert all(each is before[lane] for lane, each in groups.mapped(CPU, group).items())


def test_memory_grows_seldom_and_alike_on_all_ranks(new_group, rank, size):
    group, sizes = new_group(), []
    for rows in range(1000, 9000, 100):
        fp8comm.all_gather(torch.ones(rows if rank == 0 else 1, 256), "mxfp8", group=group)
        sizes.append(len(groups.mapped(CPU, group)[peer_memory.JOBS]))
    everyones = [None] * size
    dist.all_gather_object(everyones, sizes)
    assert everyones == [sorted(sizes)] * size
    assert len(set(sizes)) <= 10 and sizes[-1] < 1.3 * 8900 * 264


def test_an_exchange_past_the_limit_takes_sockets_and_says_so(new_group, monkeypatch):
    monkeypatch.setattr(peer_memory, "MAX_WINDOW_BYTES", 1 << 16)
    group = new_group()
    with pytest.warns(UserWarning, match="exceeds peer memory's limit of 64.00 KiB"):
        check_sum(group, rows=3000)
    assert peer_memory.JOBS not in groups.mapped(CPU, group)


def test_only_the_user_can_open_it_and_it_goes_with_its_group():
    gc.collect()
    mapped = mappings()
    before, group = set(open_files()), groups.set_up(dist.new_group(), CPU, "1")
    plan = fp8comm.AllGatherPlan(x := torch.ones(4, 64), "mxfp8", group=group)
    result = plan(x)
    assert {stat.S_IMODE(each.stat().st_mode) for each in set(open_files()) - before} == {0o600}
    assert {each.stat().st_nlink for each in open_files()} == {0}  # So kill -9 leaves nothing.
    dist.destroy_process_group(group)
    del group
    assert set(open_files()) <= before and mappings() == mapped
    assert result.dequantize().all()


def test_a_large_planned_gather_maps_its_own_buffer_and_its_result_outlives_it(new_group, rank):
    group = new_group()
    inputs = oracle.everyone(group.size(), (600, 1024))
    check_sum(group)
    before, plan = len(open_files()), fp8comm.AllGatherPlan(inputs[rank], "mxfp8", group=group)
    result = plan(inputs[rank], out=torch.empty(600 * group.size(), 1024))
    assert result._buffer is plan._collective.lease.transport.window.memory
    fp8comm.all_gather(-inputs[rank], "mxfp8", group=group)
    del plan
    assert len(open_files()) == before
    oracle.assert_same(result.dequantize(), oracle.gathered(inputs, "mxfp8"))


def test_a_group_keeps_one_file_open_however_many_plans_have_windows(new_group, rank, size):
    gc.collect()
    before, group, x = len(open_files()), new_group(), torch.full((1 << 18,), float(rank))
    plans = [fp8comm.AllGatherPlan(x, "exact", group=group) for _ in range(5)]
    assert len({plan._collective.lease.transport.window for plan in plans}) == 5
    assert len(open_files()) == before + 1
    for plan in plans:
        oracle.assert_same(
            plan(x).dequantize(), torch.arange(size).repeat_interleave(len(x)).float()
        )


def test_a_rank_that_waits_long_sleeps(new_group, rank):
    check_sum(group := new_group())
    sleeps = resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw
    time.sleep(0.5 * (rank == 0))
    check_sum(group)
    assert resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw > sleeps
