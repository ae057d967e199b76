"""The implementations of the kernels that a device has."""

import contextlib

from fp8comm import _C


@contextlib.contextmanager
def instruction_set(name):
    previous = _C.cpu.instruction_set()
    _C.cpu.set_instruction_set(name)
    try:
        yield
    finally:
        _C.cpu.set_instruction_set(previous)


def native_builds(device):
    """A context to enter for each build of the native kernels, by name."""
    if device.type != "cpu":
        return {device.type: contextlib.nullcontext()}
    return {name: instruction_set(name) for name in _C.cpu.instruction_sets()}
