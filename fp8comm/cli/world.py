"""The ranks that a command runs on: torchrun's ranks, or this process alone."""

import contextlib
import datetime
import os
from collections.abc import Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist

from fp8comm import _text, _torch_private, detect_topology, runtime

# NCCL takes two ranks on one GPU only if they seem to be on different hosts, joined by sockets.
_SHARED_GPU = {
    "NCCL_NET": "Socket",
    "NCCL_IB_DISABLE": "1",
    "NCCL_P2P_DISABLE": "1",
    "NCCL_SHM_DISABLE": "1",
    "NCCL_NVLS_ENABLE": "0",
}


class World:
    """All ranks of the default process group. Its methods are collective."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        self.topology = detect_topology()
        backend = "nccl" if device.type == "cuda" else "gloo"
        self.settings = {"backend": backend, "ranks": self.size, "nodes": len(self.topology.nodes)}

    def gather(self, value: Any) -> list[Any]:
        """Each rank's value. It travels as JSON, and any sequence arrives as a plain tuple."""
        with runtime.agreeing(runtime.communicator(None), "the fp8comm command") as ranks:
            return list(ranks.share(value).values())


def largest(value: float) -> float:
    """The largest of all ranks' values."""
    if not dist.is_initialized():
        return value
    comm = runtime.communicator(None)
    return runtime.slowest([comm], comm.control_device, [value])[0]


def barrier(device: torch.device) -> None:
    """Wait for the device, and then for the other ranks, if there are any."""
    torch.get_device_module(device).synchronize(device)
    largest(0.0)


def is_first_rank() -> bool:
    return not dist.is_initialized() or dist.get_rank() == 0


def say(text: str) -> None:
    if is_first_rank():
        print(text, flush=True)


def is_launched() -> bool:
    return dist.is_initialized() or "WORLD_SIZE" in os.environ


def choose_device(device_type: str | None) -> torch.device:
    if device_type == "cuda" and not torch.cuda.is_available():
        raise ValueError("--device is cuda, but torch sees no GPU")
    return torch.device(device_type or ("cuda" if torch.cuda.is_available() else "cpu"))


def claim_gpu(environment: Mapping[str, str] = os.environ) -> torch.device:
    """Make this rank's GPU the current one, from torchrun's variables. Call it before NCCL starts.

    Where a host has more ranks than GPUs, this sets NCCL up so that they can share.
    """
    gpus, ranks = torch.cuda.device_count(), int(environment.get("LOCAL_WORLD_SIZE", 1))
    if ranks > gpus:
        _text.warn(f"{ranks} ranks share {gpus} GPU(s) and talk through sockets, which is slow")
        os.environ.update(_SHARED_GPU, NCCL_HOSTID=f"rank{environment['RANK']}")
        os.environ["TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES"] = "1"
        if ranks == int(environment["WORLD_SIZE"]):
            os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    device = torch.device("cuda", int(environment.get("LOCAL_RANK", 0)) % gpus)
    torch.cuda.set_device(device)
    return device


@contextlib.contextmanager
def join(
    device_type: str | None, timeout: float = 600, needs_peers: bool = False
) -> Iterator[World]:
    """Join torchrun's job, or use the process group that exists."""
    if not is_launched():
        raise ValueError("this needs several ranks: torchrun --nproc-per-node 2 -m fp8comm ...")
    device = choose_device(device_type)
    if device.type == "cuda":
        if not dist.is_initialized():
            claim_gpu()
        device = torch.device("cuda", torch.cuda.current_device())
    with contextlib.ExitStack() as stack:
        if not dist.is_initialized():
            backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
            dist.init_process_group(backend, timeout=datetime.timedelta(seconds=timeout))
            stack.callback(dist.destroy_process_group)
        if needs_peers and dist.get_world_size() < 2:
            raise ValueError("one rank sends nothing; start torchrun with 2 ranks or more")
        yield World(device)
        # torchrun ends the job at the first failing rank, perhaps before rank 0 has said why.
        barrier(device)


@contextlib.contextmanager
def fake_job(size: int) -> Iterator[None]:
    """Be the middle rank of a job that moves no data. Its group is new, so no layout is cached."""
    if dist.is_initialized():
        raise ValueError("this makes its own process groups, but there already is one")
    _torch_private.init_fake_process_group(rank=size // 2, world_size=size)
    try:
        yield
    finally:
        dist.destroy_process_group()
