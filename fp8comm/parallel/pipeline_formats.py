"""Which format each output of a pipeline stage gets, and how the other ranks learn of it."""

from collections.abc import Sequence
from typing import Any

import torch

from fp8comm._torch_private.pipeline import Output
from fp8comm.exchange import Topology
from fp8comm.formats import Format, get_format
from fp8comm.parallel.selection import spelled
from fp8comm.runtime import Call, Communicator, MismatchError, agreeing

_OPERATION = "PipelineStage"
_MASKED = -1e8
"""Additive masks hold -1e9, -inf or their dtype's least value. Activations stay far above."""
Formats = tuple[Format | None, ...]
Boundaries = dict[tuple[str, int], Formats]
"""By side and stage: a format or None for each tensor that the stage passes to the next."""


class StageFormats:
    """One stage's options, and the output that a single format applies to."""

    def __init__(self, index: int, activations: Any, grads: Any) -> None:
        self._index = index
        self._options = {"activations": _parse(activations), "grads": _parse(grads)}
        self._outputs: Sequence[Output] = ()
        self._chosen: int | None = None
        self._is_guess = self._needs_check = False
        self._chosen_in_training: dict[tuple[torch.dtype, ...], int] = {}
        """The output chosen in training, by the outputs' dtypes. Evaluations use the same one."""

    def choose(self, outputs: Sequence[Output], has_backward: bool) -> None:
        dtypes = tuple(output.dtype for output in outputs)
        floats = [index for index, dtype in enumerate(dtypes) if dtype.is_floating_point]
        trained = [index for index in floats if outputs[index].requires_grad]
        self._outputs, self._chosen, self._is_guess = outputs, None, False
        if trained:
            self._chosen = self._chosen_in_training[dtypes] = trained[0]
        elif has_backward and all(output.requires_grad is not None for output in outputs):
            pass  # The stage is frozen, so nothing tells its activations from its masks.
        elif dtypes in self._chosen_in_training:
            self._chosen = self._chosen_in_training[dtypes]
        elif floats:
            self._chosen, self._is_guess = floats[0], True
        fmt = self._options["activations"]
        self._needs_check = isinstance(fmt, Format) and not fmt.is_exact and len(outputs) > 1

    def check_choice(self, outputs: Sequence[torch.Tensor]) -> None:
        """Raise if one of several outputs was taken for the activations, but cannot be them.

        The host waits for its values, until it has seen some that are not all zero.
        """
        if not self._needs_check or self._chosen is None:
            return
        x = outputs[self._chosen]
        if not x.any():
            return
        if self._is_guess and not x.requires_grad and any(y.requires_grad for y in outputs):
            evidence = "needs no gradient"
        elif self._is_guess and torch.equal(x, x.round()):
            evidence = "holds only whole numbers, as a mask or positions do"
        elif (least := x.min().item()) <= max(_MASKED, torch.finfo(x.dtype).min / 2):
            evidence = f"holds {least:g}, as an additive mask does"
        else:
            self._needs_check = False
            return
        raise ValueError(
            f"stage {self._index} would quantize output {self._chosen}, but that {evidence}. "
            "Return the activations first, or give activations= and grads= as lists with a format "
            f"or None for each of the {len(outputs)} outputs"
        )

    def offer(self) -> tuple[Any, ...]:
        """What other ranks learn, as JSON: its index, its single formats, and each output's."""
        single = [(k, spelled(v)) for k, v in self._options.items() if not isinstance(v, tuple)]
        sides = [(side, [*map(_to_json, self._for_each_output(side))]) for side in self._options]
        return self._index, single, sides

    def _for_each_output(self, side: str) -> Formats:
        option, count = self._options[side], len(self._outputs)
        if not isinstance(option, tuple):
            return tuple(option if index == self._chosen else None for index in range(count))
        if count and len(option) != count:
            raise ValueError(
                f"stage {self._index} has {count} outputs, but {side}= lists {len(option)}; give "
                "a format or None for each"
            )
        return option[:count]  # The last stage sends none.


def agree(
    comm: Communicator, stages: Sequence[StageFormats], num_stages: int
) -> tuple[Boundaries, Topology]:
    """All ranks call it, each with its own stages. Returns the formats behind every stage."""
    with agreeing(comm, _OPERATION) as ranks:
        agreed = ranks.agree(Call(_OPERATION, note=[stage.offer() for stage in stages]))
    offers = {index: rest for call in agreed.calls for index, *rest in call.note}
    # torch's fake backend shows a rank only its own call.
    if "fake" not in comm.backends.values() and (missing := {*range(num_stages)} - {*offers}):
        raise MismatchError(f"stage {min(missing)} is no fp8comm.PipelineStage, but all must be")
    first: dict[str, tuple[int, str]] = {}
    for index, (single, _) in sorted(offers.items()):
        for side, fmt in single:
            earlier, expected = first.setdefault(side, (index, fmt))
            if fmt != expected:
                raise MismatchError(
                    f"all stages need the same formats, but stage {earlier} has {side}={expected} "
                    f"and stage {index} has {side}={fmt}; only lists may differ"
                )
    boundaries = {
        (side, index): tuple(map(_from_json, formats))
        for index, (_, sides) in offers.items()
        for side, formats in sides
    }
    return boundaries, agreed.topology


def _parse(option: Any) -> Format | Formats | None:
    if isinstance(option, list | tuple):
        return tuple(fmt if fmt is None else get_format(fmt) for fmt in option)
    return option if option is None else get_format(option)


def _to_json(fmt: Format | None) -> Any:
    return fmt and (fmt.name, fmt.options)


def _from_json(fields: Any) -> Format | None:
    return fields and get_format(fields[0], **fields[1])
