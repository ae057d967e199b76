"""Keeps tied and frozen parameters so, which torch's styles undo when they shard a module."""

from collections.abc import Mapping
from typing import Any

from torch import nn
from torch.distributed.tensor import parallel

from fp8comm.parallel.tp.hugging_face import FunctionStyle


def check(model: nn.Module, styles: Mapping[nn.Module, Any]) -> None:
    """Before sharding: refuse styles that would cut one trainable weight along different dims."""
    firsts: dict[nn.Parameter, tuple[str, int | None]] = {}
    for name, weight in model.named_parameters(remove_duplicate=False):
        path, _, attribute = name.rpartition(".")
        module = model.get_submodule(path)
        style = styles.get(module)
        style = style.argument if isinstance(style, FunctionStyle) else style
        if attribute != "weight" or not weight.requires_grad:
            continue
        if isinstance(style, parallel.ColwiseParallel | parallel.RowwiseParallel):
            is_embedding = isinstance(module, nn.Embedding)
            dim = int(isinstance(style, parallel.ColwiseParallel) == is_embedding)
        elif style is None and not any(module in styled.modules() for styled in styles):
            dim = None
        else:
            continue  # Only sharding shows what another style does.
        first_name, first_dim = firsts.setdefault(weight, (name, dim))
        if dim != first_dim:
            raise _untied(name, first_name)


def restore(model: nn.Module, before: Mapping[str, nn.Parameter]) -> None:
    """After sharding: tie and freeze the parameters as they were `before`."""
    firsts: dict[nn.Parameter, tuple[str, Any]] = {}
    for name, new in list(model.named_parameters(remove_duplicate=False)):
        old, (path, _, attribute) = before.get(name, new), name.rpartition(".")
        first_name, first = firsts.setdefault(old, (name, new.requires_grad_(old.requires_grad)))
        if getattr(first, "placements", None) == getattr(new, "placements", None):
            model.get_submodule(path).register_parameter(attribute, first)
        elif old.requires_grad:
            raise _untied(name, first_name)


def _untied(name: str, first_name: str) -> ValueError:
    return ValueError(
        f"the plan would untie {name} from {first_name}, and they would train apart. Shard both "
        "alike, as a row-wise embedding ('embedding_rowwise') and a column-wise head are; or leave "
        "both out; or give one a parameter of its own first"
    )
