"""Print the tables of bytes in docs/performance.md, from the layouts of the collectives."""

import torch
from helpers import pages

from fp8comm import exchange, get_format
from fp8comm.exchange import Network, Slot, Sums, Traffic, by_peer, consecutive, slices
from fp8comm.wire import Descriptor

WORLD_SIZES = (8, 16, 64, 256, 1024)
PER_NODE = 8
ROWS, COLS, DTYPE = 65536, 8192, torch.bfloat16  # 1 GiB


def piece(size: int, fmt: str) -> Descriptor:
    return Descriptor(get_format(fmt), (ROWS // size, COLS), DTYPE)


def reduce_scatter(size: int, fmt: str, per_node: int = PER_NODE) -> Traffic:
    messages = by_peer([slices([piece(size, fmt)] * size, 0, 0, DTYPE)])
    network = Network(0, consecutive(size, per_node))
    return exchange.reduce_scatter(network, messages, Sums((DTYPE,)), DTYPE).traffic


def all_gather(size: int, fmt: str, has_collectives: bool) -> Traffic:
    message = exchange.whole_tensors([piece(size, fmt)])
    network = Network(0, consecutive(size, PER_NODE), has_collectives=has_collectives)
    return exchange.all_gather(network, message, [Slot(message)] * size).traffic


def mib(nbytes: float) -> str:
    return f"{nbytes / 2**20:,.0f}"


def leaving(nbytes: float, ring: int) -> str:
    """From one rank's share to its node's, which has the same from each of its ranks."""
    return f"{mib(PER_NODE * nbytes)} ({nbytes / ring:.2f}×)" if ring else "0"


def reduce_scatter_row(size: int) -> dict[str, object]:
    fp8, fp4 = reduce_scatter(size, "mxfp8"), reduce_scatter(size, "nvfp4")
    flat = reduce_scatter(size, "mxfp8", per_node=1).sent * (size - PER_NODE) / (size - 1)
    ring = fp8.plain_between_nodes
    return {
        "ranks": size,
        "bfloat16 ring": mib(PER_NODE * ring),
        "`mxfp8` in one level": leaving(flat, ring),
        "`mxfp8`": leaving(fp8.between_nodes, ring),
        "`nvfp4`": leaving(fp4.between_nodes, ring),
        "`mxfp8`, inside the node": mib(fp8.sent - fp8.between_nodes),
    }


def all_gather_row(size: int) -> dict[str, object]:
    traffic = {
        f"`{fmt}`, {backend}": all_gather(size, fmt, has_collectives=backend == "NCCL")
        for backend in ("NCCL", "gloo")
        for fmt in ("mxfp8", "nvfp4")
    }
    ring = traffic["`mxfp8`, NCCL"].plain_between_nodes
    cells = {title: leaving(sent.between_nodes, ring) for title, sent in traffic.items()}
    return {"ranks": size, "bfloat16 ring": mib(PER_NODE * ring), **cells}


def tables() -> list[str]:
    return [pages.table(map(row, WORLD_SIZES)) for row in (reduce_scatter_row, all_gather_row)]


if __name__ == "__main__":
    print(*tables(), sep="\n\n")
