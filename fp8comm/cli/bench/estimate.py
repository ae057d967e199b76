"""Estimate the speed-up over bfloat16 on common clusters, or on yours. It measures nothing.

The model knows the rates of the two links and of the kernels. It leaves out latency, and takes the
links to be fully used, by the bfloat16 ring as well.
"""

import argparse
import functools
import math
import os
from collections.abc import Iterator, Mapping

import torch

from fp8comm import _text
from fp8comm.cli import options
from fp8comm.cli.bench import cost_model, report, timing, traffic
from fp8comm.cli.bench.cost_model import Cluster
from fp8comm.cli.bench.report import Result
from fp8comm.cli.world import World
from fp8comm.storage import quantize

GBIT = 1e9 / 8
# Four fifths of the nominal rates of an H100's NVLink, and of 16 lanes of PCIe 4.
INNER_RATES = {"NVLink": 2880 * GBIT, "PCIe": 200 * GBIT}
NODE_RATES = {"NVLink": (100, 400, 800, 1600, 3200), "PCIe": (100, 400)}
COLUMNS: report.Columns = (
    ("in a node", "inner_link", str),
    ("between nodes", "link", str),
    ("gather", "all_gather", report.ratio),
    ("reduce-scatter", "reduce_scatter", report.ratio),
    ("with within_nodes", "reduce_scatter_within_nodes", report.ratio),
)
LEGEND = "Estimates, not measurements: how many times as fast as an ideal bfloat16 ring."


def add_rates(parser: argparse.ArgumentParser) -> None:
    """launch/nodes.sh sets these options' defaults when it limits both links."""
    add = functools.partial(parser.add_argument, type=options.rate, metavar="RATE")
    rate, inner_rate = (os.environ.get(f"FP8COMM_BENCH_{name}") for name in ("RATE", "INNER_RATE"))
    add("--rate", default=rate, help="of a node's link, each way, such as 400gbit")
    add("--inner-rate", default=inner_rate, help="of what each rank sends within its node")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add_rates(parser)
    add("--kernel-rate", type=options.between(0.01, 1e6), default=2000.0, help="GB/s of memory")
    add("--nodes", type=options.positive, default=8, help="where there are several")
    add("--ranks-per-node", type=options.between(1, 1024), default=8, help="on each")
    add("--size", type=options.size, default="512MiB", help="of the whole bfloat16 tensor")
    add("--format", type=options.format_name, default="int8_cubic", help="on the wire")
    add("--backend", choices=("nccl", "gloo"), default="nccl", help="whose schedule to model")
    options.add_shared(parser, device=False)


def run(args: argparse.Namespace) -> None:
    settings = {
        "backend": args.backend,
        "nodes": args.nodes,
        "ranks per node": args.ranks_per_node,
        "size": _text.size(args.size),
        "format": args.format,
        "kernels": f"{args.kernel_rate:g} GB/s",
    }
    report.publish(args, None, settings, COLUMNS, list(_rows(args)), [LEGEND])


def measure_cluster(
    world: World, args: argparse.Namespace
) -> tuple[Cluster | None, Mapping[str, object]]:
    """The job's cluster, or None unless both rates are known; and the settings that describe it."""
    nodes = world.topology.nodes
    if args.rate is None and args.inner_rate is None:
        return None, {}
    if args.inner_rate is None or (args.rate is None and len(nodes) > 1):
        raise ValueError("the ideal ring needs both --rate and --inner-rate")
    if len(set(map(len, nodes))) > 1:
        return None, {"ideal ring": "none for unequal nodes"}
    backend, interface = str(world.settings["backend"]), os.environ.get("GLOO_SOCKET_IFNAME")
    # Only gloo's bytes surely pass an interface that Linux counts. Both links carry the same TCP.
    is_counted = all(world.gather(backend == "gloo" and len(nodes) > 1 and bool(interface)))
    cost = traffic.cost_of_a_byte(world, str(interface)) if is_counted else 1.0
    rate, kernel_rate = args.rate or math.inf, _kernel_rate(world.device)
    rates = rate / cost, args.inner_rate / cost, kernel_rate
    return Cluster(len(nodes), len(nodes[0]), *rates, backend), {
        "rate": _gbit(rate),
        "inner rate": _gbit(args.inner_rate),
        "cost of a byte": round(cost, 4) if is_counted else "taken as 1",
        "kernels": f"{kernel_rate / 1e9:.1f} GB/s",
    }


def _kernel_rate(device: torch.device) -> float:
    """The bytes that packing reads and writes in a second, while all ranks pack."""
    x = torch.ones(1 << (16 if device.type == "cuda" else 12), 1024, device=device).bfloat16()
    pack = functools.partial(quantize, x, "int8_cubic")
    seconds = timing.interleave({"pack": pack}, device, 0)["pack"].median
    return x.nbytes * (1 + cost_model.packed_share("int8_cubic")) / seconds


def _rows(args: argparse.Namespace) -> Iterator[Result]:
    if args.nodes * args.ranks_per_node == 1:
        raise ValueError("one rank sends nothing; pass more --nodes or --ranks-per-node")
    inner_rates = {_gbit(args.inner_rate): args.inner_rate} if args.inner_rate else INNER_RATES
    for name, inner_rate in inner_rates.items():
        common = [gbit * GBIT for gbit in NODE_RATES.get(name, NODE_RATES["NVLink"])]
        rates = [args.rate] if args.rate else common
        networks = [(args.nodes, rate) for rate in rates if args.nodes > 1]
        if args.ranks_per_node > 1 and not (args.rate and networks):
            networks.append((1, math.inf))
        for nodes, rate in networks:
            speeds = rate, inner_rate, args.kernel_rate * 1e9
            cluster = Cluster(nodes, args.ranks_per_node, *speeds, args.backend)
            links = {"inner_link": name, "link": _gbit(rate) if nodes > 1 else "one node"}
            yield {**links, **_speedups(cluster, args.size, args.format)}


def _speedups(cluster: Cluster, nbytes: int, fmt: str) -> Result:
    def speedup(collective: str, within_nodes: str | None = None) -> float:
        seconds = cost_model.quantized(cluster, collective, nbytes, fmt, within_nodes)
        return cost_model.ring(cluster, collective, nbytes) / seconds

    has_two_hops = 1 < cluster.nodes < cluster.size
    return {
        "all_gather": speedup("all_gather"),
        "reduce_scatter": speedup("reduce_scatter"),
        "reduce_scatter_within_nodes": speedup("reduce_scatter", fmt) if has_two_hops else None,
    }


def _gbit(rate: float) -> str:
    return f"{rate / GBIT:,g} Gbit/s" if math.isfinite(rate) else "unlimited"
