"""Finds the storage in whatever is already quantized."""

from fp8comm.storage.classes import QuantizedTensorStorage


def as_storage(obj: object) -> QuantizedTensorStorage | None:
    return obj if isinstance(obj, QuantizedTensorStorage) else None
