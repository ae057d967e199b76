"""Flat buffers that hold no memory.

FSDP copies a unit's tensors into one buffer before a collective, and out of it after. Given a
`StandIn` for that buffer, it shows us those tensors instead, and the kernels use them where they
lie. At any other use the buffer becomes real, and catches up on the copies that were left out.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from fp8comm import _torch_private, storage
from fp8comm._torch_private.fsdp import shares_memory
from fp8comm.formats import DTYPES

_CHUNK_CAT = ("fsdp::chunk_cat", "fsdp::chunk_cat_mixed_dtype")


@dataclasses.dataclass(eq=False)
class Buffer:
    """The state that a `StandIn` and its views share. `allocate(operator)` gives it real memory."""

    numel: int
    dtype: torch.dtype
    device: torch.device
    allocate: Callable[[str], torch.Tensor]
    tensors: list[torch.Tensor] = dataclasses.field(default_factory=list)
    """The tensors that FSDP has copied in. They live as long as FSDP keeps the buffer."""
    flat: torch.Tensor | None = None

    def real(self, use: str) -> torch.Tensor:
        if self.flat is None:
            self.flat = self.allocate(use)
            if self.tensors:
                self._catch_up(self.flat)
        return self.flat

    def intercept(self, name: str, whole: "StandIn", *args: Any, **kwargs: Any) -> Any:
        """Handle an operator on the whole buffer without memory, or return `NotImplemented`."""
        raise NotImplementedError

    def _catch_up(self, real: torch.Tensor) -> None:
        """Make the copies into `real` that `intercept` left out."""
        raise NotImplementedError


class GatherBuffer(Buffer):
    decode: Callable[[Any], None] | None = None
    """Set when the gather starts. It decodes into the flat buffer, or a tensor per parameter."""

    def intercept(self, name: str, whole: "StandIn", *args: Any, **kwargs: Any) -> Any:
        is_copy_in = name == "fsdp::all_gather_copy_in" and len(args) == 5
        if is_copy_in and not self.tensors and _are_plain(args[0], whole):
            self.tensors, _, self._sizes, numel, self._rank = args
            return StandIn(self, (numel,), numel * self._rank), whole
        if name == "fsdp::split_with_sizes_copy" and self.decode:
            outs, shapes = kwargs["out"], [(len(whole), size) for size in self._sizes]
            if (
                args[2:] == (1,)
                and [out.shape for out in outs] == shapes
                and _are_plain(outs, whole)
            ):
                return self.decode(outs)
        return NotImplemented

    def _catch_up(self, real: torch.Tensor) -> None:
        if self.decode:
            self.decode(real)
        else:
            torch.cat(self.tensors, out=real.view(-1, sum(self._sizes))[self._rank])


class ScatterBuffer(Buffer):
    _divisor: float | None = None

    def intercept(self, name: str, whole: "StandIn", *args: Any, **kwargs: Any) -> Any:
        if name in _CHUNK_CAT and len(args) == 3 and not self.tensors:
            gradients, dim, self._rows = args
            if dim == 0 and all(map(_torch_private.is_real, gradients)):
                # The kernels widen to float32 as they read. Any other conversion rounds.
                own, *others = {grad.dtype for grad in gradients}
                widens = self.dtype == torch.float32 and own in DTYPES and not others
                dtype = own if widens else self.dtype
                # The backward pass goes on while they are read. It may write to an activation's
                # gradient, of which a parameter's can be a view.
                self.tensors = [
                    storage.dense(grad.to(dtype, copy=shares_memory(grad))) for grad in gradients
                ]
                return None
        is_first_division = name == "aten::div_" and self.tensors and self._divisor is None
        if is_first_division and isinstance(args[1], int | float) and not kwargs:
            self._divisor = args[1]
            return whole
        return NotImplemented

    def gradients(self) -> list[torch.Tensor]:
        if self._divisor is None:
            return self.tensors
        # Not in place: the user may hold a gradient too.
        return [grad.to(self.dtype) / self._divisor for grad in self.tensors]

    def _catch_up(self, real: torch.Tensor) -> None:
        gradients = [grad.to(real.dtype) for grad in self.gradients()]
        torch.ops.fsdp.chunk_cat(gradients, 0, self._rows, out=real.view(self._rows, -1))


class StandIn(torch.Tensor):
    """A contiguous part of a `Buffer`, from the element `start` on."""

    buffer: Buffer
    start: int
    __torch_function__ = _torch_private.NO_TORCH_FUNCTION

    def __new__(cls, buffer: Buffer, shape: Sequence[int], start: int = 0) -> "StandIn":
        # A DTensor takes its offset from its local tensor, and keeps it when that is replaced.
        made: Any = _torch_private.make_wrapper_subclass(
            cls, shape, dense_strides(shape), start, dtype=buffer.dtype, device=buffer.device
        )
        made.buffer, made.start = buffer, start
        return made

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs, name = kwargs or {}, op.name().partition(".")[0]
        found = [arg for arg in (*args, *kwargs.values()) if isinstance(arg, cls)]
        if len(found) == 1 and (buffer := (x := found[0]).buffer).flat is None:
            if op is torch.ops.aten.view.default:
                known = max(abs(math.prod(args[1])), 1)
                shape = [n if n >= 0 else x.numel() // known for n in args[1]]
                with torch.inference_mode(x.is_inference()):  # A view is of its base's kind.
                    return cls(buffer, shape, x.start)
            if x.numel() == buffer.numel:
                result = buffer.intercept(name, x, *args, **kwargs)
                if result is not NotImplemented:
                    return result
        args, kwargs = _torch_private.tree_map_only(cls, lambda x: real(x, name), (args, kwargs))
        return op(*args, **kwargs)

    # These two read the memory without an operator.
    def numpy(self, *, force: bool = False) -> Any:
        return real(self, "numpy").numpy(force=force)

    def tolist(self) -> Any:
        return real(self, "tolist").tolist()


def real(
    x: torch.Tensor, use: str = "a collective on a buffer that it has not filled"
) -> torch.Tensor:
    """`x`, with memory behind it."""
    if not isinstance(x, StandIn):
        return x
    return x.buffer.real(use)[x.start : x.start + x.numel()].view(x.shape)


def unused(tensor: torch.Tensor) -> Any:
    """The buffer of a stand-in that still has no memory; else None."""
    return tensor.buffer if isinstance(tensor, StandIn) and tensor.buffer.flat is None else None


def deferred(tensor: torch.Tensor) -> Any:
    """As `unused`, if the stand-in has also been copied into."""
    buffer = unused(tensor)
    return buffer if buffer and buffer.tensors else None


def dense_strides(shape: Sequence[int]) -> list[int]:
    lengths = [max(length, 1) for length in shape]
    return [math.prod(lengths[dim + 1 :]) for dim in range(len(shape))]


def _are_plain(tensors: Sequence[torch.Tensor], like: torch.Tensor) -> bool:
    return all(
        tensor.dtype == like.dtype and _torch_private.is_real(tensor) and storage.is_dense(tensor)
        for tensor in tensors
    )
