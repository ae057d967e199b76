"""Which node this rank is on."""

import functools
import os
import socket
from pathlib import Path

from fp8comm.formats import Format, FormatLike, get_format
from fp8comm.transport import stamp_of

RANKS_PER_NODE = "FP8COMM_RANKS_PER_NODE"
NODE = "FP8COMM_NODE"


def check_ranks_per_node(value: object) -> None:
    if value is not None and (type(value) is not int or value < 1):
        raise ValueError(f"ranks_per_node must be a positive integer, but is {value!r}")


def within_nodes_format(value: FormatLike | None) -> Format | None:
    """What a `within_nodes` argument names, or None if the first hop is to be exact."""
    fmt = None if value is None else get_format(value)
    return None if fmt is None or fmt.is_exact else fmt


def ranks_per_node_override() -> int | None:
    text = os.environ.get(RANKS_PER_NODE)
    if not text:
        return None
    if not text.strip().isdecimal() or int(text) < 1:
        raise ValueError(f"{RANKS_PER_NODE} must be a positive integer, but is {text!r}")
    return int(text)


def node_id(global_rank: int) -> int:
    """A hash that is equal on the ranks of one node."""
    override = ranks_per_node_override()
    return stamp_of(global_rank // override if override else os.environ.get(NODE) or _host())


@functools.cache
def _host() -> str:
    # Cloned machines may share a host name, but not a boot.
    boot = Path("/proc/sys/kernel/random/boot_id")
    return socket.gethostname() + (boot.read_text() if boot.exists() else "")
