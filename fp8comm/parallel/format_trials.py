"""`compare_formats`: what each format would do to one model's loss, gradients and updates."""

from collections.abc import Callable, Mapping, Sequence

import torch
import tqdm
from torch import Tensor, nn

from fp8comm import kernels, storage
from fp8comm.formats import DTYPES, FORMAT_NAMES, Format, FormatLike, get_format
from fp8comm.parallel.automatic import is_data_parallel
from fp8comm.parallel.comparison import Comparison, Result
from fp8comm.parallel.routers import routers
from fp8comm.parallel.selection import Named, Overrides, describe, parameters_of, select

_ADAM_EPSILON = 1e-8
_EARLIER_BATCHES = 5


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
        The results. Print them for a table and a recommendation, call `.plot(path)` for a picture,
        which needs matplotlib, or read `.loss`, `.rows` and `.recommended`.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"compare_formats takes a module, but got {type(model).__name__}")
    if is_data_parallel(model):
        raise ValueError("compare_formats needs the model as it was before fully_shard or DDP")
    if formats is None:
        formats = [name for name in FORMAT_NAMES if not get_format(name).is_exact]
    if isinstance(formats, str | Format) or not formats:
        raise TypeError(f"formats is a list of at least one format, but got {formats!r}")
    parameters, spared = parameters_of(model), routers(model)
    if not any(named.parameter.requires_grad for named in parameters):
        raise ValueError(f"this {type(model).__name__} has no parameter that requires grad")
    choices = {
        fmt: (
            select(parameters, "weights", fmt, weight_overrides, spared),
            select(parameters, "grads", fmt, grad_overrides, spared),
        )
        for fmt in map(get_format, formats)
    }
    with tqdm.tqdm(
        desc="formats", total=len(choices) + 1, leave=False, disable=not progress
    ) as bar:
        runner, rows = _Runner(model, loss_fn, parameters), []
        for fmt, (weights, grads) in choices.items():
            bar.update()
            rows.append(_measure(runner, fmt, weights, grads))
    given = {"weight_overrides": weight_overrides, "grad_overrides": grad_overrides}
    overrides = tuple(name for name in given if given[name] is not None)
    return Comparison(runner.true_loss, rows, overrides)


class _Runner(nn.Module):
    """Runs the loss and its backward pass on copies of the model's parameters and buffers.

    Both run inside `forward`, so that activation checkpointing recomputes with the copies too.
    """

    def __init__(
        self, model: nn.Module, loss_fn: Callable[[nn.Module], Tensor], named: Sequence[Named]
    ) -> None:
        super().__init__()
        self.model, self._loss = model, lambda: loss_fn(model)
        self._named = {member.parameter: member for member in named}
        self.true_loss, self.true_grads = self.run({})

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
        tensors = {path: buffer.detach().clone() for path, buffer in self.named_buffers()}
        copies = {}
        for path, parameter in self.named_parameters():
            named, values = self._named[parameter], parameter.detach()
            copy = _sent(values, weights[named]) if weights else values
            copy = copy.clone() if copy is values else copy
            tensors[path] = copies[named] = nn.Parameter(copy, parameter.requires_grad)
        gpus = {tensor.device for tensor in tensors.values() if tensor.is_cuda}
        with torch.random.fork_rng(gpus), torch.enable_grad():
            loss = torch.func.functional_call(self, tensors)
        grads = {named: copy.grad for named, copy in copies.items()}
        return loss, {named: grad.to_dense() for named, grad in grads.items() if grad is not None}


def _measure(
    runner: _Runner, fmt: Format, weights: Mapping[Named, Format], grads: Mapping[Named, Format]
) -> Result:
    (loss, found), true = runner.run(weights), runner.true_grads
    both, alone, updates, worst_update, zeros_moved = {}, [], [], 0.0, 0
    for named, gradient in true.items():
        arrived = _sent(found.get(named, torch.zeros_like(gradient)), grads[named])
        both[named] = kernels.squares(gradient, arrived).cpu()
        arrived = _sent(gradient, grads[named])
        alone.append(kernels.squares(gradient, arrived).cpu())
        if gradient.dtype in DTYPES and gradient.numel():
            update, changed = _adam_updates(gradient, arrived)
            updates.append(kernels.squares(update, changed).cpu())
            worst_update = max(worst_update, (changed - update).abs().nan_to_num().max().item())
            zeros_moved += _zeros_moved(gradient, arrived)
    for named, chosen in weights.items():
        if chosen.is_rotated:  # Every other format has a code for zero.
            values = named.parameter.detach()
            zeros_moved += _zeros_moved(values, _sent(values, chosen))

    errors = {named.name: _relative([both[named]]) for named in true if not grads[named].is_exact}
    sent = [
        describe(chosen, named.parameter.shape, named.parameter.dtype)
        for named, chosen in (*weights.items(), *((named, grads[named]) for named in true))
    ]
    return Result(
        format=fmt,
        bytes_sent=sum(descriptor.sections.nbytes for descriptor in sent),
        plain_bytes=sum(descriptor.plain_bytes for descriptor in sent),
        loss_change=loss - runner.true_loss,
        grad_error=_relative([*both.values()]),
        grad_error_alone=_relative(alone),
        grad_errors=dict(sorted(errors.items(), key=lambda item: -item[1])),
        update_error=_relative(updates),
        worst_update_error=worst_update,
        zeros_moved=zeros_moved,
    )


def _adam_updates(true: Tensor, arrived: Tensor) -> tuple[Tensor, Tensor]:
    """Adam's update from the true gradient and from the one that arrived, in learning rates.

    One batch does not tell an element's usual size. So the second moment of the earlier batches
    is estimated from the element's row and column of the true gradient, as Adafactor does.
    """
    true, arrived = (x.float().reshape(len(x) if x.ndim else 1, -1) for x in (true, arrived))
    squares = true.square().nan_to_num(posinf=0)
    by_row = squares.mean(1, keepdim=True) / squares.mean().clamp(min=torch.finfo().tiny)
    earlier = by_row * squares.mean(0, keepdim=True) * _EARLIER_BATCHES

    def update(gradient: Tensor) -> Tensor:
        second_moment = (earlier + gradient.square()) / (_EARLIER_BATCHES + 1)
        return gradient / (second_moment.sqrt() + _ADAM_EPSILON)

    return update(true), update(arrived)


def _zeros_moved(true: Tensor, arrived: Tensor) -> int:
    return int(((true == 0) & (arrived != 0)).sum())


def _sent(x: Tensor, fmt: Format) -> Tensor:
    """`x` as it would arrive."""
    chosen, shape, _ = describe(fmt, x.shape, x.dtype)
    if chosen.is_exact:
        return x
    return storage.quantize(x.reshape(shape), chosen).dequantize().view(x.shape)


def _relative(squares: Sequence[Tensor]) -> float:
    lost, whole = sum(squares, start=torch.zeros(2, dtype=torch.float64, device="cpu")).tolist()
    return (lost / whole) ** 0.5 if whole else 0.0
