"""Quantized gradient all-reduce under `DistributedDataParallel`."""

from fp8comm.parallel.ddp.hooks import DDPHooks, HookState, _hook
from fp8comm.parallel.ddp.register import register_ddp

_Socket = HookState  # A model pickled by version 1 names this and `_hook` here.
