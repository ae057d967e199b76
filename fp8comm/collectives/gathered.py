"""The result of a gather: every rank's storage, as views of one receive buffer."""

import functools
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import NamedTuple

import torch

from fp8comm import _torch_private, kernels, storage
from fp8comm.exchange import Exchange, Message, Piece, Slot, by_peer, slices
from fp8comm.formats import Format, check_dtype
from fp8comm.runtime import Job
from fp8comm.storage import QuantizedTensorStorage
from fp8comm.wire import Descriptor


class Copies(NamedTuple):
    """Which copies of a tensor a gather delivers."""

    rows: bool = True
    columns: bool = False

    def sends_columns(self, fmt: Format) -> bool:
        """Where both have the same codes, only the rows travel."""
        return self.columns and not (self.rows and fmt.transposes_codes)

    def __str__(self) -> str:
        return "both" if self.rows and self.columns else "row-wise" if self.rows else "column-wise"


def carrying(message: Message, copies: Sequence[Copies]) -> Message:
    """Turn a message with one piece for each tensor into that of the copies which travel.

    A row-wise copy that stays behind leaves an empty piece. Column-wise copies come last.
    """
    if not any(wanted.columns for wanted in copies):
        return message
    rows, columns = [], []
    for piece, wanted in zip(message.pieces, copies, strict=True):
        sent, tensor = piece.descriptor, piece.tensor
        rows.append(piece if wanted.rows else Piece(sent._replace(shape=(0,)), tensor, piece.dtype))
        if wanted.sends_columns(sent.format):
            copy = sent.transposed()
            columns.append(Piece(copy, tensor, copy.dtype, is_columns=True))
    return Message(rows + columns)


class Layout:
    """How arriving shards join into tensors. `shards[i][r]` is rank r's shard of tensor i.

    `build` makes the exchange, given where each rank's message belongs in the outputs.
    """

    def __init__(
        self,
        shards: Sequence[Sequence[Descriptor]],
        dims: Sequence[int],
        build: Callable[[Sequence[Slot]], Exchange],
        copies: Sequence[Copies] = (),
    ) -> None:
        self.copies = copies or [Copies()] * len(dims)
        self.shards, self.dims, self._build = shards, dims, build
        self.dtypes = tuple(map(promoted, shards))
        self.shapes = [
            of_ranks[0].with_length(dim, sum(shard.shape[dim] for shard in of_ranks)).shape
            for of_ranks, dim in zip(shards, dims, strict=True)
        ]
        self.incoming = self._place(self.dtypes)
        self.exchange = build(self.incoming)
        self.footprint = self.exchange.footprint
        self._by_dtypes: dict[Hashable, Exchange] = {self.dtypes: self.exchange}

    def decoding_to(self, dtypes: torch.dtype | tuple[torch.dtype, ...]) -> Exchange:
        """The same exchange, for outputs of one other dtype, or of one for each."""
        if dtypes not in self._by_dtypes:
            listed = dtypes if isinstance(dtypes, tuple) else [dtypes] * len(self.dims)
            self._by_dtypes[dtypes] = self._build(self._place(listed))
        return self._by_dtypes[dtypes]

    def _place(self, dtypes: Sequence[torch.dtype]) -> list[Slot]:
        tensors = enumerate(zip(self.shards, self.dims, dtypes, strict=True))
        pieces = [slices(shards, dim, index, dtype) for index, (shards, dim, dtype) in tensors]
        return [Slot(carrying(slot.message, self.copies)) for slot in by_peer(pieces)]


def promoted(descriptors: Iterable[Descriptor]) -> torch.dtype:
    return functools.reduce(torch.promote_types, {descriptor.dtype for descriptor in descriptors})


