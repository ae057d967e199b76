"""Lets a unit's reduce-scatter on the CPU run beside the next unit's backward pass.

On CUDA, FSDP's streams do that. On the CPU it takes the sums as soon as our call returns, so it
gets a `StandIn` for them. It can cast that and cut it into gradients, and any other use waits.
"""

import functools
import weakref
from typing import Any

import torch

from fp8comm import _streams, _torch_private
from fp8comm._torch_private.fsdp import FSDPUnit
from fp8comm._torch_private.group import call_after_backward
from fp8comm.parallel.fsdp.buffers import Buffer, StandIn, dense_strides, real
from fp8comm.runtime import Handle


class SumBuffer(Buffer):
    """A reduction's output. Once the reduction has started, `allocate` waits for it."""

    _is_cut = False
    """Whether it has become gradients. The user may then write to them, so no cast is put off."""

    def intercept(self, name: str, whole: StandIn, *args: Any, **kwargs: Any) -> Any:
        if name == "aten::_to_copy" and kwargs.keys() == {"dtype"} and not self._is_cut:
            dtype = kwargs["dtype"]
            cast = SumBuffer(self.numel, dtype, self.device, lambda use: self.real(use).to(dtype))
            return StandIn(cast, whole.shape)
        if name == "aten::as_strided" and len(args) == 4 and args[2] == dense_strides(args[1]):
            self._is_cut = True
            return StandIn(self, args[1], args[3])
        return NotImplemented


class BackgroundSums:
    """The reduction that a registration has in flight. It ends when the next one has started."""

    def __init__(self) -> None:
        self._running: tuple[FSDPUnit, Handle[torch.Tensor]] | None = None

    @staticmethod
    def suits(unit: FSDPUnit) -> bool:
        is_cpu = not _streams.has_streams(unit.device)
        return is_cpu and _torch_private.is_backward_running() and not unit.hands_sums_on

    def follow(self, unit: FSDPUnit, buffer: SumBuffer, handle: Handle[torch.Tensor]) -> None:
        buffer.allocate = lambda use: handle.wait()
        self.finish()
        self._running = unit, handle
        callback = functools.partial(self.finish)
        call_after_backward(callback)
        weakref.finalize(callback, self.finish)  # A backward pass that fails only drops it.

    def finish(self) -> None:
        """Wait, and put plain tensors in the place of the stand-ins."""
        running, self._running = self._running, None
        if running:
            unit, handle = running
            handle.wait()
            unit.map_gradients(real)
