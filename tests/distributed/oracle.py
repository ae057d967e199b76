"""What each collective must give, computed in one process with plain torch and `quantize`.

Any rank can build any rank's input, so no expected value depends on communication.
"""

import functools

import torch

import fp8comm
from fp8comm.formats import FORMAT_NAMES

FORMATS = list(FORMAT_NAMES)
DTYPES = [torch.bfloat16, torch.float16, torch.float32]


def values(rank, shape, dtype=torch.bfloat16, seed=0):
    generator = torch.Generator().manual_seed(1000 * seed + rank)
    return (torch.randn(shape, generator=generator) * (1 + rank % 5)).to(dtype)


def everyone(size, shape, dtype=torch.bfloat16, seed=0):
    return [values(rank, shape, dtype, seed) for rank in range(size)]


def quantized(x, fmt, **options):
    with fp8comm.use_backend("reference"):
        return fp8comm.quantize(x, fmt, **options)


def decoded(x, fmt, dtype=torch.float32, **options):
    with fp8comm.use_backend("reference"):
        return fp8comm.quantize(x, fmt, **options).dequantize(dtype)


def promoted(inputs):
    return functools.reduce(torch.promote_types, [x.dtype for x in inputs])


def pieces(x, size, dim=0):
    chunks = list(x.chunk(size, dim)) if x.shape[dim] else []
    return chunks + [x.narrow(dim, 0, 0)] * (size - len(chunks))


def gathered(inputs, fmt, dim=0, dtype=None):
    return torch.cat([decoded(x, fmt, dtype or promoted(inputs)) for x in inputs], dim)


def scattered(inputs, fmt, rank, dim=0, op="sum", nodes=None, dtype=None, near=None):
    """`nodes` lists each node's ranks, where the sum has two levels. `near` is `within_nodes`."""
    mine = [pieces(x, len(inputs), dim)[rank] for x in inputs]
    terms = []
    for node in nodes or [[peer] for peer in range(len(inputs))]:
        place = next(home.index(rank) for home in nodes or [[rank]] if rank in home)
        collector = node[place % len(node)]
        is_lossy = near and str(fmt) != "exact"
        arrived = [
            decoded(mine[peer], near) if is_lossy and peer != collector else mine[peer].float()
            for peer in node
        ]
        node_sum = functools.reduce(torch.add, arrived)
        terms.append(node_sum if rank in node else decoded(node_sum, fmt))
    total = functools.reduce(torch.add, terms)
    if op == "avg":
        total = total / torch.tensor(float(len(inputs)))
    return total.to(dtype or promoted(inputs))


def reduced(inputs, fmt, op="sum", nodes=None, dtype=None, near=None):
    flat = [x.flatten() for x in inputs]
    sums = [
        scattered(flat, fmt, rank, op=op, nodes=nodes, near=near) for rank in range(len(inputs))
    ]
    return gathered(sums, fmt, dtype=dtype).view(inputs[0].shape)


def assert_same(actual, expected):
    torch.testing.assert_close(actual.cpu(), expected.cpu(), rtol=0, atol=0, equal_nan=True)


def assert_same_storage(actual, expected):
    assert type(actual) is type(expected)
    assert (actual.format, actual.shape) == (expected.format, expected.shape)
    assert actual._dtype == expected._dtype
    for part in ("data", "scale_inv", "amax"):
        if getattr(expected, part) is None:
            assert getattr(actual, part) is None
        else:
            assert_same(getattr(actual, part), getattr(expected, part))


def relative_error(actual, truth):
    return ((actual.cpu().double() - truth.double()).norm() / truth.double().norm()).item()
