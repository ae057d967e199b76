"""Turns a trainer's shards into the planes that travel: merged, cast and quantized.

A scale can depend on several ranks' shards: that of a whole tensor, or of a tile that a shard ends
in. Before each step, the ranks agree on the amaxes behind such scales.
"""

import collections
import functools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import cast

import torch
import torch.distributed as dist

from fp8comm import _streams, runtime, storage
from fp8comm.formats import FormatLike, get_format
from fp8comm.kernels import changes
from fp8comm.weight_sync import replicas, tiles
from fp8comm.weight_sync.layout import Box, Shape, Weight, WeightPart, planes_of
from fp8comm.weight_sync.model import ModelTensor
from fp8comm.weight_sync.source import Reading

Shard = tuple[int, Box]
"""Which of the model's tensors, and where in it."""


class Converter:
    """`chosen` has the dtype and the format of each of the model's tensors."""

    def __init__(self, chosen: list[Weight], scale_suffix: str | None) -> None:
        self.chosen, self._suffix = chosen, scale_suffix
        self.weights = [x for whole in chosen for x in tiles.split(whole, scale_suffix)]
        """What the receiver gets."""
        self.amax_shapes: dict[str, Shape] = {}
        """By name, the `amax_shape`s of all ranks' shards. They are in the same order on all."""

    def check_split(self, tensors: Sequence[ModelTensor], fmt: FormatLike) -> None:
        """Raise unless `scale_suffix` does something, and gives each tensor a name of its own."""
        if self._suffix is None:
            return
        if get_format(fmt).is_exact and len(self.weights) == len(self.chosen):
            raise ValueError("scale_suffix does nothing without a format; pass fmt='fp8_tile'")
        names = collections.Counter(name for weight in self.weights for name in weight.names)
        if repeated := [name for name, count in names.items() if count > 1]:
            raise ValueError(
                f"scale_suffix makes a second {repeated[0]}; drop the model's own with rename="
            )
        for weight, local in zip(self.chosen, tensors, strict=True):
            is_stored = not all(isinstance(x, torch.Tensor) for x in local.shards.values())
            if is_stored and len(weight.shape) > 2 and weight.shape[-2] % weight.format.block_rows:
                raise ValueError(
                    f"{weight.names[0]} is quantized in tiles that span several of its matrices, "
                    "which a checkpoint cannot hold; pass it dequantized"
                )

    def amax_shape(self, shard: Shard) -> Shape | None:
        """The shape of its weight's amaxes, if this shard's scales depend on other shards."""
        if tiling := self._tiling(shard):
            return tiling.grid if tiling.is_cut else None
        weight, box = self.chosen[shard[0]], shard[1]
        return (1,) if weight.format.needs_amax and box.size != weight.shape else None

    def measure(self, reading: Reading, shards: Iterable[Shard]) -> torch.Tensor:
        """These shards' part in all amaxes of `amax_shapes`, as one flat tensor."""
        count = sum(map(math.prod, self.amax_shapes.values()))
        amaxes = torch.zeros(count, dtype=torch.float32, device=reading.device)
        by_name = self._by_name(amaxes)
        for shard in filter(self.amax_shape, shards) if count else ():
            names, _, dtype, _ = self.chosen[shard[0]]
            x = _cast(reading, shard, dtype)
            if tiling := self._tiling(shard):
                tiling.measure(x, by_name[names[0]])
            else:
                by_name[names[0]].clamp_(min=storage.tensor_amax(x))
        return amaxes

    def largest(
        self, amaxes: torch.Tensor, comms: Sequence[runtime.Communicator]
    ) -> dict[str, torch.Tensor]:
        """By name, the maxima of what `measure` gave on a mesh's ranks, which all call this."""
        device = amaxes.device
        for comm in comms if len(amaxes) else ():
            amaxes = amaxes.to(device=comm.control_device)
            reduce = functools.partial(dist.all_reduce, amaxes, dist.ReduceOp.MAX, comm.group)
            comm.queue(comm.control_device).run(reduce)
        return self._by_name(_streams.move(amaxes, device))

    def planes(
        self, reading: Reading, shard: Shard, amaxes: Mapping[str, torch.Tensor]
    ) -> list[torch.Tensor]:
        """A shard's planes, cast and quantized. A cast that the kernel can do is left to it."""
        index, box = shard
        (names, fmt, dtype, _), local = self.chosen[index], reading.tensors[index]
        if not isinstance(held := local.shards[box], torch.Tensor):
            return planes_of(held if held.device == reading.device else held.to(reading.device))
        if fmt.is_exact and changes.casts(held.dtype, dtype) and not local.merge:
            return [storage.dense(held.to(reading.device).resolve_conj())]
        x, amax = storage.dense(_cast(reading, shard, dtype)), amaxes.get(names[0])
        if fmt.is_exact:
            return [x]
        if tiling := self._tiling(shard):
            return tiling.quantize(x, amax)
        return planes_of(
            storage.quantize(x, fmt) if amax is None else storage.quantize_shard(x, fmt, amax)
        )

    def words(self, part: WeightPart, shard: Shard, planes: list[torch.Tensor]) -> changes.Source:
        """Where a part's words lie among its shard's `planes`."""
        weight = self.chosen[shard[0]]
        if part.weight.format == weight.format:
            return changes.Source(planes[part.plane], part.dtype, part.start)
        codes_or_scales = planes[part.weight.names != weight.names]  # It was split.
        return changes.Source(codes_or_scales.view(part.dtype), part.dtype, part.start)

    def _tiling(self, shard: Shard) -> tiles.Tiling | None:
        weight, box = self.chosen[shard[0]], shard[1]
        has_tiles = weight.shares_tiles and weight.shape
        return tiles.Tiling(weight, box, self._suffix is not None) if has_tiles else None

    def _by_name(self, amaxes: torch.Tensor) -> dict[str, torch.Tensor]:
        shapes = self.amax_shapes
        views = zip(shapes, amaxes.split(list(map(math.prod, shapes.values()))), strict=True)
        return {name: view.view(shapes[name]) for name, view in views}


def fingerprints(reading: Reading, digests: Mapping[Shard, str]) -> list[replicas.Fingerprint]:
    """The checksums of these shards, with any adapters merged."""
    plain, found = {}, []
    for (index, box), digest in digests.items():
        local = reading.tensors[index]
        if local.merge:  # One at a time, to bound the memory.
            merged = _cast(reading, (index, box), local.dtype)
            found += replicas.fingerprints({(digest, local.names[0]): merged})
        else:
            plain[digest, local.names[0]] = local.shards[box]
    return found + replicas.fingerprints(plain)


def _cast(reading: Reading, shard: Shard, dtype: torch.dtype) -> torch.Tensor:
    """A plain shard's values as `dtype`, with any adapters merged."""
    local, box = reading.tensors[shard[0]], shard[1]
    held = cast(torch.Tensor, local.shards[box]).detach().to(reading.device)
    return local.merge.apply(held, box, dtype) if local.merge else held.to(dtype)
