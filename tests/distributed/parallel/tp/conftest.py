import pytest
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh


@pytest.fixture(scope="session")
def mesh(group, device):
    """All ranks, on each schedule."""
    # DTensor's caches take meshes of the same ranks and names for one, whatever their groups.
    return DeviceMesh.from_group(group, device.type, mesh_dim_names=(f"tp{group.group_name}",))


@pytest.fixture(scope="session")
def world(device):
    """All ranks, on the default schedule only."""
    return DeviceMesh.from_group(dist.group.WORLD, device.type)
