"""A process group that quantizes the collectives of code that calls torch.distributed itself."""

from fp8comm.parallel.group.group import MIN_BYTES, QuantizedGroup
from fp8comm.parallel.group.hooks import Channel, GroupHooks, buckets
from fp8comm.parallel.group.idle import IdleWatch
