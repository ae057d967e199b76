"""Process groups that torch's own functions do not know."""

import itertools

import torch
import torch.distributed as dist

_numbers = itertools.count()


def by_hand(rank, size):
    """As inference engines build one, on a store and outside the default world."""
    store = dist.PrefixStore(f"by hand {next(_numbers)}", dist.group.WORLD.get_group_store())
    group, gloo = dist.ProcessGroup(store, rank, size), dist.ProcessGroup.BackendType.GLOO
    group._set_default_backend(gloo)
    group._register_backend(torch.device("cpu"), gloo, dist.ProcessGroupGloo(store, rank, size))
    return group
