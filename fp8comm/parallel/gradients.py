"""Stochastic rounding and error feedback for a model's gradients, and their saved state."""

import functools
import json
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import torch

from fp8comm.exchange import Exchange, Input
from fp8comm.formats import Format, FormatLike, check_takes_rounding
from fp8comm.parallel.old_defaults import is_same_residual
from fp8comm.parallel.registration import Settings
from fp8comm.parallel.selection import spelled
from fp8comm.runtime import (
    SCRATCH,
    ErrorFeedback,
    Job,
    Lease,
    Meter,
    Queue,
    Residual,
    Residuals,
    within_nodes_format,
)
from fp8comm.storage import Recipe, StochasticRounding

_CPU = torch.device("cpu")
_SIBLING_SEED = 0x5851F42D4C957F2D  # Far from the seeds that people choose.


class Lossy(NamedTuple):
    """A gradient that is quantized with error feedback, and so has a residual."""

    alone: Exchange
    """The exchange that would reduce this gradient alone."""
    shape: str

    @property
    def elements(self) -> int:
        return sum(place.stop - place.start for place in self.alone.residual_places(0))

    def __str__(self) -> str:
        far, *others = self.alone.stages
        near = [f", after {stage.format} within nodes" for stage in others if stage.is_within_node]
        return f"shape {self.shape} in {far.format}{''.join(near)}"


