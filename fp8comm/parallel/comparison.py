"""`compare_formats`: what each format would do to one model's loss and gradients."""

import dataclasses
import os
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch
import tqdm
from torch import Tensor, nn

from fp8comm import _text, kernels, storage
from fp8comm.formats import FORMAT_NAMES, Format, FormatLike, get_format
from fp8comm.parallel.automatic import is_data_parallel
from fp8comm.parallel.routers import routers
from fp8comm.parallel.selection import Named, Names, Overrides, describe, select

_WORST = 3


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


@dataclasses.dataclass(frozen=True, repr=False)
class Comparison:
    loss: float
    rows: Sequence[Result]

    def __repr__(self) -> str:
        header = ["format", "bytes", "of plain", "loss change", "gradient error", "grads alone"]
        lines = [
            [
                row.format,
                _text.size(row.bytes_sent),
                f"{row.bytes_sent / row.plain_bytes:.2f}×",
                f"{row.loss_change / abs(self.loss):+.3%}"
                if self.loss
                else f"{row.loss_change:+g}",
                f"{row.grad_error:.2%}",
                f"{row.grad_error_alone:.2%}",
                ", ".join(f"{name} {e:.1%}" for name, e in [*row.grad_errors.items()][:_WORST]),
            ]
            for row in self.rows
        ]
        return _text.table([*header, "worst parameters"], lines)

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


def compare_formats(
    model: nn.Module,
    loss_fn: Callable[[nn.Module], Tensor],
    formats: Sequence[FormatLike] | None = None,
    *,
    weight_overrides: Overrides | None = None,
    grad_overrides: Overrides | None = None,
    progress: bool = True,
) -> Comparison:
    """Try formats on a model and a batch, in one process, sparing what `register` spares.

    It works on copies, with the same random numbers in each run. The model's parameters, buffers
    and gradients stay as they are, also after an error.

    Args:
        model: A module that is under neither FSDP nor DDP.
        loss_fn: Takes the model and returns a scalar loss, on the same batch each time.
        formats: By default all but `exact`. Each takes a forward and a backward pass.
        weight_overrides, grad_overrides: As for `register_fsdp`.
        progress: Whether to show a progress bar.

    Returns:
        The results. Print them for a table, call `.plot(path)` for a picture, which needs
        matplotlib, or read `.loss` and `.rows`.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"compare_formats takes a module, but got {type(model).__name__}")
    if is_data_parallel(model):
        raise ValueError("compare_formats needs the model as it was before fully_shard or DDP")
    if formats is None:
        formats = [name for name in FORMAT_NAMES if not get_format(name).is_exact]
    if isinstance(formats, str | Format) or not formats:
        raise TypeError(f"formats is a list of at least one format, but got {formats!r}")
    parameters, spared = Names(model).all_of(model), routers(model)
    if not any(each.parameter.requires_grad for each in parameters):
        raise ValueError(f"this {type(model).__name__} has no parameter that requires grad")
    choices = {
        fmt: (
            select(parameters, "weights", fmt, weight_overrides, spared),
            select(parameters, "grads", fmt, grad_overrides, spared),
        )
        for fmt in map(get_format, formats)
    }
    trial = _Trial(model, loss_fn, parameters)
    with tqdm.tqdm(
        desc="formats", total=len(choices) + 1, leave=False, disable=not progress
    ) as bar:
        loss, true = trial.run({})
        rows = []
        for fmt, (weights, grads) in choices.items():
            bar.update()
            rows.append(_compare(trial, loss, true, fmt, weights, grads))
    return Comparison(loss, rows)


class _Trial(nn.Module):
    """The backward pass runs within its forward pass, so that it recomputes with the copies too."""

    def __init__(
        self, model: nn.Module, loss_fn: Callable[[nn.Module], Tensor], named: Sequence[Named]
    ) -> None:
        super().__init__()
        self.model, self._loss = model, lambda: loss_fn(model)
        self._named = {each.parameter: each for each in named}

    def forward(self) -> float:
        loss = self._loss()
        if not isinstance(loss, Tensor) or loss.numel() != 1 or not loss.requires_grad:
            raise ValueError(
                "loss_fn must return one number, as a tensor that depends on the model's "
                f"parameters, but returned {loss!r:.200}"
            )
        loss.backward()
        return loss.item()

    def run(self, weights: Mapping[Named, Format]) -> tuple[float, dict[Named, Tensor]]:
        tensors = {path: each.detach().clone() for path, each in self.named_buffers()}
        copies = {}
        for path, parameter in self.named_parameters():
            named, values = self._named[parameter], parameter.detach()
            copy = _sent(values, weights[named]) if weights else values
            copy = copy.clone() if copy is values else copy
            tensors[path] = copies[named] = nn.Parameter(copy, parameter.requires_grad)
        gpus = {each.device for each in tensors.values() if each.is_cuda}
        with torch.random.fork_rng(gpus), torch.enable_grad():
            loss = torch.func.functional_call(self, tensors)
        return loss, {each: c.grad.to_dense() for each, c in copies.items() if c.grad is not None}


def _compare(
    trial: _Trial,
    true_loss: float,
    true: Mapping[Named, Tensor],
    fmt: Format,
    weights: Mapping[Named, Format],
    grads: Mapping[Named, Format],
) -> Result:
    loss, found = trial.run(weights)

    def squares(each: Named, gradient: Tensor | None) -> Tensor:
        sent = torch.zeros_like(true[each]) if gradient is None else _sent(gradient, grads[each])
        return kernels.squares(true[each], sent).cpu()

    both = {each: squares(each, found.get(each)) for each in true}
    alone = [squares(each, gradient) for each, gradient in true.items()]
    errors = {each.name: _relative([both[each]]) for each in true if not grads[each].is_exact}
    sent = [
        describe(chosen, each.parameter.shape, each.parameter.dtype)
        for each, chosen in (*weights.items(), *((each, grads[each]) for each in true))
    ]
    return Result(
        fmt,
        sum(each.sections.nbytes for each in sent),
        sum(each.plain_bytes for each in sent),
        loss - true_loss,
        _relative([*both.values()]),
        _relative(alone),
        dict(sorted(errors.items(), key=lambda item: -item[1])),
    )


def _sent(x: Tensor, fmt: Format) -> Tensor:
    """`x` as it would arrive."""
    chosen, shape, _ = describe(fmt, x.shape, x.dtype)
    if chosen.is_exact:
        return x
    return storage.quantize(x.reshape(shape), chosen).dequantize().view(x.shape)


def _relative(squares: Sequence[Tensor]) -> float:
    lost, whole = sum(squares, start=torch.zeros(2, dtype=torch.float64, device="cpu")).tolist()
    return (lost / whole) ** 0.5 if whole else 0.0
