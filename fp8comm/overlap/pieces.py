"""How tensors are split over ranks and into chunks, and matmuls on those parts."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from fp8comm.exchange import shard_lengths, whole_tensors
from fp8comm.formats import Format, as_matrix
from fp8comm.overlap.tuning import UNTUNED, Tuning
from fp8comm.wire import Descriptor

Shards = tuple[Descriptor, ...]


class Region(NamedTuple):
    """A range of tokens, as `narrow` arguments. It applies to a matmul's input and output."""

    cuts: tuple[tuple[int, int, int], ...] = ()

    def of(self, tensor: torch.Tensor) -> torch.Tensor:
        for cut in self.cuts:
            tensor = tensor.narrow(*cut)
        return tensor

    def then(self, inner: "Region") -> "Region":
        return Region(self.cuts + inner.cuts)


class Split(NamedTuple):
    """Each rank's length along `dim`."""

    dim: int
    lengths: tuple[int, ...]

    @staticmethod
    def like_shard(shape: Sequence[int], dim: int, size: int) -> "Split":
        return Split(dim, tuple(shard_lengths(shape[dim], size)))

    def whole_shape(self, shape: Sequence[int]) -> tuple[int, ...]:
        return self._with_length(shape, sum(self.lengths))

    def shard_shape(self, shape: Sequence[int], rank: int) -> tuple[int, ...]:
        return self._with_length(shape, self.lengths[rank])

    def shards(self, fmt: Format, shape: Sequence[int], dtype: torch.dtype) -> Shards:
        return tuple(Descriptor(fmt, self._with_length(shape, n), dtype) for n in self.lengths)

    def region(self, rank: int) -> Region:
        return Region(((self.dim, sum(self.lengths[:rank]), self.lengths[rank]),))

    def _with_length(self, shape: Sequence[int], length: int) -> tuple[int, ...]:
        return (*shape[: self.dim], length, *shape[self.dim + 1 :])


class Product(NamedTuple):
    """The sum of `x @ weight` over `terms`, plus `addend`: a bias, or a tensor of that shape."""

    terms: Sequence[tuple[torch.Tensor, torch.Tensor]]
    addend: torch.Tensor | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        if not self.terms:
            return tuple(self._example.shape)
        x, weight = self.terms[0]
        return (*x.shape[:-1], weight.shape[1])

    @property
    def dtype(self) -> torch.dtype:
        return self._example.dtype

    def new_empty(self, shape: Sequence[int]) -> torch.Tensor:
        return self._example.new_empty(shape)

    def select(self, tokens: Callable[[torch.Tensor], torch.Tensor]) -> "Product":
        addend = self.addend
        if addend is not None and addend.dim() > 1:  # A bias is the same for all tokens.
            addend = tokens(addend)
        return Product([(tokens(x), weight) for x, weight in self.terms], addend)

    def compute(self, out: torch.Tensor | None = None, tuning: Tuning = UNTUNED) -> torch.Tensor:
        """Multiply in the operands' dtype, even under autocast, which skips calls with `out=`."""
        if out is None:
            out = self.new_empty(self.shape)
        if not self.terms:
            return out.copy_(self._example)
        if not out.is_contiguous():
            return out.copy_(self.compute(None, tuning))
        total, addend = matrix(out), None if self.addend is None else matrix(self.addend)
        with tuning.multiplying(out.device):
            for x, weight in self.terms:
                if addend is None:
                    torch.mm(matrix(x), weight, out=total)
                else:
                    torch.addmm(addend, matrix(x), weight, out=total)
                addend = total
        return out

    @property
    def _example(self) -> torch.Tensor:
        example = self.terms[0][0] if self.terms else self.addend
        assert example is not None
        return example


def matrix(tensor: torch.Tensor) -> torch.Tensor:
    """Flatten all dimensions but the last, giving tokens × features."""
    return tensor.reshape(as_matrix(tensor.shape))


@functools.lru_cache(maxsize=1024)
def chunk_regions(shard: Descriptor, chunk_bytes: int) -> list[Region]:
    """The tokens that each chunk of a shard's message completes."""
    shape, chunks = shard.shape, whole_tensors([shard]).chunks(chunk_bytes)
    if len(chunks) < 2:
        return [Region()] * len(chunks)
    dim = next((dim for dim, size in enumerate(shape[:-1]) if size > 1), 0)
    ends = [
        (last.sum_offset + last.rows * last.cols) // math.prod(shape[dim + 1 :])
        for last in (chunk.cuts[-1].segment for chunk in chunks)
    ]
    return [Region(((dim, a, b - a),)) for a, b in zip([0, *ends], ends, strict=False)]