class Gradients:
    """A registration's options for gradients. It builds their jobs, and keeps their state."""

    def __init__(
        self,
        fmt: FormatLike | None,
        error_feedback: bool | ErrorFeedback,
        rounding: StochasticRounding | None,
        routers: frozenset[str] = frozenset(),
        within_nodes: FormatLike | None = None,
    ) -> None:
        if not isinstance(error_feedback, bool | ErrorFeedback):
            raise TypeError(
                f"error_feedback is True, False or an ErrorFeedback, but got {error_feedback!r}"
            )
        if not isinstance(rounding, StochasticRounding | None):
            raise TypeError(f"rounding is None or a StochasticRounding(seed), but got {rounding!r}")
        if fmt is None and (error_feedback or rounding):
            raise ValueError("error_feedback and rounding apply to gradients, but grads is None")
        self.within_nodes = within_nodes_format(within_nodes)
        if fmt is None and self.within_nodes:
            raise ValueError("within_nodes applies to gradients, but grads is None")
        template = ErrorFeedback() if error_feedback is True else error_feedback
        self.residuals = Residuals(template) if template else None
        self._template, self._routers = template, routers
        self._format, self._rounding, self._recipe = fmt, rounding, Recipe(rounding=rounding)

    @property
    def settings(self) -> Settings:
        return {
            "grads": spelled(self._format),
            "within_nodes": spelled(self.within_nodes),
            "error_feedback": str(self.residuals.dtype) if self.residuals else "none",
            "rounding": "stochastic" if self._rounding else "nearest",
        }

    @property
    def keeps_state(self) -> bool:
        return bool(self.residuals or self._rounding)

    def check(self, formats: Iterable[Format]) -> None:
        """Refuse, before any step, formats that cannot take these options."""
        for fmt in filter(None, (*formats, self.within_nodes)) if self._rounding else ():
            check_takes_rounding(fmt)

    def sibling(self) -> "Gradients":
        """A copy for another CUDA stream, which would stall if it shared the rounding's counter."""
        rounding = None
        if self._rounding:
            state = self._rounding.state_dict()
            rounding = StochasticRounding()
            rounding.load_state_dict(state | {"seed": state["seed"] % 2**64 ^ _SIBLING_SEED})
        return Gradients(self._format, self._template, rounding, self._routers, self.within_nodes)

    def job(
        self,
        queue: Queue,
        exchange: Exchange,
        meter: Meter,
        x: Input,
        out: torch.Tensor,
        lease: Lease = SCRATCH,
    ) -> Job:
        """The reduction of `x`, which holds the gradients that `meter` names."""
        names = tuple(meter.names)
        feedback = self.residuals.step(names, exchange, out.device) if self.residuals else None
        return Job(
            queue,
            exchange,
            [x],
            [out],
            lease=lease,
            recipe=self._recipe,
            feedback=feedback,
            in_place=out is x,
            meter=meter,
        )

    def residual_bytes(self, alone: Exchange) -> int:
        itemsize = self.residuals.dtype.itemsize if self.residuals else 0
        return itemsize * sum(stage.elements for stage in alone.stages)

    def clear(self) -> None:
        if self.residuals:
            self.residuals.replace({})

    def state(self, lossy: Mapping[str, Lossy], nodes: str) -> dict[str, Any]:
        """The state to save. Unused residuals are zeros, since `dcp.load` fills tensors in place.

        `dcp.load` fails on keys that a checkpoint lacks, so shapes and formats go inside "nodes".
        """
        state: dict[str, Any] = {}
        if self._rounding:
            state["rounding"] = self._rounding.state_dict()
        if self.residuals:
            described = json.dumps({name: str(gradient) for name, gradient in lossy.items()})
            state["nodes"], state["residuals"] = f"{nodes};{described}", {}
            for name, gradient in lossy.items():
                found = self.residuals.get(name) or Residual(
                    torch.zeros(gradient.elements, dtype=self.residuals.dtype, device=_CPU),
                    torch.ones(1, dtype=torch.float32, device=_CPU),
                )
                copies = (tensor.to(_CPU, copy=True) for tensor in found)
                state["residuals"][name] = dict(zip(found._fields, copies, strict=True))
        return state

    def loader(
        self, state: Mapping[str, Any], lossy: Mapping[str, Lossy], nodes: str
    ) -> Callable[[], None]:
        """Checks `state`. Calling the result loads it, and cannot fail."""
        for key, option, wanted in (
            ("rounding", "stochastic rounding", self._rounding is not None),
            ("residuals", "error feedback", self.residuals is not None),
        ):
            if (key in state) != wanted:
                raise saved_otherwise(option, was_used=not wanted)
        loaded = self._read(state, lossy, nodes, self.residuals.dtype) if self.residuals else {}
        if self._rounding:
            StochasticRounding().load_state_dict(state["rounding"])

        def load() -> None:
            if self._rounding:
                self._rounding.load_state_dict(state["rounding"])
            if self.residuals:
                self.residuals.replace(loaded)

        return load

    def _read(
        self, state: Mapping[str, Any], lossy: Mapping[str, Lossy], nodes: str, dtype: torch.dtype
    ) -> dict[str, Residual]:
        saved_nodes, _, described = str(state.get("nodes")).partition(";")
        if saved_nodes != nodes:
            raise ValueError(
                "the residuals were saved for another division of the ranks into nodes; "
                "do not load them"
            )
        descriptions, loaded = json.loads(described or "{}"), {}  # Version 1 began without them.
        for name, saved in state["residuals"].items():
            if name not in lossy:
                if name in self._routers:  # Earlier releases quantized routers.
                    continue
                raise ValueError(
                    f"the state has a residual for {name!r}, which is not quantized here"
                )
            if name in descriptions and not is_same_residual(descriptions[name], str(lossy[name])):
                raise ValueError(
                    f"the residual of {name!r} was saved for a gradient of {descriptions[name]}, "
                    f"but here that has {lossy[name]}; do not load it"
                )
            read = functools.partial(saved_tensor, f"the residual of {name!r}", saved)
            values = read("values", (lossy[name].elements,), dtype)
            loaded[name] = Residual(values, read("loss_scale", (1,), torch.float32))
        return loaded


def saved_otherwise(option: str, was_used: bool) -> ValueError:
    return ValueError(
        f"the state was saved {'with' if was_used else 'without'} {option}, but these hooks "
        f"{'do not use' if was_used else 'use'} it; register them as they were"
    )


def saved_tensor(
    subject: str, saved: object, key: str, shape: tuple[int, ...], dtype: torch.dtype
) -> torch.Tensor:
    tensor = saved.get(key) if isinstance(saved, Mapping) else None
    if not isinstance(tensor, torch.Tensor) or tensor.shape != shape:
        found = tuple(tensor.shape) if isinstance(tensor, torch.Tensor) else tensor
        raise ValueError(f"{subject} needs {key} of shape {shape}, but has {found}")
    return tensor.detach().to(_CPU, dtype, copy=True, memory_format=torch.contiguous_format)
