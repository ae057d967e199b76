import warnings

import pytest
import torch.distributed as dist

from tests.distributed import groups


@pytest.fixture(autouse=True)
def _tiny_shapes_are_meant():
    warnings.filterwarnings("ignore", ".*does not shrink a piece")


@pytest.fixture
def new_group(device):
    """Makes groups with this value of FP8COMM_PEER_MEMORY, and destroys them."""
    made = []

    def make(setting="1", prefers_collectives=False, **options):
        made.append(dist.new_group(**options))
        return groups.set_up(made[-1], device, setting, prefers_collectives)

    yield make
    for each in made:
        dist.destroy_process_group(each)
