"""torch's own collectives, for routes without a format. Each returns the bytes a ring sends."""

import torch
import torch.distributed as dist

from fp8comm.overlap.pieces import Split


def all_gather(group: dist.ProcessGroup, x: torch.Tensor, split: Split, out: torch.Tensor) -> int:
    mine = _padded(x, split)
    shards = [torch.empty_like(mine) for _ in split.lengths]
    if mine.numel():
        dist.all_gather(shards, mine, group=group)
    trimmed = [part.narrow(split.dim, 0, n) for part, n in zip(shards, split.lengths, strict=True)]
    torch.cat(trimmed, split.dim, out=out)
    return mine.nbytes * (group.size() - 1)


def reduce_scatter(
    group: dist.ProcessGroup, x: torch.Tensor, split: Split, out: torch.Tensor
) -> int:
    pieces = [_padded(piece, split) for piece in x.split(list(split.lengths), split.dim)]
    mine = out if out.shape == pieces[0].shape else torch.empty_like(pieces[0])
    if mine.numel():
        dist.reduce_scatter(mine, pieces, group=group)
    if mine is not out:
        out.copy_(mine.narrow(split.dim, 0, out.shape[split.dim]))
    return mine.nbytes * (group.size() - 1)


def all_reduce(group: dist.ProcessGroup, x: torch.Tensor) -> int:
    dist.all_reduce(x, group=group)
    return 2 * x.nbytes * (group.size() - 1) // group.size()


def _padded(shard: torch.Tensor, split: Split) -> torch.Tensor:
    """Pad a shard to the longest one's length, since torch needs equal sizes."""
    missing = max(split.lengths) - shard.shape[split.dim]
    padding = (0, 0) * (shard.dim() - 1 - split.dim) + (0, missing)
    return (torch.nn.functional.pad(shard, padding) if missing else shard).contiguous()
