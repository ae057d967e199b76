"""Adapters that put the quantized collectives under torch's ways of parallel training."""

from fp8comm.parallel import routers, saved_state, selection
from fp8comm.parallel.automatic import is_data_parallel, register
from fp8comm.parallel.ddp import DDPHooks, HookState, register_ddp
from fp8comm.parallel.format_trials import compare_formats
from fp8comm.parallel.fsdp import register_fsdp
from fp8comm.parallel.group import (
    MIN_BYTES,
    Channel,
    GroupHooks,
    IdleWatch,
    QuantizedGroup,
    buckets,
)
from fp8comm.parallel.handle import Hooks, Row
from fp8comm.parallel.registration import has_fsdp1, observers
from fp8comm.parallel.routers import routers as router_names
from fp8comm.parallel.trial import DEFAULT_STEPS, Trial, check_steps
