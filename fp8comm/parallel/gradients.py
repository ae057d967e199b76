"""Stochastic rounding and error feedback for all of a model's gradient reductions."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from fp8comm._streams import is_capturing
from fp8comm.collectives.feedback import ErrorFeedback
from fp8comm.collectives.message import Piece, Placed
from fp8comm.collectives.operation import pack_options
from fp8comm.collectives.reduction import Reduction
from fp8comm.formats import Format, FormatLike
from fp8comm.kernels import PackOptions
from fp8comm.parallel.registration import Settings
from fp8comm.parallel.selection import spelled
from fp8comm.storage import Recipe, StochasticRounding

_CPU = torch.device("cpu")


@dataclasses.dataclass(frozen=True, eq=False)
class Packing:
    """What one reduction of several parameters' gradients quantizes, and where their residuals lie.

    Each stage packs from one tensor, and has a message for each destination.
    """

    sizes: Sequence[int]
    stages: Sequence[Sequence[Placed]]

    @staticmethod
    def of(reduction: Reduction, messages: Sequence[Placed], elements: int) -> "Packing":
        stage = list(reduction.node_sum.sums.values()) if reduction.node_sum else messages
        return Packing(reduction.residual_sizes([elements]), [stage])

    def then(self, elements: int, stage: Sequence[Placed]) -> "Packing":
        return Packing([*self.sizes, elements], [*self.stages, stage])

    @functools.cached_property
    def format(self) -> Format:
        """One of its formats that loses something, if there is one."""
        return min((each.descriptor.format for each in self._pieces), key=lambda f: f.is_exact)

    def places(self, position: int) -> list[slice]:
        """The parts of the residual that line up with one parameter's gradient."""
        places, base = [], 0
        for size, stage in zip(self.sizes, self.stages, strict=True):
            for message, shift in stage:
                piece = message.pieces[position]
                start = base + (shift + piece.offset) // piece.dtype.itemsize
                places.append(slice(start, start + math.prod(piece.descriptor.shape)))
            base += size
        return places

    def elements(self, position: int) -> int:
        return sum(place.stop - place.start for place in self.places(position))

    def loses(self, position: int) -> bool:
        return not self._pieces[position].descriptor.format.is_exact

    @property
    def _pieces(self) -> Sequence[Piece]:
        return self.stages[0][0].message.pieces


class _Residual(NamedTuple):
    """One parameter's, and the loss scale that it carries."""

    values: torch.Tensor
    loss_scale: torch.Tensor


class _Live(NamedTuple):
    """The residuals of one reduction, in the one tensor that its kernels read."""

    names: tuple[str, ...]
    packing: Packing
    feedback: ErrorFeedback

    def read(self, position: int) -> _Residual:
        state = self.feedback._state
        values = torch.cat([state["residual"][place] for place in self.packing.places(position)])
        return _Residual(values.masked_fill_(state["overflowed"] > 0, 0), state["loss_scale"])


