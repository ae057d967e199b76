"""Adapters that put the quantized collectives under FSDP, DDP and tensor parallelism."""

from fp8comm.parallel.ddp import register_ddp
from fp8comm.parallel.fsdp import register_fsdp
from fp8comm.parallel.handle import Hooks

__all__ = ["Hooks", "register_ddp", "register_fsdp"]
