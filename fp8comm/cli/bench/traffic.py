"""Count the bytes that the collectives really send, at the network interface. Needs torchrun.

With several nodes these are the bytes between them; with one, those on loopback. Linux counts TCP
traffic only, and that of other programs too.
"""

import argparse
import os
from collections.abc import Callable
from pathlib import Path

import torch.distributed as dist

from fp8comm import _text, count
from fp8comm.cli import options
from fp8comm.cli.bench import report, workload
from fp8comm.cli.bench.report import Result
from fp8comm.cli.bench.workload import STOCK, Workload
from fp8comm.cli.world import World, barrier, join
from fp8comm.runtime import PEER_MEMORY

COLUMNS: report.Columns = (
    ("collective", "collective", str),
    ("size", "size", _text.size),
    ("format", "format", str),
    ("interface", "interface_bytes", _text.size),
    ("counters", "counted_bytes", _text.size),
    ("overhead", "overhead", "{:+.2%}".format),
    ("ring", "ring_bytes", _text.size),
    ("/ ring", "times_ring", "{:.3f}x".format),
)
LEGEND = """\
interface: the bytes that the nodes' interfaces sent in one plain call (the least of three).
counters: what fp8comm.count() says; overhead is the interface's excess over it.
ring: what a bfloat16 ring would send over those interfaces."""

_CALLS = 3


def add_arguments(parser: argparse.ArgumentParser) -> None:
    workload.add_arguments(parser, sizes=("8MiB",))
    parser.add_argument("--interface", help="None is GLOO_SOCKET_IFNAME's, or lo on one node")
    options.add_shared(parser)


def run(args: argparse.Namespace) -> None:
    if not dist.is_initialized() and os.environ.get("GROUP_WORLD_SIZE") == "1":
        os.environ.setdefault(PEER_MEMORY, "0")  # On one node, no interface would see a byte.
    with join(args.device, needs_peers=True) as world:
        default = os.environ.get("GLOO_SOCKET_IFNAME") if len(world.topology.nodes) > 1 else "lo"
        if not (interface := args.interface or default):
            raise ValueError("name the interface that joins the nodes, as in --interface eth0")
        _sent_bytes(interface)
        works, formats = workload.selected(world, args), dict.fromkeys((STOCK, *args.formats))
        results = [_measure(work, fmt, interface) for work in works for fmt in formats]
        settings = {**world.settings, "interface": interface}
        report.publish(args, world.device, settings, COLUMNS, results, [LEGEND])


def interface_bytes(world: World, interface: str, call: Callable[[], object]) -> int:
    """What all nodes together send through this interface during `call`."""
    barrier(world.device)
    before = _sent_bytes(interface)
    barrier(world.device)
    call()
    barrier(world.device)
    sent = _sent_bytes(interface) - before
    # A node's ranks see one interface, unless they have network namespaces of their own.
    seat = world.topology.neighbours(world.rank)[0], os.readlink("/proc/self/ns/net")
    return sum(dict(reversed(world.gather((seat, sent)))).values())


def cost_of_a_byte(world: World, interface: str) -> float:
    """The bytes that cross between nodes for each byte of payload, with headers and ACKs."""
    call = Workload(world, "all_gather", 1 << 20).call("exact")
    seen, counted = _seen_and_counted(world, interface, call)
    return seen / counted


def _seen_and_counted(world: World, interface: str, call: Callable[[], object]) -> tuple[int, int]:
    """One call's bytes on the interface, and by `count()`, for all ranks together."""
    with count() as counters:
        # Retransmissions and other programs only ever add.
        seen = min(interface_bytes(world, interface, call) for _ in range(_CALLS))
    mine = counters.bytes_between_nodes if len(world.topology.nodes) > 1 else counters.bytes_sent
    return seen, sum(world.gather(mine)) // _CALLS


def _sent_bytes(interface: str) -> int:
    table = Path("/proc/net/dev")
    if not table.exists():
        raise ValueError(f"counting an interface's bytes needs Linux's {table}")
    rows = (line.partition(":") for line in table.read_text().splitlines()[2:])
    sent = {name.strip(): int(counters.split()[8]) for name, _, counters in rows}
    if interface not in sent:
        raise ValueError(f"there is no interface {interface!r}, only {', '.join(sent)}")
    return sent[interface]


def _measure(work: Workload, fmt: str, interface: str) -> Result:
    world, nodes = work.world, len(work.world.topology.nodes)
    call = work.call(fmt, planned=False)
    work.check(fmt, call)
    seen, counted = _seen_and_counted(world, interface, call)
    # A ring leaves each node once; on a single node, all its links are on loopback.
    ring = work.ring_bytes * (nodes if nodes > 1 else world.size)
    return {
        "collective": work.collective,
        "size": work.size,
        "format": fmt,
        "interface_bytes": seen,
        "counted_bytes": counted or None,
        "overhead": seen / counted - 1 if counted else None,
        "ring_bytes": round(ring),
        "times_ring": seen / ring,
    }
