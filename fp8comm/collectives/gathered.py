"""The result of a gather: every rank's storage, as views of one receive buffer."""

import functools
from collections.abc import Sequence

import torch

from fp8comm import kernels, storage
from fp8comm.collectives.arguments import Destinations
from fp8comm.collectives.codec import Unpacker
from fp8comm.collectives.deliver import Delivery
from fp8comm.collectives.message import Message, Placed, by_peer, slices
from fp8comm.collectives.operation import promoted
from fp8comm.formats import Format, check_dtype
from fp8comm.storage import QuantizedTensorStorage
from fp8comm.wire import Descriptor


class Assembly:
    """How delivered shards join into tensors. `shards[i][r]` is rank r's shard of tensor i."""

    def __init__(self, shards: Sequence[Sequence[Descriptor]], dims: Sequence[int]) -> None:
        self.shards, self.dims = shards, dims
        self.dtypes = tuple(map(promoted, shards))
        self.shapes = [
            each[0].with_length(dim, sum(shard.shape[dim] for shard in each)).shape
            for each, dim in zip(shards, dims, strict=True)
        ]
        self._placed = {self.dtypes: self._place(self.dtypes)}
        self._unpackers: dict[tuple[Delivery, tuple[torch.dtype, ...]], Unpacker] = {}

    @property
    def messages(self) -> list[Message]:
        return [placed.message for placed in self._placed[self.dtypes]]

    def unpacker(self, delivery: Delivery, dtypes: tuple[torch.dtype, ...]) -> Unpacker:
        if (delivery, dtypes) not in self._unpackers:
            placed = self._placed.get(dtypes) or self._place(dtypes)
            self._unpackers[delivery, dtypes] = delivery.unpacker(placed)
        return self._unpackers[delivery, dtypes]

    def _place(self, dtypes: Sequence[torch.dtype]) -> list[Placed]:
        tensors = enumerate(zip(self.shards, self.dims, dtypes, strict=True))
        return by_peer([slices(each, dim, index, dtype) for index, (each, dim, dtype) in tensors])


class GatheredStorage:
    """The shards of all ranks, still quantized, to be joined along `dim`."""

    def __init__(
        self, assembly: Assembly, delivery: Delivery, buffer: torch.Tensor, index: int
    ) -> None:
        self._assembly, self._delivery = assembly, delivery
        self._buffer, self._index = buffer, index

    @functools.cached_property
    def shards(self) -> tuple[QuantizedTensorStorage, ...]:
        """Each group rank's storage, rebuilt from the descriptor that it sent."""
        index = self._index
        return tuple(
            message.pieces[index].descriptor.view(self._buffer, offset + message.offsets[index])
            for message, offset in zip(self._assembly.messages, self._delivery.offsets, strict=True)
        )

    @property
    def _dtype(self) -> torch.dtype:
        return self._assembly.dtypes[self._index]

    @property
    def dtype(self) -> torch.dtype:
        """The senders' dtypes, promoted as `torch.cat` would."""
        return self._dtype

    @property
    def shape(self) -> torch.Size:
        return torch.Size(self._assembly.shapes[self._index])

    @property
    def dim(self) -> int:
        return self._assembly.dims[self._index]

    @property
    def format(self) -> Format:
        return self._assembly.shards[self._index][0].format

    @property
    def device(self) -> torch.device:
        return self._buffer.device

    @property
    def nbytes(self) -> int:
        return sum(shard.nbytes for shard in self.shards)

    def dequantize(
        self, dtype: torch.dtype | None = None, out: torch.Tensor | None = None
    ) -> torch.Tensor:
        """The concatenated shards, in `_dtype` unless `dtype` or `out` says otherwise."""
        if out is None:
            check_dtype(dtype or self._dtype, "dtype")
            out = kernels.empty(self.shape, dtype or self._dtype, self.device)
        else:
            storage.check_out(out, self.shape, self.device)
            if dtype not in (None, out.dtype):
                raise ValueError(f"dtype is {dtype}, but out is {out.dtype}")
        dtypes = self._assembly.dtypes
        if out.dtype != self._dtype:
            dtypes = (out.dtype,) * len(dtypes)
        destinations = Destinations([out])
        unpacker = self._assembly.unpacker(self._delivery, dtypes)
        unpacker.unpack_all(self._buffer, {self._index: destinations.tensors[0]})
        destinations.commit()
        return out

    def merge(self) -> QuantizedTensorStorage:
        """One new contiguous storage, not requantized. Raises `SeamError` if it cannot be exact."""
        return storage.merge(self.shards, self.dim)

    def __reduce__(self) -> tuple[object, ...]:
        raise TypeError("a GatheredStorage views a receive buffer; save its .shards or .merge()")

    def __repr__(self) -> str:
        count = len(self._delivery.offsets)
        return (
            f"GatheredStorage({self.format}, shape={tuple(self.shape)}, dim={self.dim}, "
            f"shards={count}, dtype={self._dtype}, device={self.device})"
        )