class GatheredStorage:
    """The shards of all ranks, still quantized, to be joined along `dim`."""

    def __init__(self, layout: Layout, buffer: torch.Tensor, index: int) -> None:
        self._layout, self._buffer, self._index = layout, buffer, index

    @functools.cached_property
    def shards(self) -> tuple[QuantizedTensorStorage, ...]:
        """Each group rank's storage, rebuilt from the descriptor that it sent."""
        shards = self._arrived()
        if self._transposes_on_arrival:
            return tuple(map(storage.with_transposed_codes, shards))
        return tuple(shards)

    @property
    def _dtype(self) -> torch.dtype:
        return self.dtype  # Documented, under Transformer Engine's name.

    @property
    def dtype(self) -> torch.dtype:
        """The senders' dtypes, promoted as `torch.cat` would."""
        return self._layout.dtypes[self._index]

    @property
    def shape(self) -> torch.Size:
        """The shape of the joined tensor."""
        return torch.Size(self._layout.shapes[self._index])

    @property
    def dim(self) -> int:
        """Along which the shards join."""
        return self._layout.dims[self._index]

    @property
    def format(self) -> Format:
        """The format of every shard."""
        return self._layout.shards[self._index][0].format

    @property
    def device(self) -> torch.device:
        """Where the shards lie."""
        return self._buffer.device

    @property
    def nbytes(self) -> int:
        """The bytes of all shards' payload and scales, as they arrived."""
        return sum(shard.nbytes for shard in self._arrived())

    def dequantize(
        self, dtype: torch.dtype | None = None, out: torch.Tensor | None = None
    ) -> torch.Tensor:
        """Decode the concatenated shards.

        Args:
            dtype: Of the result; by default `dtype`, or that of `out`.
            out: A tensor of the whole shape to write to, in any strides.
        """
        if out is None:
            check_dtype(dtype or self.dtype, "dtype")
            out = kernels.empty(self.shape, dtype or self.dtype, self.device)
        else:
            storage.check_out(out, self.shape, self.device)
            if dtype not in (None, out.dtype):
                raise ValueError(f"dtype is {dtype}, but out is {out.dtype}")
        if _torch_private.is_shape_only(out):
            return out
        layout = self._layout
        if not layout.copies[self._index].rows:
            lengths = [shard.shape[self.dim] for shard in self.shards]
            for shard, part in zip(self.shards, out.detach().split(lengths, self.dim), strict=True):
                shard.dequantize(out=part)
            return out
        exchange = layout.exchange if out.dtype == self.dtype else layout.decoding_to(out.dtype)
        Job.decode(exchange, self._buffer, out, self._index)
        _torch_private.increment_version([out])
        return out

    def merge(self) -> QuantizedTensorStorage:
        """One new contiguous storage, not requantized. Raises `SeamError` if it cannot be exact."""
        merged = storage.merge(self._arrived(), self.dim)
        return storage.with_transposed_codes(merged) if self._transposes_on_arrival else merged

    @property
    def _transposes_on_arrival(self) -> bool:
        copies = self._layout.copies[self._index]
        return copies.columns and not copies.sends_columns(self.format)

    def _arrived(self) -> list[QuantizedTensorStorage]:
        """Each rank's copies, as far as they travelled."""
        index, layout, shards = self._index, self._layout, []
        sources = zip(layout.incoming, layout.exchange.offsets, layout.shards[index], strict=True)
        for (message, *_), start, sent in sources:
            rows = columns = None
            if layout.copies[index].rows:
                piece = message.pieces[index]
                rows = piece.descriptor.view(self._buffer, start + message.offsets[index])
            for position in range(len(layout.dims), len(message.pieces)):
                if (piece := message.pieces[position]).tensor == index:
                    columns = piece.descriptor.view(self._buffer, start + message.offsets[position])
            shards.append(storage.joined(rows, columns, sent.shape))
        return shards

    def __reduce__(self) -> tuple[object, ...]:
        raise TypeError("a GatheredStorage views a receive buffer; save its .shards or .merge()")

    def __repr__(self) -> str:
        count = len(self._layout.incoming)
        return (
            f"GatheredStorage({self.format}, shape={tuple(self.shape)}, dim={self.dim}, "
            f"shards={count}, dtype={self.dtype}, device={self.device})"
        )
