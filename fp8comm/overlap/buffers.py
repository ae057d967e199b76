"""Communication buffers that outlive a call."""

import collections
import contextlib
import math
import threading
import weakref
from collections.abc import Iterator, Sequence

import torch

from fp8comm import _text
from fp8comm._streams import StreamGuard, has_streams, is_capturing
from fp8comm.formats import ceil_div


class Userbuffers:
    """Persistent communication buffers. All layers that run one after another can share them.

    Memory is taken when a width and format are first used, enough for `max_tokens`, so any smaller
    count then fits. It is freed by `close()`, or at the end of a `with` block. Where the ranks map
    each other's memory, it is taken from the group's, which is freed with the group.

    Args:
        max_tokens: The most tokens in one call: batch × sequence, over all ranks.
    """

    __module__ = "fp8comm"

    def __init__(self, max_tokens: int) -> None:
        if type(max_tokens) is not int or max_tokens < 1:
            raise ValueError(f"max_tokens must be a positive integer, but is {max_tokens!r}")
        self._max_tokens = max_tokens
        self._regions: dict[tuple[torch.device, int], torch.Tensor] = {}
        self._turns = collections.defaultdict[torch.device, StreamGuard](StreamGuard)
        self._captured: dict[int, torch.Tensor] = {}
        self._mapped: dict[object, int] = {}
        self._in_use = threading.Lock()
        self._closed = self._warned = False

    @property
    def max_tokens(self) -> int:
        """As given."""
        return self._max_tokens

    @property
    def nbytes(self) -> int:
        """The memory taken so far, with what it has reserved of its groups' peer memory."""
        return sum(region.nbytes for region in self._regions.values()) + sum(self._mapped.values())

    @property
    def closed(self) -> bool:
        """Whether `close()` has been called."""
        return self._closed

    def close(self) -> None:
        """Free the memory. It needs no other rank, and may be called twice.

        What a CUDA graph has captured stays for as long as this object does.
        """
        self._closed = True
        self._regions, self._mapped = {}, {}

    def __enter__(self) -> "Userbuffers":
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[object, ...]:
        # A copy of a model gets buffers of its own, and a saved one holds none.
        return Userbuffers, (self._max_tokens,)

    def __repr__(self) -> str:
        status = "closed" if self._closed else f"{self.nbytes} bytes"
        return f"<Userbuffers for {self._max_tokens} tokens, {status}>"

    def _check(self, tokens: int) -> None:
        if self._closed:
            raise ValueError("these Userbuffers are closed; make new ones")
        if self._in_use.locked():
            raise ValueError("these Userbuffers are serving another call; give this one its own")
        if tokens > self._max_tokens:
            raise ValueError(
                f"this call has {tokens} tokens on all ranks together, but its Userbuffers have "
                f"max_tokens={self._max_tokens}; raise max_tokens"
            )

    def _largest_shard(self, size: int) -> int:
        """Tokens to reserve for each rank: twice an even share, which covers uneven `Shard`s."""
        return min(self._max_tokens, 2 * ceil_div(self._max_tokens, size))

    @contextlib.contextmanager
    def _reserved(self, device: torch.device) -> Iterator[None]:
        self._check(0)
        with self._in_use:
            regions = (region for (home, _), region in self._regions.items() if home == device)
            self._turns[device].acquire(device, regions)
            yield

    def _lend(self, device: torch.device, index: int, capacity: int, nbytes: int) -> torch.Tensor:
        """The buffer for a call's exchange number `index`, allocated with `capacity` bytes."""
        key = (device, index)
        if key not in self._regions or len(self._regions[key]) < capacity:
            self._regions.pop(key, None)
            with torch.inference_mode(False):
                self._regions[key] = torch.empty(capacity, dtype=torch.uint8, device=device)
        region = self._regions[key]
        if is_capturing(device):
            # A graph holds the bare address, so keep the region even if a larger one replaces it.
            self._captured[region.data_ptr()] = region
        if nbytes <= len(region):
            return region
        if not self._warned:
            self._warned = True
            _text.warn(
                f"one rank holds over twice its share of max_tokens={self._max_tokens}, so this "
                "call takes temporary memory; even out the shards, or raise max_tokens"
            )
        return torch.empty(nbytes, dtype=torch.uint8, device=device)


def max_tokens_of(buffers: object) -> int | None:
    """Check a `buffers` argument, and return the setting that all ranks must share."""
    if not isinstance(buffers, Userbuffers | None):
        raise TypeError(f"buffers must be Userbuffers, but is {type(buffers).__name__}")
    return buffers.max_tokens if buffers else None


def check_tokens(buffers: Userbuffers | None, token_shape: Sequence[int] = ()) -> None:
    """Raise unless `buffers` are open, free, and large enough for these tokens."""
    if buffers is not None:
        buffers._check(math.prod(token_shape))


_spares = weakref.WeakKeyDictionary[object, Userbuffers]()


def spare_buffers(owner: object, device: torch.device) -> Userbuffers | None:
    """Shared buffers for a ring on a GPU that was given no `Userbuffers`.

    NCCL's sends keep a buffer from reuse until they are done, so fresh ones would pile up while
    the host runs ahead. A captured graph has its own pool.
    """
    if not has_streams(device) or is_capturing(device):
        return None
    spare = _spares.get(owner) or _spares.setdefault(owner, Userbuffers(1))
    return None if spare._in_use.locked() else spare
