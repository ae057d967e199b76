"""The keys of a configuration entry that change how it uses the GPU, and never what it computes."""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

import torch

from fp8comm import _streams, _torch_private
from fp8comm.transport import Copying

MAX_SMS = 1024
_PRIORITIES = range(-64, 65)  # CUDA takes the nearest that the GPU has.


class Tuning(NamedTuple):
    copying: Copying = Copying()
    sm_margin: int = 0
    """How many SMs the matmuls beside the collective leave free."""
    aggregate: bool = False
    """Whether a ring multiplies two shards at a time."""
    comm_priority: int | None = None
    gemm_priority: int | None = None

    @staticmethod
    def taken_from(given: dict[str, int], is_ring: bool, is_gather: bool) -> "Tuning":
        """Pop from `given` the keys that have an effect. Defaults are Transformer Engine's."""

        def take(key: str, valid: range) -> int | None:
            return given.pop(key) if given.get(key, valid.stop) in valid else None

        use_ce, has_margin = given.pop("use_ce", None), given.pop("set_sm_margin", False)
        copies = is_ring if use_ce is None else use_ce
        num_sm = take("num_sm", range(MAX_SMS + 1)) if has_margin or not copies else None
        is_chosen = use_ce is not None or (num_sm and not copies)
        copying = Copying(bool(copies), num_sm or 0) if is_chosen else Copying()
        margin = (num_sm or (1 if is_ring else 16)) if has_margin else 0
        aggregate = is_ring and is_gather and bool(given.pop("aggregate", False))
        priorities = [take(key, _PRIORITIES) for key in ("comm_priority", "gemm_priority")]
        return Tuning(copying, margin, aggregate, *(priorities if any(priorities) else ()))

    @contextlib.contextmanager
    def multiplying(self, device: torch.device) -> Iterator[None]:
        """Tune a matmul. Allocate its output first, so that the caller's stream owns it."""
        with contextlib.ExitStack() as stack:
            if self.sm_margin and _streams.has_streams(device):
                sms = torch.cuda.get_device_properties(device).multi_processor_count
                stack.enter_context(_torch_private.sm_carveout(min(self.sm_margin, sms // 2)))
            if self.gemm_priority is not None and _streams.has_streams(device):
                stack.enter_context(_streams.at_priority(device, self.gemm_priority))
            yield


UNTUNED = Tuning()
