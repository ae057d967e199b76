"""The group through which torch's symmetric memory finds a window's ranks."""

import ctypes
import subprocess
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.distributed.distributed_c10d import _resolve_process_group

from fp8comm._torch_private.symmetric import NamedRanks

pytestmark = [pytest.mark.ranks(2), pytest.mark.unchecked]


@pytest.fixture
def name(request, rank, size):
    ranks = NamedRanks(request.node.name, dist.group.WORLD.get_group_store(), rank, size)
    yield request.node.name
    del ranks


def test_it_knows_its_name_as_each_signal_asks(name, rank):
    group = _resolve_process_group(name)
    assert (group.group_name, group.rank()) == (name, rank)
    assert torch.device("cuda") not in group._device_types


def test_ranks_meet_whose_other_groups_have_mapped_unequally_often(name, rank):
    store = _resolve_process_group(name).get_group_store()
    first = 5 * rank if torch.__version__ < (2, 15) else 0  # Later versions count for each group.
    for counter in (first, first + 1):
        store.set(f"CUDASymmetricMemory/{counter}/{rank}", f"{counter - first} of {rank}")
        found = store.get(f"CUDASymmetricMemory/{counter}/{1 - rank}")
        assert found.decode() == f"{counter - first} of {1 - rank}"


@pytest.mark.slow
def test_torchs_own_rendezvous_code_meets_in_it(name, rank, shared_path):
    library, home = shared_path / "rendezvous.so", Path(torch.__file__).parent
    if rank == 0:
        source, headers = Path(__file__).with_name("rendezvous.cpp"), f"-I{home}/include"
        linked = [f"-L{home}/lib", "-ltorch_cpu", "-lc10"]
        command = ["c++", "-std=c++20", "-shared", "-fPIC", headers, source, *linked]
        subprocess.run([*command, "-o", library], check=True)
    dist.barrier()
    assert ctypes.CDLL(str(library)).meet(name.encode(), 3 * rank, 10 + rank) == 21
