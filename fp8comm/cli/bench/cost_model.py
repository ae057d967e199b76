"""A model of the collectives' time, from the rates of the two links and of the kernels.

It leaves latency out, so it holds only for large tensors. `nbytes` is always the whole bfloat16
tensor: a gather's output, or a sum's input.
"""

from typing import NamedTuple

import torch

from fp8comm import exchange
from fp8comm.formats import ceil_div, get_format
from fp8comm.wire import Descriptor

MIB = 1 << 20


class Cluster(NamedTuple):
    """Equal nodes. Rates are bytes of payload per second, each way."""

    nodes: int
    ranks_per_node: int
    rate: float
    """Of a node's link to the others, which its ranks share."""
    inner_rate: float
    """Of what each rank sends within its node."""
    kernel_rate: float
    """The bytes that a rank's kernels read and write."""
    backend: str = "nccl"

    @property
    def size(self) -> int:
        return self.nodes * self.ranks_per_node


def ring(cluster: Cluster, collective: str, nbytes: float) -> float:
    """Seconds for an ideal ring: it keeps both kinds of link busy, and its sums take no time."""
    trips = 2 if collective == "all_reduce" else 1
    sent = trips * nbytes * (cluster.size - 1) / cluster.size
    # The ring leaves each node once, and the node's ranks take turns at being its exit.
    leaving = sent if cluster.nodes > 1 else 0
    staying = sent - leaving / cluster.ranks_per_node
    return max(leaving / cluster.rate, staying / cluster.inner_rate)


def quantized(
    cluster: Cluster, collective: str, nbytes: float, fmt: str, within_nodes: str | None = None
) -> float:
    """Seconds for this library's collective."""
    gather = _all_gather(cluster, nbytes, fmt)
    scatter = _reduce_scatter(cluster, nbytes, fmt, within_nodes)
    times = {"all_gather": gather, "reduce_scatter": scatter, "all_reduce": scatter + gather}
    return times[collective]


def packed_share(fmt: str) -> float:
    """A format's bytes, as a share of bfloat16's."""
    return Descriptor(get_format(fmt), (1024, 1024), torch.bfloat16).sections.nbytes / (2 * MIB)


def _all_gather(cluster: Cluster, nbytes: float, fmt: str) -> float:
    nodes, local = cluster.nodes, cluster.ranks_per_node
    share, piece = packed_share(fmt), nbytes / cluster.size
    kernels = (piece + nbytes) * (1 + share) / cluster.kernel_rate
    if cluster.backend == "nccl":
        return ring(cluster, "all_gather", share * nbytes) + kernels
    # On gloo a message enters each other node once, and is relayed there chunk by chunk.
    between = share * piece * (nodes - 1) * local / cluster.rate
    within = share * piece * nodes * (local - 1) / cluster.inner_rate
    return _pipelined(_chunks(_message(cluster, nbytes, fmt)), between, within, kernels)


def _reduce_scatter(cluster: Cluster, nbytes: float, fmt: str, within_nodes: str | None) -> float:
    nodes, local = cluster.nodes, cluster.ranks_per_node
    share = packed_share(fmt)
    # On one node, the only hop takes the sum's format.
    inner_share = share if nodes == 1 else packed_share(within_nodes or "exact")
    has_node_sums = nodes > 1 and local > 1
    if has_node_sums and get_format(fmt).is_exact:
        share *= 2  # They travel as float32.
    # A rank sends `near` to its neighbours, and `far` of its part of the node's sum onwards.
    near, far = nbytes * (local - 1) / local, nbytes / local * (nodes - 1) / nodes
    within = inner_share * near / cluster.inner_rate
    between = share * far * local / cluster.rate
    # The kernels read the input, write each message, read each that arrives, and write the output.
    moved = nbytes + 2 * (inner_share * near + share * far) + nbytes / cluster.size
    moved += has_node_sums * 4 * nbytes / local  # They also write and read those, in float32.
    rounds = _rounds(cluster, _message(cluster, nbytes, fmt), within_nodes)
    return _pipelined(rounds, between, within, moved / cluster.kernel_rate)


def _message(cluster: Cluster, nbytes: float, fmt: str) -> exchange.Message:
    """One rank's piece of the tensor."""
    shape = ceil_div(round(nbytes), 2 * 1024 * cluster.size), 1024
    descriptor = Descriptor(get_format(fmt), shape, torch.bfloat16)
    return exchange.Message([exchange.Piece(descriptor, 0, torch.bfloat16)])


def _rounds(cluster: Cluster, message: exchange.Message, within_nodes: str | None) -> int:
    topology = exchange.consecutive(cluster.size, cluster.ranks_per_node)
    first_hop = get_format(within_nodes) if within_nodes else None
    is_nccl = cluster.backend == "nccl"
    network = exchange.Network(0, topology, has_collectives=is_nccl, within_nodes=first_hop)
    slots = [exchange.Slot(message)] * cluster.size
    rounds = exchange.round_count(network, slots, torch.bfloat16)
    return rounds if is_nccl else max(rounds, _chunks(message))


def _chunks(message: exchange.Message) -> int:
    """gloo overlaps a message's packing, transfer and decoding in this many parts."""
    return len(message.chunks(MIB))


def _pipelined(rounds: int, *stages: float) -> float:
    """The slowest stage is always busy; the others add their time for one round."""
    return max(stages) + (sum(stages) - max(stages)) / rounds
