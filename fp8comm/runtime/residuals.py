"""Error feedback for many named tensors, whose reductions group them differently over time.

FSDP leaves out the gradients that a step lacks, and DDP sorts its buckets anew after the first.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from fp8comm._streams import is_capturing
from fp8comm.exchange import Exchange
from fp8comm.kernels import PackOptions
from fp8comm.runtime.feedback import ErrorFeedback, FeedbackStep


class Residual(NamedTuple):
    """One tensor's residual, and the loss scale that it carries."""

    values: torch.Tensor
    loss_scale: torch.Tensor


class _Live(NamedTuple):
    """The residuals of one reduction, in the one tensor that its kernels read."""

    names: tuple[str, ...]
    exchange: Exchange
    feedback: ErrorFeedback

    def read(self, position: int) -> Residual:
        state, places = self.feedback._state, self.exchange.residual_places(position)
        values = torch.cat([state["residual"][place] for place in places])
        return Residual(values.masked_fill_(state["overflowed"] > 0, 0), state["loss_scale"])


class Residuals:
    """Residuals by tensor name, with the dtype and the loss scale of `template`."""

    def __init__(self, template: ErrorFeedback) -> None:
        template._check("the hooks")
        self._template, self.dtype = template, template.dtype
        self.replace({})

    def replace(self, residuals: dict[str, Residual]) -> None:
        self._live: dict[str, _Live] = {}
        self._parked = residuals

    def get(self, name: str) -> Residual | None:
        live = self._live.get(name)
        return live.read(live.names.index(name)) if live else self._parked.get(name)

    def step(
        self, names: tuple[str, ...], exchange: Exchange, device: torch.device
    ) -> FeedbackStep | None:
        """The next job's feedback. Each message has one piece for each of `names`."""
        if all(stage.format.is_exact for stage in exchange.stages):
            return None
        if is_capturing(device) and not self._is_assembled(names, exchange):
            raise RuntimeError(
                "every replay would reset the residuals; before capturing a CUDA graph, run two "
                "steps, or one after load_state_dict"
            )
        scale = self._template._current_scale(device)

        def advance(options: Sequence[PackOptions]) -> Sequence[PackOptions]:
            if not self._is_assembled(names, exchange):
                self._assemble(names, exchange, scale)
            return self._live[names[0]].feedback._advance(scale, exchange.residual_sizes, options)

        return FeedbackStep(advance, [scale])

    def _is_assembled(self, names: tuple[str, ...], exchange: Exchange) -> bool:
        return self._live.get(names[0], ())[:2] == (names, exchange)

    def _assemble(self, names: tuple[str, ...], exchange: Exchange, scale: torch.Tensor) -> None:
        """Move these tensors' residuals into the order of a reduction that is new to them."""
        for name in names:
            if name in self._live:
                self._park(self._live[name])
        live = _Live(names, exchange, ErrorFeedback(dtype=self.dtype))
        live.feedback._bind("the hooks", "", sum(exchange.residual_sizes), scale.device)
        state = live.feedback._state
        state["loss_scale"].copy_(scale)
        for position, name in enumerate(names):
            self._live[name] = live
            if exchange.loses(position) and name in self._parked:
                values, old_scale = (tensor.to(scale.device) for tensor in self._parked.pop(name))
                places = exchange.residual_places(position)
                parts = (values * (scale / old_scale)).split([p.stop - p.start for p in places])
                for place, part in zip(places, parts, strict=True):
                    state["residual"][place] = part

    def _park(self, live: _Live) -> None:
        for position, name in enumerate(live.names):
            del self._live[name]
            if live.exchange.loses(position):
                self._parked[name] = live.read(position)
