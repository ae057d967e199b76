"""Quantized collectives for distributed PyTorch training."""

from fp8comm._version import __version__
from fp8comm.formats import Format, get_format
from fp8comm.kernels import use_backend

__all__ = ["Format", "__version__", "get_format", "use_backend"]
