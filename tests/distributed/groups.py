"""Process groups that differ from the usual."""

import itertools

import pytest
import torch
import torch.distributed as dist

from fp8comm.runtime import PEER_MEMORY, communicator

_numbers = itertools.count()


def by_hand(rank, size):
    """As inference engines build one, on a store and outside the default world."""
    store = dist.PrefixStore(f"by hand {next(_numbers)}", dist.group.WORLD.get_group_store())
    group, gloo = dist.ProcessGroup(store, rank, size), dist.ProcessGroup.BackendType.GLOO
    group._set_default_backend(gloo)
    group._register_backend(torch.device("cpu"), gloo, dist.ProcessGroupGloo(store, rank, size))
    return group


def set_up(group, device, peer_memory, prefers_collectives=False):
    """Use `group` as if FP8COMM_PEER_MEMORY had this value."""
    comm = communicator(group)
    comm.prefers_collectives |= prefers_collectives
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv(PEER_MEMORY, peer_memory)
        comm.queue(device), comm.queue(comm.control_device)
    return group


def subgroups(group=None):
    """The subgroups that `group` has built, by their ranks."""
    return {ranks: made for (_, ranks), made in communicator(group)._subgroups._made.items()}


def mapped(device, group=None):
    """The memory that `group` has mapped on this rank, by lane."""
    memory = communicator(group).queue(device).peer_memory
    return (
        {lane: transport.window.memory for lane, transport in memory._lanes.items()}
        if memory
        else {}
    )
