"""The results of `compare_formats`: their table, their picture, and the advice that follows."""

import dataclasses
import math
import os
import textwrap
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from fp8comm import _text
from fp8comm.formats import Format

_WIDTH = 100
_WIDEST_LABEL = 20
_WORST_PARAMETERS = 3

# What a recommended format may do, on the measured batch.
_LOSS_LIMIT, _GRAD_LIMIT = 0.005, 0.2
_UPDATE_LIMIT, _WORST_UPDATE_LIMIT = 0.05, 1.0
_SAME_BYTES = 1.1  # Within this factor of the fewest bytes, the error decides.


class Result(NamedTuple):
    """One format's row. Errors are relative, in the 2-norm."""

    format: Format
    bytes_sent: int
    """Of all weights and all gradients, once each."""
    plain_bytes: int
    loss_change: float
    """The loss with quantized weights, less the true one."""
    grad_error: float
    """With quantized weights and gradients, as under FSDP."""
    grad_error_alone: float
    """With exact weights, as under DDP."""
    grad_errors: Mapping[str, float]
    """`grad_error` for each quantized parameter, the worst first."""
    # Rows that were pickled without the next three get their defaults.
    update_error: float = math.nan
    """Of the update that Adam makes of the gradients, with exact weights."""
    worst_update_error: float = math.nan
    """The largest error of one element of that update, in learning rates."""
    zeros_moved: int = 0
    """How many weights and gradient elements were zero, and arrive as something else."""


@dataclasses.dataclass(frozen=True, repr=False)
class Comparison:
    loss: float
    rows: Sequence[Result]
    overrides: tuple[str, ...] = ()
    """The names of the overrides that were in force."""

    @property
    def recommended(self) -> dict[str, Format | None]:
        """For "weights" and "grads", the smallest format that did no harm; None if all did."""
        for_weights = [
            row
            for row in self.rows
            if abs(row.loss_change) <= _LOSS_LIMIT * abs(self.loss)
            and row.grad_error <= _GRAD_LIMIT
        ]
        # A rotated format would move the zeros of later batches, even if this one has none.
        for_grads = [
            row
            for row in self.rows
            if row.update_error <= _UPDATE_LIMIT
            and row.worst_update_error <= _WORST_UPDATE_LIMIT
            and not row.format.is_rotated
        ]
        return {
            "weights": _smallest(for_weights, lambda row: row.grad_error),
            "grads": _smallest(for_grads, lambda row: row.update_error),
        }

    def __repr__(self) -> str:
        labels, notes = list[str](), list[str]()
        for row in self.rows:
            labels.append(str(row.format))
            if len(labels[-1]) > _WIDEST_LABEL:
                notes.append(f"[{len(notes) + 1}] {row.format}")
                labels[-1] = f"{row.format.name} [{len(notes)}]"
        header = ["format", "bytes", "loss change", "grad error", "grads alone"]
        header += ["Adam error", "its worst", "zeros moved"]
        lines = [[label, *self._cells(row)] for label, row in zip(labels, self.rows, strict=True)]
        return "\n".join([_text.table(header, lines), *notes, "", *self._advice()])

    def _cells(self, row: Result) -> list[str]:
        return [
            f"{row.bytes_sent / row.plain_bytes:.2f}×",
            _percent(row.loss_change / abs(self.loss), "+.3%")
            if self.loss
            else f"{row.loss_change:+.3g}",
            *map(_percent, (row.grad_error, row.grad_error_alone, row.update_error)),
            f"{row.worst_update_error:.2f} lr",
            str(row.zeros_moved),
        ]

    def _advice(self) -> list[str]:
        chosen = self.recommended
        shown = next((row for row in self.rows if row.format == chosen["weights"]), self.rows[0])
        worst = [*shown.grad_errors.items()][:_WORST_PARAMETERS]
        listed = ", ".join(f"{name!r} {error:.1%}" for name, error in worst)
        paragraphs = [f"The worst gradients in {shown.format}: {listed}."] if worst else []
        verdicts = (
            f"{fmt} for {side}" if fmt else f"stock for {side}, since no format here was safe"
            for side, fmt in chosen.items()
        )
        paragraphs.append(f"Recommended: {'; '.join(verdicts)}.")
        return [*(textwrap.fill(text, _WIDTH) for text in paragraphs), self._call(chosen)]

    def _call(self, chosen: Mapping[str, Format | None]) -> str:
        arguments = ["model"]
        for side, fmt in chosen.items():
            spelled = "None" if fmt is None else f"fp8comm.{fmt!r}" if fmt.options else f'"{fmt}"'
            arguments.append(f"{side}={spelled}")
            if fmt and (option := f"{side.removesuffix('s')}_overrides") in self.overrides:
                arguments.append(f"{option}={option}")
        call = f"hooks = fp8comm.register({', '.join(arguments)})"
        if len(call) > _WIDTH:
            lines = (f"    {argument}," for argument in arguments)
            call = "\n".join(["hooks = fp8comm.register(", *lines, ")"])
        return call

    def plot(self, path: str | os.PathLike[str]) -> None:
        """Save a picture with one bar for each format, the fewest bytes first."""
        from matplotlib.figure import Figure
        from matplotlib.ticker import PercentFormatter

        rows = sorted(self.rows, key=lambda row: (-row.bytes_sent, row.grad_error))
        figure = Figure(figsize=(10, 1.5 + 0.35 * len(rows)), layout="constrained")
        errors, losses = figure.subplots(1, 2, sharey=True)
        places = range(len(rows))
        errors.barh(places, [row.grad_error for row in rows], label="weights and gradients")
        errors.barh(places, [row.grad_error_alone for row in rows], 0.35, label="gradients alone")
        labels = [
            f"{row.format}, {row.bytes_sent / row.plain_bytes:.2f}× the bytes" for row in rows
        ]
        errors.set(title="gradient error", yticks=places, yticklabels=labels)
        errors.xaxis.set_major_formatter(PercentFormatter(1))
        errors.legend(loc="lower right")
        losses.barh(places, [row.loss_change for row in rows])
        losses.set(title=f"change in the loss of {self.loss:.4g}")
        losses.locator_params("x", nbins=5)
        figure.savefig(path, dpi=120)


def _smallest(rows: Sequence[Result], error: Callable[[Result], float]) -> Format | None:
    rows = [row for row in rows if not row.zeros_moved]
    fewest = min((row.bytes_sent for row in rows), default=0)
    small = [row for row in rows if row.bytes_sent <= _SAME_BYTES * fewest]
    return min(small, key=error).format if small else None


def _percent(share: float, spec: str = ".2%") -> str:
    return format(share, spec) if abs(share) < 10 else f"{share:.1e}×"
