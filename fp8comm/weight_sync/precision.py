"""Decides the dtype and the format in which each tensor travels."""

import math
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Literal, NamedTuple

import torch
from torch import nn

from fp8comm import _torch_private
from fp8comm.formats import DTYPES, Format, FormatLike, get_format
from fp8comm.parallel import selection
from fp8comm.parallel.routers import routers
from fp8comm.storage import QuantizedTensorStorage
from fp8comm.weight_sync import model as models
from fp8comm.weight_sync.layout import Weight
from fp8comm.weight_sync.message import check_weight
from fp8comm.weight_sync.model import Model, ModelTensor

_EMBEDDING = re.compile("embed|^(emb|tok_emb|pos_emb|wte|wpe)$", re.IGNORECASE)
_WIDE = (torch.float32, torch.float64)
_FLOATS = (*DTYPES, torch.float64)

DType = torch.dtype | Literal["auto"] | None
DTypes = DType | Callable[[str], DType]


class Sensitive(NamedTuple):
    """The tensors that a cast or a format would harm, each by its first name."""

    uncast: frozenset[str]
    """Neither cast nor quantized by default: buffers, scales, and the biases that pick experts."""
    unquantized: frozenset[str]
    """Those, and what `register` spares: routers and embeddings."""


def find_sensitive(model: Model, tensors: Sequence[ModelTensor], is_checkpoint: bool) -> Sensitive:
    module = models.module_of(model)
    if module is None:
        module = _module_with(name for local in tensors for name in local.own_names)
    of_routers, buffers = routers(module), set(map(id, module.buffers()))
    embeddings = {named.name for named in selection.parameters_of(module) if named.is_embedding}

    def is_delicate(local: ModelTensor) -> bool:
        attribute = local.own_names[0].rpartition(".")[2]
        picks_experts = "expert" in attribute or not of_routers.isdisjoint(local.own_names)
        is_buffer = id(local.value) in buffers and not local.is_statistic
        return is_buffer or "scale" in attribute or (local.is_vector and picks_experts)

    delicate = frozenset(local.names[0] for local in tensors if is_delicate(local))
    names = of_routers | embeddings
    spared = {local.names[0] for local in tensors if not names.isdisjoint(local.own_names)}
    if is_checkpoint:
        spared.update(local.names[0] for local in tensors if _is_exact_in_checkpoints(local))
    return Sensitive(delicate, delicate | spared)


def _is_exact_in_checkpoints(local: ModelTensor) -> bool:
    """FP8 checkpoints quantize linear layers and stacked experts, but not the output layer."""
    is_linear = len(local.shape) == 2 or (len(local.shape) == 3 and "expert" in local.names[0])
    return not is_linear or any("lm_head" in name.split(".") for name in local.names)


def _module_with(names: Iterable[str]) -> nn.Module:
    """A module with these parameters, all empty, so that rules for modules apply to a dict."""
    root = nn.Module()
    for name in names:
        module, (*path, attribute) = root, name.split(".")
        for part in path:
            children = _torch_private.own_modules(module)
            if part not in children and _EMBEDDING.search(part):
                children[part] = nn.Embedding.from_pretrained(torch.empty(0, 0))
            elif part not in children:
                children[part] = nn.Module()
            module = children[part]
        _torch_private.own_parameters(module)[attribute] = nn.Parameter(torch.empty(0))
    return root


def count_floats(tensors: Sequence[ModelTensor], sensitive: Sensitive) -> tuple[int, int]:
    """How many elements are in ordinary float32 matrices, and how many are narrower floats."""
    wide = narrow = 0
    for local in tensors:
        if _stored_format(local) or (local.dtype.is_floating_point and local.dtype not in _WIDE):
            narrow += math.prod(local.shape)
        elif local.dtype in _WIDE and not (
            local.is_vector or local.names[0] in sensitive.unquantized
        ):
            wide += math.prod(local.shape)
    return wide, narrow


def is_master_copy(float_counts: Sequence[tuple[int, int]]) -> bool:
    """Whether the model is mostly float32, by all ranks' `count_floats`.

    In any other model, what is float32 is so on purpose, and must not be cast.
    """
    wide, narrow = map(sum, zip(*float_counts, strict=True))
    return wide > narrow or not narrow


def choose(
    tensors: Sequence[ModelTensor],
    sensitive: Sensitive,
    is_master: bool,
    dtype: DTypes,
    fmt: FormatLike,
    overrides: selection.Overrides | None,
) -> list[Weight]:
    """Each tensor as it travels, under the arguments of `WeightSender`."""
    exact = get_format("exact")
    if get_format(fmt).is_exact and get_format(fmt) != exact:
        raise ValueError(f"exact weights keep all their bits, so fmt cannot be {fmt}")
    spared, dtypes = set(sensitive.unquantized), []
    for local in tensors:
        name = local.names[0]
        cast = _dtype_of(name, dtype) if local.dtype in _FLOATS else None
        if cast == "auto":
            cast = None
            if local.dtype in _WIDE and is_master and name not in sensitive.uncast:
                cast = torch.bfloat16
            elif local.dtype in _WIDE:
                spared.add(name)
        dtypes.append(cast or local.dtype)
    named = [selection.Named(local.names, local.value, ()) for local in tensors]
    formats = selection.select(named, "weights", fmt, overrides, frozenset(spared)).values()
    chosen = []
    for local, wanted, sent_dtype in zip(tensors, formats, dtypes, strict=True):
        if wanted.is_exact or local.dtype not in _FLOATS or 0 in local.shape:
            wanted = exact
        chosen.append(Weight(local.names, _stored_format(local) or wanted, sent_dtype, local.shape))
        check_weight(chosen[-1])
    return chosen


def _stored_format(local: ModelTensor) -> Format | None:
    shards = local.shards.values()
    return next((held.format for held in shards if isinstance(held, QuantizedTensorStorage)), None)


def _dtype_of(name: str, dtype: DTypes) -> DType:
    chosen = dtype(name) if callable(dtype) else dtype
    if chosen not in (*_FLOATS, "auto", None):
        raise TypeError(
            f"dtype is bfloat16, float16, float32, float64, 'auto' or None, but got {chosen!r} for "
            f"{name}; a format goes in fmt="
        )
    return chosen
