"""Runs every test here on all ranks of one job, under `mpiexec` with `--with-mpi` or `torchrun`.

A rank that fails, skips or hangs ends the job, since later tests would pair up wrongly.
"""

import datetime
import faulthandler
import functools
import os
import re
import sys
import tempfile

import pytest
import torch
import torch.distributed as dist

from fp8comm.cli.world import claim_gpu
from fp8comm.parallel.group import idle
from fp8comm.runtime import PEER_MEMORY, Call, agreeing, communicator
from tests.distributed import groups

DEFAULT_WORLD_SIZES = (1, 2, 3)
SLOW_WORLD_SIZES = (1, 2, 3, 4)
HANG_SECONDS = 300
SLOW_HANG_SECONDS = 1800
_stderr = pytest.StashKey[int]()


def _uses_mpi(config):
    return config.getoption("--with-mpi", default=False)


def _rank_and_size(config):
    if _uses_mpi(config):
        from mpi4py import MPI

        return MPI.COMM_WORLD.rank, MPI.COMM_WORLD.size
    return int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])


def _is_launched(config):
    return _uses_mpi(config) or "WORLD_SIZE" in os.environ


def _is_here(item):
    return item.path.is_relative_to(os.path.dirname(__file__))


def _default_sizes(config):
    return SLOW_WORLD_SIZES if config.getoption("--slow") else DEFAULT_WORLD_SIZES


@functools.cache
def _may_run_at(size, path, default_sizes):
    """Judged by the marks in a module's text, since importing it can take each rank seconds."""
    text = path.read_text(encoding="utf-8")
    marks = re.findall(r"mark\.ranks\(([\d, ]+)\)", text)
    if len(marks) < text.count("mark.ranks") or str(size) in re.findall(r"\d+", " ".join(marks)):
        return True
    return size in default_sizes and not re.search(r"^pytestmark = .*mark\.ranks", text, re.M)


def pytest_ignore_collect(collection_path, config):
    if not _is_launched(config):
        return True
    if collection_path.match("test_*.py"):
        _, size = _rank_and_size(config)
        return None if _may_run_at(size, collection_path, _default_sizes(config)) else True
    return None


def pytest_collection_modifyitems(config, items):
    if not _is_launched(config):
        return
    rank, size = _rank_and_size(config)
    if config.getoption("--ranks") not in (None, size):
        raise pytest.UsageError(f"expected {config.getoption('--ranks')} ranks, but got {size}")

    default = _default_sizes(config)

    def runs(item):
        marker = item.get_closest_marker("ranks")
        sizes = marker.args if marker else default
        if _is_here(item) and not all(_may_run_at(each, item.path, default) for each in sizes):
            raise pytest.UsageError(f"write the mark.ranks of {item.nodeid} in its own module")
        if max(sizes) > 4 and item.path.parent.name != "collectives":
            raise pytest.UsageError(f"launch/test.sh would never give {item.nodeid} its ranks")
        is_wanted = size in sizes and config.getoption("--not-at-ranks") not in sizes
        if config.getoption("--one-schedule") and hasattr(item, "callspec"):
            is_wanted &= item.callspec.params.get("group") != "nccl_style"
        return is_wanted or not _is_here(item)

    config.hook.pytest_deselected(items=[item for item in items if not runs(item)])
    items[:] = filter(runs, items)
    if _uses_mpi(config):
        for item in filter(_is_here, items):
            item.add_marker(pytest.mark.mpi(min_size=size))
    with config.pluginmanager.getplugin("capturemanager").global_and_fixture_disabled():
        config.stash[_stderr] = os.dup(2)
    if rank:
        config.get_terminal_writer()._file = open(os.devnull, "w")  # noqa: SIM115


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if not report.passed:
        rank, size = _rank_and_size(item.config)
        if size > 1 or report.skipped:
            text = f"\n{report.outcome.upper()} on rank {rank}: {item.nodeid}\n"
            text += f"{report.longreprtext}\n{report.capstdout}{report.capstderr}\n"
            os.write(item.config.stash[_stderr], text.encode())
            os._exit(1)  # The launcher then ends the other ranks.
    return report


@pytest.fixture(scope="session", autouse=True)
def _world(pytestconfig):
    rank, size = _rank_and_size(pytestconfig)
    torch.set_num_threads(1)
    options = {"rank": rank, "world_size": size, "timeout": datetime.timedelta(seconds=240)}
    with tempfile.TemporaryDirectory() as folder:
        if _uses_mpi(pytestconfig):
            from mpi4py import MPI

            if sys.platform == "linux":
                os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
            options["store"] = dist.FileStore(MPI.COMM_WORLD.bcast(f"{folder}/store"), size)
        if torch.cuda.is_available():
            host = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size}
            gpu = claim_gpu(host)
            if pytestconfig.getoption("--device-id"):
                options["device_id"] = gpu
        backend = "cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo"
        dist.init_process_group(backend, **options)
        # A group finds its nodes for peer memory once, and some tests pretend to have others.
        with agreeing(communicator(None), "start") as ranks:
            ranks.agree(Call("start"))
        yield
        dist.destroy_process_group()


@pytest.fixture(autouse=True)
def _in_step(request, _world):
    slow = request.node.get_closest_marker("slow")
    seconds = SLOW_HANG_SECONDS if slow else HANG_SECONDS
    faulthandler.dump_traceback_later(seconds, exit=True, file=request.config.stash[_stderr])
    yield
    # A group lives as long as the world, and would warn in a later test that it is idle.
    for watch in list(idle._watches):
        watch.stop()
    name = torch.tensor([sum(map(ord, request.node.nodeid))])
    total = name.clone()
    dist.all_reduce(total)
    faulthandler.cancel_dump_traceback_later()
    assert total == name * dist.get_world_size(), "the ranks are in different tests"


@pytest.fixture(scope="session", params=["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"])
def device(request, _world):
    index = torch.cuda.current_device() if request.param == "cuda" else None
    return torch.device(request.param, index)


@pytest.fixture
def shared_path(tmp_path):
    """Rank 0's `tmp_path`, on all ranks."""
    paths = [tmp_path]
    dist.broadcast_object_list(paths)
    return paths[0]


@pytest.fixture
def rank():
    return dist.get_rank()


@pytest.fixture
def size():
    return dist.get_world_size()


@pytest.fixture(scope="session", params=["default", "nccl_style"])
def group(request, device):
    """All ranks, on each schedule. NCCL's runs on gloo too; on a GPU it gets a pure NCCL group."""
    if request.param == "default":
        return dist.group.WORLD
    made = dist.new_group(backend="nccl" if device.type == "cuda" else "gloo")
    # Peer memory would take the place of torch's collectives, so here it needs asking for.
    setting = "1" if os.environ.get(PEER_MEMORY) == "1" else "0"
    return groups.set_up(made, device, setting, prefers_collectives=True)
