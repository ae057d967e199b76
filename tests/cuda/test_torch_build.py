"""What the CUDA branches assume of torch, checked against the installed build without a GPU.

Run it on the CUDA builds of the oldest and the newest torch too; CONTRIBUTING.md says how.
"""

import datetime
import importlib.metadata
import inspect
import re
import types

import pytest
import torch
import torch.distributed as dist

from fp8comm import _torch_private
from fp8comm._torch_private import subgroups
from fp8comm.runtime import PEER_MEMORY, communicator
from fp8comm.transport import SymmetricWindow
from tests.cuda.checker import symmetric

GPU = torch.device("cuda", 0)
OFFERED = {
    entry.name for entry in importlib.metadata.entry_points(group="torch.distributed.backends")
}
NCCL_NAMES = sorted(
    {"nccl", "nccl2", "nccl-lazy", "nccl-legacy", "nccl4py"} | {n for n in OFFERED if "nccl" in n}
)
needs_cuda_build = pytest.mark.skipif(not torch.version.cuda, reason="torch is a CPU build")


@pytest.fixture
def world():
    _torch_private.init_fake_process_group(0, 2)
    yield dist.group.WORLD
    dist.destroy_process_group()


@pytest.mark.parametrize("name", NCCL_NAMES)
def test_nccl_gets_peer_memory_under_each_of_its_names(name, world, monkeypatch):
    monkeypatch.setenv(PEER_MEMORY, "1")
    dist.distributed_c10d._world.pg_backend_config[world] = f"cuda:{name}"
    comm = communicator(world)
    assert comm.backends == {"cuda": "nccl"}
    assert comm._may_map(GPU, has_streams=True)


@pytest.mark.parametrize(
    ("stand_in", "method"),
    [
        (symmetric.SymmetricMemory, "empty_strided_p2p"),
        (symmetric.SymmetricMemory, "rendezvous"),
        (symmetric.Handle, "get_buffer"),
        (symmetric.Handle, "put_signal"),
        (symmetric.Handle, "wait_signal"),
    ],
)
def test_the_checkers_symmetric_memory_has_torchs_parameters(stand_in, method):
    ours = list(inspect.signature(getattr(stand_in, method)).parameters)
    signature = getattr(_torch_private.symmetric_memory(), method).__doc__
    theirs = re.findall(r"(\w+): ((?:(?!\w+: ).)*)", signature)
    assert [name for name, _ in theirs[: len(ours)]] == ours
    assert all(" = " in rest for _, rest in theirs[len(ours) :])


@pytest.mark.parametrize("backend", ["NVSHMEM", "NCCL"])
def test_another_backend_of_symmetric_memory_is_refused(backend, world, monkeypatch):
    chosen = types.SimpleNamespace(get_backend=lambda device: backend)
    monkeypatch.setattr(_torch_private, "symmetric_memory", lambda: chosen)
    with pytest.raises(RuntimeError, match=f"has the backend {backend}"):
        SymmetricWindow(world, GPU, 1 << 16)


@needs_cuda_build
def test_torchs_allocator_takes_a_windows_arguments(world):
    if torch.cuda.is_available():
        assert SymmetricWindow(world, GPU, 1 << 16).memory.shape == (1 << 16,)
        return
    with pytest.raises(RuntimeError, match=r"(?i)driver|CUDA error|no CUDA GPUs"):
        SymmetricWindow(world, GPU, 1 << 16)


@needs_cuda_build
def test_every_nccl_backend_shows_its_timeout_where_we_read_it():
    c10d = torch._C._distributed_c10d
    kinds = [kind for name, kind in vars(c10d).items() if name.startswith("ProcessGroupNCCL")]
    assert kinds and all(isinstance(kind.options, property) for kind in kinds)
    assert isinstance(c10d.ProcessGroupNCCL.Options()._timeout, datetime.timedelta)


@needs_cuda_build
@pytest.mark.parametrize(("users_ctas", "net_name"), [(None, None), (4, "Socket")])
def test_a_subgroup_inherits_nccls_options_and_leaves_its_parents_alone(users_ctas, net_name):
    parent = dist.ProcessGroupNCCL.Options()
    parent._timeout, parent.config.blocking = datetime.timedelta(seconds=7), 0
    if users_ctas:
        parent.config.max_ctas, parent.config.net_name = users_ctas, net_name
    before = parent.config.min_ctas, parent.config.max_ctas

    options = subgroups._nccl_options(parent, 16)
    config = options.config
    assert options.is_high_priority_stream and options._timeout == parent._timeout
    assert (config.blocking, config.net_name) == (0, net_name)
    assert (config.min_ctas, config.max_ctas) == (before if users_ctas else (16, 16))
    assert (parent.config.min_ctas, parent.config.max_ctas) == before
    assert not parent.is_high_priority_stream


@needs_cuda_build
@pytest.mark.parametrize(
    "operator",
    ["_assert_async.msg", "_foreach_zero_", "_foreach_add_.ScalarList", "_foreach_sub.ScalarList"],
)
def test_stamps_are_written_and_checked_by_cuda_kernels(operator):
    assert torch._C._dispatch_has_kernel_for_dispatch_key(f"aten::{operator}", "CUDA")
