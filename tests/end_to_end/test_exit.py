"""A process ends when its script does, whatever it has left pending."""

import subprocess
import sys

SCRIPT = """
import sys, torch, torch.distributed as dist, fp8comm
rank = int(sys.argv[1])
dist.init_process_group("gloo", store=dist.FileStore(sys.argv[2], 2), rank=rank, world_size=2)
if rank == 0:
    fp8comm.recv(1, async_op=True)
    fp8comm.send(torch.ones(64), 1, "mxfp8", async_op=True)
    sys.exit(7)
sys.stdin.read()
"""


def test_a_pending_receive_or_send_does_not_hold_up_exit(tmp_path):
    command = [sys.executable, "-c", SCRIPT]
    ranks = [
        subprocess.Popen([*command, rank, tmp_path / "store"], stdin=subprocess.PIPE)
        for rank in "01"
    ]
    try:
        assert ranks[0].wait(timeout=90) == 7  # The group's timeout is half an hour.
        assert ranks[1].poll() is None
    finally:
        for process in ranks:
            process.kill()
            process.communicate()
