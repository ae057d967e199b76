"""A process group that quantizes the collectives of code that calls torch.distributed itself."""

from fp8comm.parallel.group.group import QuantizedGroup
