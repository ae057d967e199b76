"""A caller's choice of scale and rounding, turned into what the pack kernel takes."""

import contextlib
import dataclasses
import math
import numbers
from collections.abc import Iterator
from typing import Any

import torch

from fp8comm import kernels
from fp8comm._streams import is_capturing
from fp8comm._torch_private import is_shape_only
from fp8comm.formats import Format, check_takes_rounding
from fp8comm.storage import checks, layout
from fp8comm.storage.state import MIN_SCALE, DelayedScaling, StochasticRounding

Scale = float | torch.Tensor | DelayedScaling

_PLAIN_STEP = contextlib.nullcontext(kernels.NO_OPTIONS)


@dataclasses.dataclass(frozen=True, eq=False)
class Recipe:
    """The `scale=` and `rounding=` arguments of `quantize` and the collectives."""

    scale: Scale | None = None
    rounding: StochasticRounding | None = None

    def check(self, fmt: Format, device: torch.device) -> None:
        """Raise if a step in this format and on this device would fail. Changes no state."""
        if self.rounding is not None:
            if not isinstance(self.rounding, StochasticRounding):
                raise TypeError(
                    f"rounding must be None or a StochasticRounding(seed), not {self.rounding!r}"
                )
            check_takes_rounding(fmt)
            if not fmt.is_exact:
                _check_capture(self.rounding, device)
        if self.scale is None:
            return
        if not fmt.has_single_scale:
            raise ValueError(f"only fp8 takes a scale; {fmt} has no single scale to replace")
        if isinstance(self.scale, DelayedScaling):
            _check_capture(self.scale, device)
        else:
            _check_static(self.scale, fmt, device)

    def step(
        self, x: torch.Tensor, fmt: Format
    ) -> contextlib.AbstractContextManager[kernels.PackOptions]:
        """Options for packing `x`, in one launch or several. State advances once.

        Where `options.scale` is None, as on a `DelayedScaling`'s first step, the caller runs the
        amax kernel as usual.
        """
        if (self.scale is None and self.rounding is None) or fmt.is_exact:
            return _PLAIN_STEP
        return self._step(x, fmt)

    def rounded(self, fmt: Format, x: torch.Tensor) -> kernels.PackOptions:
        """Pack options with the next random key, if rounding is stochastic, and with no scale."""
        if self.rounding is None or fmt.is_exact:
            return kernels.NO_OPTIONS
        check_takes_rounding(fmt)
        return kernels.PackOptions(key=self.rounding._next_key(x.device))

    @contextlib.contextmanager
    def _step(self, x: torch.Tensor, fmt: Format) -> Iterator[kernels.PackOptions]:
        key = self.rounded(fmt, x).key
        if not isinstance(self.scale, DelayedScaling):
            yield kernels.PackOptions(scale=_static_tensor(self.scale, x.device), key=key)
        elif (scale := self.scale._next_scale(fmt, x.device)) is not None:
            seen = torch.zeros_like(scale)
            yield kernels.PackOptions(scale=scale, seen_amax=seen, key=key)
            self.scale._record(seen)
        else:
            # Measured first: an in-place collective overwrites `x` within the step.
            seen = layout.tensor_amax(x)
            yield kernels.PackOptions(key=key)
            if x.numel():
                self.scale._record(seen)


def _static_tensor(scale: float | torch.Tensor | None, device: torch.device) -> torch.Tensor | None:
    if scale is None:
        return None
    if isinstance(scale, torch.Tensor):
        return checks.dense(scale.detach().float().reshape(1))
    return torch.full((1,), float(scale), dtype=torch.float32, device=device)


def _check_static(scale: object, fmt: Format, device: torch.device) -> None:
    if isinstance(scale, torch.Tensor):
        checks.check_input(scale, "scale")
        if scale.numel() != 1:
            raise ValueError(f"scale must have one element, but has shape {tuple(scale.shape)}")
        if scale.device != device:
            raise ValueError(f"scale is on {scale.device}, but the tensor is on {device}")
        if not scale.is_cpu or is_shape_only(scale):
            return  # Reading its value would stall the device.
        scale = scale.item()
    if not isinstance(scale, numbers.Real) or isinstance(scale, bool):
        raise TypeError(
            "scale must be a number, a one-element tensor or a DelayedScaling, "
            f"but is {type(scale).__name__}"
        )
    value: Any = scale  # Not yet a float: a huge int has none.
    if not MIN_SCALE <= value <= kernels.arithmetic.FLT_MAX:
        raise ValueError(f"scale must be a positive, normal float32 number, but is {value}")
    if fmt.pow2 and math.frexp(value)[0] != 0.5:
        raise ValueError(f"{fmt} needs a scale that is a power of two, but got {value}")


def _check_capture(state: DelayedScaling | StochasticRounding, device: torch.device) -> None:
    if is_capturing(device) and not state._is_warm(device):
        raise RuntimeError(
            f"every replay would repeat the first step of {state!r}; "
            f"run one step on {device} before capturing the CUDA graph"
        )