class Gradients:
    """Residuals belong to parameters, since the reductions that carry them change: FSDP leaves out
    the unused ones, and DDP sorts its buckets anew after the first step.
    """

    def __init__(
        self,
        fmt: FormatLike | None,
        error_feedback: bool | ErrorFeedback,
        rounding: StochasticRounding | None,
    ) -> None:
        if not isinstance(error_feedback, bool | ErrorFeedback):
            raise TypeError(
                f"error_feedback is True, False or an ErrorFeedback, but got {error_feedback!r}"
            )
        if not isinstance(rounding, StochasticRounding | None):
            raise TypeError(f"rounding is None or a StochasticRounding(seed), but got {rounding!r}")
        if fmt is None and (error_feedback or rounding):
            raise ValueError("error_feedback and rounding apply to gradients, but grads is None")
        self._format = fmt
        self._template = ErrorFeedback() if error_feedback is True else error_feedback or None
        if self._template is not None:
            self._template._check("the hooks")
        self._recipe = Recipe(rounding=rounding)
        self._live: dict[str, _Live] = {}
        self._parked: dict[str, _Residual] = {}

    @property
    def settings(self) -> Settings:
        return {
            "grads": spelled(self._format),
            "error_feedback": str(self._template.dtype) if self._template else "none",
            "rounding": "stochastic" if self._recipe.rounding else "nearest",
        }

    @property
    def residual_itemsize(self) -> int:
        return self._template.dtype.itemsize if self._template else 0

    def loss_scale(self, device: torch.device) -> torch.Tensor | None:
        """Read it where the gradient is produced, and pass it to `step`."""
        return self._template._current_scale(device) if self._template else None

    def step(
        self,
        names: tuple[str, ...],
        packing: Packing,
        x: torch.Tensor,
        loss_scale: torch.Tensor | None,
    ) -> contextlib.AbstractContextManager[Sequence[PackOptions]]:
        """Options for each stage of one reduction of `x`, the gradients of `names`."""
        fmt, stages, feedback = packing.format, len(packing.sizes), None
        if loss_scale is not None and not fmt.is_exact:
            live = self._live.get(names[0])
            if live is None or live.names != names or live.packing is not packing:
                live = self._assemble(names, packing, loss_scale)
            feedback = live.feedback._step(loss_scale, packing.sizes)
        return pack_options(self._recipe, [x] * stages, [fmt] * stages, feedback)

    def clear(self) -> None:
        self._live.clear()
        self._parked.clear()

    def state(self, sizes: Mapping[str, int], nodes: str) -> dict[str, Any]:
        """`sizes` counts the elements of each residual that is wanted.

        All are there from the start, as zeros: a distributed checkpoint loads in place.
        """
        state: dict[str, Any] = {}
        if self._recipe.rounding:
            state["rounding"] = self._recipe.rounding.state_dict()
        if self._template:
            state["nodes"], state["residuals"] = nodes, {}
            for name, size in sizes.items():
                found = self._find(name) or _Residual(
                    torch.zeros(size, dtype=self._template.dtype, device=_CPU),
                    torch.ones(1, dtype=torch.float32, device=_CPU),
                )
                copies = (tensor.to(_CPU, copy=True) for tensor in found)
                state["residuals"][name] = dict(zip(found._fields, copies, strict=True))
        return state

    def load(self, state: Mapping[str, Any], sizes: Mapping[str, int], nodes: str) -> None:
        for key, option, wanted in (
            ("rounding", "stochastic rounding", self._recipe.rounding is not None),
            ("residuals", "error feedback", self._template is not None),
        ):
            if (key in state) != wanted:
                raise ValueError(
                    f"the state was saved {'without' if wanted else 'with'} {option}, but these "
                    f"hooks {'use' if wanted else 'do not use'} it; register them as they were"
                )
        if self._template and state.get("nodes") != nodes:
            raise ValueError(
                "the residuals were saved for another division of the ranks into nodes; "
                "do not load them"
            )
        parked = {
            name: self._checked(name, saved, sizes.get(name))
            for name, saved in state.get("residuals", {}).items()
        }
        if self._recipe.rounding:
            self._recipe.rounding.load_state_dict(state["rounding"])
        self._live, self._parked = {}, parked

    def _checked(self, name: str, saved: Mapping[str, Any], size: int | None) -> _Residual:
        assert self._template is not None
        if size is None:
            raise ValueError(f"the state has a residual for {name!r}, which is not quantized here")
        parts = []
        for key, count, dtype in (
            ("values", size, self._template.dtype),
            ("loss_scale", 1, torch.float32),
        ):
            tensor = saved.get(key) if isinstance(saved, Mapping) else None
            if not isinstance(tensor, torch.Tensor) or tensor.shape != (count,):
                found = tuple(tensor.shape) if isinstance(tensor, torch.Tensor) else tensor
                raise ValueError(
                    f"the residual of {name!r} needs {key} of shape ({count},), but has {found}"
                )
            parts.append(tensor.detach().to(_CPU, dtype, copy=True))
        return _Residual(*parts)

    def _find(self, name: str) -> _Residual | None:
        live = self._live.get(name)
        return live.read(live.names.index(name)) if live else self._parked.get(name)

    def _assemble(self, names: tuple[str, ...], packing: Packing, scale: torch.Tensor) -> _Live:
        """Move these parameters' residuals into the order of a reduction that is new to them."""
        assert self._template is not None
        if is_capturing(scale.device):
            raise RuntimeError(
                "every replay would reset the residuals; before capturing a CUDA graph, run two "
                "steps, or one after load_state_dict"
            )
        for name in names:
            if name in self._live:
                self._park(self._live[name])
        live = _Live(names, packing, ErrorFeedback(dtype=self._template.dtype))
        live.feedback._bind("the hooks", "", sum(packing.sizes), scale.device)
        state = live.feedback._state
        state["loss_scale"].copy_(scale)
        for position, name in enumerate(names):
            self._live[name] = live
            if packing.loses(position) and name in self._parked:
                values, old_scale = (each.to(scale.device) for each in self._parked.pop(name))
                places = packing.places(position)
                parts = (values * (scale / old_scale)).split([p.stop - p.start for p in places])
                for place, part in zip(places, parts, strict=True):
                    state["residual"][place] = part
        return live

    def _park(self, live: _Live) -> None:
        for position, name in enumerate(live.names):
            del self._live[name]
            if live.packing.loses(position):
                self._parked[name] = live.read(position)
