"""Adapters that put the quantized collectives under FSDP, DDP and tensor parallelism."""

from fp8comm.parallel.handle import Hooks

__all__ = ["Hooks"]
