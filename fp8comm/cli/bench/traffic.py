"""Count the bytes that the collectives really send, at the network interface. Needs torchrun.

With several nodes these are the bytes between them; with one, those on loopback. Linux counts TCP
traffic only, and that of other programs too.
"""

import argparse
import os
from collections.abc import Callable
from pathlib import Path

from fp8comm import _text
from fp8comm.cli.bench import report, workload
from fp8comm.cli.bench.report import Column, Result
from fp8comm.cli.bench.workload import STOCK, Workload
from fp8comm.cli.job import Job
from fp8comm.runtime import count

COLUMNS = (
    Column("collective", "collective"),
    Column("size", "size", _text.size),
    Column("format", "format"),
    Column("interface", "interface_bytes", _text.size),
    Column("counters", "counted_bytes", _text.size),
    Column("overhead", "overhead", "{:+.2%}".format),
    Column("ring", "ring_bytes", _text.size),
    Column("/ ring", "times_ring", "{:.3f}x".format),
)
LEGEND = """\
interface: the bytes that the nodes' interfaces sent in one plain call (the least of three).
counters: what fp8comm.count() says; overhead is the interface's excess over it.
ring: what a bfloat16 ring would send over those interfaces."""

_CALLS = 3


def add_arguments(parser: argparse.ArgumentParser) -> None:
    workload.add_arguments(parser, sizes=("8MiB",))
    parser.add_argument(
        "--interface", help="default: GLOO_SOCKET_IFNAME's with several nodes, else lo"
    )
    report.add_arguments(parser, plots=False)


def run(args: argparse.Namespace) -> int:
    cases, formats = workload.cases(args)
    with workload.join(args) as job:
        interface = args.interface or _default_interface(job)
        sent_bytes(interface)
        results = []
        for name, size in report.progress(cases, "traffic", show=job.rank == 0):
            work = Workload(job, name, size)
            results += [_measure(work, fmt, interface) for fmt in (STOCK, *formats)]
        if job.rank == 0:
            settings = {**job.settings, "interface": interface}
            report.publish(args, settings, COLUMNS, results, [LEGEND])
    return 0


def sent_bytes(interface: str) -> int:
    table = Path("/proc/net/dev")
    if not table.exists():
        raise ValueError(f"counting an interface's bytes needs Linux's {table}")
    rows = (line.partition(":") for line in table.read_text().splitlines()[2:])
    sent = {name.strip(): int(counters.split()[8]) for name, _, counters in rows}
    if interface not in sent:
        raise ValueError(f"there is no interface {interface!r}, only {', '.join(sent)}")
    return sent[interface]


def _default_interface(job: Job) -> str:
    if len(job.topology.nodes) == 1:
        return "lo"
    if interface := os.environ.get("GLOO_SOCKET_IFNAME"):
        return interface
    raise ValueError("name the interface that joins the nodes, as in --interface eth0")


def _measure(work: Workload, fmt: str, interface: str) -> Result:
    job, nodes = work.job, len(work.job.topology.nodes)
    call = work.call(fmt, planned=False)
    work.check(fmt, call)
    with count() as counters:
        # Retransmissions and other programs only ever add.
        seen = min(_interface_bytes(job, interface, call) for _ in range(_CALLS))
    mine = counters.bytes_between_nodes if nodes > 1 else counters.bytes_sent
    counted = sum(job.gather(mine)) // _CALLS
    # A ring leaves each node once; on a single node, all its links are on loopback.
    ring = work.ring_bytes * (nodes if nodes > 1 else job.size)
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


def _interface_bytes(job: Job, interface: str, call: Callable[[], object]) -> int:
    job.barrier()
    before = sent_bytes(interface)
    job.barrier()
    call()
    job.barrier()
    sent = job.gather(sent_bytes(interface) - before)
    return sum(sent[ranks[0]] for ranks in job.topology.nodes)
