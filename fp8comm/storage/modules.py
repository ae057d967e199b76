"""Quantizing a model's weights in place."""

import collections
import functools
from collections.abc import Callable, Mapping

import torch
from torch import nn

from fp8comm import _text
from fp8comm._torch_private import own_parameters
from fp8comm.formats import FormatLike, get_format
from fp8comm.storage.checks import check_input
from fp8comm.storage.quantizing import quantize
from fp8comm.storage.tensor import QuantizedTensor


def quantize_linear_weights(
    model: nn.Module, fmt: FormatLike, *, select: Callable[[str, nn.Module], bool] | None = None
) -> list[str]:
    """Replace the weights of a model's linear layers with frozen `QuantizedTensor`s.

    Tied weights stay tied. So one that is shared with an unselected module, as an output layer's
    often is with the embedding, is left alone.

    Args:
        model: The module to change, in place.
        fmt: A format, such as "mxfp4".
        select: Given a module's name and the module, says whether to quantize its `weight`. By
            default every `nn.Linear` is selected.

    Returns:
        The names of the weights that were replaced.

    Raises:
        TypeError, ValueError: If a selected weight cannot be quantized. None has then been.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, but is {type(model).__name__}")
    if select is not None and not callable(select):
        raise TypeError(f"select must be a function of (name, module), but is {select!r}")
    fmt = get_format(fmt)
    chosen = {
        f"{name}.weight" if name else "weight": module
        for name, module in model.named_modules()
        if (select(name, module) if select else isinstance(module, nn.Linear))
    }
    if not chosen and select is None:
        _text.warn(
            "the model has no nn.Linear, so nothing is quantized; choose layers with select="
        )
    for name, module in chosen.items():
        if own_parameters(module).get("weight") is None:
            raise ValueError(f"{name} is not a plain parameter; leave its module out with select=")
        check_input(module.weight, name)

    uses = collections.Counter(id(p) for m in model.modules() for p in own_parameters(m).values())
    sharers = collections.defaultdict(list)
    for name, module in chosen.items():
        sharers[id(module.weight)].append(name)
    groups = [names for weight, names in sharers.items() if len(names) == uses[weight]]

    # One weight at a time, so that each original is freed before the next is quantized.
    for names in groups:
        storage = quantize(chosen[names[0]].get_parameter("weight"), fmt)
        weight = nn.Parameter(QuantizedTensor(storage), requires_grad=False)
        for name in names:
            _install(chosen[name], weight)
    return [name for names in groups for name in names]


def _install(module: nn.Module, weight: nn.Parameter) -> None:
    module.weight = weight
    # It holds the parameters and not the module: a cycle would keep a deleted model's memory.
    own = type(module).extra_repr(module)
    describe = functools.partial(_extra_repr, own, own_parameters(module))
    module.extra_repr = describe  # type: ignore[method-assign]


# Pickled models name this function and its module, so neither may ever be renamed.
def _extra_repr(own: str, parameters: Mapping[str, torch.Tensor | None]) -> str:
    weight = parameters.get("weight")
    if not isinstance(weight, QuantizedTensor):
        return own
    return f"{own}{', ' if own else ''}weight={weight._describe()}"
