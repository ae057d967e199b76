"""One matrix to a message, laid out as the collectives do, for tests that call kernels directly."""

import dataclasses
import math

import torch

from fp8comm import kernels
from fp8comm.formats import get_format
from fp8comm.kernels import NO_OPTIONS, Packed, Peer, Segment, Table


class Layout:
    def __init__(self, fmt, shape, dtype):
        fmt, (rows, cols) = get_format(fmt), shape
        self.data_bytes = rows * fmt.row_bytes(cols, dtype)
        scale_offset = _aligned(self.data_bytes)
        scale_bytes = math.prod(fmt.scale_shape(shape)) * fmt.scale_dtype.itemsize
        amax_offset = _aligned(scale_offset + scale_bytes)
        self.nbytes = amax_offset + 16
        self.segment = Segment(rows, cols, rows, scale_offset=scale_offset, amax_offset=amax_offset)
        self.table = Table(fmt, dtype, dtype, (self.segment,))

    def vary(self, **fields):
        return dataclasses.replace(self.table, prepared={}, **fields)

    def pack(self, x, options=NO_OPTIONS, table=None):
        table = table or self.table
        message = torch.zeros(len(table.peers) * self.nbytes, dtype=torch.uint8, device=x.device)
        if table.format.needs_amax and options.scale is None:
            kernels.amax(table, x, as_packed(message), options)
        kernels.pack(table, x, as_packed(message), options)
        return message

    def unpack(self, message, dtype=torch.float32):
        out = torch.empty(self.segment[:2], dtype=dtype, device=message.device)
        kernels.unpack(self.vary(dtype=dtype), as_packed(message), out)
        return out

    def reduce(self, terms, own, out, factor=1.0, divisor=1.0):
        """Add the messages in `terms`, with the plain tensor `own` in place of each None."""
        unused = torch.zeros(self.nbytes, dtype=torch.uint8, device=out.device)
        received = torch.cat([unused if term is None else term for term in terms])
        peers = tuple(
            Peer(0, kernels.OWN if term is None else rank * self.nbytes)
            for rank, term in enumerate(terms)
        )
        kernels.reduce(self.vary(peers=peers), as_packed(received), own, out, factor, divisor)
        return out


def as_packed(message):
    return Packed(message, message, message)


def normal(*shape, seed=0, dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(dtype)


def _aligned(nbytes):
    return -(-nbytes // 16) * 16
