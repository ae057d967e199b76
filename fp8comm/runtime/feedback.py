"""Error feedback: what one reduction's quantization loses is added to the next one's input."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from fp8comm._streams import StreamGuard, is_capturing
from fp8comm.kernels import PackOptions

_STATE_VERSION = 1

LossScale = float | torch.Tensor | torch.amp.GradScaler


class FeedbackStep(NamedTuple):
    """Error feedback's part in one job."""

    advance: Callable[[Sequence[PackOptions]], Sequence[PackOptions]]
    """Adds the residual to each stage's options. Called when the job runs, after earlier jobs."""
    tensors: Sequence[torch.Tensor]


class ErrorFeedback:
    """Adds what one reduction's quantization lost to the next one's input.

    It costs one whole gradient per rank; across nodes, that divided by the ranks per node. Use one
    object for each repeated reduction.

    Args:
        dtype: Of the residual: float32 or bfloat16.
        loss_scale: The factor that gradients carry: the `GradScaler`, or a number or tensor that
            the caller keeps current. The residual follows its changes.
    """

    __module__ = "fp8comm"
    _is_unchecked = False
    """Whether the residual was loaded, and no reduction has looked at its length since."""

    def __init__(self, *, dtype: torch.dtype = torch.float32, loss_scale: LossScale = 1.0) -> None:
        if dtype not in (torch.float32, torch.bfloat16):
            raise ValueError(f"a residual is kept in float32 or bfloat16, not {dtype}")
        self.dtype = dtype
        self.loss_scale = loss_scale
        self._turns = StreamGuard()
        self.reset()

    @property
    def nbytes(self) -> int:
        """The size of the residual; 0 before the first reduction."""
        return self._state["residual"].nbytes if self._state else 0

    def reset(self) -> None:
        """Drop the residual, after which the object may serve another reduction."""
        self._usage: str | None = None
        self._nodes: str | None = None
        self._state: dict[str, torch.Tensor] = {}

    def state_dict(self) -> dict[str, Any]:
        """This rank's state; every rank has its own. Wait for calls in flight first."""
        tensors = {name: tensor.clone() for name, tensor in self._state.items()}
        return {"version": _STATE_VERSION, "usage": self._usage, "nodes": self._nodes, **tensors}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Continue from this rank's own `state`.

        Raises:
            ValueError: If the state is incomplete or of another version.
        """
        if state.get("version") != _STATE_VERSION:
            raise ValueError(
                f"this release reads ErrorFeedback states of version {_STATE_VERSION}, "
                f"but the state has version {state.get('version')!r}"
            )
        if state.get("usage") is None:
            self.reset()
            return
        loaded = {}
        for name, like in self._fresh(0, torch.device("cpu")).items():
            value = state.get(name)
            if not isinstance(value, torch.Tensor) or like.numel() not in (0, value.numel()):
                raise ValueError(f"the ErrorFeedback state has no valid {name!r}")
            loaded[name] = value.detach().flatten().to(like.dtype, copy=True)
        if self._state and self._state["residual"].shape == loaded["residual"].shape:
            for name, value in loaded.items():
                self._state[name].copy_(value)  # A captured CUDA graph holds these addresses.
        else:
            self._state = loaded
        self._usage, self._nodes = state["usage"], state.get("nodes")
        self._is_unchecked = True

    def __repr__(self) -> str:
        return f"ErrorFeedback(dtype={self.dtype}, usage={self._usage!r})"

    def _check(self, usage: str) -> None:
        if self._usage not in (None, usage):
            raise ValueError(
                f"this ErrorFeedback holds the residual of {self._usage}, but was given to "
                f"{usage}; use one for each reduction, or reset() it"
            )
        scale = self.loss_scale
        if isinstance(scale, torch.Tensor):
            valid = scale.numel() == 1
        else:
            is_positive = isinstance(scale, int | float) and 0 < scale < math.inf
            valid = is_positive or isinstance(scale, torch.amp.GradScaler)
        if not valid:
            raise ValueError(
                "loss_scale must be a GradScaler, a positive number or a one-element tensor, "
                f"but is {scale!r}"
            )

    def _bind(self, usage: str, nodes: str, elements: int, device: torch.device) -> None:
        if is_capturing(device) and not (self._state and self._state["residual"].device == device):
            raise RuntimeError(
                f"every replay would reset the residual of {usage}; "
                f"run one step on {device} before capturing the CUDA graph"
            )
        with torch.inference_mode(False):
            state = self._state or self._fresh(elements, device)
            if len(state["residual"]) != elements:
                found = len(state["residual"])
                raise ValueError(f"{usage} needs a residual of {elements} elements, not {found}")
            self._state = {name: tensor.to(device) for name, tensor in state.items()}
        if self._usage is None:
            self._turns.acquire(device, ())
        self._usage, self._nodes, self._is_unchecked = usage, nodes, False

    def _current_scale(self, device: torch.device) -> torch.Tensor:
        scale = self.loss_scale
        if isinstance(scale, torch.Tensor):
            if scale.device == device:
                return scale.detach().to(torch.float32, copy=True).view(1)
            scale = scale.item()
        if isinstance(scale, torch.amp.GradScaler):
            # Unlike `get_scale()`, this does not wait for the device.
            return scale.scale(torch.ones(1, dtype=torch.float32, device=device))
        return torch.full((1,), scale, dtype=torch.float32, device=device)

    def _step(self, sizes: Sequence[int], device: torch.device) -> FeedbackStep:
        """The next job's feedback, at the current loss scale. `sizes` are the stages' residuals."""
        scale = self._current_scale(device)
        advance = functools.partial(self._advance, scale, sizes)
        return FeedbackStep(advance, [scale, *self._state.values()])

    def _advance(
        self, loss_scale: torch.Tensor, sizes: Sequence[int], options: Sequence[PackOptions]
    ) -> list[PackOptions]:
        residual, last_scale, overflowed = self._state.values()
        self._turns.acquire(residual.device, self._state.values())
        # The finite values of a step that overflowed are not to be trusted either.
        gain = (loss_scale / last_scale).masked_fill_(overflowed > 0, 0)
        last_scale.copy_(loss_scale)
        overflowed.zero_()
        return [
            stage._replace(residual=part, gain=gain, overflowed=overflowed) if len(part) else stage
            for stage, part in zip(options, residual.split(list(sizes)), strict=True)
        ]

    def _fresh(self, elements: int, device: torch.device) -> dict[str, torch.Tensor]:
        return {
            "residual": torch.zeros(elements, dtype=self.dtype, device=device),
            "loss_scale": torch.ones(1, dtype=torch.float32, device=device),
            "overflowed": torch.zeros(1, dtype=torch.int32, device=device),
        }
