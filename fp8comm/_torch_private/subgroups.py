"""Builds a process group by hand: of another group's kind and on its store, or outside any world.

`new_group` would need every rank of the world to call it, and would shift torch's numbering.
"""

import datetime
import ipaddress
import os
import traceback
from typing import Any

import torch
import torch.distributed as dist

from fp8comm._torch_private import backend_of

_NCCL = ("ProcessGroupNCCL", "ProcessGroupNCCL2", "ProcessGroupNCCLLazy")


def create(
    parent: dist.ProcessGroup,
    device: torch.device,
    name: str,
    rank: int,
    global_ranks: list[int],
    ctas: int,
) -> dist.ProcessGroup | None:
    """A group of `global_ranks`, which all call this. None if the parent's backend is unknown."""
    model, size, kinds = backend_of(parent, device.type), len(global_ranks), dist.ProcessGroup
    kind: Any = type(model)
    if kind.__name__ not in (*_NCCL, "ProcessGroupGloo", "FakeProcessGroup"):
        return None
    store = parent.get_group_store()
    # A parent that was built by hand has no name, or another on each rank.
    is_named = parent in dist.distributed_c10d._world.pg_map
    full_name = f"{parent.group_name}-{name}" if is_named else name
    if kind.__name__ == "FakeProcessGroup":
        backend, backend_type = kind._create_internal(rank, size), kinds.BackendType.CUSTOM
    else:
        # A store may outlive its group, and still hold the addresses of an earlier subgroup.
        store = dist.PrefixStore(f"{name}/{(store.add(name, 1) - 1) // size}", store)
        if kind.__name__ in _NCCL:
            options = _nccl_options(model.options, ctas)
            options.global_ranks_in_group = global_ranks
            options.group_name = full_name
            where = [] if kind.__name__ == _NCCL[0] else [device]  # The others connect at once.
            backend = kind(store, rank, size, options, *where)
            backend_type = kinds.BackendType.NCCL
        else:
            backend = kind(store, rank, size, model.options._timeout)
            backend_type = kinds.BackendType.GLOO
    group: Any = dist.ProcessGroup(store, rank, size)
    if kind.__name__ in _NCCL:  # Registering a backend binds it to its group's device, or to none.
        group.bound_device_id = device
    group._set_default_backend(backend_type)
    group._register_backend(torch.device(device.type), backend_type, backend)
    group._set_group_name(full_name)
    return group


def create_alone(
    store: dist.Store,
    rank: int,
    size: int,
    own_host: str,
    gpu: torch.device | None,
    timeout: datetime.timedelta,
) -> dist.ProcessGroup:
    """A group on gloo, and with a `gpu` on NCCL too. The others reach this rank at `own_host`."""
    kinds = dist.ProcessGroup.BackendType
    gloo: Any = dist.ProcessGroupGloo
    if os.environ.get("GLOO_SOCKET_IFNAME") and not ipaddress.ip_address(own_host).is_loopback:
        backend = gloo(store, rank, size, timeout)
    else:  # gloo would take the host's name, which in a container often means loopback.
        options = gloo._Options()
        options._devices, options._timeout = [gloo.create_device(hostname=own_host)], timeout
        backend = gloo(store, rank, size, options)
    group: Any = dist.ProcessGroup(store, rank, size)
    group._set_default_backend(kinds.GLOO)
    if gpu is not None and gpu.index is None:
        gpu = torch.device("cuda", torch.cuda.current_device())
    if gpu is not None:
        group.bound_device_id = gpu
    group._register_backend(torch.device("cpu"), kinds.GLOO, backend)
    if gpu is not None:
        nccl: Any = dist.ProcessGroupNCCL
        options = nccl.Options()
        options._timeout = timeout
        backend = nccl(dist.PrefixStore("nccl", store), rank, size, options)
        group._register_backend(torch.device("cuda"), kinds.NCCL, backend)
        # Batched sends use the group's communicator, which all ranks must have built together.
        group.allreduce([torch.zeros(1, device=gpu)]).wait()
    return group


def _nccl_options(inherited: Any, ctas: int) -> Any:
    """The parent's timeout and network settings. If the user has bounded its CTAs, that holds."""
    options = type(inherited)(is_high_priority_stream=True)
    options._timeout, options.config = inherited._timeout, inherited.config
    # That copied only the name's pointer, which the parent may free. Setting it copies the text.
    if net_name := options.config.net_name:
        options.config.net_name = net_name
    if options.config.max_ctas <= 0:  # With one GPU on each node, NCCL might choose too few.
        options.config.min_ctas = options.config.max_ctas = ctas
    return options


def destroy(group: Any) -> None:
    """Shut the group down; or abort it, if this is called because torch aborts its parent."""
    callers = (frame.f_code.co_name for frame, _ in traceback.walk_stack(None))
    if "_abort_process_group" in callers:
        group.abort()
    else:
        group.shutdown()
