"""Quantized weight gathers and gradient reductions under FSDP2."""

from fp8comm.parallel.fsdp.register import register_fsdp
