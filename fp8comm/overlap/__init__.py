"""Collectives that run while a matmul does, and the configuration that says how."""

from fp8comm.overlap.config import OverlapConfig

__all__ = ["OverlapConfig"]
