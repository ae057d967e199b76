"""A rank that dies or stays away. The ranks are plain processes: a launcher would end the rest."""

import datetime
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import fp8comm
from fp8comm import kernels

SIZE, VICTIM = 3, 2
TIMEOUT = datetime.timedelta(seconds=5)

CALLS = {
    "agreement": lambda x, group: fp8comm.all_gather(x, "mxfp8", group=group),
    "gather in place": lambda x, group: fp8comm.all_gather(
        x[:1024], "mxfp8", out=x, group=group, agree=False
    ),
    "scatter in place": lambda x, group: fp8comm.reduce_scatter(
        x, "mxfp8", out=x[:1024], group=group, agree=False, async_op=True
    ).wait(),
    "all_reduce": lambda x, group: fp8comm.all_reduce(x, "mxfp8", group=group, agree=False),
    "recv": lambda x, group: fp8comm.recv(VICTIM, group=group),
}


def expect_failure(name, group):
    x = torch.randn(SIZE * 1024, 4096)
    original = x.clone()
    with pytest.raises(RuntimeError):
        CALLS[name](x, group)
    assert torch.equal(x, original), name
    print("raised:", name)


def die_between_two_chunks():
    pack, packed = kernels.native.pack, []

    def pack_or_die(*arguments):
        if len(packed) == 2:
            os.kill(os.getpid(), signal.SIGKILL)
        packed.append(pack(*arguments))

    kernels.native.pack = pack_or_die


def outlived_by_a_child():
    """As by a data loader's workers, which inherit its files. Sockets would stay open in them."""
    if os.environ["FP8COMM_PEER_MEMORY"] == "1" and os.fork() == 0:
        os.close(sys.stdout.fileno())
        sys.stdin.read()
        os._exit(0)


def main(rank, store_path):
    store = dist.FileStore(store_path, SIZE)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=SIZE)
    groups = [dist.new_group(timeout=TIMEOUT) for _ in CALLS]
    for group in (*groups, None):  # So that any peer memory is mapped.
        fp8comm.all_reduce(torch.ones(SIZE * 1024, 4096), "mxfp8", group=group)
    if rank != VICTIM:
        with ThreadPoolExecutor(len(CALLS)) as side_by_side:
            list(side_by_side.map(expect_failure, CALLS, groups))
    dist.barrier()
    if rank == VICTIM:
        outlived_by_a_child()
        die_between_two_chunks()
    expect_failure("all_reduce", None)


@pytest.mark.parametrize("peer_memory", "01")
def test_the_others_raise_and_keep_their_inputs(peer_memory, tmp_path, monkeypatch):
    reading, writing = os.pipe()
    monkeypatch.setenv("PYTHONPATH", str(Path(fp8comm.__file__).parents[1]), prepend=os.pathsep)
    monkeypatch.setenv("FP8COMM_PEER_MEMORY", peer_memory)
    ranks = [
        subprocess.Popen(
            [sys.executable, __file__, str(rank), tmp_path / "store"],
            stdin=reading,
            stdout=subprocess.PIPE,
            text=True,
        )
        for rank in range(SIZE)
    ]
    try:
        outputs = [process.communicate(timeout=60)[0] for process in ranks]
    finally:
        os.close(reading), os.close(writing)
        for process in ranks:
            process.kill()
    assert [process.returncode for process in ranks] == [0, 0, -signal.SIGKILL]
    assert [output.count("raised:") for output in outputs] == [len(CALLS) + 1] * 2 + [0]


def test_no_process_group_is_named_as_the_cause():
    with pytest.raises(RuntimeError, match="init_process_group"):
        fp8comm.all_gather(torch.ones(4), "fp8")


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2])
