"""Quantized tensor parallelism in one process, from the table in docs/tensor_parallel.md."""

import functools

import torch
import torch.nn.functional as F

from tests.distributed import oracle


class FanOut(torch.autograd.Function):
    """A copy of `shared(x)` for each rank. Their gradients meet in `summed`."""

    @staticmethod
    def forward(ctx, emulation, x):
        ctx.emulation = emulation
        return tuple(emulation.shared(x).clone() for _ in range(emulation.size))

    @staticmethod
    def backward(ctx, *grads):
        return None, ctx.emulation.summed(grads)


class FanIn(torch.autograd.Function):
    @staticmethod
    def forward(ctx, emulation, *partials):
        ctx.emulation = emulation
        return emulation.summed(partials)

    @staticmethod
    def backward(ctx, grad):
        return None, *[ctx.emulation.shared(grad)] * ctx.emulation.size


class Emulation:
    """Makes linear layers without bias compute what `size` ranks would, on (batch, tokens, n)."""

    def __init__(self, fmt, size, sequence_parallel):
        self.fmt, self.size, self.sequence_parallel = fmt, size, sequence_parallel

    def shared(self, x):
        return oracle.decoded(x, self.fmt) if self.sequence_parallel else x

    def summed(self, partials):
        if self.sequence_parallel:
            return self._scattered(partials, dim=1)
        sums = self._scattered([each.flatten(0, 1) for each in partials], dim=0)
        return oracle.decoded(sums, self.fmt).view_as(partials[0])

    def columns(self, *layers):
        """Layers with one input. They share a gather, but each has its own all-reduce."""
        fan_out = functools.partial(FanOut.apply, self)
        if self.sequence_parallel:
            fan_out = functools.lru_cache(1)(fan_out)

        def forward(layer, x):
            pairs = zip(fan_out(x), layer.weight.chunk(self.size), strict=True)
            return torch.cat([F.linear(*pair) for pair in pairs], -1)

        for layer in layers:
            layer.forward = functools.partial(forward, layer)

    def row(self, layer):
        def forward(x):
            pairs = zip(x.chunk(self.size, -1), layer.weight.chunk(self.size, 1), strict=True)
            return FanIn.apply(self, *(F.linear(*pair) for pair in pairs))

        layer.forward = forward

    def _scattered(self, partials, dim):
        ranks = range(self.size)
        return torch.cat([oracle.scattered(partials, self.fmt, rank, dim) for rank in ranks], dim)
