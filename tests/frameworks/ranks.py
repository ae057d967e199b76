"""`python ranks.py N ARGUMENTS`: torchrun for one node, without the cost of importing torch."""

import fcntl
import os
import socket
import struct
import subprocess
import sys
from pathlib import Path

SIOCGIFFLAGS, SIOCSIFFLAGS, IFF_UP = 0x8913, 0x8914, 1
INTERFACE_REQUEST = struct.Struct("16sH22x")


def loopback_bytes():
    """What all processes of this network namespace have sent on loopback, with TCP's headers."""
    rows = (line.partition(":") for line in Path("/proc/net/dev").read_text().splitlines())
    return next(int(counts.split()[8]) for name, _, counts in rows if name.strip() == "lo")


def free_port():
    with socket.socket() as probe:
        answer = fcntl.ioctl(probe, SIOCGIFFLAGS, INTERFACE_REQUEST.pack(b"lo", 0))
        flags = INTERFACE_REQUEST.unpack(answer)[1]
        if not flags & IFF_UP:  # As in a new namespace.
            fcntl.ioctl(probe, SIOCSIFFLAGS, INTERFACE_REQUEST.pack(b"lo", flags | IFF_UP))
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def main(size, *arguments):
    shared = os.environ | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    shared |= {"WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size}
    ranks = [
        subprocess.Popen(
            [sys.executable, *arguments], env=shared | {"RANK": rank, "LOCAL_RANK": rank}
        )
        for rank in map(str, range(int(size)))
    ]
    for _ in ranks:
        if status := os.waitstatus_to_exitcode(os.wait()[1]):
            for rank in ranks:
                rank.kill()
            sys.exit(f"a rank ended with status {status}")


if __name__ == "__main__":
    main(*sys.argv[1:])
