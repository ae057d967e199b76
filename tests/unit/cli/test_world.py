"""Ranks find their GPU. torch.cuda is replaced by as many stand-in GPUs as a test asks for."""

import importlib
import os
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from fp8comm.cli import world


class Started(Exception):
    """In place of starting NCCL."""


@pytest.fixture(params=["world.join", "train.py"])
def start(request, monkeypatch, pytestconfig):
    """Starts a rank up to `init_process_group`; returns its GPU and NCCL's variables by then."""
    monkeypatch.syspath_prepend(pytestconfig.rootpath / "launch")
    train = importlib.import_module("train")
    connect = train.connect if request.param == "train.py" else lambda: world.join(None).__enter__()

    def start(gpus, rank, ranks, hosts=1):
        chosen = []

        def init_process_group(*_, **__):
            raise Started({key: value for key, value in os.environ.items() if "NCCL" in key})

        for name in os.environ:
            if "NCCL" in name:
                monkeypatch.delenv(name)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
        monkeypatch.setattr(torch.cuda, "set_device", lambda gpu: chosen.append(gpu.index))
        monkeypatch.setattr(torch.cuda, "current_device", lambda: chosen[-1])
        monkeypatch.setattr(dist, "init_process_group", init_process_group)
        sizes = {"WORLD_SIZE": str(ranks * hosts), "LOCAL_WORLD_SIZE": str(ranks)}
        places = {"RANK": str(rank), "LOCAL_RANK": str(rank % ranks)}
        with mock.patch.dict(os.environ, sizes | places), pytest.raises(Started) as started:
            connect()
        return chosen[-1], started.value.args[0]

    return start


def test_with_a_gpu_for_each_rank_nccl_is_left_alone(start):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert start(gpus=4, rank=6, ranks=4, hosts=2) == (2, {})


def test_two_ranks_on_one_gpu_look_like_two_hosts(start):
    with pytest.warns(UserWarning, match="2 ranks share 1 GPU"):
        (gpu, first), (same, second) = (start(gpus=1, rank=rank, ranks=2) for rank in range(2))
    assert gpu == same == 0
    assert first["NCCL_HOSTID"] != second["NCCL_HOSTID"]
    assert (first["NCCL_NET"], first["NCCL_SOCKET_IFNAME"]) == ("Socket", "lo")


def test_ranks_that_share_on_several_hosts_are_not_held_to_loopback(start):
    with pytest.warns(UserWarning, match="4 ranks share 2 GPU"):
        gpu, variables = start(gpus=2, rank=7, ranks=4, hosts=2)
    assert gpu == 1 and "NCCL_SOCKET_IFNAME" not in variables
